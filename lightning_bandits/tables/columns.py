"""Deciding from its cells what kind of thing each column holds."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pandas.api.types import is_bool_dtype, is_datetime64_any_dtype, is_numeric_dtype

from lightning_bandits.errors import BanditError
from lightning_bandits.tables import cells
from lightning_bandits.tables.format import AUTOMATIC, TableFormat
from lightning_bandits.tables.layout import UNNAMED

_FEW = 20
"""So few distinct values make good categories, whatever they look like."""
_STRAY_SHARE = 0.05
_GROUPED = r"\d,\d|\d\.\d{3}\.\d"


def type_columns(frame: pd.DataFrame, format: TableFormat = AUTOMATIC) -> tuple[pd.DataFrame, list[str]]:
    """The usable columns as float64, UTC dates or categories, and notes on how each was read."""
    columns = [column for _, column in frame.items()]
    decimal = format.decimal or table_decimal(columns)
    typed, notes = {}, ["Numbers have a decimal comma."] if decimal == "," else []
    kinds = defaultdict(list)
    for column in columns:
        kind, values = _read_column(column, decimal, format.day_first, notes)
        kinds[kind].append(column.name)
        if values is not None:
            typed[column.name] = values
    if not typed:
        reasons = " ".join(f"{kind}: {cells.listed(names)}." for kind, names in kinds.items())
        raise BanditError(f"The table has no column to learn from. {reasons}".strip())
    summary = [f"{kind} ({len(names):,}): {cells.listed(names, 8)}." for kind, names in sorted(kinds.items())]
    return pd.DataFrame(typed, index=frame.index), summary + notes


def table_decimal(columns: list[pd.Series]) -> str:
    """The table's decimal mark, so that a column of 1,234 is read as its neighbours show."""
    text = [column for column in columns if column.dtype in ("str", object)]
    if all(cells.plain_numbers(column) is not None or not _has(column, _GROUPED) for column in text):
        return "."
    return cells.decimal_mark(column for column in text if _has(column, r"\d[.,]\d"))


def merge_spellings(text: pd.Series, notes: list[str]) -> pd.Series:
    """Give each category its commonest spelling."""
    usual: dict[str, str] = {}
    spelling = {name: usual.setdefault(cells.spelling_key(name), name) for name in text.value_counts().index}
    if not (changed := [name for name in spelling if spelling[name] != name]):
        return text
    notes.append(f"In {text.name!r}, read {cells.listed(changed, 5)} as {cells.listed(map(spelling.get, changed), 5)}.")
    return text.map(spelling)


def check_finite(numbers: np.ndarray, column: pd.Series) -> None:
    # The bound leaves room to square and sum the values.
    if (beyond := np.abs(numbers) > 1e100).any():
        place = beyond.argmax()
        raise BanditError(
            f"Row {column.index[place]}, column {column.name!r}: {cells.listed([column.iloc[place]])} is "
            "infinite or too large. Give a finite number, or leave the cell empty."
        )


def _has(column: pd.Series, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells.as_arrow(column).unique(), pattern)).as_py())


def _read_column(
    column: pd.Series, decimal: str, day_first: bool | None, notes: list[str]
) -> tuple[str, pd.Series | np.ndarray | None]:
    if isinstance(column.dtype, pd.CategoricalDtype) or is_bool_dtype(column):
        return _as_categories(column, notes)
    if not is_datetime64_any_dtype(column) and not _has_leading_zeros(column):
        numbers = cells.read_numbers(column, decimal)
        if _fits(numbers, column, "numbers", notes):
            check_finite(numbers, column)
            return ("Dropped as ids", None) if _counts_rows(numbers, column) else ("Numbers", numbers)
    if is_datetime64_any_dtype(column) or _mostly_dates(column):
        seconds = cells.read_dates(column, day_first)
        if _fits(seconds, column, "dates", notes):
            return "Dates", pd.to_datetime(pd.Series(seconds, column.index), unit="s", utc=True)
    return _as_categories(column, notes)


def _mostly_dates(column: pd.Series) -> bool:
    present = column[~cells.is_missing(column)].astype("str")
    return bool(present.str.contains(cells.DATE).sum() > len(present) / 2)


def _has_leading_zeros(column: pd.Series) -> bool:
    """Whether these are codes, such as 01234, and not amounts. Two digits are more often months or hours."""
    return not is_numeric_dtype(column) and _has(column.iloc[:1000], r"^0\d{2,}$")


def _fits(values: np.ndarray, column: pd.Series, kind: str, notes: list[str]) -> bool:
    """Whether the column is of this kind, but for a few stray words, which are reported."""
    unread = np.isnan(values)
    if not unread.any() or unread.all():
        return not unread.any()
    strays, read = column[unread & ~cells.is_missing(column)], values[~unread]
    few_strays = len(strays) <= max(1, _STRAY_SHARE * len(read))
    if len(strays) >= len(read) or not (few_strays or len(np.unique(read)) > _FEW):
        return False
    if len(strays):
        notes.append(
            f"{column.name!r} holds {kind}, so {len(strays):,} other cell(s) count as missing: "
            f"{cells.listed(strays.astype('str').unique(), 5)}, from line {strays.index[0]}."
        )
    return True


def _counts_rows(numbers: np.ndarray, column: pd.Series) -> bool:
    """Whether these are row numbers or keys: whole, all different, and unnamed, in order or without gaps."""
    unnamed = str(column.name).startswith(UNNAMED)
    if (len(numbers) <= _FEW and not unnamed) or len(pd.unique(numbers)) < len(numbers) or (numbers % 1).any():
        return False
    return unnamed or bool((np.diff(numbers) > 0).all() or np.ptp(numbers) < 2 * len(numbers))


def _as_categories(column: pd.Series, notes: list[str]) -> tuple[str, pd.Series | None]:
    text = cells.read_text(column)
    # Among words, "none" is more often an answer than the lack of one.
    text = text.mask(cells.is_missing(text) & (text.str.lower() != "none"))
    if not text.count():
        return "Dropped as empty", None
    if text.nunique() > max(_FEW, text.count() / 2) or text.nunique() == len(text) > _FEW / 2:
        return "Dropped as ids or free text", None
    if isinstance(column.dtype, pd.CategoricalDtype):
        declared = cells.read_text(column.cat.categories.to_series()).unique()
        return "Categories", text.astype(pd.CategoricalDtype(declared))
    return "Categories", merge_spellings(text, notes).astype("category")
