"""What `select` costs beside the bare forward pass, and whether memory stays flat when no reward comes."""

import gc
import logging
import statistics
import time
from collections.abc import Callable
from functools import partial

import psutil
import torch
from torch import Tensor, nn

from lightning_bandits import PlugTS, PlugTSG, PlugTSP

CANDIDATES, USERS, ITEMS, EMBEDDING, NUMBERS = 500, 10_000, 5_000, 64, 16


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.user, self.item = nn.Embedding(USERS, EMBEDDING), nn.Embedding(ITEMS, EMBEDDING)
        self.tower = nn.Sequential(
            nn.Linear(2 * EMBEDDING + NUMBERS, 256),
            nn.ReLU(),
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Linear(128, 1),
        )

    def forward(self, rows: dict[str, Tensor]) -> Tensor:
        return self.tower(torch.cat([self.user(rows["user"]), self.item(rows["item"]), rows["numbers"]], 1))


def request(count: int) -> dict[str, Tensor]:
    user, item = torch.randint(USERS, (1,)).repeat(count), torch.randperm(ITEMS)[:count]
    return {"user": user, "item": item, "numbers": torch.randn(count, NUMBERS)}


def seconds(calls: dict[str, Callable[[], object]], turns: int = 60, repeats: int = 5) -> dict[str, float]:
    """Each call's best median. They take turns, so that a busy moment slows all of them alike."""
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(turns):
        for name, call in calls.items():
            times = []
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            best[name] = min(best[name], statistics.median(times))
    return best


def print_costs(model: ClickModel) -> None:
    candidates = request(CANDIDATES)
    agents = {
        "PlugTS-P": PlugTSP(model, propensities=False),
        "PlugTS, full Z": PlugTS(model, precision="full", propensities=False),
        "NeuralTS, diagonal Z": PlugTSG(model, layers="all", precision="diagonal", propensities=False),
        "PlugTS-P with propensities": PlugTSP(model),
        "PlugTS, full Z, with propensities": PlugTS(model, precision="full"),
    }
    calls: dict[str, Callable[[], object]] = {"Bare forward pass": torch.no_grad()(partial(model, candidates))}
    for name, agent in agents.items():
        agent.warm_start(request(2000))
        calls[name] = partial(agent.select, candidates)
    times = seconds(calls)
    print(f"| `select` on {CANDIDATES} candidates | ms | × forward pass |\n|---|---|---|")
    for name, value in times.items():
        print(f"| {name} | {1000 * value:.2f} | {value / times['Bare forward pass']:.2f} |")
    agent = agents["PlugTS, full Z"]
    ids = [agent.select(request(5)).id for _ in range(640)]
    start = time.perf_counter()
    for id in ids:
        agent.observe(id, id % 20 == 0)
    print(f"\n`observe`, refits included: {1000 * (time.perf_counter() - start) / len(ids):.2f} ms a reward.")


def print_memory(model: ClickModel) -> None:
    agent, batch = PlugTS(model, propensities=False), [request(10) for _ in range(100)]
    print("\n| Decisions without a reward | Pending | Resident MB |\n|---|---|---|")
    for decisions in range(len(batch), 100_001, len(batch)):
        agent.select_batch(batch)
        if decisions % 20_000 == 0:
            gc.collect()
            print(f"| {decisions:,} | {agent.pending:,} | {psutil.Process().memory_info().rss / 1e6:.1f} |")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.getLogger("lightning_bandits.serving").setLevel(logging.ERROR)  # expiry is intended here
    model = ClickModel().eval()
    print_costs(model)
    print_memory(model)


if __name__ == "__main__":
    main()
