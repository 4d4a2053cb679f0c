"""Deciding whether a column holds numbers, dates, categories or text, for tables and logs alike.

Only counts over the whole column decide, so neither the order of its rows nor its division into
pieces can change the outcome.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pandas.api.types import is_bool_dtype

from lightning_bandits.errors import BanditError
from lightning_bandits.tables import cells
from lightning_bandits.tables.source import AUTOMATIC, UNNAMED, TableFormat

NUMBERS = "Numbers"
DATES = "Dates"
CATEGORIES = "Categories"
TEXT = "Text"
VECTORS = "Vectors"
_NAMES = "Dropped as ids or names"

NOTATION = "notation"
"""The key in a typed frame's `attrs` for each column's kind, and how its cells are written.

The value is JSON text, because pandas copies `attrs` at every step and copies text quickly.
"""

Pieces = Iterable[pd.Series]
"""A column's consecutive runs of rows. It can be iterated over more than once."""

_FEW_VALUES = 20
"""So few distinct values make good categories, whatever they look like."""
_MANY_PHRASES = 100
"""More distinct phrases than this are read by their words, even if they repeat."""
_WORDS_IN_A_NAME = 3
_MAX_LEVELS = 500_000
_MAX_STRAY_SHARE = 0.05
_MAX_NUMBER = 1e100
"""This bound leaves room to square and sum the values."""
_PHRASE = r"\pL\pL.* .*\pL\pL.* .*\pL\pL|[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{5}"
"""Three words, or some letters of a script without spaces. Two words are more often a name."""
_LIST_OF_NUMBERS = r"\[[-+.,\deE\s]*\d[-+.,\deE\s]*\]"
_ID_NAME = re.compile(r"(?i:(^|[\s_.-])(id|key))$|[a-z]I[dD]$")


@dataclass
class ColumnType:
    """What a column was found to hold."""

    kind: str
    """`NUMBERS`, `DATES`, `CATEGORIES`, `TEXT`, or the reason why the column is dropped."""
    values: Any = None
    """The last piece as it was read. For a table, that is the whole column."""
    day_first: bool | None = None
    level_counts: Counter[str] = field(default_factory=Counter)


def type_columns(
    frame: pd.DataFrame, format: TableFormat = AUTOMATIC, few_rows: bool = False
) -> tuple[pd.DataFrame, list[str]]:
    """Return the usable columns as float64, UTC dates, categories, text or vectors, and notes.

    Args:
        frame: The columns, typed or as text. Those that this function has typed stay as they are.
        format: The decimal mark and the order of day and month, if they are known.
        few_rows: Whether there is a row for each arm, so that any phrases are text.
    """
    notation = json.loads(frame.attrs.get(NOTATION, "{}"))
    lengths = {name: _vector_length(column) for name, column in frame.items()}
    pieces = {name: [column] for name, column in frame.items() if not lengths[name]}
    marks = cells.decimal_marks(pieces, format.decimal)
    typed = {}
    kinds = {}
    notes: list[str] = []
    for name, column in frame.items():
        if lengths[name]:
            found = ColumnType(VECTORS)
        elif notation.get(str(name), {}).get("text") and cells.is_text(column):
            found = ColumnType(TEXT)
        else:
            is_id = _holds_repeated_ids(column, marks[name])
            found = infer_type([column], marks[name], format.day_first, notes, categorical=is_id)
        if few_rows and found.kind == CATEGORIES and _are_descriptions(found.level_counts):
            found = ColumnType(TEXT)
        kinds[name] = found.kind
        if found.kind == VECTORS:
            typed[name] = pd.Series(list(read_vectors(column, lengths[name])), column.index)
            notation[str(name)] = {"length": lengths[name]}
        elif found.kind == TEXT:
            typed[name] = cells.read_text(column)
            notation[str(name)] = {"text": True}
        elif found.kind == NUMBERS:
            check_finite(found.values, column)
            typed[name] = found.values
            notation.setdefault(str(name), {"decimal": marks[name]})
        elif found.kind == DATES:
            typed[name] = pd.to_datetime(pd.Series(found.values, column.index), unit="s", utc=True)
            notation.setdefault(str(name), {"day_first": found.day_first})
        elif found.kind == CATEGORIES:
            typed[name] = _as_categories(found.values, column, notes)

    summary = summarise_kinds(kinds)
    if any(marks[name] == "," for name, kind in kinds.items() if kind == NUMBERS):
        summary.append("Numbers have a decimal comma.")
    table = pd.DataFrame(typed, index=frame.index)
    table.attrs[NOTATION] = json.dumps(notation)
    return table, summary + notes


def infer_type(
    pieces: Pieces,
    decimal: str,
    day_first: bool | None,
    notes: list[str],
    categorical: bool = False,
) -> ColumnType:
    """Decide what a column holds.

    Args:
        pieces: The column.
        decimal: Its decimal mark.
        day_first: Whether its dates have the day first. With None, they must show that.
        notes: Gets a note if stray words among numbers or dates count as missing.
        categorical: Take even numbers and dates for categories.
    """
    if categorical or any(map(_holds_codes, pieces)):
        return _infer_categories(pieces)
    numbers = _try_kind(NUMBERS, pieces, partial(cells.read_numbers, decimal=decimal), notes)
    if numbers:
        return numbers
    if cells.mostly_dates(pieces):
        if day_first is None:
            day_first = cells.day_comes_first(pieces)
        dates = _try_kind(DATES, pieces, partial(cells.read_dates, day_first=day_first), notes)
        if dates:
            return ColumnType(DATES, dates.values, day_first)
    return _infer_categories(pieces)


def summarise_kinds(kinds: Mapping[Any, str]) -> list[str]:
    """Return a note for each kind that lists its columns."""
    notes = []
    for kind in sorted(set(kinds.values())):
        names = [name for name in kinds if kinds[name] == kind]
        notes.append(f"{kind} ({len(names):,}): {cells.listed(names, 8)}.")
    return notes


def merge_spellings(text: pd.Series, notes: list[str]) -> pd.Series:
    """Give each category its commonest spelling. A tie goes to the first in the alphabet."""
    counts = text.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    commonest: dict[str, str] = {}
    spelling = {}
    for name in counts.index:
        spelling[name] = commonest.setdefault(cells.spelling_key(name), name)
    changed = [name for name in spelling if spelling[name] != name]
    if not changed:
        return text
    before = cells.listed(changed, 5)
    after = cells.listed([spelling[name] for name in changed], 5)
    notes.append(f"In {text.name!r}, read {before} as {after}.")
    return text.map(spelling).astype(text.dtype)  # pandas 2 would give objects.


def check_finite(numbers: np.ndarray, column: pd.Series) -> None:
    """Refuse a column if any of the numbers that were read from it is infinite or too large."""
    too_large = np.abs(numbers) > _MAX_NUMBER
    if too_large.any():
        row = too_large.argmax()
        raise BanditError(
            f"Row {column.index[row]}, column {column.name!r}: {cells.quoted(column.iloc[row])} "
            "is infinite or too large. Give a finite number, or leave the cell empty."
        )


def read_vectors(column: pd.Series, length: int) -> np.ndarray:
    """Return lists of numbers as (rows, length), with NaN for a cell that is missing."""
    vectors = np.full((len(column), length), np.nan, np.float32)
    for row, (line, cell) in enumerate(column.items()):
        vector = _as_vector(cell)
        if vector is not None and vector.shape == (length,) and not np.isinf(vector).any():
            vectors[row] = vector
        elif np.size(cell) and not cells.is_missing(column.iloc[[row]].astype(cells.TEXT))[0]:
            raise BanditError(
                f"Row {line}, column {column.name!r}: {cells.quoted(cell)} is no list of "
                f"{length} finite numbers, as the others are."
            )
    return vectors


def _as_vector(cell: Any) -> np.ndarray | None:
    """Return a list of numbers, or one that pandas has written into a CSV file, as an array."""
    if isinstance(cell, str) and re.fullmatch(_LIST_OF_NUMBERS, cell.strip()):
        cell = cell.strip(" []").replace(",", " ").split()
    elif not isinstance(cell, np.ndarray | list | tuple):
        return None
    try:
        return np.asarray(cell, np.float32)
    except (TypeError, ValueError):
        return None


def _vector_length(column: pd.Series) -> int:
    """Return the length of the lists that nearly all of a column's cells hold, and else 0."""
    if not (cells.is_text(column) or isinstance(column.dtype, pd.ArrowDtype)):
        return 0
    present = column.dropna()
    if isinstance(column.dtype, pd.StringDtype):
        present = present[present != ""]
        if not present.str.contains("[", regex=False).any():
            return 0
    vectors = map(_as_vector, present)
    lengths = Counter(len(vector) for vector in vectors if vector is not None and vector.ndim == 1)
    if not lengths:
        return 0
    ((length, count),) = lengths.most_common(1)
    return length if length > 1 and count >= (1 - _MAX_STRAY_SHARE) * len(present) else 0


def _are_phrases(levels: Iterable[str]) -> bool:
    """Return whether over a quarter of the levels are phrases."""
    text = pd.Series(list(levels), dtype=cells.TEXT)
    return bool(pc.mean(pc.match_substring_regex(cells.as_arrow(text), _PHRASE)).as_py() > 0.25)


def _mean_words(levels: Collection[str]) -> float:
    return sum(len(level.split()) for level in levels) / len(levels)


def _are_descriptions(counts: Counter[str]) -> bool:
    """Return whether few levels repeat, while some of their words do."""
    words = Counter(word for level in counts for word in set(level.lower().split()))
    return 2 * len(counts) > counts.total() and max(words.values()) > 1


def _holds_codes(piece: pd.Series) -> bool:
    """Return whether a piece has declared categories, or codes such as 01234.

    Two digits with a leading zero do not count, since they are more often months or hours.
    """
    if not cells.is_text(piece):
        return isinstance(piece.dtype, pd.CategoricalDtype) or is_bool_dtype(piece)
    text = cells.as_arrow(piece)
    is_long = pc.greater(pc.binary_length(text), 2)
    padded = text.filter(pc.and_(pc.starts_with(text, "0"), is_long))
    return bool(pc.any(pc.ascii_is_decimal(padded)).as_py())


def _holds_repeated_ids(column: pd.Series, decimal: str) -> bool:
    """Return whether a column is named like `shop_id`, and has whole numbers that repeat.

    Shop 7 is not between shops 6 and 8, so those are categories.
    """
    if not cells.is_id_name(str(column.name)):
        return False
    numbers = cells.read_numbers(column, decimal)
    numbers = numbers[~np.isnan(numbers)]
    return _are_whole(numbers) and len(np.unique(numbers)) < len(numbers)


def _infer_categories(pieces: Pieces) -> ColumnType:
    """Count a column's levels, and drop it if too few of them repeat and it is no text."""
    counts = Counter[str]()
    for piece in pieces:
        text = cells.read_text(piece)
        counts.update(text.value_counts().to_dict())
        if len(counts) > _MAX_LEVELS:
            return ColumnType(TEXT if _are_phrases(counts) else _NAMES)
    present = [
        count for level, count in counts.items() if level.lower() not in cells.MISSING_CATEGORY
    ]
    mostly_distinct = len(present) > max(_FEW_VALUES, sum(present) / 2)
    all_distinct = len(present) == counts.total() and len(present) > _FEW_VALUES / 2
    if (mostly_distinct or all_distinct) and _are_phrases(counts):
        return ColumnType(TEXT)
    if mostly_distinct or all_distinct:
        return ColumnType(_NAMES)
    if len(present) > _MANY_PHRASES and _mean_words(counts) > _WORDS_IN_A_NAME:
        return ColumnType(TEXT)
    if not present:
        return ColumnType("Dropped as empty")
    return ColumnType(CATEGORIES, text, level_counts=counts)


@dataclass
class _StrayWords:
    """The cells of a column that are neither missing nor readable."""

    count: int = 0
    first_line: int | None = None
    examples: list[str] = field(default_factory=list)

    def add(self, strays: pd.Series) -> None:
        if len(strays):
            self.count += len(strays)
            self.first_line = self.first_line or strays.index[0]
            self.examples = sorted({*self.examples, *map(str, strays.iloc[:100])})[:5]


def _try_kind(
    kind: str, pieces: Pieces, read: Callable[[pd.Series], np.ndarray], notes: list[str]
) -> ColumnType | None:
    """Return the type if `read` reads the column but for a few stray words, and else None."""
    read_count = 0
    strays = _StrayWords()
    some_values: set[float] = set()
    may_be_ids = kind == NUMBERS
    ids = []
    for piece in pieces:
        values = read(piece)
        unread = np.isnan(values)
        distinct = pd.unique(values[~unread])
        read_count += len(values) - unread.sum()
        some_values.update(distinct[: _FEW_VALUES + 1])
        may_be_ids = may_be_ids and len(distinct) == len(values) and _are_whole(distinct)
        if may_be_ids:
            ids.append(distinct.astype(np.int64))
        if unread.any():
            strays.add(piece[unread & ~cells.is_missing(piece)])

    many_strays = strays.count > max(1, _MAX_STRAY_SHARE * read_count)
    if strays.count >= read_count or (many_strays and len(some_values) <= _FEW_VALUES):
        return None
    if strays.count:
        notes.append(
            f"{piece.name!r} holds {kind.lower()}, so {strays.count:,} other cell(s) count as "
            f"missing: {cells.listed(strays.examples)}, from line {strays.first_line}."
        )
    if may_be_ids and _are_ids(np.concatenate(ids), str(piece.name)):
        return ColumnType("Dropped as ids")
    return ColumnType(kind, values)


def _are_whole(numbers: np.ndarray) -> bool:
    """Return whether all the numbers are whole and fit in an int64."""
    return bool((np.round(numbers.clip(-1e18, 1e18)) == numbers).all())


def _are_ids(numbers: np.ndarray, name: str) -> bool:
    """Return whether whole numbers all differ, and are unnamed, named as ids or evenly spaced."""
    steps = np.diff(np.sort(numbers))
    if not steps.all():
        return False
    if name.startswith(UNNAMED):
        return True
    if len(numbers) <= _FEW_VALUES:
        return False
    if _ID_NAME.search(name):
        return True
    common_step = float(np.gcd.reduce(steps))
    return bool(steps.sum() < 2 * len(numbers) * common_step)


def _as_categories(text: pd.Series, column: pd.Series, notes: list[str]) -> pd.Series:
    """Return `text` as categories. They keep their order if `column` declares one."""
    text = text.mask(text.str.lower().isin(cells.MISSING_CATEGORY))
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = cells.read_text(column.cat.categories.to_series()).unique()
        return text.astype(pd.CategoricalDtype(levels))
    return merge_spellings(text, notes).astype("category")
