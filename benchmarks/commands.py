"""Whole commands: --help, and two CPU ranks against one single-threaded process."""

import json
import os
import tempfile
from pathlib import Path

from benchmarks.timing import DATA_FLAGS, command, in_turns, print_table, seconds

LONG_RUN = "train --data.name statlog --rounds 10000 --seeds 64 --threads 1 --wandb.mode disabled"


def time_ranks(ranks: int) -> tuple[float, float]:
    """Seconds in `Trainer.fit`, and for the whole command."""
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--trainer.accelerator", "cpu", "--trainer.devices", str(ranks), "--output_dir", folder]
        whole = seconds(lambda: command(*LONG_RUN.split(), *DATA_FLAGS, *flags))
        return json.loads(Path(folder, "summary.json").read_bytes())["seconds"], whole


def main() -> None:
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    print(f"`lightning-bandits --help` takes {in_turns(lambda: command('--help'))[0]:.2f} s.\n")
    rows = zip(["`Trainer.fit`", "The whole command"], time_ranks(1), time_ranks(2), strict=True)
    print_table(
        ["Statlog, 64 seeds, 10,000 rounds", "One process, s", "Two ranks, s", "Times faster"],
        [[name, f"{one:.1f}", f"{two:.1f}", f"{one / two:.2f}"] for name, one, two in rows],
    )


if __name__ == "__main__":
    main()
