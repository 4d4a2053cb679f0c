"""What the decision tracker needs of a store, whether that is in memory or in a database.

A store holds the decisions, one state that all its workers share, and a numbered list of entries.
Workers learn by reading those entries in order, so they all learn alike.
"""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from lightning_bandits.errors import BanditError
from lightning_bandits.serving.decisions import TrackedDecision
from lightning_bandits.serving.observations import Lesson, Observation
from lightning_bandits.serving.requests import Id
from lightning_bandits.serving.stats import Made, Totals

Result = TypeVar("Result")

PAGE_ROWS = 1000
"""The most rows that one transaction reads or changes, beyond those that the caller names."""

MOST_OPEN = 5_000_000
"""The most decisions that a process's memory holds within their windows."""

_BUCKETS_PER_DOUBLING = 4
_LONGEST_MEMORY = 4096  # delays


class StoreError(BanditError):
    """The store cannot take this call now. It is unacknowledged, and safe to repeat."""


class Delays:
    """A histogram of how long rewards have taken, which slowly forgets."""

    def __init__(self, counts: list[Any] | None = None) -> None:
        self._counts: dict[int, float] = defaultdict(float, counts or [])
        self._total: float = sum(self._counts.values())

    def add(self, delay: float) -> None:
        self._counts[math.ceil(_BUCKETS_PER_DOUBLING * math.log2(1 + max(delay, 0)))] += 1
        self._total += 1
        if self._total > _LONGEST_MEMORY:
            halved = {bucket: count / 2 for bucket, count in self._counts.items() if count > 0.01}
            self._counts = defaultdict(float, halved)
            self._total = sum(self._counts.values())

    def most(self) -> float:
        """Return a little more than the delay within which nine rewards in ten come."""
        later = 0.0
        for bucket in sorted(self._counts, reverse=True):
            later += self._counts[bucket]
            if later > 0.1 * self._total:
                return 1.15 * (2 ** (bucket / _BUCKETS_PER_DOUBLING) - 1)
        return math.inf

    def as_list(self) -> list[list[Any]]:
        return [list(pair) for pair in self._counts.items()]


@dataclass
class SharedState:
    """What a store holds once."""

    settings: dict[str, Any] = field(default_factory=dict)
    """The options that its workers have chosen."""
    last_number: int = 0
    totals: Totals = field(default_factory=Totals)
    seconds_late: Delays = field(default_factory=Delays)
    decisions_late: Delays = field(default_factory=Delays)
    """For rewards that came within moments, how many more decisions had been made by then."""
    closed_through: float = 0.0
    """The windows that opened by this time have been closed."""
    saw_negative: bool = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "totals": self.totals.state_dict(),
            "seconds_late": self.seconds_late.as_list(),
            "decisions_late": self.decisions_late.as_list(),
            "closed_through": self.closed_through,
            "saw_negative": self.saw_negative,
        }

    @classmethod
    def from_state_dict(
        cls, state: dict[str, Any], settings: dict[str, Any], last_number: int
    ) -> Self:
        return cls(
            settings=settings,
            last_number=last_number,
            totals=Totals.from_state_dict(state["totals"]),
            seconds_late=Delays(state["seconds_late"]),
            decisions_late=Delays(state["decisions_late"]),
            closed_through=state["closed_through"],
            saw_negative=state["saw_negative"],
        )

    def next_number(self) -> int:
        self.last_number += 1
        return self.last_number


class Transaction(ABC):
    """A view of a store that no other worker changes. Ids are given as text.

    A decision is waiting until it has a number, and silent until it has a reward or expires.
    """

    state: SharedState

    @abstractmethod
    def made(self) -> Made:
        """Return the sums over all the decisions that were ever made."""

    @abstractmethod
    def find(self, ids: list[str]) -> dict[str, TrackedDecision]:
        """Return those of the decisions that the store still has."""

    @abstractmethod
    def has_dropped(self, id: str) -> bool:
        """Return whether the store once had a decision with that id."""

    @abstractmethod
    def count_newer(self, decision: TrackedDecision) -> int:
        """Return how many decisions were made after this one."""

    @abstractmethod
    def opened_before_newest(self, count: int) -> float:
        """Return when the waiting decision before the newest `count` opened, or else 0."""

    @abstractmethod
    def due(self, overdue_by: float) -> list[TrackedDecision]:
        """Return a page of the waiting decisions, up to the first silent one after that time."""

    @abstractmethod
    def silent(self, opened_by: float) -> list[TrackedDecision]:
        """Return a page of the silent decisions that opened by that time, oldest first."""

    @abstractmethod
    def update(self, decision: TrackedDecision) -> None:
        """Record a decision's changed events, expiry or reward."""

    @abstractmethod
    def release(self, decision: TrackedDecision) -> None:
        """Record a decision that has just been numbered. It is the entry with that number."""

    @abstractmethod
    def revise(self, decision: TrackedDecision, learned: float | None) -> None:
        """Add an entry which says that a decision's `learned` has changed from that value."""

    @abstractmethod
    def erase(self, id: str) -> None:
        """Delete all that is held of a decision but its id, and add an entry that retracts it."""

    @abstractmethod
    def add_rows(self, digest: str | None, observations: list[Observation]) -> bool:
        """Add an entry of rows, unless that digest is known. Return whether it was added."""

    def may_have_waiting(self) -> bool:
        """Return False if it takes no work to know that no decision is waiting."""
        return True

    def needs_closing(self, opened_by: float) -> bool:
        """Return whether there is work in closing the windows that opened by that time."""
        return bool(self.silent(opened_by))

    def close(self) -> None:  # noqa: B027
        """Take note that `state.closed_through` has moved on."""


class Page(NamedTuple):
    """Some entries of a store."""

    lessons: list[Lesson]
    last_number: int
    has_more: bool


class Store(ABC):
    """Where decisions are kept."""

    is_shared = False
    """Whether other processes may use it too."""
    name = "this process"

    @abstractmethod
    def now(self) -> float:
        """Return the time by the store's clock, in seconds."""

    @abstractmethod
    def add(self, decisions: list[TrackedDecision], are_own_ids: bool) -> None:
        """Take new decisions, or none of them if a caller's own id has been used before."""

    def adopt(self, decisions: list[TrackedDecision], digest: str | None) -> None:
        """Take decisions that were made without this store, but for those that it has had.

        Args:
            decisions: They may have had rewards.
            digest: If it is known, nothing is taken.
        """
        raise NotImplementedError("Only a shared store takes decisions from elsewhere.")

    @abstractmethod
    def read(self, work: Callable[[Transaction], Result]) -> Result:
        """Return the result of a function that changes nothing."""

    @abstractmethod
    def change(self, work: Callable[[Transaction], Result], is_long: bool = False) -> Result:
        """Return the result of a function that runs as one transaction.

        Args:
            work: It may run twice. If it refuses, it must do so before it changes anything.
            is_long: Whether this is housekeeping, which may wait for longer than a request.
        """

    @abstractmethod
    def entries_after(self, number: int, is_long: bool = False) -> Page | None:
        """Return the next entries, or None if they have been pruned."""


def id_in_use_error(id: Id) -> BanditError:
    """Return the error for a caller's id that an earlier decision has."""
    return BanditError(f"The id {id!r} belongs to an earlier decision.")


def too_many_error() -> BanditError:
    """Return the error for a process that holds as many decisions as it may."""
    return BanditError(
        f"This process already holds {MOST_OPEN:,} decisions whose windows are open. Use a store "
        "that is reachable, or a shorter expire_after. In a simulation, call expire()."
    )
