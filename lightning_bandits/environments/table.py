"""A labelled table as a bandit: each class is an arm, and the right one pays 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_bandits.core.contracts import Environment
from lightning_bandits.core.randomness import generator
from lightning_bandits.core.types import Feedback, Problem, Rounds

_LOOK_AHEAD = 64


class TableEnvironment(Environment):
    """Each seed plays the rows once, in its own order."""

    def __init__(self, features: Tensor, labels: Tensor, arms: int, seeds: Sequence[int]) -> None:
        self.problem = Problem(arms, context_size=features.shape[1], typical_reward=1 / arms)
        self.length = len(labels)
        self._features = features
        orders = [torch.randperm(len(labels), generator=generator(seed, "rows"), device="cpu") for seed in seeds]
        self._order = torch.stack(orders).to(features.device)
        self._labels = labels[self._order]
        self._ahead: dict[int, tuple[Tensor, Tensor]] = {}

    def offer(self, start: int, stop: int) -> Rounds:
        return Rounds(self._rows(start, stop)[0])

    def respond(self, start: int, stop: int, action: Tensor) -> Feedback:
        wrong = action != self._rows(start, stop)[1]
        return Feedback((~wrong).to(self._features.dtype), regret=wrong)

    def _rows(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The features and the labels. Single rounds are looked up many at a time, which saves calls."""
        if stop - start > 1:
            return self._features[self._order[:, start:stop]], self._labels[:, start:stop]
        if start not in self._ahead:
            rows = slice(start, start + _LOOK_AHEAD)
            features = self._features[self._order[:, rows].T].unsqueeze(2)
            self._ahead = dict(enumerate(zip(features, self._labels[:, rows].split(1, 1), strict=True), start))
        return self._ahead[start]
