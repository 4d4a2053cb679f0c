"""When a decision counts, and what it has earned.

Sites report clicks and never their absence. So decisions count in the order that they were made,
each once it has had a reward or has waited for longer than most rewards take. No click is then seen
before its silent peers. A reward that comes later, but within the window, is a correction.
"""

import math
from typing import Any

from lightning_bandits.errors import BanditError
from lightning_bandits.serving.decisions import TrackedDecision
from lightning_bandits.serving.options import Options
from lightning_bandits.serving.stores import base
from lightning_bandits.serving.stores.base import Transaction

_MOMENT = 5.0
"""Seconds. Rewards that come sooner are timed in decisions, so that a simulation repeats."""

_COMMON_SILENCE = 0.2


class Feedback:
    """Applies rewards and the passing of time to a store, within one transaction.

    Args:
        store: The transaction.
        options: The agent's. Those that the store has a setting for give way to it.
        now: The time by the store's clock.

    Attributes:
        counted: The decisions that have just begun to count, which are to be logged.
        expired: How many decisions have just expired.
        has_more: Whether `settle` stopped at the end of a page.
    """

    def __init__(self, store: Transaction, options: Options, now: float) -> None:
        self.counted: list[TrackedDecision] = []
        self.expired = 0
        self.has_more = False
        self._store = store
        self._state = store.state
        self._totals = store.state.totals
        self._options = options
        self._now = now
        self._closed_by = now - self._setting("expire_after")

    def check(self, decision: TrackedDecision, reward: float, event: str) -> None:
        """Refuse an event that would take the decision's reward out of the loss's range."""
        events = decision.events or {}
        is_too_large = reward + sum(events.values()) > 1 + 1e-9
        if self._options.loss == "logistic" and is_too_large and event not in events:
            raise BanditError(
                f"The rewards of decision {decision.id!r} would add up to more than 1, which the "
                "logistic loss cannot learn. Use loss='squared'."
            )

    def record(self, decision: TrackedDecision | None, reward: float, event: str) -> bool:
        """Add a reward to a decision, or to one that is gone. Return whether it counted."""
        totals = self._totals
        if decision is None or self._is_closed(decision):
            totals.late += 1
            return False
        if decision.events is None:
            self._note_delay(decision)
            totals.observed += 1
            totals.silent -= decision.number is not None
            decision.events = {}
        elif event in decision.events:
            totals.repeated += 1
            return False
        decision.events[event] = reward
        self._state.saw_negative |= reward < 0

        if decision.number is not None:
            self._revise(decision, sum(decision.events.values()))
        elif self._silent_reward() is None:  # Its silent peers will never count.
            self._release([decision])
        else:
            self._store.update(decision)
        return True

    def retract(self, id: str, decision: TrackedDecision | None) -> None:
        """Take a decision out of the store, and out of the totals unless it has been pruned."""
        totals = self._totals
        totals.retracted += 1
        if decision is not None:
            totals.tally(decision, -1)
            totals.withdrawn += decision.events is None and not decision.expired
        self._store.erase(id)

    def is_settled(self) -> bool:
        """Return whether `settle` would find nothing to do."""
        store = self._store
        has_due = store.may_have_waiting() and store.due(self._overdue_by())
        return not has_due and not store.needs_closing(self._closed_by)

    def settle(self, close_by: float = -math.inf) -> None:
        """Count a page of the decisions that are due, and expire one of those whose window closed.

        Args:
            close_by: Also close the windows that opened by this time.
        """
        self._closed_by = max(self._closed_by, close_by)
        due = self._store.due(self._overdue_by())
        self._release(due)
        self.has_more = len(due) == base.PAGE_ROWS
        if self.has_more:
            return

        silent = self._store.silent(self._closed_by)
        for decision in silent:
            decision.expired = True
            if decision.reward is not None and decision.learned is None:
                self._revise(decision, decision.reward)
            else:
                self._store.update(decision)
        self.expired = len(silent)
        self._totals.expired += len(silent)
        self.has_more = len(silent) == base.PAGE_ROWS
        self._state.closed_through = max(self._state.closed_through, self._closed_by)
        self._store.close()

    def _setting(self, name: str) -> Any:
        return self._state.settings.get(name, getattr(self._options, name))

    def _is_closed(self, decision: TrackedDecision) -> bool:
        if decision.expired or decision.opened <= self._closed_by:
            return True
        # Closing marks each silent decision, and leaves the others to one time for them all.
        return decision.events is not None and decision.opened <= self._state.closed_through

    def _silent_reward(self) -> float | None:
        """Return what silence earns. Among negative rewards, 0 might be the best of all."""
        reward = self._setting("default_reward")
        if reward == "auto":
            return None if self._state.saw_negative else 0.0
        return reward

    def _note_delay(self, decision: TrackedDecision) -> None:
        seconds = self._now - decision.opened
        self._state.seconds_late.add(seconds)
        if seconds < _MOMENT:
            self._state.decisions_late.add(self._store.count_newer(decision))

    def _overdue_by(self) -> float:
        """Return the time by which a decision must have been made, for its silence to count."""
        most_waiting = self._setting("max_pending") or math.inf
        seconds = self._state.seconds_late.most()
        if seconds < _MOMENT:
            seconds = _MOMENT
            most_waiting = min(most_waiting, self._state.decisions_late.most() + 1)
        time = max(self._closed_by, self._now - seconds)
        if most_waiting == math.inf:
            return time
        return max(time, self._store.opened_before_newest(int(most_waiting)))

    def _release(self, decisions: list[TrackedDecision]) -> None:
        """Number the decisions, and so let them count."""
        totals = self._totals
        totals.counted += len(decisions)
        totals.silent += sum(decision.events is None for decision in decisions)
        # Where nearly every decision gets a reward, a silent one is only slow. Under the squared
        # loss a 0 may be far from any real reward, so the learner then waits for the window.
        is_rare = totals.silent < _COMMON_SILENCE * totals.counted
        learner_waits = is_rare and self._options.loss == "squared"

        for decision in decisions:
            decision.number = self._state.next_number()
            if decision.events is None:
                decision.reward = self._silent_reward()
                decision.learned = None if learner_waits else decision.reward
            else:
                decision.reward = sum(decision.events.values())
                decision.learned = decision.reward
            totals.tally(decision)
            self._store.release(decision)
            if decision.reward is not None:
                self.counted.append(decision)

    def _revise(self, decision: TrackedDecision, reward: float) -> None:
        """Change the reward of a decision that has been numbered."""
        if decision.reward is None:
            self.counted.append(decision)
        self._totals.tally(decision, -1)
        decision.reward = reward
        self._totals.tally(decision)
        learned = decision.learned
        decision.learned = reward
        self._store.update(decision)
        if reward != learned:
            self._store.revise(decision, learned)
