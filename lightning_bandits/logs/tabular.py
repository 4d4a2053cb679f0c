"""Logs with named columns: CSV, Parquet, .xlsx, JSON Lines, and the Open Bandit Dataset."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from lightning_bandits.errors import BanditError
from lightning_bandits.io.limits import MAX_CANDIDATES
from lightning_bandits.logs import checks, items
from lightning_bandits.logs.checks import BadLines, Faults
from lightning_bandits.logs.events import Batch, Reading
from lightning_bandits.logs.features import Features
from lightning_bandits.logs.frames import flattened
from lightning_bandits.logs.options import LogFormat
from lightning_bandits.logs.roles import find_roles
from lightning_bandits.tables import cells
from lightning_bandits.tables.columns import table_decimal

FrameReader = Callable[[Path, LogFormat, BadLines, list[str]], Iterator[pd.DataFrame]]


class TableLog:
    """Reads the files twice: first to find the items and the categories' levels, then to encode."""

    def __init__(self, paths: list[Path], format: LogFormat, read_frames: FrameReader, line_word: str) -> None:
        self.paths, self.format, self.read_frames = paths, format, read_frames
        self.bad_lines = BadLines(format.skip_bad_lines, line_word)
        self.notes: list[str] = []
        frames = self._frames(BadLines(format.skip_bad_lines, line_word), self.notes)
        if (first := next((frame for _, frame in frames), None)) is None:
            raise BanditError(f"There are no events in {paths[0]}.")
        self.roles = find_roles(list(first.columns), format, str(paths[0]))
        self.notes.append(f"Columns: {', '.join(f'{role} {name!r}' for role, name in self.roles.columns().items())}.")

        sample = flattened(first.drop(columns=[self.roles.item, self.roles.candidates], errors="ignore"))
        self.decimal = format.decimal or table_decimal([sample[name] for name in sample])
        self.features = Features(self.decimal, format.max_levels)
        self.catalogue: list[str] = []

        names = list(dict.fromkeys([*first, *sample]))
        # With an item table, a name that the log lacks may be that of a column there.
        find = cells.match_column if format.item_table else cells.find_column
        item_columns = [name for wanted in format.item_features or [] if (name := find(names, wanted))]
        ignored = [name for wanted in format.ignore if (name := find(names, wanted))]
        self.unwanted = [*self.roles.columns().values(), *item_columns, *ignored]
        self.wanted = format.user_features and [cells.find_column(names, name) for name in format.user_features]
        guessing = format.user_features is None and format.item_features is None
        suspects = [name for name in self._context(first) if guessing and name in first]
        self.item_columns = items.ItemColumns(item_columns, suspects)

    def read(self) -> Reading:
        for _, frame in self._frames(BadLines(self.format.skip_bad_lines), []):
            self.features.survey(self._context(frame))
            self.item_columns.survey(frame, self._ids(frame))
        table = self.item_columns.table()
        self.notes += self.features.settle("User", without=tuple(table.columns))
        if self.format.item_table:
            listed = items.read_item_table(Path(self.format.item_table), self.roles.item, self.format)
            table = listed.join(table[table.columns.difference(listed.columns, sort=False)], how="outer")
            if stated := self.format.item_features:
                table = table[list(dict.fromkeys(cells.find_column(table.columns, name) for name in stated))]
        if self.roles.candidates is None:
            self._offer_everything(list(table.index))
        names, rows = items.encode_items(table, self.format, self.notes)
        return Reading(
            self._batches(),
            self.features.number_names,
            self.features.flag_names,
            item_feature_names=names,
            item_features=dict(zip(table.index, rows, strict=True)),
            notes=self.notes,
            line_word=self.bad_lines.line_word,
        )

    def _frames(self, bad_lines: BadLines, notes: list[str]) -> Iterator[tuple[int, pd.DataFrame]]:
        for source, path in enumerate(self.paths):
            for frame in self.read_frames(path, self.format, bad_lines, notes):
                yield source, frame

    def _context(self, frame: pd.DataFrame) -> pd.DataFrame:
        context = flattened(frame.drop(columns=self.unwanted, errors="ignore"))
        context = context.drop(columns=self.unwanted, errors="ignore")
        if self.wanted is None:
            return context
        prefixes = tuple(f"{name}." for name in self.wanted)
        return context[[name for name in context if f"{name}.".startswith(prefixes)]]

    def _ids(self, frame: pd.DataFrame) -> pd.Series:
        return cells.read_text(_column(frame, self.roles.item))

    def _offer_everything(self, ids: list[str]) -> None:
        if len(ids) > MAX_CANDIDATES:
            raise BanditError(
                f"{self.paths[0]} has {len(ids):,} items, and the limit is {MAX_CANDIDATES:,} candidates."
                " List each event's in a column, and name it with --data.candidates."
            )
        self.catalogue = sorted(ids, key=lambda item: (len(item), item))
        self.notes.append(f"No column lists the candidates, so all {len(ids):,} items count as always on offer.")

    def _batches(self) -> Iterator[Batch]:
        for source, frame in self._frames(self.bad_lines, []):
            yield self._batch(source, frame)
        self.notes += self.features.gap_notes() + self.bad_lines.notes()

    def _batch(self, source: int, frame: pd.DataFrame) -> Batch:
        faults = Faults()
        pools, pool, shown = self._choices(frame, faults)
        sizes = np.array([len(members) or 1 for members in pools])[pool]
        numbers, flags = self.features.encode(self._context(frame))
        for name, column in zip(self.features.number_names, numbers.T, strict=True):
            faults.add(abs(column) > checks.LARGEST_NUMBER, f"{name!r} is infinite or too large")
        batch = Batch(
            source=np.full(len(frame), source),
            line=frame.index.to_numpy(),
            click=self._rewards(frame, faults),
            propensity=self._propensities(frame, sizes, faults),
            time=self._times(frame, faults),
            numbers=numbers,
            flags=flags,
            pools=pools,
            pool=pool,
            shown=shown,
        )
        return faults.remove(batch, self.paths[source], self.bad_lines)

    def _choices(self, frame: pd.DataFrame, faults: Faults) -> tuple[list[list[str]], np.ndarray, np.ndarray]:
        ids = self._ids(frame)
        faults.add((ids == "").to_numpy(), "the item is missing")
        pools, pool = [self.catalogue], np.zeros(len(frame), int)
        if self.roles.candidates:
            pools, pool = items.read_pools(frame.reindex(columns=[self.roles.candidates]).iloc[:, 0], ids)
        positions = faults.parse_pools(pools, pool, checks.positions_in)
        shown = np.array([positions[at].get(item, -1) for at, item in zip(pool, ids.tolist(), strict=True)])
        faults.add(shown < 0, "the shown item {} is not among the candidates", ids.iloc)
        return pools, pool, shown

    def _rewards(self, frame: pd.DataFrame, faults: Faults) -> np.ndarray:
        column = _column(frame, self.roles.click or self.roles.reward)
        rewards = cells.read_clicks(column, self.decimal)
        faults.add(cells.is_missing(column), f"the {'click' if self.roles.click else 'reward'} is missing")
        if self.roles.click:
            cause = "the click {} is not 0 or 1 (other amounts need --data.reward)"
            faults.add((rewards != 0) & (rewards != 1), cause, column.iloc)
        finite = abs(rewards) <= checks.LARGEST_NUMBER
        faults.add(~finite, "the reward {} is not a finite number", column.iloc)
        return rewards

    def _propensities(self, frame: pd.DataFrame, sizes: np.ndarray, faults: Faults) -> np.ndarray:
        column = _column(frame, self.roles.propensity)
        chances, missing = cells.read_numbers(column, self.decimal), cells.is_missing(column)
        chances = chances / np.where(column.astype("str").str.endswith("%"), 100, 1)
        possible = (chances >= checks.SMALLEST_PROPENSITY) & (chances <= 1)
        faults.add(~possible & ~missing, "the propensity {} is not above 0 and at most 1", column.iloc)
        if self.format.uniform:
            cause = "the propensity {} is not 1 over the number of candidates, as --data.uniform says"
            even = checks.is_uniform(np.where(possible, chances, 0), sizes)
            faults.add(~even & ~missing, cause, column.iloc)
            return 1 / sizes
        if self.roles.propensity and self.format.skip_bad_lines:
            faults.add(missing, "the propensity is missing")
        return chances

    def _times(self, frame: pd.DataFrame, faults: Faults) -> np.ndarray:
        if self.roles.time is None:
            return np.zeros(len(frame))
        column = _column(frame, self.roles.time)
        times = cells.read_dates(column, self.format.day_first)
        if np.isnan(times).mean() > 0.5:
            times = cells.read_numbers(column, self.decimal)
        cause = "the time {} is neither a date nor a number (--data.ignore leaves a column out)"
        faults.add(~np.isfinite(times), cause, column.iloc)
        return times


def _column(frame: pd.DataFrame, name: str | None) -> pd.Series:
    """A column of plain cells, which are empty if this file or this stretch of JSON lacks it."""
    column = frame[name] if name in frame else pd.Series("", frame.index, "str")
    return column.astype("str") if column.dtype == object else column
