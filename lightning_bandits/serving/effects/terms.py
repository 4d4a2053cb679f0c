"""The columns of the effects' model, which are added as features and segments are first seen.

A row has a context c and features f, each of which starts with a 1. Its shared terms are products
of one entry of c and one of f. Its item has an effect for each entry of c.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

ItemKeys = Sequence[Hashable] | np.ndarray
"""Items' names, or an array of their whole-number ids."""

Record = Mapping[str, Any]

Name = tuple[str, str | int]
"""A key with one of its levels, which is text, or with a place in its vector of numbers."""

# These keys are our own. A user's may not start with a null character.
CONSTANT = "\0constant"
POSITION = "\0position"
OUTPUT = "\0output"
UNSCORED = "\0unscored"
AGE = "\0age"
HEAD = "\0head"
_OTHER_LEVELS = "\0other"

MOST_CONTEXT_COLUMNS = 32
_MOST_FEATURE_COLUMNS = 128
_MOST_CROSSES = 192
# Past this many levels of a key, a new one must be seen with two items. So titles take few columns.
_FREE_LEVELS = 12
# A level of the context must be this frequent, which keeps out ids such as a user's.
_SIGHTINGS = 5
_SIGHTING_PERIOD = 160
_MOST_WAITING_LEVELS = 10_000
_POSITION_GROUP_ENDS = np.array([1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 20, 40])
_LINEAR_RANGE = 3.0
# A slope that was learned from nearly equal values says nothing about a distant one.
_EXTRAPOLATION = 2.0
_LARGEST_NUMBER = 1e300


@dataclass(slots=True)
class Rows:
    """K candidates, as the effects see them."""

    items: ItemKeys
    outputs: np.ndarray
    """What the ranker gives each. Under the logistic loss, that is a logit."""
    vectors: dict[str, np.ndarray] = field(default_factory=dict)
    """Features that every row has, each as a (K, width) array."""
    features: Sequence[Record] | None = None
    contexts: Sequence[Record | None] | None = None
    positions: np.ndarray | None = None
    """Positions in slates, counted from 1, or 0 outside a slate. None means that all are 0."""

    def __getitem__(self, part: slice) -> "Rows":
        return Rows(
            self.items[part],
            self.outputs[part],
            {key: values[part] for key, values in self.vectors.items()},
            None if self.features is None else self.features[part],
            None if self.contexts is None else self.contexts[part],
            None if self.positions is None else self.positions[part],
        )


class Columns:
    """The columns of c, or of f. Those of one key's levels, or of its numbers, are a family."""

    def __init__(self) -> None:
        self.places: dict[Name, int] = {(CONSTANT, ""): 0}
        self.centres = [0.0]
        """What is subtracted from each column. For a number, that is its first value."""
        self.families: dict[tuple[str, bool], int] = {(CONSTANT, False): 0}
        """The families' numbers, by their key and by whether they hold numbers."""
        self.family_of = [0]
        self.reach = [0.0]
        """For each family of numbers, the largest squared length that it has had in a row."""
        self.limits = np.array([math.inf])
        """How far from its centre a number counts in a prediction. Levels have no limit."""
        self._membership = np.ones((1, 1))

    def __len__(self) -> int:
        return len(self.places)

    def add(self, name: Name, centre: float = 0.0) -> int:
        """Add a column, and return its place."""
        key, part = name
        family = self.families.setdefault((key, isinstance(part, int)), len(self.families))
        if family == len(self.reach):
            self.reach.append(0.0)
        self.family_of.append(family)
        self.centres.append(centre)
        self.limits = np.append(self.limits, math.inf)
        return self.places.setdefault(name, len(self.places))

    def note_reach(self, values: np.ndarray) -> None:
        """Keep track of the families' sizes, given (K, columns) values."""
        if len(self.places) == 1:
            return
        if len(self._membership) < len(self.places):
            self._membership = np.equal.outer(self.family_of, range(len(self.reach))) * 1.0
        for lengths in (np.square(values) @ self._membership).tolist():
            self.reach = list(map(max, self.reach, lengths))

    def update_limits(self) -> None:
        """Let the limits follow the reach. Call this only when the slopes' priors follow it too."""
        limits = [math.inf] * len(self.reach)
        for (_, is_numbers), family in self.families.items():
            if is_numbers:
                limits[family] = _EXTRAPOLATION * math.sqrt(self.reach[family])
        self.limits = np.array(limits)[self.family_of]

    def limited(self, values: np.ndarray) -> np.ndarray:
        """Return (K, columns) values, moved to within the limits."""
        if len(self.places) == 1:
            return values
        return np.maximum(np.minimum(values, self.limits), -self.limits)

    def inverse_scales(self) -> np.ndarray:
        """Return, for each column, one over its family's typical squared length, or else 0."""
        scales = [1.0] * len(self.reach)
        for (_, is_numbers), family in self.families.items():
            if is_numbers:
                scales[family] = 4 / self.reach[family] if self.reach[family] > 1e-24 else 0.0
        return np.array(scales)[self.family_of]

    def state_dict(self) -> dict[str, Any]:
        return {
            "names": list(self.places),
            "centres": self.centres[:],
            "reach": self.reach[:],
            "limits": self.limits.tolist(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, centre in zip(state["names"][1:], state["centres"][1:], strict=True):
            self.add(tuple(name), centre)
        self.reach = list(state["reach"])
        self.limits = np.array(state["limits"])


class Terms:
    """Encodes rows, and decides which of their features and segments get columns."""

    def __init__(self) -> None:
        self.context = Columns()
        self.features = Columns()
        self.pairs = [(0, 0)]
        """For each shared term, its places in c and in f. The first term is the bias."""
        self._sightings: Counter[Name] = Counter()
        self._first_item: dict[Name, Hashable] = {}
        """For a feature's levels that have no column yet, the item that each was seen with."""
        self._rows_seen = 0
        self._index_pairs()

    def encode(self, rows: Rows, learning: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' c and f, as (K, columns) arrays.

        Args:
            rows: The candidates.
            learning: Add columns for what is new. Each row is then encoded as it would be alone.
        """
        count = len(rows.outputs)
        if learning:
            self._admit_vectors(rows)
        context_cells: list[tuple[int, int, float]] = []
        feature_cells: list[tuple[int, int, float]] = []
        if rows.features is not None or rows.contexts is not None or rows.positions is not None:
            self._find_cells(rows, learning, context_cells, feature_cells)

        context = _from_cells(context_cells, count, len(self.context))
        features = _from_cells(feature_cells, count, len(self.features))
        keys, places, centres = self._layout_of(rows.vectors)
        if keys:
            features[:, places] = np.concatenate([rows.vectors[key] for key in keys], 1) - centres
        return context, features

    def columns_of(self, key: str, width: int) -> slice | None:
        """Return the columns of f that hold a vector, unless it is new or has changed its width."""
        return self._vector_columns.get((key, width))

    def shared(self, context: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return the (K, terms) values of the shared terms."""
        if context.shape[1] == 1:
            return features
        return context[:, self.context_places] * features[:, self.feature_places]

    def family_keys(self) -> list[tuple[str, str, int, int]]:
        """Return each shared term's family: its two keys, and their families' numbers."""
        context_keys = [key for key, _ in self.context.places]
        feature_keys = [key for key, _ in self.features.places]
        return [
            (
                context_keys[c],
                feature_keys[f],
                self.context.family_of[c],
                self.features.family_of[f],
            )
            for c, f in self.pairs
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "context": self.context.state_dict(),
            "features": self.features.state_dict(),
            "pairs": list(self.pairs),
            "sightings": list(self._sightings.items()),
            "first_item": list(self._first_item.items()),
            "rows_seen": self._rows_seen,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.context.load_state_dict(state["context"])
        self.features.load_state_dict(state["features"])
        self.pairs = list(state["pairs"])
        self._sightings = Counter(dict(state["sightings"]))
        self._first_item = dict(state["first_item"])
        self._rows_seen = state["rows_seen"]
        self._index_pairs()

    def _layout_of(self, vectors: dict[str, np.ndarray]) -> tuple[list[str], Any, np.ndarray]:
        """Return the keys of the vectors that have columns, those columns, and their centres."""
        widths = tuple([(key, values.shape[1]) for key, values in vectors.items()])
        if widths not in self._layouts:
            known = [vector for vector in widths if vector in self._vector_columns]
            every = np.arange(len(self.features))
            places: Any = [at for vector in known for at in every[self._vector_columns[vector]]]
            if places and places == list(range(places[0], places[-1] + 1)):
                places = slice(places[0], places[-1] + 1)  # That is quicker to write to.
            self._layouts[widths] = ([key for key, _ in known], places, self.centres[places])
        return self._layouts[widths]

    def _find_cells(
        self,
        rows: Rows,
        learning: bool,
        context_cells: list[tuple[int, int, float]],
        feature_cells: list[tuple[int, int, float]],
    ) -> None:
        """Append the (row, place, value) of each entry of the rows' dicts that has a column."""
        context = None
        in_context: list[tuple[int, float]] = []
        for row in range(len(rows.outputs)):
            if rows.contexts is not None:
                # The candidates of one request share a context, which is read once.
                if learning or rows.contexts[row] is not context:
                    context = rows.contexts[row]
                    entries = list(_entries(context or {}))
                    if learning:
                        self._admit_context(entries)
                    in_context = _place(entries, self.context)
                context_cells += [(row, place, value) for place, value in in_context]

            entries = [] if rows.features is None else list(_entries(rows.features[row]))
            if rows.positions is not None and rows.positions[row] > 1:
                entries.append((_position_name(rows.positions[row]), 1.0))
            if entries:
                if learning:
                    self._admit_features(entries, rows.items[row])
                in_features = _place(entries, self.features)
                feature_cells += [(row, place, value) for place, value in in_features]

    def _admit_vectors(self, rows: Rows) -> None:
        for key, values in rows.vectors.items():
            if (key, 0) not in self.features.places:
                for index, first in enumerate(values[0].tolist()):
                    self._add_feature((key, index), 0.0 if key == HEAD else first)

    def _admit_context(self, entries: list[tuple[Name, float]]) -> None:
        self._rows_seen += 1
        if self._rows_seen % _SIGHTING_PERIOD == 0:
            self._sightings.clear()
        for name, value in entries:
            if name in self.context.places or len(self.context) == MOST_CONTEXT_COLUMNS:
                continue
            self._sightings[name] += 1
            if self._sightings[name] >= _SIGHTINGS:
                place = self.context.add(name, value if isinstance(name[1], int) else 0.0)
                self.pairs.append((place, 0))
                self._add_crosses([(place, other) for other in range(1, len(self.features))])

    def _admit_features(self, entries: list[tuple[Name, float]], item: Hashable) -> None:
        places = self.features.places
        for name, value in entries:
            if name in places:
                continue
            key, part = name
            if key == POSITION:
                self._add_feature(name)
            elif len(places) - self.widths[HEAD] >= _MOST_FEATURE_COLUMNS:
                continue
            elif isinstance(part, int):
                self._add_feature(name, value)
            elif self._deserves_column(name, item):
                if (key, _OTHER_LEVELS) not in places:
                    # Levels that have not been shown share this one, and so are uncertain too.
                    self._add_feature((key, _OTHER_LEVELS))
                self._add_feature(name)

    def _deserves_column(self, name: Name, item: Hashable) -> bool:
        family = self.features.families.get((name[0], False))
        if self.features.family_of.count(family or -1) <= _FREE_LEVELS:
            return True
        if len(self._first_item) == _MOST_WAITING_LEVELS:
            self._first_item.clear()
        return self._first_item.setdefault(name, item) != item

    def _add_feature(self, name: Name, centre: float = 0.0) -> None:
        place = self.features.add(name, centre)
        self.pairs.append((0, place))
        self._add_crosses([(other, place) for other in range(1, len(self.context))])

    def _add_crosses(self, pairs: list[tuple[int, int]]) -> None:
        keys = [key for key, _ in self.features.places]
        wanted = [(c, f) for c, f in pairs if _is_users(keys[f])]
        crosses = len(self.pairs) + 1 - len(self.context) - len(self.features)
        self.pairs += wanted[: _MOST_CROSSES - crosses]
        self._index_pairs()

    def _index_pairs(self) -> None:
        self.context_places, self.feature_places = np.array(self.pairs).T.copy()
        self.centres = np.array(self.features.centres)
        names = self.features.places
        self.widths = Counter(key for key, part in names if isinstance(part, int))
        """How many numbers each key of the features has."""
        self._vector_columns = {
            (key, width): slice(names[key, 0], names[key, 0] + width)
            for key, width in self.widths.items()
            if (key, 0) in names
        }
        self._layouts: dict[Any, tuple[list[str], Any, np.ndarray]] = {}
        is_users = np.array([_is_users(key) for key, _ in names])
        is_plain = is_users[self.feature_places] & (self.context_places == 0)
        self.is_plain_feature = np.append(False, is_plain)
        """For each entry of a row (r, x), whether it is one of the user's features, uncrossed."""
        self.has_plain_features = bool(is_plain.any())


def compress(values: Any, xp: Any = np) -> Any:
    """Leave numbers near 0 as they are, and take the logarithm of large ones, such as prices."""
    return _LINEAR_RANGE * xp.asinh(values / _LINEAR_RANGE)


def _is_users(key: str) -> bool:
    return not key.startswith("\0")


def _position_name(position: int) -> Name:
    return POSITION, str(_POSITION_GROUP_ENDS.searchsorted(position))


def _entries(record: Record, prefix: str = "") -> Iterator[tuple[Name, float]]:
    """Yield the levels and numbers in a dict. A whole number may be either, so it is both."""
    for own_key, value in record.items():
        key = prefix + own_key
        if isinstance(value, str | bool):
            yield (key, str(value)), 1.0
        elif isinstance(value, int | float):
            if value == int(value):
                yield (key, str(int(value))), 1.0
            if abs(value) < _LARGEST_NUMBER:
                yield (key, 0), compress(value, math)
        elif isinstance(value, dict):
            yield from _entries(value, f"{key}.")
        elif value is not None:
            for index, element in enumerate(value):
                if isinstance(element, str):
                    yield (key, element), 1.0
                elif isinstance(element, int | float) and abs(element) < _LARGEST_NUMBER:
                    yield (key, index), compress(element, math)


def _place(entries: list[tuple[Name, float]], columns: Columns) -> list[tuple[int, float]]:
    """Return the places and centred values of those entries that have a column."""
    placed = []
    for name, value in entries:
        place = columns.places.get(name)
        if place is None and isinstance(name[1], str):
            place = columns.places.get((name[0], _OTHER_LEVELS))
        if place is not None:
            placed.append((place, value - columns.centres[place]))
    return placed


def _from_cells(cells: list[tuple[int, int, float]], count: int, width: int) -> np.ndarray:
    matrix = np.zeros((count, width))
    matrix[:, 0] = 1.0
    if cells:
        rows, places, values = zip(*cells, strict=True)
        matrix[rows, places] = values
    return matrix
