"""What `fit` makes of simulated logs whose truth is known, beside Vowpal Wabbit."""

import logging
import os
import tempfile
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

from benchmarks.timing import print_table
from lightning_bandits import fit
from lightning_bandits.serving.policy import Policy

EVENTS = 50_000
TEST_USERS = 5000
ITEMS = [f"item{number}" for number in range(10)]
FEATURES = [f"x{number}" for number in range(8)]
SEEDS = (0, 1)
TUNING_SEED = 1000
WORLDS = ("segments", "linear", "curved")
CASES = [
    ("segments", "uniform"),
    ("segments", "epsilon-greedy"),
    ("linear", "epsilon-greedy"),
    ("curved", "down to 1e-4"),
    ("curved", "no propensities"),
]
"""Worlds, each with a logging policy."""
VOWPAL_SETTINGS = [
    f"--cb_type {kind} -l {rate} {crosses}"
    for kind in ("mtr", "dr")
    for rate in (0.003, 0.02, 0.1)
    for crosses in ("-q UA", "-q UA --cubic UUA")
]


class World:
    """Users with eight features, and ten items that earn about 10% at random.

    In `segments` a user is of one of eight kinds. In `linear` the logit is linear in the features,
    and in `curved` half of its variance comes from products and absolute values of them.
    """

    def __init__(self, name: str, seed: int) -> None:
        self.name = name
        self.random = np.random.default_rng([seed, WORLDS.index(name)])
        self.quality = self.random.normal(-2.5, 0.3, len(ITEMS))
        self.tastes = self.random.normal(size=(len(FEATURES), len(ITEMS)))
        self.quirks = self.random.normal(size=(4, len(ITEMS)))
        self.test_users = self.users(TEST_USERS)

    def users(self, count: int) -> np.ndarray:
        if self.name == "segments":
            return np.eye(len(FEATURES))[self.random.integers(len(FEATURES), size=count)]
        return self.random.normal(size=(count, len(FEATURES))).round(3)

    def logits(self, users: np.ndarray) -> np.ndarray:
        if self.name == "segments":
            return self.quality + 0.8 * users @ self.tastes
        linear = users @ self.tastes / len(FEATURES) ** 0.5
        if self.name == "linear":
            return self.quality + 0.8 * linear
        products = users[:, :2] * users[:, 2:4]
        distances = (abs(users[:, 4:6]) - 0.8) / 0.6
        return self.quality + 0.57 * (linear + np.hstack([products, distances]) @ self.quirks / 2)

    def share_of_best(self, value: float) -> float:
        """Return how far a click rate lies from uniform's to the best policy's, in percent."""
        rates = expit(self.logits(self.test_users))
        return 100 * (value - rates.mean()) / (rates.max(axis=1).mean() - rates.mean())

    def value(self, chances: np.ndarray) -> float:
        """Return the true click rate of a policy that has these chances for the test users."""
        return float((chances * expit(self.logits(self.test_users))).sum(axis=1).mean())


@dataclass
class Logged:
    users: np.ndarray
    shown: np.ndarray
    click: np.ndarray
    propensity: np.ndarray


def simulate(world: World, logger: str, count: int) -> Logged:
    """Return a log. Most come from an old model whose logits are half truth and half error."""
    random = world.random
    users = world.users(count)
    logits = world.logits(users)
    old_model = logits + World(world.name, int(random.integers(2**30))).logits(users)
    if logger == "uniform":
        chances = np.full(logits.shape, 1 / len(ITEMS))
    elif logger == "epsilon-greedy":
        chances = 0.9 * np.eye(len(ITEMS))[old_model.argmax(axis=1)] + 0.1 / len(ITEMS)
    else:
        sharpness = 2.5 if logger == "down to 1e-4" else 1.5
        chances = (1 - 1e-4 * len(ITEMS)) * softmax(sharpness * old_model, axis=1) + 1e-4
    shown = (random.random((count, 1)) > chances.cumsum(axis=1)).sum(axis=1)
    rows = np.arange(count)
    click = random.random(count) < expit(logits[rows, shown])
    propensity = np.full(count, np.nan) if logger == "no propensities" else chances[rows, shown]
    return Logged(users, shown, click.astype(int), propensity)


def as_vowpal(user: np.ndarray, shown: int = -1, label: str = "") -> str:
    values = " ".join(
        f"{name}:{value:g}" for name, value in zip(FEATURES, user, strict=True) if value
    )
    actions = [
        f"{label if number == shown else ''} {item}|A {item}".lstrip()
        for number, item in enumerate(ITEMS)
    ]
    return "\n".join([f"shared |U constant {values}", *actions])


def write_vowpal(logged: Logged, path: Path) -> None:
    with path.open("w") as file:
        for user, shown, click, propensity in zip(*vars(logged).values(), strict=True):
            label = f"0:{-click}" if np.isnan(propensity) else f"0:{-click}:{propensity:.6g}"
            print(as_vowpal(user, shown, label), end="\n\n", file=file)


def make_log(world: World, logger: str, folder: Path) -> tuple[Logged, Path, Path]:
    """Return the events, the file for `fit`, and the file for Vowpal Wabbit.

    Those are one file, except that it needs some propensity.
    """
    path = folder / "log.vw"
    logged = simulate(world, logger, EVENTS)
    write_vowpal(logged, path)
    for_vowpal = path
    if logger == "no propensities":
        for_vowpal = folder / "copy.vw"
        propensity = np.nan_to_num(logged.propensity, nan=1)
        write_vowpal(Logged(logged.users, logged.shown, logged.click, propensity), for_vowpal)
    return logged, path, for_vowpal


def value_of_ours(world: World, policy: Policy) -> float:
    users = pd.DataFrame(world.test_users, columns=FEATURES).assign(constant=1)
    in_both_spellings = users.join(users.add_prefix("U^"))
    return world.value(policy.probabilities(in_both_spellings, ITEMS).numpy())


def value_of_vowpal(world: World, path: Path, options: str) -> float:
    from vowpalwabbit import Workspace

    learner = Workspace(f"--cb_adf --quiet {options} -d {path}")
    chosen = [np.argmin(learner.predict(as_vowpal(user))) for user in world.test_users]
    return world.value(np.eye(len(ITEMS))[chosen])


def quality(folder: Path) -> None:
    """`fit` has its defaults. Vowpal Wabbit has the best of twelve settings on another seed."""
    has_vowpal = find_spec("vowpalwabbit") is not None
    rows = ([*case, *_quality_cells(*case, folder, has_vowpal)] for case in CASES)
    header = ["World", "Log", "Logging policy", "`fit`", "Its worst seed", "Vowpal Wabbit"]
    print_table([*header, "Least lead over logging, in standard errors"], rows)


def _quality_cells(name: str, logger: str, folder: Path, has_vowpal: bool) -> list[str]:
    if has_vowpal:
        tuning = World(name, TUNING_SEED)
        _, _, path = make_log(tuning, logger, folder)
        best = max(VOWPAL_SETTINGS, key=lambda options: value_of_vowpal(tuning, path, options))
    shares = []
    leads = []
    for seed in SEEDS:
        world = World(name, seed)
        logged, path, for_vowpal = make_log(world, logger, folder)
        rates = expit(world.logits(logged.users))
        of_logger = rates[np.arange(len(rates)), logged.shown].mean()
        ours = value_of_ours(world, fit(path, folder / "run", wandb={"mode": "disabled"}).policy)
        theirs = value_of_vowpal(world, for_vowpal, best) if has_vowpal else np.nan
        shares.append([world.share_of_best(value) for value in (of_logger, ours, theirs)])
        leads.append((ours - of_logger) / (logged.click.std() / len(rates) ** 0.5))
    of_logger, ours, theirs = np.mean(shares, axis=0)
    worst = np.min(shares, axis=0)[1]
    return [*(f"{share:.0f}" for share in (of_logger, ours, worst, theirs)), f"{min(leads):+.1f}"]


def main() -> None:
    logging.getLogger("lightning_bandits").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIGHTNING_BANDITS_CACHE"] = folder
        quality(Path(folder))


if __name__ == "__main__":
    main()
