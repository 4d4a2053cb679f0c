"""Calvera's NeuralTS beside PlugTS on one table, in regret and in seconds.

    pip install --no-deps calvera==1.0.2 lightning  # it names torchvision, but does not use it
    python -m benchmarks.calvera DIR/statlog.csv.gz [ROUNDS]

Calvera gets the best of 27 settings on the tuning seed, as Vowpal Wabbit gets the best of 32 in the
bake-off. They are tried with few refits, and the best three again on Calvera's own schedule.
PlugTS is not tuned. Both meet the same encoded rows in the same order, one seed at a time.
"""

import logging
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch
from pytorch_lightning import Trainer
from torch import nn

from benchmarks.timing import print_table
from lightning_bandits import BanditModule, TableDataModule
from lightning_bandits.experiments.reports.run_folder import plus_minus
from lightning_bandits.results import mean_and_stderr

TUNING_SEED = 1000
WIDTH = 100
FINALISTS = 3
QUICK = 16
DEFAULT = 1024
"""Calvera refits after each of so many first rounds, and then after every 64th."""


class Setting(NamedTuple):
    exploration_rate: float
    weight_decay: float
    learning_rate: float
    initial_train_steps: int


SETTINGS = [
    Setting(*values, initial_train_steps=QUICK)
    for values in product((1e-4, 0.01, 1), (1e-5, 1e-4, 1e-3), (1e-3, 3e-3, 1e-2))
]


def play_calvera(data: TableDataModule, seed: int, setting: Setting) -> tuple[float, float]:
    """The regret and the seconds. A refit is one epoch, the most that Calvera advises."""
    import lightning
    from calvera.bandits import NeuralTSBandit
    from calvera.utils import MultiClassContextualizer

    # Importing Lightning sets its loggers' levels, so this comes after.
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.simplefilter("ignore")

    stream = data.open([seed], torch.device("cpu"), torch.float32)
    problem = stream.environment.problem
    features = problem.arms * problem.context_size
    torch.manual_seed(seed)
    network = nn.Sequential(nn.Linear(features, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 1))
    bandit = NeuralTSBandit(features, network, early_stop_threshold=None, **setting._asdict())
    as_candidates = MultiClassContextualizer(problem.arms)

    regret = 0.0
    started = time.perf_counter()
    for batch in stream:
        candidates = as_candidates(batch.rounds.context[0])
        chosen, _ = bandit(candidates)
        action = chosen.argmax(1, keepdim=True)
        reward = stream.environment.respond(batch.start, batch.stop, action).reward
        regret += 1 - reward.item()
        bandit.record_feedback(candidates[:, action[0]], reward)
        if bandit.should_train_network:
            lightning.Trainer(**_trainer_options()).fit(bandit)
    return regret, time.perf_counter() - started


def play_plugts(data: TableDataModule, seed: int) -> tuple[float, float]:
    """The regret and the seconds."""
    module = BanditModule("plugts", [seed])
    started = time.perf_counter()
    Trainer(**_trainer_options()).fit(module, data)
    return module.regret.compute().item(), time.perf_counter() - started


def _trainer_options() -> dict[str, Any]:
    return {
        "accelerator": "cpu",
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }


def tune(data: TableDataModule) -> list[Setting]:
    """Return the best setting with few refits, and the best on Calvera's own schedule."""

    def tuning_regret(setting: Setting) -> float:
        regret, _ = play_calvera(data, TUNING_SEED, setting)
        print(f"{regret:.0f} with {setting}", flush=True)
        return regret

    ranked = sorted(SETTINGS, key=tuning_regret)
    finalists = [setting._replace(initial_train_steps=DEFAULT) for setting in ranked[:FINALISTS]]
    return [ranked[0], min(finalists, key=tuning_regret)]


def print_results(data: TableDataModule, settings: list[Setting], seeds: Sequence[int]) -> None:
    """Print both libraries' regret, and their seconds for one seed."""
    play_plugts(data, TUNING_SEED)  # This loads the kernels.
    results: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for seed in seeds:
        results["PlugTS"].append(play_plugts(data, seed))
        for setting in settings:
            results[f"Calvera's NeuralTS, {setting}"].append(play_calvera(data, seed, setting))
    rows = []
    for name, runs in results.items():
        regrets, seconds = zip(*runs, strict=True)
        rows.append([name, plus_minus(mean_and_stderr(regrets)), f"{mean(seconds):.2f}"])
    print_table([data.name, "Regret", "Seconds a seed"], rows)


def print_comparison(path: Path, rounds: int | None, seeds: Sequence[int]) -> None:
    """Tune Calvera for a table, and print its results beside those of PlugTS."""
    data = TableDataModule(path, rounds=rounds)
    print_results(data, tune(data), seeds)


if __name__ == "__main__":
    print_comparison(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 3000, range(4))
