"""Learned state in a shared store, from which a new worker starts in place of the first row."""

import logging
import zlib
from collections.abc import Sequence
from typing import Any

import sqlalchemy as sql

from lightning_bandits.io import storage
from lightning_bandits.serving.learners.base import BaseLearner
from lightning_bandits.serving.stores.shared import SharedStore
from lightning_bandits.serving.stores.tables import HEADER, SNAPSHOTS

logger = logging.getLogger(__name__)

SNAPSHOT_EVERY = 5000
"""Entries. A new worker reads about this many at most."""

_MOST_SNAPSHOTS = 3
_LIST = sql.select(SNAPSHOTS.c.ranker, SNAPSHOTS.c.number, SNAPSHOTS.c.rewards).order_by(
    SNAPSHOTS.c.number.desc()
)


class Snapshots:
    """One for each of the latest rankers. None is replaced by one that knows of fewer rewards."""

    def __init__(self, store: SharedStore) -> None:
        self._store = store
        self._database = store.database
        self._next_due = SNAPSHOT_EVERY
        self._damaged: set[tuple[str, int]] = set()

    def best(self, learner: BaseLearner, number: int) -> tuple[int, dict[str, Any]] | None:
        """Return a snapshot that is ahead of a learner at that entry: its last entry, and state."""
        listing, header = self._list()
        ahead = [row for row in listing if (row.number, row.rewards) > (number, learner.rows_known)]
        return self._read([row for row in ahead if row.number >= header.pruned_through], learner)

    def after_retraction(self, learner: BaseLearner) -> tuple[int, dict[str, Any]] | None:
        """Return a snapshot that was taken since the last retraction, as `best` does."""
        listing, header = self._list()
        since = max(header.last_retraction, header.pruned_through)
        return self._read([row for row in listing if row.number >= since], learner)

    def take(self, learner: BaseLearner, number: int) -> int:
        """Put in a learner that has got to that entry. Return the entry that snapshots reach."""
        content = storage.to_bytes(learner.state_dict(weights=learner.options.refit))
        new = {
            "ranker": learner.ranker.identity,
            "number": number,
            "rewards": learner.rows_known,
            "checksum": zlib.crc32(content),
            "content": content,
        }

        def replace(connection: sql.Connection) -> int:
            lock = HEADER.update().values(last_number=HEADER.c.last_number)
            retraction = connection.execute(lock.returning(HEADER.c.last_retraction)).scalar_one()
            listing = connection.execute(_LIST).all()
            sound = [row for row in listing if (row.ranker, row.number) not in self._damaged]
            # Those from before a retraction hold what it has erased.
            current = [row for row in sound if row.number >= retraction]
            knows_less = any(row.rewards > new["rewards"] for row in current)
            if number < retraction or knows_less:
                return max((row.number for row in sound), default=0)
            others = [row.ranker for row in current if row.ranker != learner.ranker.identity]
            kept = others[: _MOST_SNAPSHOTS - 1]
            connection.execute(SNAPSHOTS.delete().where(SNAPSHOTS.c.ranker.not_in(kept)))
            connection.execute(SNAPSHOTS.insert(), new)
            return number

        reached = self._database.run_with_retries(replace)
        self._damaged.clear()
        return reached

    def take_if_due(self, learner: BaseLearner, number: int) -> None:
        """Take one if no worker with this ranker has lately."""
        if number < self._next_due and not self._damaged:
            return
        listing, _ = self._list()
        latest = max(
            (row.number for row in listing if row.ranker == learner.ranker.identity), default=0
        )
        if number - latest >= SNAPSHOT_EVERY or self._damaged:
            self.take(learner, number)
            latest = number
        self._next_due = latest + SNAPSHOT_EVERY

    def purge(self, learner: BaseLearner, number: int) -> None:
        """Replace the snapshots that may hold a retracted decision.

        If rows have left the history, other workers need a snapshot even where there was none.
        """
        listing, header = self._list()
        is_stale = any(row.number < header.last_retraction for row in listing)
        if is_stale or not learner.history.is_whole:
            self.take(learner, number)

    def _read(self, usable: list[Any], learner: BaseLearner) -> tuple[int, dict[str, Any]] | None:
        """Return the first of the listed snapshots that is sound, preferring this ranker's."""
        usable.sort(key=lambda row: row.ranker != learner.ranker.identity)
        for listed in usable:
            select = SNAPSHOTS.select().where(SNAPSHOTS.c.ranker == listed.ranker)
            for row in self._database.select(select):  # It may just have been replaced.
                is_sound = zlib.crc32(row.content) == row.checksum
                state = storage.from_bytes(row.content) if is_sound else None
                if state is not None:
                    return row.number, state
                logger.warning(f"A snapshot in the store {self._store.name} is damaged.")
                self._damaged.add((row.ranker, row.number))
        return None

    def _list(self) -> tuple[Sequence[Any], Any]:
        def select(connection: sql.Connection) -> tuple[Sequence[Any], Any]:
            marks = sql.select(HEADER.c.pruned_through, HEADER.c.last_retraction)
            return connection.execute(_LIST).all(), connection.execute(marks).one()

        return self._database.run(select, is_long=True)
