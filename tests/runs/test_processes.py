"""Real processes: two CPU ranks over gloo on loopback, signals and kills."""

import os
import random
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from torch.testing import assert_close

ROOT = Path(__file__).parents[2]
COMMON = "--seeds 3 --dtype float64 --wandb.mode disabled --trainer.accelerator cpu"
TABLE = f"train --data.name cosine --rounds 1500 --nu 0.1 {COMMON}"
REPLAY = f"train --config replay/plugts.yaml --data.events 50000 --data.partition 1500 --refit.batch_size 499 {COMMON}"
LAST = Path("run/checkpoints/last.ckpt")


@pytest.fixture
def start(cli):
    """Start a command in a process group of its own, which does not outlive the test."""
    processes = []

    def start(line, program=("-m", "lightning_bandits")):
        command = [sys.executable, *program, *shlex.split(line)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, env=environment, start_new_session=True, **options))
        return processes[-1]

    yield start
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def finish(process, code=0, timeout=300):
    output = process.communicate(timeout=timeout)[0]
    assert process.returncode == code, output
    return output


def wait_for_a_checkpoint(process):
    while not LAST.exists():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.005)


def assert_same_run(folder, reference):
    pd.testing.assert_frame_equal(*(pd.read_csv(Path(run, "results.csv")) for run in (folder, reference)))
    agents = [torch.load(Path(run, "checkpoints/last.ckpt"))["agent"] for run in (folder, reference)]
    assert_close(*agents, rtol=1e-6, atol=1e-8)  # the weights, Z, the optimiser and the history


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("command", [TABLE.replace("cosine", "digits"), REPLAY], ids=["table", "replay"])
def test_a_killed_run_resumes_to_what_one_undisturbed_process_gives(cli, start, command, ranks):
    """On two ranks the table's three seeds are divided, and replay shares one learner."""
    cli(f"{command} --output_dir undisturbed")
    command += f" --trainer.devices {ranks} --output_dir run --checkpoint_every 70"
    process = start(command)
    wait_for_a_checkpoint(process)
    time.sleep(random.Random(command).uniform(0, 0.3))
    os.killpg(process.pid, signal.SIGKILL)
    finish(process, -signal.SIGKILL)
    assert not Path("run/summary.json").exists()
    output = finish(start(f"{command} --ckpt_path {LAST} --checkpoint_every 1e6 --wandb.mode offline"))
    assert output.count("Results are in") == 1 and len(list(Path().glob("*/wandb/offline-run-*"))) == 1
    assert_same_run("run", "undisturbed")


@pytest.mark.parametrize(("number", "ranks"), [(signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_saves_and_prints_the_command_that_resumes(cli, start, number, ranks):
    cli(f"{TABLE} --output_dir undisturbed")
    process = start(f"{TABLE} --trainer.devices {ranks} --output_dir run --checkpoint_seconds 0.05")
    wait_for_a_checkpoint(process)
    process.send_signal(number)
    output = finish(process, 128 + number)
    assert "Traceback" not in output and not Path("run/summary.json").exists()
    printed = output.partition("To resume:\n")[2].splitlines()[0]
    cli(printed.partition("lightning_bandits ")[2], "--trainer.devices", 1, "--checkpoint_seconds", 600)
    assert_same_run("run", "undisturbed")


@pytest.mark.parametrize("victim", [0, 1])
def test_the_job_ends_when_a_rank_dies(start, victim):
    process = start(f"{TABLE} --rounds 1e6 --trainer.devices 2 --output_dir run --checkpoint_every 100")
    wait_for_a_checkpoint(process)
    ranks = [psutil.Process(process.pid), *psutil.Process(process.pid).children()]
    ranks[victim].kill()
    output = process.communicate(timeout=60)[0]  # it returns once every rank has closed the pipe
    assert process.returncode != 0 and "Traceback" not in output


def test_torchrun_shares_a_learner_over_delayed_groups(cli, start):
    command = f"{TABLE} --data.name digits --delay 600 --config neuralts.yaml --refit.batches pass"
    cli(f"{command} --output_dir alone")
    torchrun = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    program = *torchrun.split(), "--local-addr", "127.0.0.1", "--", ROOT / "train.py"
    finish(start(f"{command.removeprefix('train')} --share learner --output_dir run", program))
    assert_same_run("run", "alone")


def test_two_ranks_divide_a_comparison(cli, start):
    command = "compare --algorithms '{A: plugts, B: greedy, C: lints}' --datasets.iris.data.name iris"
    command += " --seeds 2 --wandb.mode disabled --trainer.accelerator cpu"
    cli(f"{command} --output_dir alone")
    assert finish(start(f"{command} --output_dir run --trainer.devices 2")).count("Tables and plots") == 1
    alone, divided = (pd.read_csv(f"{run}/table.csv").drop(columns="seconds") for run in ("alone", "run"))
    assert len(alone) == 3 and alone.equals(divided)
