"""Logged events, as a reader hands them to the cache and as the cache hands them out.

Shapes: N events, d context columns, P distinct pools of candidates, K candidates in the largest.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Events:
    """Consecutive events of a `ClickLog`."""

    context: np.ndarray
    """(N, d) float32, not standardised unless `read` was asked to. A missing number is its column's mean."""
    pools: np.ndarray
    """(P, K) int64 item codes, padded with -1."""
    pool: np.ndarray
    """(N,) int64, each event's row of `pools`."""
    shown: np.ndarray
    """(N,) int64, the shown item's position in its pool."""
    click: np.ndarray
    """(N,) float32; any finite number where the log has rewards."""
    propensity: np.ndarray
    """(N,) float64, NaN where unknown."""
    rates: np.ndarray | None = None
    """(N, K) float32 true click rates of a synthetic log, 0 for padding."""

    def __len__(self) -> int:
        return len(self.shown)

    @property
    def candidates(self) -> np.ndarray:
        """(N, K) item codes, padded with -1."""
        return self.pools[self.pool]


@dataclass(frozen=True)
class Batch:
    """Checked events from one reader. The context is split so that 0/1 columns take a bit each."""

    source: np.ndarray
    line: np.ndarray
    time: np.ndarray
    numbers: np.ndarray
    flags: np.ndarray
    pools: Sequence[Sequence[str]]
    pool: np.ndarray
    shown: np.ndarray
    click: np.ndarray
    propensity: np.ndarray


@dataclass
class Reading:
    """What a reader makes of a log. `item_features` and `notes` may grow until `batches` is used up."""

    batches: Iterator[Batch]
    number_names: list[str] = field(default_factory=list)
    flag_names: list[str] = field(default_factory=list)
    item_feature_names: list[str] = field(default_factory=list)
    item_features: dict[str, np.ndarray] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    truth: dict[str, Any] | None = None
    line_word: str = "line"
    sparse: bool = False
