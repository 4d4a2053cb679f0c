"""The one input path for tables: delimited text, its gzip, Parquet and .xlsx, recognised from content."""

from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lightning_bandits import limits
from lightning_bandits.errors import BanditError
from lightning_bandits.tables import delimited, workbook
from lightning_bandits.tables.format import AUTOMATIC, TableFormat
from lightning_bandits.tables.layout import SAMPLE_ROWS, UNNAMED, Row, check_width, find_layout, unique_names
from lightning_bandits.tables.source import check_expansion, open_bytes, read_bytes

__all__ = ["TableFormat", "check_size", "read_chunks", "read_table"]

CHUNK_CELLS = 2**21
_PARQUET, _ZIP = b"PAR1", b"PK\x03\x04"
_UNREAD = {
    b"\xd0\xcf\x11\xe0": "an old .xls workbook, or one with a password",
    b"\xfd7zXZ": "an xz archive",
    b"BZh91AY": "a bzip2 archive",
    b"\x28\xb5\x2f\xfd": "a zstd archive",
    b"\x1f\x8b": "a gzip inside a gzip",
    b"%PDF": "a PDF",
    b"ARROW1": "a Feather file",
    b"\x93NUMPY": "a NumPy array",
    b"SQLite format": "an SQLite database",
    _PARQUET: "a gzipped Parquet file",
    _ZIP: "a gzipped workbook",
}


def read_chunks(
    path: Path,
    format: TableFormat = AUTOMATIC,
    *,
    on_ragged: Callable[[int], object] | None = None,
    notes: list[str] | None = None,
) -> Iterator[pd.DataFrame]:
    """The table in pieces of bounded size, indexed by line number (in Parquet, by row number from 1).

    Parquet keeps its types. Other cells are text with no spaces around it, and an empty cell is "".
    A line with the wrong number of cells is an error, unless `on_ragged` is there to take its number.
    Whatever was guessed about the file is appended to `notes`.
    """
    notes = [] if notes is None else notes
    with open_bytes(path) as stored:
        signature = stored.read(4)
    if signature == _PARQUET:
        return _parquet_chunks(path)
    if signature == _ZIP:
        return _text_chunks(workbook.read_rows(path, format, notes), format, path, on_ragged, notes)
    head = next(read_bytes(path, 16), b"")
    for mark, kind in _UNREAD.items():
        if head.startswith(mark):
            raise BanditError(f"{path} is {kind}. Save the table as CSV, gzipped CSV, Parquet or .xlsx.")
    return _text_chunks(delimited.read_rows(path, format, notes), format, path, on_ragged, notes)


def read_table(path: Path, format: TableFormat = AUTOMATIC, *, notes: list[str] | None = None) -> pd.DataFrame:
    """The whole table, with cells and index as `read_chunks` gives them."""
    chunks, rows = [], 0
    for chunk in read_chunks(path, format, notes=notes):
        chunks.append(chunk)
        rows += len(chunk)
        check_size(rows, chunk.shape[1], str(path))
    if not rows:
        raise BanditError(f"{path} has no rows of data.")
    return pd.concat(chunks)


def check_size(rows: int, columns: int, subject: str) -> None:
    if rows * columns > limits.MAX_TABLE_CELLS:
        raise BanditError(f"{subject} has more than the limit of {limits.MAX_TABLE_CELLS:,} cells. Use fewer rows.")


def _text_chunks(
    rows: Iterator[Row],
    format: TableFormat,
    path: Path,
    on_ragged: Callable[[int], object] | None,
    notes: list[str],
) -> Iterator[pd.DataFrame]:
    rows = (row for row in rows if any(map(str.strip, row[1])))
    sample = []
    for row in islice(rows, SAMPLE_ROWS):
        sample.append(row)
        if sum(len(cells) for _, cells in sample) > CHUNK_CELLS:
            break
    if not sample:
        return
    names, start = find_layout(sample, format, path, notes)
    width = len(names)
    named = max((place + 1 for place, name in enumerate(names) if not name.startswith(UNNAMED)), default=0)
    header = sample[start - 1][1] if start and any(map(str.isalpha, "".join(sample[start - 1][1]))) else None
    lines: list[int] = []
    flat: list[str] = []
    for line, cells in chain(sample[start:], rows):
        if cells == header:  # Files that were joined end to end repeat it.
            continue
        if len(cells) != width:
            # A separator at the end of some lines only is harmless.
            if len(cells) >= named and not any(map(str.strip, cells[width:])):
                cells = cells[:width] + [""] * (width - len(cells))
            elif on_ragged:
                on_ragged(line)
                continue
            else:
                raise BanditError(
                    f"{path}, line {line}: {len(cells):,} cells, but the table has {width:,} columns. "
                    "Mend the line, or set --data.separator or --data.skip_rows if the table was misread."
                )
        lines.append(line)
        flat += cells
        if len(flat) >= CHUNK_CELLS:
            yield _frame(flat, names, lines)
            lines, flat = [], []
    if lines:
        yield _frame(flat, names, lines)


def _frame(flat: list[str], names: list[str], lines: list[int]) -> pd.DataFrame:
    """Turn cells listed row by row into columns, without a Python object for each cell."""
    by_column = np.arange(len(flat)).reshape(len(lines), len(names)).T.ravel()
    cells = pc.utf8_trim_whitespace(pa.array(flat, pa.large_string())).take(by_column)
    columns = [cells.slice(start, len(lines)) for start in range(0, len(flat), len(lines))]
    return pa.table(columns, names=names).to_pandas().set_axis(pd.Index(lines))


def _parquet_chunks(path: Path) -> Iterator[pd.DataFrame]:
    try:
        with pq.ParquetFile(path) as file:
            stored = file.schema_arrow.names
            check_width(len(stored), path)
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            # A run of equal values is stored once, so count a byte for each cell too.
            unpacked = sum(group.total_byte_size + group.num_rows * len(stored) for group in groups)
            check_expansion(path, path.stat().st_size, unpacked)
            names = unique_names(["" if name.startswith("__index_level_") else name for name in stored])
            first = 1
            for batch in file.iter_batches(max(1, CHUNK_CELLS // max(1, len(names)))):
                yield _typed_frame(batch.rename_columns(names)).set_axis(range(first, first + len(batch)))
                first += len(batch)
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise BanditError(f"{path} is not a readable Parquet file: {error}") from error


def _typed_frame(batch: pa.RecordBatch) -> pd.DataFrame:
    # Nullable integers keep long ids exact, where floats would round them.
    frame = batch.to_pandas(ignore_metadata=True, types_mapper={pa.int64(): pd.Int64Dtype()}.get)
    for field in batch.schema:
        if "binary" in str(field.type) and not pa.types.is_nested(field.type):
            frame[field.name] = frame[field.name].astype(object).str.decode("utf-8", "backslashreplace")
    return frame
