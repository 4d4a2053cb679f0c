"""A labelled table as a bandit: each class is an arm, and the right one pays 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lightning_bandits.environments.base import Environment
from lightning_bandits.problem import Problem
from lightning_bandits.randomness import generator
from lightning_bandits.types import Feedback, Rounds


class TableEnvironment(Environment):
    """Each seed plays the rows once, in its own order."""

    def __init__(self, features: Tensor, labels: Tensor, arms: int, seeds: Sequence[int]) -> None:
        self.problem = Problem(arms, context_size=features.shape[1], typical_reward=1 / arms)
        self.length = len(labels)
        self._features = features
        orders = [torch.randperm(len(labels), generator=generator(seed, "rows"), device="cpu") for seed in seeds]
        self._order = torch.stack(orders).to(features.device)
        self._labels = labels[self._order]

    def offer(self, start: int, stop: int) -> Rounds:
        return Rounds(torch.embedding(self._features, self._order.narrow(1, start, stop - start)))

    def respond(self, start: int, stop: int, action: Tensor) -> Feedback:
        wrong = action != self._labels.narrow(1, start, stop - start)
        return Feedback((~wrong).to(self._features.dtype), regret=wrong)
