"""Turning the feature columns of a streamed table into numbers and 0/1 levels."""

import re
from collections import Counter, defaultdict

import numpy as np
import pandas as pd

from lightning_bandits.errors import BanditError
from lightning_bandits.io.limits import MAX_FEATURES
from lightning_bandits.logs.checks import LARGEST_NUMBER
from lightning_bandits.logs.frames import CONTEXT
from lightning_bandits.tables import cells
from lightning_bandits.tables.columns import type_columns
from lightning_bandits.tables.format import TableFormat

_NUMBERS, _CATEGORIES, _EMPTY = "Numbers", "Categories", "Dropped as empty"
_COUNTED_LEVELS = 50_000


class Features:
    """Show every frame to `survey`, then `settle`, and only then `encode`."""

    def __init__(self, decimal: str, max_levels: int) -> None:
        self._decimal, self._max_levels = decimal, max_levels
        # Dates are dropped, so it does not matter whether their day comes first.
        self._format = TableFormat.read({"decimal": decimal, "day_first": True})
        self._kinds: dict[str, str] = {}
        self._counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._gaps: Counter[str] = Counter()
        self._numbers: list[str] = []
        self._levels: dict[str, pd.Index] = {}

    def survey(self, frame: pd.DataFrame) -> None:
        for name, column in frame.items():
            if self._kinds.get(name, _EMPTY) == _EMPTY:
                self._kinds[name] = self._kind(column)
            if self._kinds[name] == _CATEGORIES:
                text, counts = cells.read_text(column), self._counts[name]
                seen = text[text != ""].value_counts().to_dict()
                room = len(counts) < _COUNTED_LEVELS
                counts.update({level: count for level, count in seen.items() if room or level in counts})

    def _kind(self, column: pd.Series) -> str:
        if cells.is_missing(column).all():
            return _EMPTY
        if re.search(r"(^|[_.])id$", cells.name_key(column.name)):
            column = cells.read_text(column).astype("category")  # User 7 is not between users 6 and 8.
        elif not isinstance(column.dtype, pd.CategoricalDtype):
            # An infinite cell makes a bad line, which is reported later.
            column = column[~(abs(cells.read_numbers(column, self._decimal)) > LARGEST_NUMBER)]
        try:
            typed, _ = type_columns(column.to_frame(), self._format)
        except BanditError:
            return "Dropped as ids or free text"
        return {"f": _NUMBERS, "M": "Dropped as dates"}.get(typed.dtypes.iloc[0].kind, _CATEGORIES)

    def settle(self, subject: str, without: tuple[str, ...] = ()) -> list[str]:
        """Fix the encoding, and say how each column is read."""
        by_kind = defaultdict(list)
        for name, kind in self._kinds.items():
            if name not in without:
                by_kind[kind].append(name)
        notes = [
            f"{subject} features, {kind.lower()} ({len(names):,}): {cells.listed(names, 8)}."
            for kind, names in sorted(by_kind.items())
        ]
        self._numbers = by_kind[_NUMBERS]
        for name in by_kind[_CATEGORIES]:
            # "None" and "NA" may be real levels, so they stay; the marks that are nothing else go.
            counts = {level: count for level, count in self._counts[name].items() if not _is_gap(level)}
            levels = sorted(sorted(counts), key=counts.__getitem__, reverse=True)
            self._levels[name] = pd.Index(sorted(levels[: self._max_levels]), dtype="str")
            if len(levels) > self._max_levels:
                notes.append(f"{name!r} keeps its {self._max_levels:,} commonest levels; see --data.max_levels.")
        if (width := len(self.number_names) + len(self.flag_names)) > MAX_FEATURES:
            raise BanditError(
                f"{subject} features make {width:,} columns; the limit is {MAX_FEATURES:,}."
                " Lower --data.max_levels, or leave some out with --data.ignore."
            )
        return notes

    @property
    def number_names(self) -> list[str]:
        return [name.removeprefix(CONTEXT) for name in self._numbers]

    @property
    def flag_names(self) -> list[str]:
        levels = self._levels.items()
        return [f"{name.removeprefix(CONTEXT)}={level}" for name, values in levels for level in values]

    def encode(self, frame: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
        """The numbers, NaN where missing, and the 0/1 levels."""
        numbers = np.full((len(frame), len(self._numbers)), np.nan)
        for place, name in enumerate(self._numbers):
            if name in frame:
                numbers[:, place] = cells.read_numbers(frame[name], self._decimal)
            self._gaps[name] += int(np.isnan(numbers[:, place]).sum())
        flags = [np.empty((len(frame), 0), bool)]
        for name, levels in self._levels.items():
            codes = levels.get_indexer(cells.read_text(frame[name])) if name in frame else [-1] * len(frame)
            flags.append(np.equal.outer(codes, np.arange(len(levels))))
        return numbers, np.hstack(flags)

    def gap_notes(self) -> list[str]:
        gaps = [f"{count:,} in {name!r}" for name, count in self._gaps.most_common(8) if count]
        return [f"Cells with no number get their column's mean: {', '.join(gaps)}."] if gaps else []


def _is_gap(level: str) -> bool:
    return level.lower() in cells.MISSING and level.lower() not in ("none", "na")
