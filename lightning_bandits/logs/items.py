"""The items of a user's log: their ids, lists of them, and their features."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_bandits.errors import BanditError
from lightning_bandits.logs.checks import LARGEST_NUMBER
from lightning_bandits.logs.features import Features
from lightning_bandits.logs.frames import flattened
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.logs.roles import usual_columns
from lightning_bandits.tables import cells
from lightning_bandits.tables.columns import table_decimal
from lightning_bandits.tables.format import TableFormat
from lightning_bandits.tables.reader import read_table

_FEWEST_REPEATS = 20


def read_pools(column: pd.Series, shown: pd.Series) -> tuple[list[list[str]], np.ndarray]:
    """The distinct lists of candidates in a column, and which of them each row has."""
    if column.dtype != object:
        column = column.astype("str").fillna("")
    known: dict[Any, int] = {}
    keys = (_pool_key(cell, item) for cell, item in zip(column.tolist(), shown.tolist(), strict=True))
    pool = np.array([known.setdefault(key, len(known)) for key in keys])
    pools = [_split(key) if isinstance(key, str) else key for key in known]
    written = list({item for members in pools for item in members})
    ids = dict(zip(written, cells.read_text(pd.Series(written, dtype="str")).tolist(), strict=True))
    return [[ids[item] for item in members] for members in pools], pool


def _pool_key(cell: Any, shown: str) -> str | tuple[str, ...]:
    if isinstance(cell, list | np.ndarray):
        return tuple("" if item is None else str(item) for item in cell)
    # A lone candidate's id may hold what looks like a separator.
    return (shown,) if cell == shown else "" if pd.isna(cell) else str(cell)


def _split(text: str) -> list[str]:
    """Ids between bars, semicolons, commas or spaces, or a list as JSON, Python or NumPy prints it."""
    if (text := text.strip()).startswith(("[", "(", "{")):
        with suppress(ValueError, RecursionError):
            return [str(item).encode().decode() for item in json.loads(text)]
        if quoted := re.findall(r"'([^']*)'|\"([^\"]*)\"", text):
            return [single or double for single, double in quoted]
        text = text[1:-1]
    separator = next((mark for mark in "|;," if mark in text), None)
    return [item for item in text.split(separator) if item.strip()]


class ItemColumns:
    """Collects the items that a log shows, and the columns that never vary for any one of them.

    Such a column, a price for example, would give away the logged choice if it were in the context.
    """

    def __init__(self, stated: list[str], suspects: list[str]) -> None:
        self._stated, self._suspects = list(dict.fromkeys(stated)), suspects
        self._first = pd.DataFrame(columns=[*self._stated, *suspects], dtype="str")
        self._events = 0

    def survey(self, frame: pd.DataFrame, item: pd.Series) -> None:
        self._events += len(frame)
        rows = frame.reindex(columns=self._first.columns).astype("str").set_axis(item)
        groups = pd.concat([self._first, rows.mask(rows == "")]).groupby(level=0)
        self._suspects = [name for name in self._suspects if groups[name].nunique().max() <= 1]
        self._first = groups.first()[[*self._stated, *self._suspects]]

    def table(self) -> pd.DataFrame:
        """A row for each item, indexed by id."""
        first = self._first.drop("", errors="ignore")
        evident = self._events - len(first) >= max(_FEWEST_REPEATS, len(first))
        varied = [name for name in self._suspects if first[name].nunique() > 1]
        return first[self._stated + [name for name in varied if evident and first[name].count() > len(first) / 2]]


def read_item_table(path: Path, item_column: str, format: LogFormat) -> pd.DataFrame:
    """A row for each item, indexed by id."""
    table = flattened(read_table(path, TableFormat(encoding=format.encoding, decimal=format.decimal)))
    names = list(table.columns)
    usual = [
        cells.match_column(names, item_column),
        *usual_columns(names, "item"),
        cells.match_column(names, "id"),
    ]
    if (key := next(filter(None, usual), None)) is None:
        raise BanditError(f"{path} needs a column {item_column!r} with the ids. It has {cells.listed(names)}.")
    ids = cells.read_text(table.pop(key))
    if len(faulty := ids[ids.duplicated() | (ids == "")]):
        raise BanditError(f"{path}, line {faulty.index[0]}: the id {faulty.iloc[0]!r} is empty or repeated.")
    ignored = set(map(cells.name_key, format.ignore))
    return table[[name for name in table if cells.name_key(name) not in ignored]].set_axis(ids)


def encode_items(table: pd.DataFrame, format: LogFormat, notes: list[str]) -> tuple[list[str], np.ndarray]:
    """The names of the items' features, and a row of them for each row of `table`."""
    features = Features(format.decimal or table_decimal([table[name] for name in table]), format.max_levels)
    # Twice over, or with few items a category or a rising price would be taken for an id.
    features.survey(pd.concat([table, table], ignore_index=True).drop(columns=table.filter(regex="^Unnamed: ")))
    notes += features.settle("Item")
    numbers, flags = features.encode(table.reset_index(drop=True))
    notes += features.gap_notes()
    if (beyond := (abs(numbers) > LARGEST_NUMBER).any(axis=1)).any():
        raise BanditError(f"A feature of the item {table.index[beyond.argmax()]!r} is infinite or too large.")
    return features.number_names + features.flag_names, np.hstack([numbers, flags])
