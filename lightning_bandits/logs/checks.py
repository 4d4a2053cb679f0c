"""What every reader demands of an event, and what becomes of a line that falls short."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_bandits.errors import BanditError
from lightning_bandits.io.limits import MAX_CANDIDATES
from lightning_bandits.logs.events import Batch

"""Of the context, and of an item, counting each level of a category."""
LARGEST_NUMBER = 1e30
"""Leaves room to subtract and standardise in float32."""
SMALLEST_PROPENSITY = 1e-30


class BadLine(Exception):
    """Carries the cause to the loop that knows the file and the line."""


@dataclass
class BadLines:
    """Refuses the first bad line, or skips and counts them all."""

    skip: bool
    line_word: str = "line"
    count: int = 0
    first: str = ""

    def report(self, path: Path, line: int, cause: object) -> None:
        message = f"{path}, {self.line_word} {line}: {cause}."
        if not self.skip:
            raise BanditError(f"{message} To skip such lines, pass --data.skip_bad_lines true.")
        self.count += 1
        self.first = self.first or message

    def notes(self) -> list[str]:
        return [f"Bad lines skipped: {self.count:,}. The first is {self.first}"] if self.count else []


class Faults:
    """The first thing that is wrong with each row of a batch."""

    def __init__(self) -> None:
        self.causes: dict[int, str] = {}

    def add(self, bad: np.ndarray, cause: str, cells: Any = None) -> None:
        """A row's cell, if `cells` are given, takes the place of `{}` in the cause."""
        for row in np.flatnonzero(bad).tolist():
            if row not in self.causes:
                self.causes[row] = cause if cells is None else cause.format(quoted(cells[row]))

    def parse_pools(
        self, pools: Sequence[Any], pool: np.ndarray, parse: Callable[[Any], dict[str, int]]
    ) -> list[dict[str, int]]:
        """Each pool's items and their positions. A bad pool is left empty, and spoils its rows."""
        positions = []
        for number, written in enumerate(pools):
            try:
                positions.append(parse(written))
            except BadLine as cause:
                positions.append({})
                self.add(pool == number, str(cause))
        return positions

    def remove(self, batch: Batch, path: Path, bad_lines: BadLines) -> Batch:
        """The batch without its faulty rows, which are reported."""
        for row, cause in sorted(self.causes.items()):
            bad_lines.report(path, batch.line[row], cause)
        columns = {name: rows for name, rows in vars(batch).items() if name != "pools" and self.causes}
        return replace(batch, **{name: np.delete(rows, [*self.causes], 0) for name, rows in columns.items()})


def quoted(text: object) -> str:
    return repr(str(text)[:60])


def read_number(text: str | float, what: str) -> float:
    try:
        if abs(number := float(text)) <= LARGEST_NUMBER:
            return number
    except ValueError:
        pass
    raise BadLine(f"{what} {quoted(text)} is not a finite number")


def check_candidate_count(count: int) -> None:
    if count > MAX_CANDIDATES:
        raise BadLine(f"it has more candidates than the limit of {MAX_CANDIDATES:,}")


def positions_in(pool: Sequence[str]) -> dict[str, int]:
    check_candidate_count(len(pool))
    positions = {item: position for position, item in enumerate(pool)}
    if not pool or "" in positions:
        raise BadLine("a candidate's id is missing")
    if len(positions) < len(pool):
        repeated = next(item for position, item in enumerate(pool) if positions[item] != position)
        raise BadLine(f"the candidate {quoted(repeated)} is listed twice")
    return positions


def is_uniform(propensity: np.ndarray, candidates: np.ndarray) -> np.ndarray:
    # Logs often round their propensities: 0.033 stands for 1/30.
    return abs(propensity * candidates - 1) <= 0.02
