"""PlugTS replay with its refits: against plain PyTorch, and at 1 and 10 million events."""

import os
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

from benchmarks.plain_replay import PlainReplay
from benchmarks.timing import in_new_process, print_table, settings_for, train
from lightning_bandits.datamodules import ReplayDataModule
from lightning_bandits.experiments.data import load_data
from lightning_bandits.logs.open import open_log
from lightning_bandits.logs.synthetic import write_synthetic_log
from lightning_bandits.logs.truth import truth_path

FLAGS = "--config replay/plugts.yaml --wandb.mode disabled --data.path"


def prepare_log(path: Path, events: int) -> None:
    write_synthetic_log(path, events)
    truth_path(path).unlink()  # a real log has no true rates to work out
    open_log(path)


def play_plain(path: Path) -> tuple[float, float]:
    settings = settings_for(f"{FLAGS} {path}")
    data = load_data(settings)
    assert isinstance(data, ReplayDataModule)
    started = time.perf_counter()
    environment = data.environment([0], torch.device("cpu"), torch.float32)
    replay, length = PlainReplay(environment, settings), len(data.log) - data.initial
    clicks = sum(replay.play(start, min(start + data.delay, length)) for start in range(0, length, data.delay))
    return length / (time.perf_counter() - started), clicks


def play(path: Path) -> tuple[float, float]:
    summary = train(f"{FLAGS} {path}")
    return summary["rounds"] / summary["seconds"], summary["total_reward"]["mean"]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LIGHTNING_BANDITS_CACHE"] = folder
        short, long = Path(folder, "short.gz"), Path(folder, "long.gz")
        for path, events in ((short, 10**6), (long, 10**7)):
            in_new_process(prepare_log, path, events)
        turns = [[in_new_process(work, short) for work in (play_plain, play)] for _ in range(2)]
        runs = {"Plain PyTorch, 1 million events": [turn[0] for turn in turns]}
        runs["Ours, 1 million events"] = [turn[1] for turn in turns]
        runs["Ours, 10 million events"] = [in_new_process(play, long)]
    speeds = {name: median(speed for (speed, _), _ in results) for name, results in runs.items()}
    plain = next(iter(speeds.values()))
    print_table(
        ["One seed", "Events/s", "Times faster", "Clicks", "Peak MB"],
        [
            [name, f"{round(speeds[name], -3):,.0f}", f"{speeds[name] / plain:.1f}", f"{clicks:,.0f}", f"{peak:,.0f}"]
            for name, [((_, clicks), peak), *_] in runs.items()
        ],
    )


if __name__ == "__main__":
    main()
