"""plugts.yaml on Statlog: through Lightning with W&B offline, as the bare engine, and in plain PyTorch."""

import time
from statistics import mean, median

import torch

from benchmarks.plain import play_table
from benchmarks.timing import print_table, seconds, settings_for, table_for, train
from lightning_bandits.assembly import build_agent, build_network
from lightning_bandits.core.history import History
from lightning_bandits.datamodules import TableDataModule

ROUNDS, SEEDS = 10_000, 8


def play_bare(data: TableDataModule) -> None:
    recipe, seeds = settings_for(""), range(SEEDS)
    environment = data.environment(seeds, torch.device("cpu"), torch.float32)
    agent = build_agent(recipe, build_network(recipe, environment.problem, seeds), seeds, History(expected=ROUNDS))
    for t in range(ROUNDS):
        rounds = environment.offer(t, t + 1)
        action = agent.select(rounds).action
        agent.observe(rounds, action, environment.respond(t, t + 1, action))


def main() -> None:
    data = table_for("--data.name statlog")
    train("--rounds 10 --data.name iris")  # imports W&B and matplotlib
    plain, regrets, bare, eight, one = [], [], [], [], []
    for seed in range(SEEDS):
        started = time.perf_counter()
        regrets.append(play_table(data.features, data.labels, settings_for(""), ROUNDS, seed))
        plain.append(time.perf_counter() - started)
        if seed % 3 == 0:
            one.append(train("--seeds 1", data))
            eight.append(train(f"--seeds {SEEDS}", data))
            bare.append(seconds(lambda: play_bare(data)))

    def row(name: str, took: float, seeds: int, regret: float | None = None) -> list[str]:
        return [name, f"{took:.1f}", f"{seeds * mean(plain) / took:.1f}", "" if regret is None else f"{regret:.0f}"]

    playing = median(run["seconds"] for run in eight)
    whole, whole_one = (median(run["whole_seconds"] for run in runs) for runs in (eight, one))
    print_table(
        [f"Statlog, {ROUNDS:,} rounds", "Seconds", "Times faster than plain", "Mean regret"],
        [
            row("Plain PyTorch, 8 seeds one by one", sum(plain), SEEDS, mean(regrets)),
            row("8 seeds, the whole run", whole, SEEDS, eight[0]["total_regret"]["mean"]),
            row("8 seeds, `Trainer.fit` alone", playing, SEEDS),
            row("8 seeds, the bare engine", median(bare), SEEDS),
            row("1 seed, the whole run", whole_one, 1),
            row("1 seed, `Trainer.fit` alone", median(run["seconds"] for run in one), 1),
        ],
    )
    print(f"Lightning, metrics and logging add {playing / median(bare) - 1:.0%} to the bare engine.")


if __name__ == "__main__":
    main()
