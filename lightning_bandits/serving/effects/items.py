"""Finding items by name or id, and counting how often each was offered and shown."""

from collections.abc import Hashable, Sequence
from itertools import compress, groupby, repeat
from typing import Any

import numpy as np
import torch

from lightning_bandits.serving.effects.terms import ItemKeys

_LARGEST_ARRAY_ID = 2**25

# The columns of the counts.
OFFERS = 0
FIRST_OFFER = 1  # This and the next are times, which are counted in rewards.
LAST_OFFER = 2
SHOWINGS = 3
REWARD_SUM = 4
CARRIED_COUNT = 5  # showings that the effects could not learn from, such as another ranker's
CARRIED_SUM = 6  # their rewards
LAST_OUTPUT = 7  # the ranker's, when the item was last shown
IS_KNOWN = 8  # It is 1 in every row but the first.
TRAINED = slice(9, 11)  # the weight and the weighted residual of the ranker's own training rows
SHOWN = slice(SHOWINGS, REWARD_SUM + 1)
_COLUMNS = 11


class ItemIndex:
    """Numbers items from 1, in the order that they are added. Any other item has 0."""

    def __init__(self, items: Sequence[Hashable] = ()) -> None:
        self._numbers: dict[Hashable, int] = {}
        # Ids that could be rows of an embedding table are also kept in an array, at id + 1, which
        # is far quicker to look up. Both of its ends stay 0, for the ids that lie outside it.
        self._by_id: np.ndarray | None = np.zeros(2, np.int32)
        self.add(items)

    def __len__(self) -> int:
        return len(self._numbers)

    def items(self) -> list[Hashable]:
        """Return the items in the order of their numbers."""
        return list(self._numbers)

    def find(self, items: ItemKeys) -> np.ndarray:
        """Return the items' numbers."""
        if isinstance(items, np.ndarray):
            if self._by_id is not None:
                return self._by_id.take(items + 1, mode="clip")
            items = items.tolist()
        return np.fromiter(map(self._numbers.get, items, repeat(0)), np.int64, len(items))

    def add(self, items: Sequence[Hashable]) -> np.ndarray:
        """Give a number to each item that has none, and return all the items' numbers."""
        known = self._numbers
        count_before = len(known)
        numbers = np.array([known.setdefault(item, len(known) + 1) for item in items], np.int64)
        if len(known) == count_before or self._by_id is None:
            return numbers

        ids = np.array(items)
        if ids.dtype.kind != "i" or ids.min() < 0 or ids.max() > _LARGEST_ARRAY_ID:
            self._by_id = None
            return numbers
        if ids.max() + 2 >= len(self._by_id):
            self._by_id = np.pad(self._by_id, (0, 2 * ids.max() + 4 - len(self._by_id)))
        self._by_id[ids + 1] = numbers
        return numbers


class ItemCounts:
    """A row of counts for each item on offer. They hold whichever ranker is in use."""

    def __init__(self) -> None:
        self.index = ItemIndex()
        self.table = np.zeros((1, _COLUMNS))
        """A row for each number of `index`. Row 0 stands for the items that are not in it."""

    def of(self, items: ItemKeys) -> np.ndarray:
        """Return the items' rows."""
        return self.table.take(self.index.find(items), 0)

    def rows(self) -> np.ndarray:
        """Return the rows of all the items, in the order of the index."""
        return self.table[1 : len(self.index) + 1]

    def register(self, items: ItemKeys, time: int, is_offer: bool = True) -> np.ndarray:
        """Give a row to each item that has none, and return the items' numbers."""
        numbers = self.index.find(items)
        if np.count_nonzero(numbers) < len(numbers):
            first_new = len(self.index) + 1
            numbers = self.index.add(items.tolist() if isinstance(items, np.ndarray) else items)
            self.table = with_room(self.table, len(self.index) + 1)
            new_rows = self.table[first_new : len(self.index) + 1]
            new_rows[:, [FIRST_OFFER, LAST_OFFER, LAST_OUTPUT, IS_KNOWN]] = time, time, np.nan, 1
        if is_offer:
            self.table[numbers, LAST_OFFER] = time
        return numbers

    def add_offers(self, offers: list[Any], time: int) -> None:
        """Count the candidates of requests in turn, of which the first came at that time."""
        for _, equal in groupby(offers, _as_comparable):
            offer, *repeats = equal
            if not isinstance(offer, int):  # That is only a number of candidates.
                numbers = self.register(offer, time, is_offer=False)
                # Indexing a column is several times quicker than indexing the table.
                self.table[:, OFFERS][numbers] += 1 + len(repeats)
                self.table[:, LAST_OFFER][numbers] = time + len(repeats)
            time += 1 + len(repeats)

    def take_offers(self, other: "ItemCounts") -> np.ndarray:
        """Copy another's counts and times of offers, and return the numbers of its items here."""
        numbers = self.register(other.index.items(), 0)
        self.table[numbers, : LAST_OFFER + 1] = other.rows()[:, : LAST_OFFER + 1]
        return numbers

    def drop_idle(self, since: int, most: int) -> list[Hashable]:
        """Drop the items that have not been on offer since that time, and return them.

        If more than `most` would be left, only the latest of those are kept.
        """
        last_offers = self.rows()[:, LAST_OFFER]
        is_kept = last_offers >= since
        is_kept[np.argsort(-last_offers, kind="stable")[most:]] = False
        if is_kept.all():
            return []
        items = self.index.items()
        self.table = self.table[np.flatnonzero(np.append(True, is_kept))]
        self.index = ItemIndex(list(compress(items, is_kept)))
        return list(compress(items, ~is_kept))

    def state_dict(self) -> dict[str, Any]:
        table = torch.tensor(self.table[: len(self.index) + 1])
        return {"items": self.index.items(), "table": table}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.index = ItemIndex(state["items"])
        self.table = state["table"].numpy().copy()


def _as_comparable(offer: Any) -> Any:
    return offer.tobytes() if isinstance(offer, np.ndarray) else offer


def with_room(table: np.ndarray, rows: int) -> np.ndarray:
    """Return the table if it has that many rows, and otherwise a copy with twice as many."""
    if len(table) >= rows:
        return table
    larger = np.zeros((2 * rows, *table.shape[1:]))
    larger[: len(table)] = table
    return larger
