"""The time of a decision with its propensity and its reward, beside Vowpal Wabbit's from Python.

A request has 20 of 1,000 items, each with a ranker's score. Both libraries learn an effect for each
item on top of that score, and see the same requests in turns. Building a request, as dicts or as
Vowpal Wabbit's text, is not timed. A second table has our time and memory in larger catalogues.
"""

import random
import statistics
import time
import tracemalloc
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import expit

from benchmarks.timing import print_table
from lightning_bandits import PlugTS

ON_OFFER = 20
BATCH = 100
REQUESTS_A_TURN = 1000
WARM_TURNS = 3
TURNS = 15
CATALOGUES = [1000, 30_000, 1_000_000]
VOWPAL = "Vowpal Wabbit, `--cb_explore_adf`"


class Visit(NamedTuple):
    candidates: list[dict[str, Any]]
    lines: list[str]
    clicks: list[float]


Server = Callable[[list[Visit]], None]


def visits(items: int, turn: int) -> list[Visit]:
    """Return one turn's requests. The ranker's logits are off by a deviation of 0.3."""
    quality = np.random.default_rng(0).normal(-3, [[0.6], [0.3]], (2, items))
    scores = expit(quality[0])
    rates = expit(quality[0] + quality[1] + 3)
    draws = np.random.default_rng(1 + turn)
    made = []
    for _ in range(REQUESTS_A_TURN):
        offer = draws.choice(items, ON_OFFER, replace=False)
        candidates = [{"id": f"item{at}", "score": scores.item(at)} for at in offer]
        lines = [f"|a {one['id']} score:{one['score']:.5f}" for one in candidates]
        made.append(Visit(candidates, lines, ((draws.random() < rates[offer]) * 1.0).tolist()))
    return made


def one_by_one(agent: PlugTS) -> Server:
    def serve(turn: list[Visit]) -> None:
        for visit in turn:
            decision = agent.select(visit.candidates)
            agent.observe(decision.id, visit.clicks[decision.action])

    return serve


def in_batches(agent: PlugTS) -> Server:
    def serve(turn: list[Visit]) -> None:
        for start in range(0, len(turn), BATCH):
            batch = turn[start : start + BATCH]
            decisions = agent.select_batch([visit.candidates for visit in batch])
            pairs = zip(batch, decisions, strict=True)
            clicks = [visit.clicks[decision.action] for visit, decision in pairs]
            agent.observe_batch([decision.id for decision in decisions], clicks)

    return serve


def vowpal_wabbit() -> Server:
    from vowpalwabbit import Workspace

    learner = Workspace("--cb_explore_adf --quiet")
    draws = random.Random(0)

    def serve(turn: list[Visit]) -> None:
        for visit in turn:
            chances = learner.predict(visit.lines)
            (action,) = draws.choices(range(ON_OFFER), chances)
            labelled = visit.lines.copy()
            labelled[action] = f"0:{-visit.clicks[action]}:{chances[action]} {labelled[action]}"
            learner.learn(labelled)

    return serve


def microseconds(servers: dict[str, tuple[Server, int]]) -> dict[str, list[float]]:
    """Return each server's time for a request, in each turn. Each has its size of catalogue."""
    times: dict[str, list[float]] = {name: [] for name in servers}
    for turn in range(WARM_TURNS + TURNS):
        for name, (serve, items) in servers.items():
            requests = visits(items, turn)
            started = time.perf_counter()
            serve(requests)
            if turn >= WARM_TURNS:
                times[name].append(1e6 * (time.perf_counter() - started) / len(requests))
    return times


def print_beside_vowpal_wabbit() -> None:
    servers = {
        "`select` and `observe`": one_by_one(PlugTS(seed=0)),
        f"`select_batch` and `observe_batch`, {BATCH} at once": in_batches(PlugTS(seed=0)),
    }
    if find_spec("vowpalwabbit"):
        servers[VOWPAL] = vowpal_wabbit()
    times = microseconds({name: (serve, 1000) for name, serve in servers.items()})
    rows = []
    for name, own in times.items():
        ratio = f"{np.median(np.divide(own, times[VOWPAL])):.2f}" if VOWPAL in times else ""
        rows.append([name, f"{statistics.median(own):.0f}", ratio])
    print_table(["A decision and its reward", "µs", "Of Vowpal Wabbit's time"], rows)


def agent_that_knows(items: int) -> PlugTS:
    agent = PlugTS(seed=0)
    for start in range(0, items, 1000):
        agent.warm_start([{"id": f"item{at}", "score": 0.05} for at in range(start, start + 1000)])
    return agent


def kilobytes(serve: Server, items: int) -> float:
    """Return the most memory that is in use during a request, as a median over a turn's."""
    peaks = []
    for visit in visits(items, WARM_TURNS + TURNS):
        tracemalloc.start()
        serve([visit])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return statistics.median(peaks) / 1000


def print_catalogues() -> None:
    servers = {f"{items:,}": (one_by_one(agent_that_knows(items)), items) for items in CATALOGUES}
    times = microseconds(servers)
    rows = [
        [name, f"{statistics.median(times[name]):.0f}", f"{kilobytes(*server):.0f}"]
        for name, server in servers.items()
    ]
    print_table(["Known items", "A decision and its reward, µs", "Peak kB"], rows)


def main() -> None:
    torch.set_num_threads(1)
    print_beside_vowpal_wabbit()
    print_catalogues()


if __name__ == "__main__":
    main()
