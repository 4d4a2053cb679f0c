"""The candidates that were shown and their rewards, kept for learning.

A candidate's inputs are kept as bytes, because small tensors that outlive a model's large ones
would fragment the heap. Rows may differ in shape, as sequences differ in length.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from lightning_bandits.core.types import Inputs
from lightning_bandits.serving.requests import as_array, by_name, from_names

RowSchema = tuple[tuple[str | None, str, tuple[int, ...]], ...]
"""The name, dtype and shape of each of one candidate's inputs. A lone tensor's name is None."""

PackedRow = tuple[RowSchema, bytes]
"""One candidate's inputs. A plain dict has an empty schema, and its JSON as the bytes."""

Offer = list[str] | list[int] | np.ndarray | int
"""The names or ids of the candidates on offer, or their number if they are just 0, 1, 2, ..."""

BATCH_ROWS = 4096
"""The most rows that go through the model at once during learning."""

Value = TypeVar("Value")


class Observation(NamedTuple):
    """A candidate that was shown, and what it earned."""

    row: PackedRow
    reward: float | None
    """None for a row of a warm start that came without rewards."""
    item: str | None = None
    position: int = 0
    """Its position in a slate, counted from 1. It is 0 outside a slate."""
    context: dict[str, Any] | None = None
    id: str | None = None
    """Its decision's id, as text. A row from `learn` or `warm_start` has none."""
    version: str | None = None
    """The version of the ranker that scored it."""
    trained_on: bool = False
    """Whether it is from a warm start."""
    offer: Offer | None = None
    """The items that were on offer with it. The history does not keep them."""


class Correction(NamedTuple):
    """A new reward for a decision whose turn has passed."""

    observation: Observation
    learned: float | None
    """The reward that the learner has for it, if any."""


class Retraction(NamedTuple):
    """A decision to take out of what has been learned."""

    id: str


Lesson = Observation | Correction | Retraction
"""What a learner is told."""

_ID = Observation._fields.index("id")


class ReplayBuffer:
    """Holds the newest `capacity` observations, oldest first, and finds them by id."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.total = 0
        """How many observations there have been, held or not. Retracted ones do not count."""
        self.is_whole = True
        """Whether none has had to make room."""
        # The garbage collector stops tracking plain tuples, but would keep visiting named ones.
        self._ring: list[tuple[Any, ...]] = []
        self._oldest = 0
        self._slots: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._ring)

    def __iter__(self) -> Iterator[Observation]:
        return map(Observation._make, self._ring[self._oldest :] + self._ring[: self._oldest])

    def __getitem__(self, index: int) -> Observation:
        return Observation._make(self._ring[(self._oldest + index) % len(self._ring)])

    def __setitem__(self, index: int, observation: Observation) -> None:
        self._ring[(self._oldest + index) % len(self._ring)] = (*observation[:-1], None)

    def index_of(self, id: str | None) -> int | None:
        """Return where a decision's observation is, if it is held."""
        if id not in self._slots:
            return None
        return (self._slots[id] - self._oldest) % len(self._ring)

    def extend(self, observations: Iterable[Observation]) -> None:
        """Append observations, and drop the oldest ones that no longer fit."""
        for observation in observations:
            self.total += 1
            slot = len(self._ring)
            if slot < self.capacity:
                self._ring.append(())
            else:
                slot = self._oldest
                self._oldest = (slot + 1) % self.capacity
                self._slots.pop(self._ring[slot][_ID], None)
                self.is_whole = False
            self._ring[slot] = (*observation[:-1], None)
            if observation.id is not None:
                self._slots[observation.id] = slot

    def remove(self, index: int) -> None:
        """Take one observation out."""
        kept = list(self)
        del kept[index]
        self.total -= 1
        self._hold(kept)

    def state_dict(self) -> dict[str, Any]:
        return {"rows": observations_to_state(self), "total": self.total, "whole": self.is_whole}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._hold(observations_from_state(state["rows"]))
        self.total = state["total"]
        self.is_whole = state["whole"]

    def _hold(self, observations: list[Observation]) -> None:
        self._ring = list(map(tuple, observations))
        self._oldest = 0
        self._slots = {row[_ID]: slot for slot, row in enumerate(self._ring) if row[_ID]}


def rewards_of(observations: Sequence[Observation]) -> np.ndarray:
    """Return the observations' rewards as an array."""
    return np.array([observation.reward for observation in observations])


def positions_of(observations: Sequence[Observation]) -> np.ndarray | None:
    """Return the observations' positions in slates, or None if none was in a slate."""
    positions = [observation.position for observation in observations]
    return np.array(positions) if any(positions) else None


def pack_rows(inputs: Inputs, indices: Sequence[int]) -> list[PackedRow]:
    """Return copies of some rows of a model's input."""
    named = by_name(inputs)
    if not next(iter(named.values())).is_cpu:
        # Only these rows are copied to the host.
        named = {name: tensor[list(indices)] for name, tensor in named.items()}
        indices = range(len(indices))

    arrays = []
    fields = []
    for name, tensor in named.items():
        array = as_array(tensor)
        arrays.append(array)
        fields.append((name, array.dtype, array.shape[1:]))
    schema = _shared_schema(tuple(fields))

    rows = []
    for index in indices:
        parts = [array[index : index + 1].tobytes() for array in arrays]
        rows.append((schema, b"".join(parts)))
    return rows


def unpack_rows(rows: Sequence[PackedRow]) -> Iterator[tuple[list[int], Inputs]]:
    """Yield batches of rows that have one schema: their indices, and the model's input."""
    indices_by_schema: dict[RowSchema, list[int]] = {}
    for index, (schema, _) in enumerate(rows):
        indices_by_schema.setdefault(schema, []).append(index)

    for schema, indices in indices_by_schema.items():
        for batch in in_batches(indices):
            data = b"".join([rows[index][1] for index in batch])
            records = np.frombuffer(data, _record_dtype(schema))
            tensors = {}
            for number, (name, _, _) in enumerate(schema):
                tensors[name] = torch.from_numpy(records[str(number)].copy())
            yield batch, from_names(tensors)


def in_batches(values: list[Value]) -> Iterator[list[Value]]:
    """Yield slices of at most `BATCH_ROWS` values."""
    for start in range(0, len(values), BATCH_ROWS):
        yield values[start : start + BATCH_ROWS]


def read_schema(fields: Iterable[Sequence[Any]]) -> RowSchema:
    """Return the schema that was saved in a file or a store, where tuples may have become lists."""
    return _shared_schema(tuple([(name, dtype, tuple(shape)) for name, dtype, shape in fields]))


def observations_to_state(observations: Iterable[Observation]) -> dict[str, Any]:
    """Return observations as tensors and plain values, for a file or a store."""
    columns = list(zip(*observations, strict=True)) or [()] * len(Observation._fields)
    rows, rewards, items, positions, contexts, ids, versions, trained_on, _ = columns
    schema_numbers: dict[RowSchema, int] = {}
    numbers = [schema_numbers.setdefault(schema, len(schema_numbers)) for schema, _ in rows]
    data = b"".join([row_data for _, row_data in rows])
    rewards_or_nan = [math.nan if reward is None else reward for reward in rewards]
    # Reading one text is many times quicker than unpickling long lists safely.
    labels = {"items": items, "contexts": contexts, "ids": ids, "versions": versions}
    return {
        "schemas": list(schema_numbers),
        "schema_numbers": torch.tensor(np.array(numbers, np.int32)),
        "sizes": torch.tensor(np.array([len(row_data) for _, row_data in rows], np.int32)),
        "bytes": torch.tensor(np.frombuffer(data, np.uint8)),
        "rewards": torch.tensor(np.array(rewards_or_nan, np.float64)),
        "positions": torch.tensor(np.array(positions, np.int32)),
        "trained_on": torch.tensor(np.array(trained_on, bool)),
        "labels": json.dumps(labels),
    }


def observations_from_state(state: dict[str, Any]) -> list[Observation]:
    """Undo `observations_to_state`."""
    schemas = [read_schema(fields) for fields in state["schemas"]]
    data = state["bytes"].numpy().tobytes()
    spans = pairwise(accumulate(state["sizes"].tolist(), initial=0))
    rows = [
        (schemas[number], data[start:end])
        for number, (start, end) in zip(state["schema_numbers"].tolist(), spans, strict=True)
    ]
    rewards = [None if math.isnan(reward) else reward for reward in state["rewards"].tolist()]
    labels = json.loads(state["labels"])
    columns = (
        rows,
        rewards,
        labels["items"],
        state["positions"].tolist(),
        labels["contexts"],
        labels["ids"],
        labels["versions"],
        state["trained_on"].tolist(),
    )
    return list(map(Observation, *columns))


@lru_cache(maxsize=4096)
def _shared_schema(fields: tuple[Any, ...]) -> RowSchema:
    """Return the schema. The cache makes it one object for all the rows that have it."""
    return tuple((name, np.dtype(dtype).str, shape) for name, dtype, shape in fields)


@lru_cache(maxsize=4096)
def _record_dtype(schema: RowSchema) -> np.dtype:
    """Return the structured dtype of a packed row. Its fields are named by their numbers."""
    fields = [(str(number), dtype, shape) for number, (_, dtype, shape) in enumerate(schema)]
    return np.dtype(fields)
