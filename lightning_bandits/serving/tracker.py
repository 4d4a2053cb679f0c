"""The decision tracker, which joins rewards to decisions and passes the results to the learner.

The store is the truth, and the learner is a cache of it. A reward is first written to the store,
and every worker then learns it by reading the store's entries in order.
"""

import hashlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING, Any

from lightning_bandits.errors import BanditError
from lightning_bandits.serving.decision_log import DecisionLog
from lightning_bandits.serving.decisions import DecisionIds, TrackedDecision
from lightning_bandits.serving.feedback import Feedback
from lightning_bandits.serving.learners.base import BaseLearner
from lightning_bandits.serving.observations import Correction, Lesson, Observation, Retraction
from lightning_bandits.serving.rankers.dicts import DictRanker
from lightning_bandits.serving.requests import Id
from lightning_bandits.serving.stats import Stats
from lightning_bandits.serving.stores import base
from lightning_bandits.serving.stores.base import Result, Store, StoreError, Transaction

if TYPE_CHECKING:
    from lightning_bandits.serving.stores.snapshots import Snapshots

logger = logging.getLogger(__name__)

_TICK = 1e-6  # seconds between decisions that are made together
_UNMISTAKABLE_ROWS = 32


class DecisionTracker:
    """Keeps each decision through its window, and tells the learner and the log what it earned.

    Args:
        store: Where the decisions are kept.
        learner: Is told of every reward.
        log: Gets a line for every decision that counts.
        snapshots: Those of a shared store.
    """

    def __init__(
        self,
        store: Store,
        learner: BaseLearner,
        log: DecisionLog | None,
        snapshots: "Snapshots | None" = None,
    ) -> None:
        self.store = store
        self.learner = learner
        self.log = log
        self.snapshots = snapshots
        self.ids = DecisionIds()
        self.last_learned = 0
        """The number of the last of the store's entries that the learner has been given."""
        self.unstored: dict[str, TrackedDecision] = {}
        """The decisions that were served while the store was unreachable."""
        self.announced_version: str | None = None
        """The outside ranker's version, as a worker last told the store."""
        self._own_retraction: str | None = None
        self._needs_snapshot_by: int | None = None
        """Until this entry, wait for the snapshot of a worker that has unlearned an old row."""
        self._last_opened = 0.0
        self._next_catch_up = 0.0
        self._has_served = False
        self._start_up_calls: Counter[str] = Counter()
        self._previous_digest = ""

    @property
    def logs_inputs(self) -> bool:
        """Whether all the candidates' inputs are recorded. Plain dicts are small enough to be."""
        chosen = self.learner.options.log_inputs
        if chosen is not None:
            return chosen
        is_recorded = self.log is not None or self.store.is_shared
        return is_recorded and isinstance(self.learner.ranker, DictRanker)

    def add(self, decisions: list[TrackedDecision], are_own_ids: bool) -> bool:
        """Open the decisions' windows, and return whether they are in a shared store."""
        if self.log is not None:
            self.log.check_room()
        now = self.store.now()
        for decision in decisions:
            if str(decision.id) in self.unstored:
                raise base.id_in_use_error(decision.id)
            self._last_opened = max(now, self._last_opened + _TICK)
            decision.opened = self._last_opened
        self._has_served = True
        try:
            self._store_page_of_unstored()
            self.store.add(decisions, are_own_ids)
        except StoreError as error:
            if self.learner.options.on_store_error == "raise":
                raise
            self._hold_until_reachable(decisions, error)
            return False
        return self.store.is_shared

    def observe(self, ids: list[Id], rewards: list[float], event: str) -> list[bool]:
        """Add a reward to each decision, or else to none. Return whether each counted."""
        keys = list(map(str, ids))

        def record(store: Transaction, feedback: Feedback) -> list[bool]:
            found = store.find(keys)
            for id, key, reward in zip(ids, keys, rewards, strict=True):
                if key in found:
                    feedback.check(found[key], reward, event)
                else:
                    self._check_known(store, id)
            pairs = zip(keys, rewards, strict=True)
            counted = [feedback.record(found.get(key), reward, event) for key, reward in pairs]
            feedback.settle()
            return counted

        self._store_all_unstored()
        counted, feedback = self._change(record, is_long=len(ids) > base.PAGE_ROWS)
        self._has_served = True
        with suppress(StoreError):  # The rewards are stored, and will be learned later.
            self._work_off(feedback.has_more, pages=1 + len(ids) // base.PAGE_ROWS)
        return counted

    def retract(self, id: Id) -> bool:
        """Take a decision out of the store, the learner and the log. Return whether it was in."""
        key = str(id)
        erased: dict[str, TrackedDecision] = {}

        def erase(store: Transaction, feedback: Feedback) -> bool:
            erased.update(store.find([key]))
            if not erased and self.learner.history.index_of(key) is None:
                self._check_known(store, id)
                return False
            feedback.retract(key, erased.get(key))
            return True

        self.sync()
        was_held, _ = self._change(erase)
        self._own_retraction = key
        for decision in erased.values():
            if decision.learned is not None and self.learner.may_have_outlived(key):
                self.learner.unlearn(decision.observation(decision.learned))
        self.sync()
        if self.log is not None and not was_held:
            self.log.erase(key)
        if self.snapshots is not None:
            self.snapshots.purge(self.learner, self.last_learned)
        return was_held

    def expire(self, age: float) -> int:
        """Close the windows that are at least that many seconds old. Return how many expired."""
        self._store_all_unstored()
        close_by = self.store.now() - age
        if age <= 0:  # This means all of them, even if the clock has been set back.
            newest = self.store.read(lambda store: store.opened_before_newest(0))
            close_by = max(close_by, newest, self._last_opened)
        self._last_opened = max(self._last_opened, close_by)
        total = 0
        while True:
            _, feedback = self._change(lambda _, feedback: feedback.settle(close_by), is_long=True)
            total += feedback.expired
            if not feedback.has_more:
                self.sync()
                return total

    def add_rows(self, observations: list[Observation]) -> None:
        """Pass on checked rows that belong to no decision."""
        digest = self._start_up_digest(observations)
        self.store.change(lambda store: store.add_rows(digest, observations), is_long=True)
        self.sync()

    def adopt(self, decisions: list[TrackedDecision], now: float) -> None:
        """Store a saved agent's open decisions, whose clock reads `now`.

        An empty entry marks that, so it happens once.
        """
        if decisions:
            shift = self.store.now() - now
            for decision in decisions:
                decision.opened += shift
            digest = _digest(ascii((decision.id, decision.time)) for decision in decisions)
            self.store.adopt(decisions, digest)

    def stats(self, may_settle: bool) -> Stats:
        if may_settle:
            with suppress(StoreError):
                self._store_page_of_unstored()
                self._settle_page()
        logistic = self.learner.options.loss == "logistic"
        return self.store.read(lambda store: store.state.totals.stats(store.made(), logistic))

    def catch_up(self) -> None:
        """Do a bounded share of `sync`, if that is due. Call it before reading the posterior."""
        if self.store.is_shared:
            now = time.monotonic()
            if now < self._next_catch_up:
                return
            self._next_catch_up = now + self.learner.options.sync_every
        with suppress(StoreError):  # A decision can do without the newest rewards.
            self._store_page_of_unstored()
            self._work_off(self._settle_page(), pages=1)

    def sync(self) -> int:
        """Learn all that is due, and return how many entries that was."""
        start = self.last_learned
        self._store_all_unstored()
        while self._settle_page(is_long=True):
            pass
        self.learn_entries()
        self._snapshot_if_due()
        return self.last_learned - start

    def learn_entries(self) -> None:
        """Learn all that the store has numbered."""
        while self._learn_page(is_long=True):
            pass

    def start_from_snapshot(self) -> bool:
        """Go on from a snapshot that knows more than the learner, and return whether one does."""
        assert self.snapshots is not None
        return self._go_on_from(self.snapshots.best(self.learner, self.last_learned))

    def _go_on_from(self, found: tuple[int, dict[str, Any]] | None) -> bool:
        """Replace the learner by a snapshot's, if one was found."""
        if found is None:
            return False
        number, state = found
        learner = type(self.learner)(self.learner.ranker.renewed(), self.learner.options)
        learner.load_state_dict(state)
        self.learner = learner
        self.last_learned = number
        return True

    def _change(
        self, work: Callable[[Transaction, Feedback], Result], is_long: bool = False
    ) -> tuple[Result, Feedback]:
        """Run one transaction, and then log the decisions that it has made count."""

        def transaction(store: Transaction) -> tuple[Result, Feedback]:
            feedback = Feedback(store, self.learner.options, self.store.now())
            return work(store, feedback), feedback

        result, feedback = self.store.change(transaction, is_long)
        if self.log is not None:
            self.log.write(feedback.counted)
        return result, feedback

    def _check_known(self, store: Transaction, id: Id) -> None:
        if store.has_dropped(str(id)) or (id in self.ids and not self.store.is_shared):
            return
        if self.store.is_shared:
            raise StoreError(
                f"There is no decision with the id {id!r} in the store {self.store.name}. If "
                "another worker has yet to store it, send the reward again."
            )
        raise BanditError(
            f"There is no decision with the id {id!r}. It may have been made by another process "
            "or after the last save. A store keeps decisions for all of them."
        )

    def _work_off(self, has_more: bool, pages: int) -> None:
        """Settle and learn that many pages at most. The next requests share out the rest."""
        for _ in range(pages - 1):
            has_more = has_more and self._settle_page()
            self._learn_page()
        if self._learn_page() or has_more:
            self._next_catch_up = 0.0
        else:
            self._snapshot_if_due()

    def _settle_page(self, is_long: bool = False) -> bool:
        """Count and expire a page of decisions, and return whether there may be more."""

        def is_settled(store: Transaction) -> bool:
            self.announced_version = store.state.settings.get("version")
            return Feedback(store, self.learner.options, self.store.now()).is_settled()

        if self.store.read(is_settled):  # Looking first spares a shared store's lock.
            return False
        _, feedback = self._change(lambda _, feedback: feedback.settle(), is_long)
        return feedback.has_more

    def _learn_page(self, is_long: bool = False) -> bool:
        """Learn the store's next entries, and return whether there are more."""
        page = self.store.entries_after(self.last_learned, is_long)
        if page is None:
            if not self.start_from_snapshot():
                raise BanditError(
                    f"The store {self.store.name} has been pruned, and the snapshot that stands "
                    "for the pruned rows is damaged or gone. Restore a backup, or call snapshot() "
                    "in a worker that is still running."
                )
            return True
        if page.lessons:
            if self.snapshots is not None and any(map(self._cannot_unlearn, page.lessons)):
                self._needs_snapshot_by = page.last_number + base.PAGE_ROWS
            self.learner.learn(page.lessons)
            self._keep_log_true(page.lessons)
        self.last_learned = page.last_number
        return page.has_more

    def _keep_log_true(self, lessons: list[Lesson]) -> None:
        """Each worker corrects the lines that it wrote, whichever of them took the reward."""
        if self.log is None:
            return
        for lesson in lessons:
            if isinstance(lesson, Retraction):
                self.log.erase(lesson.id)
            elif isinstance(lesson, Correction):
                observation = lesson.observation
                assert observation.id is not None
                self.log.correct(observation.id, observation.reward, not self.store.is_shared)

    def _cannot_unlearn(self, lesson: Lesson) -> bool:
        """Return whether another worker has retracted a row that may have left the history.

        The store has erased that row, so only the worker that read it last can subtract it.
        """
        if not isinstance(lesson, Retraction) or lesson.id == self._own_retraction:
            return False
        return self.learner.may_have_outlived(lesson.id)

    def _snapshot_if_due(self) -> None:
        if self.snapshots is None:
            return
        if self._needs_snapshot_by is not None:
            is_replaced = self._go_on_from(self.snapshots.after_retraction(self.learner))
            if is_replaced:
                self.learn_entries()
            elif self.last_learned < self._needs_snapshot_by:
                return  # A snapshot from here would still hold the row.
            self._needs_snapshot_by = None
        self.snapshots.take_if_due(self.learner, self.last_learned)

    def _start_up_digest(self, observations: list[Observation]) -> str | None:
        """Return what identifies rows that every worker, at every restart, may pass again."""
        is_warm_start = bool(observations) and observations[0].trained_on
        is_few = len(observations) < _UNMISTAKABLE_ROWS
        if self._has_served and not is_warm_start:
            return None
        digest = _digest(map(_digest_text, observations))
        if not is_warm_start:
            # A few rows may be equal by chance, so the calls before them must be equal too.
            digest = _digest(["learn", self._previous_digest if is_few else "", digest])
            self._previous_digest = digest
        repeats = self._start_up_calls[digest]
        self._start_up_calls[digest] += 1
        # A process that does nothing but learn has long left its start-up.
        self._has_served |= len(self._start_up_calls) > base.PAGE_ROWS
        return f"{digest}+{repeats}" if repeats else digest

    def _hold_until_reachable(self, decisions: list[TrackedDecision], error: StoreError) -> None:
        if len(self.unstored) + len(decisions) > base.MOST_OPEN:
            raise base.too_many_error() from error
        if not self.unstored:
            logger.warning(f"{error} Decisions are held until it is back.")
        self.unstored.update((str(decision.id), decision) for decision in decisions)

    def _store_page_of_unstored(self) -> None:
        if self.unstored:
            page = list(islice(self.unstored.values(), base.PAGE_ROWS))
            self.store.adopt(page, digest=None)
            for decision in page:
                del self.unstored[str(decision.id)]

    def _store_all_unstored(self) -> None:
        while self.unstored:
            self._store_page_of_unstored()


def _digest_text(observation: Observation) -> str:
    """Spell out a row for a digest.

    Stores hold such digests, so this text is part of their format. If it changed, a worker would
    count again a warm start that its store already has.
    """
    row, reward, item, position, context = observation[:5]
    text = f"Played(row={row!a}, reward={reward!a}, item={item!a}, place={position!a})"
    return text if context is None else f"{text}{context!a}"


def _digest(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode())
    return digest.hexdigest()
