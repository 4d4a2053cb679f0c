"""What the two learners share: the history, changes to it, and going from ranker to ranker."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from lightning_bandits.core.types import ALONE, Inputs, Team
from lightning_bandits.core.wrapped.inspection import not_finite_error
from lightning_bandits.errors import BanditError
from lightning_bandits.serving.export import PosteriorFunction
from lightning_bandits.serving.observations import (
    Correction,
    Lesson,
    Observation,
    ReplayBuffer,
    Retraction,
    rewards_of,
)
from lightning_bandits.serving.options import Options
from lightning_bandits.serving.rankers.base import Ranker
from lightning_bandits.serving.rankers.model import ModelRanker
from lightning_bandits.serving.requests import Request, all_finite, by_name

_REBUILDS_PER_WINDOW = 10
_SHORT_HISTORY = 5000
"""Up to this many rewards, taking one back means learning the others again, which is exact."""
_MOST_EARLIER_RANKERS = 3
_LIMIT_RATIO = 10.0


class Scores(NamedTuple):
    """The Gaussians that K candidates' scores are drawn from."""

    mean: np.ndarray
    std: np.ndarray
    ranking: np.ndarray | None
    """The ranker's own scores, if there is a holdout."""
    small_gap: float = 0.0
    """Showing a candidate whose mean is this close to the best costs little."""


class BaseLearner(ABC):
    """Gives a posterior over candidates' scores, and updates it from lessons.

    Args:
        ranker: Gives the scores that learning starts from.
        options: The agent's options.
    """

    def __init__(self, ranker: Ranker, options: Options) -> None:
        self.ranker = ranker
        self.options = options
        self.history = ReplayBuffer(options.window or options.max_history)
        self._other_rows = 0
        """How many rows came from warm starts, or have been retracted."""
        self._rows_since_rebuild = 0
        self._largest: list[Observation] = []
        """Under the squared loss, those with the three largest rewards, largest first."""
        self._earlier: dict[str, dict[str, Any]] = {}
        """What was learned with the last few rankers, by their identities."""

    @property
    def rows_known(self) -> int:
        """How many rows the learned state stands for."""
        return self.history.total + self._other_rows

    def scores(self, requests: list[Request]) -> Scores:
        """Return the finite scores of all the candidates of one group of requests."""
        try:
            scores = self._scores(requests)
        except BanditError as error:
            if isinstance(self.ranker, ModelRanker):
                differences = self.ranker.layout.shape_differences(requests[0].inputs)
                if differences:
                    raise BanditError(" ".join([*differences, str(error)])) from error
            raise
        if not all_finite(scores.mean + scores.std):
            raise not_finite_error(int(np.isfinite(scores.mean + scores.std).argmin()))
        return scores

    def learn(self, lessons: Sequence[Lesson]) -> None:
        """Learn in order. The result is the same as if the lessons had come one by one."""
        for kind, group in groupby(lessons, _kind_of):
            run: list[Any] = list(group)
            if kind == "rewards":
                self._learn_rewards(run)
            elif kind == "warm start":
                self.warm_start(run)
            elif kind == "retractions":
                self._retract(run)
            else:
                for correction in run:
                    self._correct(correction)

    def warm_start(self, observations: list[Observation], team: Team = ALONE) -> None:
        """Become as certain as rows that the model was trained on allow.

        Args:
            observations: The rows, with or without rewards.
            team: If several processes share the work, each passes its own share of the rows.
        """
        for _, run in groupby(observations, lambda observation: observation.reward is None):
            self._warm_start(list(run), team)
        self._other_rows += len(observations)

    def may_have_outlived(self, id: str) -> bool:
        """Return whether a decision's reward may be in what is learned, though not in the history.

        With a window or a discount, one that old has been forgotten.
        """
        forgets = self.options.window or self.options.discount < 1
        return not forgets and not self.history.is_whole and self.history.index_of(id) is None

    def unlearn(self, observation: Observation) -> None:
        """Take out a reward that has left the history."""
        self._earlier = {}  # What was learned with those may hold the row too.
        observation = self._trimmed(observation)
        reward = self.limited([observation]).item()
        self._largest = [other for other in self._largest if other.id != observation.id]
        self._forget_old(observation, reward)

    def rebuild(self) -> None:
        """Learn again from the history, after the model has been trained further."""
        self._rebuild(retrained=True)
        self._rows_since_rebuild = 0

    def varying_axes(self, example: Inputs) -> set[tuple[str | None, int]]:
        """Return the (input name, axis) pairs whose length in the history is not the example's."""
        lengths = {name: values.shape for name, values in by_name(example).items()}
        varying = set()
        for schema in {observation.row[0] for observation in self.history}:
            for name, _, shape in schema:
                pairs = zip(shape, lengths.get(name, ())[1:], strict=False)
                varying |= {(name, axis) for axis, (a, b) in enumerate(pairs, start=1) if a != b}
        return varying

    def state_dict(self, weights: bool = True) -> dict[str, Any]:
        """Return the history and all that has been learned, with the ranker's weights if asked."""
        return {
            "identity": self.ranker.identity,
            "ranker": self.ranker.state_dict(weights),
            "learned": self._learned_state(),
            "history": self.history.state_dict(),
            "other_rows": self._other_rows,
            "since_rebuild": self._rows_since_rebuild,
            "earlier": dict(self._earlier),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from a saved state. If that is another ranker's, take over what still holds."""
        self.history.load_state_dict(state["history"])
        self._other_rows = state["other_rows"]
        self._rows_since_rebuild = state["since_rebuild"]
        self._earlier = dict(state["earlier"])
        self._find_largest()
        if self.ranker.is_saved_in(state):
            self.ranker.load_state_dict(state["ranker"], is_same=True)
            self._load_learned_state(state["learned"])
            return

        own = self._earlier.pop(self.ranker.identity, None)
        self._earlier[state["identity"]] = {
            "identity": state["identity"],
            "ranker": state["ranker"] | ({} if self.options.refit else {"weights": []}),
            "learned": state["learned"],
            "total": self.history.total,
        }
        while len(self._earlier) > _MOST_EARLIER_RANKERS:
            del self._earlier[next(iter(self._earlier))]
        if own is None or not self.ranker.is_saved_in(own):
            self.ranker.load_state_dict(state["ranker"], is_same=False)
            self._take_over(state["learned"])
        else:
            self.ranker.load_state_dict(own["ranker"], is_same=True)
            self._load_learned_state(own["learned"])
            missed = min(self.history.total - own["total"], len(self.history))
            self._catch_up(list(self.history)[len(self.history) - missed :], state["learned"])

    def limited(self, observations: Sequence[Observation]) -> np.ndarray:
        """Return the rewards, with none beyond ten times the third largest so far.

        One or two absurd rewards then do little. A heavy tail soon has three, and counts in full.
        """
        limit = self._limit()
        rewards = rewards_of(observations)
        return rewards if limit == math.inf else rewards.clip(-limit, limit)

    def items(self) -> list[Any]:
        """Return the items that have an effect of their own."""
        return []

    def item_stats(self) -> dict[Any, Any]:
        """Return each item's counts and effect."""
        raise BanditError("item_stats needs item effects: set item_key or item_effects.")

    def _learn_rewards(self, observations: list[Observation]) -> None:
        start = 0
        while start < len(observations):
            size = self._group_size()
            if self.options.window:
                size = min(size, self._rows_until_rebuild(self.options.window))
            group = observations[start : start + size]
            if self.options.loss == "squared":
                # A reward that may move the limit starts a group, so that none learns of it early.
                moves = (at for at in range(1, len(group)) if self._is_among_largest(group[at]))
                self._note_size(group[0])
                group = group[: next(moves, len(group))]
            start += len(group)
            self._learn([self._trimmed(observation) for observation in group])
            self._slide_window(len(group))

    def _correct(self, correction: Correction) -> None:
        observation, learned = correction
        if learned is None:
            self._learn_rewards([observation])
            return
        observation = self._trimmed(observation)
        index = self.history.index_of(observation.id)
        if index is None and self.options.window:
            return  # It has been forgotten.
        self._largest = [other for other in self._largest if other.id != observation.id]
        (before,) = self.limited([observation._replace(reward=learned)])
        if index is not None:
            self.history[index] = observation
        self._change_reward(observation, before, self.limited([observation]).item(), learned)
        if self.options.loss == "squared":
            self._note_size(observation, is_learned=True)

    def _retract(self, retractions: list[Retraction]) -> None:
        removed = []
        for retraction in retractions:
            index = self.history.index_of(retraction.id)
            if index is not None:
                removed.append(self.history[index])
                self._remove(index)
        if removed:
            self._earlier = {}  # What was learned with those may hold the rows too.
            rewards = self.limited(removed)
            self._find_largest()
            is_short = self.history.is_whole and len(self.history) <= _SHORT_HISTORY
            self._forget(removed, rewards, from_scratch=is_short)

    def _remove(self, index: int) -> None:
        self.history.remove(index)
        self._other_rows += 1

    def _limit(self) -> float:
        if not self._largest:
            return math.inf
        return _LIMIT_RATIO * _size(self._largest[-1])

    def _is_among_largest(self, observation: Observation) -> bool:
        return _size(observation) > (_size(self._largest[-1]) if len(self._largest) == 3 else 0)

    def _note_size(self, observation: Observation, is_learned: bool = False) -> None:
        """Keep track of the largest rewards, and learn again those whose limit that moves."""
        if not self._is_among_largest(observation):
            return
        learned = [*self._largest, observation] if is_learned else self._largest
        before = self.limited(learned)
        self._largest = sorted([*self._largest, observation], key=_size, reverse=True)[:3]
        after = self.limited(learned)
        if (abs(after) < abs(before)).any() and len(self.history) <= _SHORT_HISTORY:
            # The first reward was absurd, and has spoilt the priors too.
            self._forget([], np.empty(0), from_scratch=True)
            return
        for other, old, new in zip(learned, before.tolist(), after.tolist(), strict=True):
            if old != new:
                self._change_reward(other, old, new, other.reward or 0.0)

    def _find_largest(self) -> None:
        if self.options.loss == "squared":
            rewarded = [row for row in self.history if row.reward and not row.trained_on]
            self._largest = sorted(rewarded, key=_size, reverse=True)[:3]

    def _trimmed(self, observation: Observation) -> Observation:
        """Return it without the parts of its context that only the log wants."""
        if observation.context is None or not isinstance(self.ranker, ModelRanker):
            return observation
        segments = {key: observation.context.get(key) for key in self.options.segments}
        return observation._replace(context=segments or None)

    def _rows_until_rebuild(self, window: int) -> int:
        """Return how many more rows it takes until `_slide_window` rebuilds."""
        until_full = window - len(self.history)
        until_due = math.ceil(window / _REBUILDS_PER_WINDOW) - self._rows_since_rebuild
        return max(until_full, until_due, 1)

    def _slide_window(self, new_rows: int) -> None:
        """Drop old rows by a rebuild. They went in at other weights, so we cannot subtract them."""
        self._rows_since_rebuild += new_rows
        window = self.options.window
        is_full = len(self.history) == window
        if window and is_full and self._rows_since_rebuild * _REBUILDS_PER_WINDOW >= window:
            self._find_largest()
            self._rebuild(retrained=False)
            self._rows_since_rebuild = 0

    @abstractmethod
    def position_effects(self, positions: np.ndarray) -> np.ndarray:
        """Return what each position in a slate adds to a score, compared with the first."""

    @abstractmethod
    def posterior_function(self, example: Inputs) -> PosteriorFunction:
        """Return the means and deviations in torch operations alone, for an export."""

    @abstractmethod
    def _scores(self, requests: list[Request]) -> Scores:
        """Return the scores, unchecked."""

    @abstractmethod
    def _group_size(self) -> int:
        """Return how many rows `_learn` may be given next."""

    @abstractmethod
    def _learn(self, group: list[Observation]) -> None:
        """Append rows to the history, and learn from those that the ranker can score."""

    @abstractmethod
    def _warm_start(self, observations: list[Observation], team: Team) -> None:
        """Take in rows that the model was trained on, either all with rewards or all without."""

    @abstractmethod
    def _change_reward(self, observation: Observation, old: float, new: float, raw: float) -> None:
        """Change a row's limited reward from `old` to `new`. Without the limit it was `raw`."""

    @abstractmethod
    def _forget(self, removed: list[Observation], rewards: np.ndarray, from_scratch: bool) -> None:
        """Unlearn rows just taken out of the history: by learning it again, or otherwise."""

    def _forget_old(self, observation: Observation, reward: float) -> None:
        """Unlearn a row that had already made room for newer ones."""
        self._forget([observation], np.array([reward]), from_scratch=False)

    @abstractmethod
    def _rebuild(self, retrained: bool) -> None:
        """Learn again from the history. Unless the model was retrained, forget all else."""

    @abstractmethod
    def _take_over(self, other: dict[str, Any]) -> None:
        """Start from the history, and from what still holds of another ranker's learned state."""

    @abstractmethod
    def _catch_up(self, missed: list[Observation], other: dict[str, Any]) -> None:
        """Add the rows that came while another ranker served, which has that learned state."""

    @abstractmethod
    def _learned_state(self) -> dict[str, Any]:
        """Return the learned state as tensors and plain values."""

    @abstractmethod
    def _load_learned_state(self, state: dict[str, Any]) -> None:
        """Undo `_learned_state`."""


def _kind_of(lesson: Lesson) -> str:
    if isinstance(lesson, Observation):
        return "warm start" if lesson.trained_on else "rewards"
    return "retractions" if isinstance(lesson, Retraction) else "corrections"


def _size(observation: Observation) -> float:
    return abs(observation.reward or 0.0)
