"""Turning a reader's batches into a cache file, once."""

import hashlib
import json
import logging
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_bandits.errors import BanditError
from lightning_bandits.io.files import cache_folder, replacing
from lightning_bandits.logs.checks import is_uniform
from lightning_bandits.logs.columns import ColumnFile, ColumnWriter
from lightning_bandits.logs.events import Batch, Reading
from lightning_bandits.logs.log import ClickLog, read_pools

logger = logging.getLogger(__name__)

# Raise this whenever the layout changes, or a reader or the generator would give other events.
_VERSION = 1
_SORT_BATCH = 4096
_REMEMBERED_POOL_ITEMS = 100_000
_PLAIN_COLUMNS = {
    "source": np.int32,
    "line": np.int64,
    "time": np.float64,
    "numbers": np.float32,
    "shown": np.int32,
    "click": np.float32,
    "propensity": np.float64,
}


def cached_log(sources: list[str], options: Any, stamp: Any, read: Callable[[], Reading]) -> ClickLog:
    """The log kept for these sources and options; `read` makes it anew if it has another `stamp`."""
    name = hashlib.sha256(json.dumps([sources, options]).encode()).hexdigest()[:32]
    path = cache_folder() / "logs" / f"{name}.columns"
    origin = {"sources": sources, "stamp": json.dumps([_VERSION, stamp])}
    with suppress(OSError, ValueError, KeyError):
        columns = ColumnFile(path)
        if columns.facts["stamp"] == origin["stamp"]:
            return ClickLog(columns)
    logger.info("Preparing %s. Later runs will find it in %s.", _named(sources), path.parent)
    reading = read()
    with replacing(path) as scratch:
        if not _write(scratch, reading, origin):
            unsorted = ColumnFile(scratch)
            scratch.unlink()
            notes = [*reading.notes, "The events were not in time order, and have been sorted."]
            _write(scratch, replace(reading, batches=_in_time_order(unsorted), notes=notes), origin)
        # Opened before the rename, after which another process may put its own file there.
        columns = ColumnFile(scratch)
    columns.path = path
    return ClickLog(columns)


def _named(sources: list[str]) -> str:
    return sources[0] + (f" and {len(sources) - 1} more" if sources[1:] else "")


def _write(path: Path, reading: Reading, origin: dict[str, Any]) -> bool:
    """Write the events as they come, and say whether that was in time order."""
    writer = _EventWriter(path, len(reading.number_names))
    for batch in reading.batches:
        if len(batch.line):
            writer.add(batch)
    if not writer.events:
        raise BanditError(" ".join([f"There are no events in {_named(origin['sources'])}.", *reading.notes]))
    writer.finish(reading, origin)
    return writer.in_order


def _in_time_order(columns: ColumnFile) -> Iterator[Batch]:
    order = np.argsort(columns.read("time"), kind="stable")
    items, width = columns.facts["items"], len(columns.facts["flag_names"])
    for start in range(0, len(order), _SORT_BATCH):
        rows = order[start : start + _SORT_BATCH]
        pools, pool = read_pools(columns, rows)
        yield Batch(
            flags=np.unpackbits(columns.read("flags", rows), axis=1, count=width),
            pools=[[items[code] for code in codes if code >= 0] for codes in pools.tolist()],
            pool=pool,
            **{name: columns.read(name, rows) for name in _PLAIN_COLUMNS},
        )


class _Moments:
    """The mean and deviation of columns that arrive in pieces and have gaps."""

    def __init__(self, width: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, width))
        self.binary = np.ones(width, bool)

    def add(self, rows: np.ndarray) -> None:
        self.count += (~np.isnan(rows)).sum(axis=0)
        before = rows - self.mean
        self.mean += np.nansum(before, axis=0) / np.maximum(self.count, 1)
        self.squares += np.nansum(before * (rows - self.mean), axis=0)
        self.binary &= ((rows == 0) | (rows == 1)).all(axis=0)

    def standard(self) -> tuple[np.ndarray, np.ndarray]:
        deviation = np.sqrt(np.maximum(self.squares, 0) / np.maximum(self.count, 1))
        constant = deviation <= 1e-7 * np.abs(self.mean)
        return np.where(self.binary, 0, self.mean), np.where(self.binary | constant, 1, deviation)


class _EventWriter:
    """Appends batches to the columns, and gathers the facts that describe the whole log."""

    def __init__(self, path: Path, numbers: int) -> None:
        self.columns = ColumnWriter(path)
        self.codes: dict[str, int] = {}
        self.recent_pools: dict[tuple[str, ...], tuple[int, int, int]] = {}
        self.moments = _Moments(numbers)
        # One hash for each column, so that it does not matter where the batches end.
        self.hashes: dict[str, Any] = defaultdict(hashlib.sha256)
        self.events = self.pools = self.pool_items = self.most_candidates = 0
        self.in_order = self.uniform = True
        self.latest = self.highest_reward = -np.inf
        self.smallest_propensity = self.lowest_reward = np.inf
        self.first_without_propensity: int | None = None

    def add(self, batch: Batch) -> None:
        arrays = {name: np.asarray(getattr(batch, name), kind) for name, kind in _PLAIN_COLUMNS.items()}
        arrays["flags"] = np.packbits(batch.flags, axis=1)
        for name, rows in arrays.items():
            self.columns.append(name, rows)
            if name not in ("source", "line", "time"):
                self.hashes[name].update(rows.tobytes())
        sizes = self._add_pools(batch.pools, batch.pool)
        self.moments.add(arrays["numbers"])
        self.in_order &= bool((np.diff(batch.time, prepend=self.latest) >= 0).all())
        self.latest = batch.time[-1]
        self.uniform &= bool(is_uniform(batch.propensity, sizes).all())
        self.smallest_propensity = np.fmin.reduce(batch.propensity, initial=self.smallest_propensity)
        self.lowest_reward = min(self.lowest_reward, float(arrays["click"].min()))
        self.highest_reward = max(self.highest_reward, float(arrays["click"].max()))
        if self.first_without_propensity is None and (missing := np.isnan(batch.propensity)).any():
            self.first_without_propensity = self.events + int(missing.argmax())
        self.events += len(batch.line)

    def _add_pools(self, pools: Sequence[Sequence[str]], pool: np.ndarray) -> np.ndarray:
        """Store the pools that are new, in order of first use, and return each event's candidate count."""
        if len(self.recent_pools) * self.most_candidates > _REMEMBERED_POOL_ITEMS:
            self.recent_pools.clear()
        described = np.zeros((len(pools), 3), np.int64)
        spans, items = [], list[str]()
        for index in dict.fromkeys(pool.tolist()):
            if (members := tuple(pools[index])) not in self.recent_pools:
                self.recent_pools[members] = self.pools, len(members), zlib.crc32("\n".join(members).encode())
                spans.append((self.pool_items, len(members)))
                items += members
                self.pools += 1
                self.pool_items += len(members)
            described[index] = self.recent_pools[members]
        for item in dict.fromkeys(items):
            self.codes.setdefault(item, len(self.codes))
        numbers, sizes, checksums = described[pool].T
        self.hashes["pool"].update(checksums.tobytes())
        self.columns.append("pool", numbers)
        self.columns.append("pool_spans", np.array(spans, np.int64).reshape(-1, 2))
        self.columns.append("pool_items", np.fromiter(map(self.codes.__getitem__, items), np.int32))
        self.most_candidates = max(self.most_candidates, int(sizes.max()))
        return sizes

    def finish(self, reading: Reading, origin: dict[str, Any]) -> None:
        flags = len(reading.flag_names)
        mean, scale = self.moments.standard()
        self.columns.append("context_mean", np.append(mean, np.zeros(flags)).astype(np.float32))
        self.columns.append("context_scale", np.append(scale, np.ones(flags)).astype(np.float32))
        item_features = self._item_features(reading)
        self.columns.append("item_features", item_features)
        names = {
            "items": list(self.codes),
            "number_names": reading.number_names,
            "flag_names": reading.flag_names,
            "item_feature_names": reading.item_feature_names,
        }
        content = [json.dumps(names).encode(), item_features.tobytes()]
        content += [column.digest() for column in self.hashes.values()]
        complete = self.first_without_propensity is None
        same_items = reading.truth is not None and self.codes.keys() <= set(reading.truth["items"])
        facts = {
            "events": self.events,
            "uniform": self.uniform if complete else None,
            "smallest_propensity": float(self.smallest_propensity) if complete else None,
            "first_without_propensity": self.first_without_propensity,
            "most_candidates": self.most_candidates,
            "reward_range": [self.lowest_reward, self.highest_reward],
            "fingerprint": hashlib.sha256(b"".join(content)).hexdigest()[:16],
            "notes": reading.notes,
            "truth": reading.truth if same_items else None,
            "line_word": reading.line_word,
            "sparse": reading.sparse,
        }
        self.columns.finish(origin | names | facts)

    def _item_features(self, reading: Reading) -> np.ndarray:
        unknown = np.full(len(reading.item_feature_names), np.nan)
        features = np.array([reading.item_features.get(item, unknown) for item in self.codes], np.float32)
        moments = _Moments(len(unknown))
        moments.add(features)
        return np.where(np.isnan(features), moments.mean, features).astype(np.float32)
