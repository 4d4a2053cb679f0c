"""What the default agent earns where a ranker is wrong, beside simpler ways to choose.

The arguments, if any, are among worlds, squared, films, topics, headlines, lift and coverage.
`films` needs MOVIELENS (see `arrivals`), and `headlines` the Upworthy tests under DATA_DIR.
"""

import math
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from torch import Tensor, nn

from benchmarks.arrivals import Films
from benchmarks.timing import print_table, with_error
from benchmarks.worlds import RANKER_IS_RIGHT, WORLDS, Batch, World, make_world
from lightning_bandits import PlugTS
from lightning_bandits.evaluation.estimators import evaluate
from lightning_bandits.logs.open import open_log
from lightning_bandits.serving.offline import WrappedPolicy

SEEDS = range(8)  # The defaults were chosen on seeds from 100.
WORLD_SEEDS = range(16)
# In half of these worlds the best item is a known one, and a few seeds hold most of the gain.
ARRIVALS_SEEDS = range(32)

Clicks = Callable[[np.ndarray], np.ndarray]
Player = Callable[[Batch, Clicks], np.ndarray]
"""Chooses in each of a batch's requests, may then see the clicks, and returns its choices."""


class Ranker(nn.Module):
    """Looks up a world's scores. It makes no use of the segment and the features."""

    def __init__(self, scores: np.ndarray) -> None:
        super().__init__()
        self.scores = nn.Embedding.from_pretrained(torch.tensor(scores)[:, None])

    def forward(self, item: Tensor, match: Tensor | None = None, **unused: Tensor) -> Tensor:
        return self.scores(item)[:, 0] + (0.0 if match is None else match)


def agent_player(world: World, seed: int, loss: str = "logistic", **options: Any) -> Player:
    """Every world's agent is told of the segments, though they matter in only one."""

    def inputs(items: np.ndarray, segments: np.ndarray, matches: np.ndarray) -> dict[str, Tensor]:
        named = {"item": items, "segment": segments}
        if world.topics is not None:
            named["match"] = matches
        if world.features is not None:
            named["features"] = world.features[items]
        return {name: torch.from_numpy(values) for name, values in named.items()}

    model = Ranker(world.scores if loss == "logistic" else expit(world.scores))
    options |= {"loss": loss, "seed": seed, "propensities": False}
    agent = PlugTS(model, item_key="item", segments=["segment"], **options)
    items, clicks = world.past()
    agent.warm_start(inputs(items, np.zeros_like(items), np.zeros(len(items))), clicks)

    def play(batch: Batch, clicks_of: Clicks) -> np.ndarray:
        decisions = agent.select_batch(
            list(map(inputs, batch.items, batch.segments, batch.matches))
        )
        actions = np.array([decision.action for decision in decisions])
        agent.observe_batch([decision.id for decision in decisions], clicks_of(actions))
        return actions

    return play


def beta_player(world: World, seed: int) -> Player:
    """Thompson sampling on each item's clicks, from Beta(1, 19) and the ranker's training rows."""
    random = np.random.default_rng(seed)
    counts = np.tile([19.0, 1.0], (len(world.scores), 1))
    items, clicks = world.past()
    np.add.at(counts, (items, clicks.astype(int)), 1)

    def play(batch: Batch, clicks_of: Clicks) -> np.ndarray:
        actions = random.beta(counts[batch.items, 1], counts[batch.items, 0]).argmax(1)
        shown = batch.items[np.arange(len(actions)), actions]
        np.add.at(counts, (shown, clicks_of(actions).astype(int)), 1)
        return actions

    return play


def frozen_player(world: World, seed: int) -> Player:
    random = np.random.default_rng(seed)
    return lambda batch, _: (batch.scores + 1e-9 * random.random(batch.scores.shape)).argmax(1)


def oracle_player(world: World, seed: int) -> Player:
    return lambda batch, _: batch.rates.argmax(1)


def click_rate(name: str, make_player: Callable[[World, int], Player], seed: int) -> float:
    """Return the mean true rate of a player's choices."""
    world = make_world(name, seed)
    play = make_player(make_world(name, seed), seed)
    random = np.random.default_rng([seed, 1])
    rates = []
    for batch in world.batches():
        clicks = random.random((len(batch.rates), 1)) < batch.rates
        requests = np.arange(len(clicks))
        actions = play(
            batch, partial(lambda clicks, requests, at: clicks[requests, at], clicks, requests)
        )
        rates.append(batch.rates[requests, actions].mean())
    return float(np.mean(rates))


def print_worlds(names: list[str], loss: str = "logistic") -> None:
    """Print the percent of the way from the frozen ranker to the oracle that each player goes."""
    players: dict[str, Callable[[World, int], Player]] = {
        "PlugTS": partial(agent_player, loss=loss),
        "Greedy": partial(agent_player, loss=loss, nu=0),
        "Beta layer": beta_player,
    }
    progress: dict[str, list[float]] = {player: [] for player in players}

    def row(name: str) -> list[str]:
        seeds = ARRIVALS_SEEDS if name == "Arrivals" else WORLD_SEEDS

        def rates(player: Callable[[World, int], Player]) -> np.ndarray:
            return 100 * np.array([click_rate(name, player, seed) for seed in seeds])

        frozen = rates(frozen_player)
        oracle = rates(oracle_player)
        cells = [name, f"{frozen.mean():.1f}", f"{oracle.mean():.1f}"]
        for title, player in players.items():
            gain = rates(player) - frozen
            if name == RANKER_IS_RIGHT:
                cells.append(f"{with_error(100 * gain / frozen.mean(), 1)} of its reward")
            else:
                shares = 100 * gain / (oracle - frozen).mean()
                progress[title].append(shares.mean())
                # The error is that of a ratio of two means.
                spread = shares - shares.mean() * (oracle - frozen) / (oracle - frozen).mean()
                cells.append(with_error(shares.mean() + spread, 0))
        return cells

    print_table(["World", "Frozen, %", "Oracle, %", *players], map(row, names))
    for title, shares in progress.items():
        if shares:
            print(f"{title} has a mean of {np.mean(shares):.0f}.")


def films_reward(films: Films, **options: Any) -> float:
    """Return the percent of good ratings. They arrive after every 32 requests."""
    agent = PlugTS(films.model, seed=films.seed, propensities=False, **options)
    agent.warm_start(films.past, films.past_rewards)
    actions: list[int] = []
    ids = []
    rewards = []
    for visit in films.visits(actions):
        decision = agent.select(visit.candidates)
        actions.append(decision.action)
        ids.append(decision.id)
        rewards.append(visit.rewards[decision.action])
        if len(ids) % 32 == 0:
            agent.observe_batch(ids[-32:], rewards[-32:])
    return 100 * float(np.mean(rewards))


def print_films() -> None:
    sites = [Films(Path(os.environ["MOVIELENS"]), seed) for seed in SEEDS]
    agents: dict[str, dict[str, Any]] = {
        "The frozen model": {"nu": 0, "refit": False},
        "Greedy": {"item_key": "item", "nu": 0},
        "PlugTS": {"item_key": "item"},
    }
    rows = (
        [name, with_error(np.array([films_reward(films, **options) for films in sites]))]
        for name, options in agents.items()
    )
    print_table(["MovieLens-100k", "Reward, %"], rows)


def topics_reward(choose: Callable[..., Any], seed: int) -> float:
    """Three segments each like one of five topics at 20%, another at 8%, and the rest at 4%.

    A request offers one article of each topic, out of 50. Its context also has one of 1,000 users.
    """
    random = np.random.default_rng([seed, 2])
    rates = np.full((3, 5), 0.04)
    rates[[0, 1, 2], [0, 1, 2]] = 0.2
    rates[[0, 1, 2], [1, 2, 3]] = 0.08
    total = 0.0
    for _ in range(6000):
        user = int(random.integers(1000))
        context = {"segment": f"s{user % 3}", "user": f"u{user}"}
        articles = [{"id": f"{at}-{random.integers(10)}", "topic": f"t{at}"} for at in range(5)]
        clicks = random.random() < rates[user % 3]
        total += rates[user % 3, choose(articles, context, clicks)]
    return total / 60


def our_topics(seed: int) -> float:
    agent = PlugTS(seed=seed, propensities=False)

    def choose(articles: list[Any], context: dict[str, str], clicks: np.ndarray) -> int:
        decision = agent.select(articles, context=context)
        if clicks[decision.action]:
            agent.observe(decision.id, 1.0)
        return decision.action

    return topics_reward(choose, seed)


def vowpal_topics(options: str, seed: int) -> float:
    from vowpalwabbit import Workspace

    learner = Workspace(f"--cb_explore_adf -q UA {options} --quiet")
    random = np.random.default_rng(seed)

    def choose(articles: list[Any], context: dict[str, str], clicks: np.ndarray) -> int:
        # It is spared the ids, which only slow its learning.
        lines = [f"shared |U {context['segment']}"] + [f"|A {one['topic']}" for one in articles]
        chances = np.array(learner.predict(lines))
        action = int(random.choice(len(chances), p=chances / chances.sum()))
        lines[action + 1] = f"0:{-float(clicks[action])}:{chances[action]} {lines[action + 1]}"
        learner.learn(lines)
        return action

    return topics_reward(choose, seed)


def print_topics() -> None:
    rows = [["PlugTS()", with_error(np.array([our_topics(seed) for seed in SEEDS]))]]
    if find_spec("vowpalwabbit"):
        rules = ["--epsilon 0.05", "--epsilon 0.15", "--squarecb", "--squarecb --gamma_scale 3"]
        rules += ["--bag 5", "--softmax --lambda 30"]
        settings = [f"{rule} -l {rate}" for rule in rules for rate in (0.02, 0.1, 0.5)]
        best = max(settings, key=lambda one: vowpal_topics(one, 1000) + vowpal_topics(one, 1001))
        theirs = np.array([vowpal_topics(best, seed) for seed in SEEDS])
        rows.append([f"Vowpal Wabbit, `{best}`, the best of {len(settings)}", with_error(theirs)])
    print_table(["No model", "Click rate, %"], rows)


def headline_rates(tests: list[pd.DataFrame], **options: Any) -> np.ndarray:
    """Play the tests in turn with one agent, and return the true click rate that it got in each."""
    agent = PlugTS(seed=0, propensities=False, **options)
    random = np.random.default_rng(0)
    earned = []
    for test in tests:
        rates = (test.clicks / test.impressions).to_numpy()
        headlines = [{"id": int(row)} for row in test.index]
        shown = []
        for done in range(0, test.impressions.sum(), 500):
            decisions = agent.select_batch([headlines] * min(500, test.impressions.sum() - done))
            actions = [decision.action for decision in decisions]
            clicks = random.random(len(actions)) < rates[actions]
            agent.observe_batch([decision.id for decision in decisions], clicks)
            shown += actions
        agent.expire()
        earned.append(rates[shown].mean())
    return np.array(earned)


def beta_headline_rate(test: pd.DataFrame, random: np.random.Generator) -> float:
    """Return the true click rate that Thompson sampling from Beta(1, 19) gets in one test."""
    rates = (test.clicks / test.impressions).to_numpy()
    showings = np.zeros(len(rates), int)
    clicks = np.zeros(len(rates), int)
    for done in range(0, test.impressions.sum(), 500):
        shape = (min(500, test.impressions.sum() - done), len(rates))
        actions = random.beta(1 + clicks, 19 + showings - clicks, shape).argmax(1)
        shown = np.bincount(actions, minlength=len(rates))
        showings += shown
        clicks += random.binomial(shown, rates)
    return float(showings @ rates / showings.sum())


def print_headlines(count: int = 300) -> None:
    frame = pd.read_csv(Path(os.environ["DATA_DIR"]) / "text/upworthy.csv.gz")
    tests = [test for _, test in frame.groupby("test", sort=False)]
    tests = [tests[at] for at in np.sort(np.random.default_rng(0).choice(len(tests), count, False))]
    sizes = np.array([test.impressions.sum() for test in tests])
    random = np.random.default_rng(0)
    even = sizes * [(test.clicks / test.impressions).mean() for test in tests]
    oracle = sizes * [(test.clicks / test.impressions).max() for test in tests]
    beta = sizes * [beta_headline_rate(test, random) for test in tests]
    ours = sizes * headline_rates(tests)
    greedy = sizes * headline_rates(tests, nu=0)

    def gain(clicks: np.ndarray, over: np.ndarray) -> str:
        ratio = clicks.sum() / over.sum()
        error = (clicks - ratio * over).std(ddof=1) / math.sqrt(count) / over.mean()
        return f"{100 * (ratio - 1):.1f} ± {100 * error:.1f}"

    title = f"{count} Upworthy tests, {sizes.sum():,} impressions"
    rows = [
        ["PlugTS, than an even split", gain(ours, even)],
        ["PlugTS, than greedy play", gain(ours, greedy)],
        ["A Beta layer, than an even split", gain(beta, even)],
        ["The oracle, than an even split", gain(oracle, even)],
    ]
    print_table([title, "More clicks, %"], rows)


def lift_ever_misses(seed: int) -> bool:
    """Look after each of 40 batches. The truth is the lift in the true rates of what was shown."""
    random = np.random.default_rng([seed, 3])
    rates = expit(random.normal(-2.5, 0.6, 5))
    items = [{"id": at, "score": 0.08 - at / 1000} for at in range(5)]
    agent = PlugTS(holdout=0.1, seed=seed, propensities=False)
    treated = []
    for _ in range(40):
        decisions = agent.select_batch([items] * 100)
        shown = rates[[decision.action for decision in decisions]]
        agent.observe_batch([decision.id for decision in decisions], random.random(100) < shown)
        treated += [rate for rate, one in zip(shown, decisions, strict=True) if not one.holdout]
        lift = agent.stats()["lift"]
        if lift and not lift["low"] <= np.mean(treated) - rates[0] <= lift["high"]:
            return True
    return False


def print_lift() -> None:
    misses = sum(map(lift_ever_misses, range(200)))
    print(f"The lift's interval ever missed in {misses} of 200 simulations.\n")


class TableModel(nn.Module):
    """Looks up a logit for each segment and item."""

    def __init__(self, rates: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("logits", torch.tensor(rates).logit())

    def forward(self, item: Tensor, segment: Tensor) -> Tensor:
        return self.get_buffer("logits")[segment, item]


def coverage_verdict(
    old_rates: np.ndarray, rates: np.ndarray, length: int, nu: float | None, seed: int
) -> tuple[float, float, str]:
    """Serve with the old model, and judge on that log a model that is right in two segments.

    Returns:
        The two true click rates, and the verdict.
    """
    random = np.random.default_rng([seed, 4])
    options: dict[str, Any] = {"item_key": "item", "returns": "logit"}
    is_mended = np.arange(len(rates))[:, None] < 2
    new_rates = np.where(is_mended, rates, old_rates)
    shown = []
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder) / "decisions.jsonl"
        agent = PlugTS(TableModel(old_rates), log=log, log_inputs=True, nu=nu, seed=seed, **options)
        for segments in random.integers(len(rates), size=(length // 50, 50)):
            requests = [
                {"item": torch.arange(5), "segment": torch.full([5], at)} for at in segments
            ]
            decisions = agent.select_batch(requests)
            shown.append(rates[segments, [decision.action for decision in decisions]])
            agent.observe_batch([one.id for one in decisions], random.random(50) < shown[-1])
        judged = PlugTS(TableModel(new_rates), nu=0, **options)
        verdict = evaluate(open_log(log), WrappedPolicy(judged)).verdict
    is_best = new_rates == new_rates.max(1, keepdims=True)
    return 100 * np.mean(shown), 100 * np.mean((rates * is_best).sum(1) / is_best.sum(1)), verdict


def print_coverage() -> None:
    """Each of five segments likes one of five items at 20%, another at 8%, and the rest at 4%."""
    rates = 0.04 + 0.16 * np.eye(5) + 0.04 * np.roll(np.eye(5), 1, 1)
    ignorant = np.full((5, 5), 0.08)
    wrong = 0.04 + 0.08 * np.roll(np.eye(5), 1, 1)
    cases = [
        ("Knows nothing of the segments", ignorant, 6000, None),
        ("Knows nothing of the segments", ignorant, 18_000, None),
        ("Is sure of each segment's second best", wrong, 18_000, None),
        ("The same, served with `nu=100`", wrong, 18_000, 100.0),
    ]

    def row(name: str, old_rates: np.ndarray, length: int, nu: float | None) -> list[object]:
        runs = [coverage_verdict(old_rates, rates, length, nu, seed) for seed in SEEDS]
        served, new, verdicts = zip(*runs, strict=True)
        counts = map(verdicts.count, ("better", "unclear", "unsupported", "worse"))
        return [name, f"{length:,}", f"{np.mean(served):.1f}", f"{np.mean(new):.1f}", *counts]

    header = ["The old model", "Requests", "Served, %", "The new one, %"]
    header += [f"Better, of {len(SEEDS)}", "Unclear", "Unsupported", "Worse"]
    print_table(header, starmap(row, cases))


PARTS: dict[str, Callable[[], None]] = {
    "worlds": partial(print_worlds, list(WORLDS)),
    "squared": partial(print_worlds, ["Lone hit"], "squared"),
    "films": print_films,
    "topics": print_topics,
    "headlines": print_headlines,
    "lift": print_lift,
    "coverage": print_coverage,
}
NEEDS = {"films": "MOVIELENS", "headlines": "DATA_DIR"}


def main(names: list[str]) -> None:
    torch.set_num_threads(1)
    for name in names:
        if name in NEEDS and NEEDS[name] not in os.environ:
            print(f"{name} is left out: {NEEDS[name]} is not set.\n")
        else:
            PARTS[name]()


if __name__ == "__main__":
    main(sys.argv[1:] or list(PARTS))
