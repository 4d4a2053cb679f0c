"""The two losses. With the logistic one a network's output, and every draw, is a logit."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class Loss:
    expected_reward: Callable[[Tensor], Tensor]
    output_for: Callable[[float], float]
    """The inverse of `expected_reward`."""
    value: Callable[[Tensor, Tensor], Tensor]

    def slope(self, output: Tensor, reward: Tensor) -> Tensor:
        """The derivative of `value` for the output."""
        return self.expected_reward(output) - reward


def _logit(reward: float) -> float:
    reward = min(max(reward, 1e-4), 1 - 1e-4)
    return math.log(reward / (1 - reward))


LOSSES = {
    "squared": Loss(lambda output: output, float, lambda output, reward: (output - reward).square() / 2),
    "logistic": Loss(
        torch.sigmoid, _logit, lambda output, reward: functional.softplus(output) - output * reward
    ),
}
