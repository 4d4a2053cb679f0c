"""All of `table5.yaml`, with its tuning, on one core and on two."""

import os
import tempfile
from functools import partial
from pathlib import Path

import pandas as pd

from benchmarks.timing import DATA_FLAGS, command, print_table, seconds

COMPARE = ["compare", "--config", "table5.yaml", *DATA_FLAGS]
SHORT = ["--rounds", "20", "--tuning.rounds", "20", "--wandb.mode", "disabled"]


def compare_on(cores: list[int], *flags: str) -> tuple[float, pd.DataFrame]:
    """Return the command's seconds and its table, when it may use only these cores."""
    os.sched_setaffinity(0, cores)
    with tempfile.TemporaryDirectory() as folder:
        took = seconds(partial(command, *COMPARE, *flags, "--output_dir", folder))
        return took, pd.read_csv(Path(folder) / "table.csv").drop(columns="seconds")


def main() -> None:
    cores = sorted(os.sched_getaffinity(0))
    compare_on(cores[:2], *SHORT)  # This compiles the kernels.
    on_two, table_of_two = compare_on(cores[:2])
    on_one, table_of_one = compare_on(cores[:1])
    print_table(
        ["`table5.yaml`", "Seconds", "Of one core's time"],
        [
            ["One core", f"{on_one:.0f}", 1],
            ["Two cores", f"{on_two:.0f}", f"{on_two / on_one:.2f}"],
        ],
    )
    print(table_of_two.to_string())
    print(f"The two tables are equal: {table_of_one.equals(table_of_two)}")


if __name__ == "__main__":
    main()
