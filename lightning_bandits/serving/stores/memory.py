"""The store of an agent that has no database."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import replace
from itertools import islice, takewhile
from typing import Any

from lightning_bandits.serving.decisions import (
    TrackedDecision,
    decisions_from_state,
    decisions_to_state,
)
from lightning_bandits.serving.observations import Correction, Lesson, Observation, Retraction
from lightning_bandits.serving.stats import Made
from lightning_bandits.serving.stores import base
from lightning_bandits.serving.stores.base import Page, Result, SharedState, Store, Transaction

_MOST_DROPPED_IDS = 1_000_000


class MemoryStore(Store, Transaction):
    """Holds the open decisions of one process. The agent's lock makes each call a transaction.

    Args:
        most_closed: How many closed decisions to keep as well, so that they can be retracted.
    """

    def __init__(self, most_closed: int) -> None:
        self.state = SharedState()
        self._most_closed = most_closed
        self._made = Made()
        self._open: OrderedDict[str, tuple[int, TrackedDecision]] = OrderedDict()
        """Each with the count of decisions before it."""
        self._waiting: deque[TrackedDecision] = deque()
        self._silent: OrderedDict[str, TrackedDecision] = OrderedDict()
        self._closed: OrderedDict[str, TrackedDecision] = OrderedDict()
        self._own_ids: OrderedDict[str, None] = OrderedDict()
        """The newest ids that callers gave. The agent knows its other ids by their ranges."""
        self._digests: set[str] = set()
        self._entries: deque[tuple[int, list[Lesson]]] = deque()

    def now(self) -> float:
        return time.time()

    def add(self, decisions: list[TrackedDecision], are_own_ids: bool) -> None:
        if len(self._open) + len(decisions) > base.MOST_OPEN:
            raise base.too_many_error()
        ids = [str(decision.id) for decision in decisions]
        if are_own_ids:
            for id, decision in zip(ids, decisions, strict=True):
                if id in self._own_ids or id in self._open or id in self._closed:
                    raise base.id_in_use_error(decision.id)
            self._own_ids.update(dict.fromkeys(ids))
            while len(self._own_ids) > _MOST_DROPPED_IDS:
                self._own_ids.popitem(last=False)
        for place, (id, decision) in enumerate(zip(ids, decisions, strict=True)):
            self._open[id] = (self._made.decisions + place, decision)
            self._silent[id] = decision
        self._waiting.extend(decisions)
        self._made.add(decisions)

    def read(self, work: Callable[[Transaction], Result]) -> Result:
        return work(self)

    def change(self, work: Callable[[Transaction], Result], is_long: bool = False) -> Result:
        return work(self)

    def entries_after(self, number: int, is_long: bool = False) -> Page:
        while self._entries and self._entries[0][0] <= number:
            self._entries.popleft()
        lessons = [lesson for _, entry in self._entries for lesson in entry]
        return Page(lessons, self.state.last_number, has_more=False)

    def made(self) -> Made:
        return self._made

    def find(self, ids: list[str]) -> dict[str, TrackedDecision]:
        found = {}
        for id in ids:
            if id in self._open:
                _, found[id] = self._open[id]
            elif id in self._closed:
                found[id] = self._closed[id]
        return found

    def has_dropped(self, id: str) -> bool:
        return id in self._own_ids

    def count_newer(self, decision: TrackedDecision) -> int:
        before, _ = self._open[str(decision.id)]
        return self._made.decisions - before - 1

    def opened_before_newest(self, count: int) -> float:
        return self._waiting[-count - 1].opened if count < len(self._waiting) else 0.0

    def due(self, overdue_by: float) -> list[TrackedDecision]:
        found: list[TrackedDecision] = []
        for decision in self._waiting:
            is_awaited = decision.events is None and decision.opened > overdue_by
            if is_awaited or len(found) == base.PAGE_ROWS:
                break
            if decision.number is None:
                found.append(decision)
        return found

    def silent(self, opened_by: float) -> list[TrackedDecision]:
        old = takewhile(lambda decision: decision.opened <= opened_by, self._silent.values())
        return list(islice(old, base.PAGE_ROWS))

    def update(self, decision: TrackedDecision) -> None:
        if decision.events is not None or decision.expired:
            self._silent.pop(str(decision.id), None)

    def release(self, decision: TrackedDecision) -> None:
        assert decision.number is not None
        self.update(decision)
        while self._waiting and self._waiting[0].number is not None:
            self._waiting.popleft()
        if decision.learned is not None:
            self._entries.append((decision.number, [decision.observation(decision.learned)]))

    def revise(self, decision: TrackedDecision, learned: float | None) -> None:
        assert decision.learned is not None
        lesson = Correction(decision.observation(decision.learned), learned)
        self._entries.append((self.state.next_number(), [lesson]))

    def erase(self, id: str) -> None:
        _, decision = self._open.pop(id, (0, None))
        if decision is not None and decision.number is None:
            self._waiting = deque(other for other in self._waiting if other is not decision)
        self._silent.pop(id, None)
        self._closed.pop(id, None)
        self._entries.append((self.state.next_number(), [Retraction(id)]))

    def add_rows(self, digest: str | None, observations: list[Observation]) -> bool:
        if digest in self._digests:
            return False
        if digest is not None:
            self._digests.add(digest)
        self._entries.append((self.state.next_number(), list(observations)))
        return True

    def may_have_waiting(self) -> bool:
        return bool(self._waiting)

    def needs_closing(self, opened_by: float) -> bool:
        return any(decision.opened <= opened_by for _, decision in islice(self._open.values(), 1))

    def close(self) -> None:
        while self._open:
            id, (_, decision) = next(iter(self._open.items()))
            if decision.opened > self.state.closed_through or id in self._silent:
                break
            del self._open[id]
            # Only the log and the learner's counts of offers needed the other candidates.
            self._closed[id] = replace(decision, candidates=0, item_ids=None, inputs=None)
        while len(self._closed) > self._most_closed:
            self._closed.popitem(last=False)

    def open_decisions(self) -> list[TrackedDecision]:
        """Return the decisions whose windows are open, oldest first."""
        return [decision for _, decision in self._open.values()]

    def disown(self) -> None:
        """Leave the open decisions to another process."""
        self.state.totals.withdrawn += len(self._silent)
        for id in self._open:
            self._own_ids.pop(id, None)
        self._open.clear()
        self._waiting.clear()
        self._silent.clear()

    def state_dict(self) -> dict[str, Any]:
        made = self._made
        return {
            "shared": self.state.state_dict(),
            "last_number": self.state.last_number,
            "made": {"decisions": made.decisions, "non_greedy": made.non_greedy, "cost": made.cost},
            "open": decisions_to_state(self.open_decisions()),
            "closed": decisions_to_state(list(self._closed.values())),
            "own_ids": "\n".join(self._own_ids),
            "digests": sorted(self._digests),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state.

        No reward could be delivered meanwhile, so the windows go on from the newest decision.
        """
        settings = self.state.settings
        self.state = SharedState.from_state_dict(state["shared"], settings, state["last_number"])
        self._made = Made(**state["made"])
        self._own_ids = OrderedDict.fromkeys(state["own_ids"].splitlines())
        self._digests = set(state["digests"])
        closed = decisions_from_state(state["closed"])
        still_open = decisions_from_state(state["open"])
        newest = max([self.state.closed_through] + [one.opened for one in still_open[-1:]])
        pause = self.now() - newest
        self.state.closed_through += pause

        for decision in closed:
            decision.opened += pause
            self._closed[str(decision.id)] = decision
        for before, decision in enumerate(still_open, self._made.decisions - len(still_open)):
            decision.opened += pause
            self._open[str(decision.id)] = (before, decision)
            if decision.number is None:
                self._waiting.append(decision)
            if decision.events is None and not decision.expired:
                self._silent[str(decision.id)] = decision
