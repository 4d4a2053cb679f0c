"""A table or a JSON Lines file as frames of bounded size, indexed by line number."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from lightning_bandits.errors import BanditError
from lightning_bandits.io.limits import MAX_FEATURES
from lightning_bandits.logs.checks import BadLine, BadLines
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.tables.reader import read_chunks
from lightning_bandits.tables.source import read_blocks

DECISION_LOG_FORMAT = 1
CONTEXT = "context."
"""The fields of an object called `context` are features under their own names."""

_DECISION_KEYS = ("time", "candidates", "item", "propensity", "reward", "context")
_MOST_ROWS = 20_000


def table_frames(path: Path, format: LogFormat, bad_lines: BadLines, notes: list[str]) -> Iterator[pd.DataFrame]:
    def on_ragged(line: int) -> None:
        bad_lines.report(path, line, "it has more or fewer cells than the table has columns")

    for chunk in read_chunks(path, format, on_ragged=on_ragged, notes=notes):
        for start in range(0, len(chunk), _MOST_ROWS):
            yield chunk.iloc[start : start + _MOST_ROWS]


def json_frames(path: Path, format: LogFormat, bad_lines: BadLines, notes: list[str]) -> Iterator[pd.DataFrame]:
    for block in read_blocks(path, format.encoding, notes=notes):
        records = {}
        for line, text in enumerate(block.data.splitlines(), block.first_line):
            try:
                if text.strip():
                    records[line] = _decision_fields(_json_object(text.decode()), f"{path}, line {line}")
            except BadLine as cause:
                bad_lines.report(path, line, cause)
        if records:
            yield _from_records(records, str(path))


def _json_object(text: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
        if "\\u" in text:
            json.dumps(record, ensure_ascii=False).encode()  # Half of a surrogate pair is not text.
    except (ValueError, RecursionError) as error:
        raise BadLine(f"it is not valid JSON ({getattr(error, 'msg', type(error).__name__)})") from error
    if not isinstance(record, dict):
        raise BadLine("it is not a JSON object")
    return record


def _decision_fields(record: dict[str, Any], place: str) -> dict[str, Any]:
    """An agent's decision log may gain keys, so only those known here are kept. Other records stay whole."""
    version = re.fullmatch(r"(\d{1,9})(\.0)?", str(record.get("format")))
    if not version or "id" not in record or record.keys().isdisjoint(("candidates", "reward")):
        return record
    if int(version[1]) > DECISION_LOG_FORMAT:
        raise BanditError(
            f"{place}: this decision log has format {version[1]}, from a newer lightning-bandits. Upgrade to read it."
        )
    if "reward" not in record:
        return record
    return {key: record[key] for key in _DECISION_KEYS if key in record}


def _from_records(records: dict[int, dict[Any, Any]], subject: str) -> pd.DataFrame:
    if len(set().union(*records.values())) > MAX_FEATURES:
        raise BanditError(f"{subject} has more fields than the limit of {MAX_FEATURES:,}.")
    return pd.DataFrame(list(records.values()), index=list(records), dtype=object)


def flattened(frame: pd.DataFrame, depth: int = 3) -> pd.DataFrame:
    """Spread objects and lists into columns called `column.key` and `column.0`; other objects become text."""
    columns = {}
    for name, column in frame.items():
        if column.dtype != object:
            columns[name] = column
        elif depth and any(isinstance(cell, dict | list | np.ndarray) for cell in column):
            fields = {line: _fields(str(name), cell) for line, cell in column.items()}
            columns.update(flattened(_from_records(fields, f"The column {name!r}"), depth - 1).items())
        else:
            columns[name] = column.astype("str")
    return pd.DataFrame(columns, index=frame.index)


def _fields(name: str, cell: Any) -> dict[str, Any]:
    if isinstance(cell, dict):
        return {f"{name}.{key}": value for key, value in cell.items()}
    if isinstance(cell, list | np.ndarray):
        return {f"{name}.{place}": value for place, value in enumerate(cell)}
    return {} if pd.isna(cell) else {name: cell}
