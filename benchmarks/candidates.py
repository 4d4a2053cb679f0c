"""Replay from the file, parsing included, of logs whose candidates change with each event."""

import json
import os
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np

from lightning_bandits.cli import main as command

EVENTS, CANDIDATES, ITEMS = 400_000, 20, 2000
FLAGS = "train --config replay/plugts.yaml --wandb.mode disabled --trainer.enable_progress_bar false"
FORMATS = {"CSV": "log.csv", "Decision log": "log.jsonl", "R6B": "log.r6b", "cb_adf": "log.vw"}


def write_logs(folder: Path, events: int) -> None:
    """The same events in each format."""
    random = np.random.default_rng(0)
    folder.mkdir()
    table, decisions, yahoo, vowpal = files = [(folder / name).open("w") for name in FORMATS.values()]
    print("item,click,propensity,candidates,a,b,c,d", file=table)
    for number in range(events):
        ids = [f"id-{item}" for item in random.choice(ITEMS, CANDIDATES, replace=False).tolist()]
        shown, click, chance = random.integers(CANDIDATES), int(random.random() < 0.1), 1 / CANDIDATES
        user = dict(zip("abcd", random.normal(size=4).round(3).tolist(), strict=True))
        print(ids[shown], click, chance, "|".join(ids), *user.values(), sep=",", file=table)
        decision = {"format": 1, "id": number, "time": number, "candidates": ids, "item": ids[shown]}
        print(json.dumps(decision | {"propensity": chance, "reward": click, "context": user}), file=decisions)
        print(number, ids[shown], click, f"|user 1 {2 + number % 50} |" + " |".join(ids), file=yahoo)
        lines = [f"0:{-click}:{chance} " * (item == ids[shown]) + f"|item id:{item[3:]}" for item in ids]
        print(
            "shared |user " + " ".join(f"{name}:{value}" for name, value in user.items()),
            *lines,
            "",
            sep="\n",
            file=vowpal,
        )
    for file in files:
        file.close()


def replay(path: Path, partition: int) -> float:
    shutil.rmtree(Path(os.environ["LIGHTNING_BANDITS_CACHE"], "logs"), ignore_errors=True)
    started = time.process_time()
    command([*FLAGS.split(), "--data.partition", str(partition), "--data.path", str(path)])
    return time.process_time() - started


def speeds(folder: str) -> dict[str, float]:
    replay(Path(folder, "short", "log.csv"), 17_000)  # Imports and compiling are not timed.
    return {name: EVENTS / replay(Path(folder, "long", file), 80_000) for name, file in FORMATS.items()}


def main() -> None:
    from benchmarks.timing import print_table
    from benchmarks.trees import speed_rows

    with tempfile.TemporaryDirectory() as folder:
        write_logs(Path(folder, "short"), 34_000)
        write_logs(Path(folder, "long"), EVENTS)
        rows = speed_rows(speeds, folder, turns=1)
    title = f"{EVENTS:,} events, each with {CANDIDATES} of {ITEMS:,} items"
    print_table([title, "First release, events/CPU second", "Now", "Times faster"], rows)


if __name__ == "__main__":
    main()
