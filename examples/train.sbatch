#!/bin/bash
# From the checkout, with its environment active:  sbatch examples/train.sbatch --data.name mnist --seeds 64
#SBATCH --job-name=plugts
#SBATCH --nodes=2
# One task a GPU. Each task must see all of its node's GPUs, so do not use --gpus-per-task.
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=2
#SBATCH --time=04:00:00
# Two minutes before the limit the run saves and requeues itself. It then goes on in the same folder and log.
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

exec srun --kill-on-bad-exit=1 python train.py --config plugts.yaml "$@"
