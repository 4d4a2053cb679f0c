"""What an agent needs from a reward network."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Self

from torch import Tensor

from lightning_bandits.core.features import Factor, FactorShape
from lightning_bandits.core.losses import Loss
from lightning_bandits.core.randomness import Randomness
from lightning_bandits.core.types import Examples, Rounds


@dataclass(frozen=True)
class Dropout:
    rate: float
    random: Randomness

    def __call__(self, hidden: Tensor) -> Tensor:
        _, rounds, candidates, width = hidden.shape
        # The mask is laid out in memory as the values are, or the product would crawl.
        if hidden.stride(3) == 1:
            kept = self.random.chance(1 - self.rate, rounds, candidates, width)
        else:
            kept = self.random.chance(1 - self.rate, width, rounds, candidates).movedim(1, 3)
        return (hidden * kept).div_(1 - self.rate)


Gradient = tuple[list[Tensor], Tensor]
"""One tensor per weight, and the (S, B) outputs that they were taken at."""


class Network(ABC):
    weights: list[Tensor]
    """What a refit changes in place, each with a leading seed axis."""
    layer_names: list[str]
    """From the input to the output."""
    width: int
    """The paper's m: how many inputs the last layer has."""

    @abstractmethod
    def score(
        self, rounds: Rounds, layers: tuple[str, ...] = (), dropout: Dropout | None = None
    ) -> tuple[Tensor, list[Factor]]:
        """The (S, B, K) outputs, and their gradient for the given layers."""

    @abstractmethod
    def feature_shapes(self, layers: tuple[str, ...]) -> list[FactorShape]:
        """The shapes of the factors that `score` returns."""

    @abstractmethod
    def gradient(self, examples: Examples, loss: Loss, scale: float, dropout: Dropout | None = None) -> Gradient:
        """The gradient of `scale` times the summed loss, in new contiguous tensors."""

    def repeated_gradient(self, examples: Examples, loss: Loss, scale: float) -> Callable[[], Gradient]:
        """`gradient` for many steps on the same examples, which a network may arrange beforehand."""
        return lambda: self.gradient(examples, loss, scale)

    def scoring(self) -> AbstractContextManager[object]:
        """The cheapest mode that `score` works in."""
        return nullcontext()

    def tensors(self) -> list[Tensor]:
        """Everything to save, each with a leading seed axis."""
        return self.weights

    def clone(self) -> Self:
        return copy.deepcopy(self)
