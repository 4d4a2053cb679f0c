# A W&B sweep over the paper's grid, on tuning seeds and rows. From a checkout:
#   wandb sweep configs/paper/sweep.yaml
project: lightning-bandits  # a sweep's runs ignore --wandb.project; `wandb sweep --project` changes it
program: train.py
method: grid
metric: {name: regret/mean, goal: minimize}
parameters:
  lambda: {values: [1, 0.1, 0.01]}
  nu: {values: [0.001, 0.0001, 0.00001]}
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - --config=paper/plugts.yaml
  - --data.name=statlog
  - --data.holdout=1000
  - --data.play_holdout=true
  - --rounds=1000
  - --seed=1000
  - --seeds=4
  - ${args}
