"""What passes between environments, agents and networks.

Shapes: S seeds side by side, B rounds decided together, K candidates.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(slots=True)
class Rounds:
    """What an agent may see before it chooses. It never holds rewards."""

    context: Tensor | None = None
    """(S, B, d): features that the candidates of a round share."""
    candidates: Tensor | dict[str, Tensor] | None = None
    """(S, B, K, ...): each candidate's own features."""
    arms: Tensor | None = None
    """(S, B, K): which arm or item each candidate is. Without it, candidate k is arm k."""
    mask: Tensor | None = None
    """(S, B, K): False where a candidate is not on offer."""

    def __len__(self) -> int:
        first = self.context if self.context is not None else next(iter(self.tensors().values()))
        return first.shape[1]

    def __getitem__(self, rows: slice) -> "Rounds":
        return self.map(lambda values: values[:, rows])

    def tensors(self) -> dict[str, Tensor]:
        """Every tensor by name; `Rounds.of` is the inverse."""
        fields: dict[str, Any] = {
            "context": self.context,
            "candidates": self.candidates,
            "arms": self.arms,
            "mask": self.mask,
        }
        if isinstance(self.candidates, dict):
            fields |= {f"candidates.{name}": value for name, value in fields.pop("candidates").items()}
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def of(cls, tensors: dict[str, Tensor]) -> Self:
        parts = {name.partition(".")[2]: value for name, value in tensors.items() if "." in name}
        get = tensors.get
        return cls(get("context"), parts or get("candidates"), get("arms"), get("mask"))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rounds":
        return Rounds.of({name: change(value) for name, value in self.tensors().items()})

    def played(self, action: Tensor) -> "Rounds":
        """The same rounds with only the chosen candidate left: K = 1."""

        def pick(values: Tensor) -> Tensor:
            return torch.take_along_dim(values, action.view(*action.shape, *[1] * (values.dim() - 2)), 2)

        arms = action.unsqueeze(2) if self.arms is None else pick(self.arms)
        if isinstance(self.candidates, dict):
            return Rounds(self.context, {name: pick(value) for name, value in self.candidates.items()}, arms)
        return Rounds(self.context, None if self.candidates is None else pick(self.candidates), arms)


@dataclass(slots=True)
class Selection:
    action: Tensor
    """(S, B): the position of the chosen candidate."""
    std: Tensor | None = None
    """(S, B): its posterior deviation, where the explorer has one."""


@dataclass(slots=True)
class Feedback:
    reward: Tensor
    """(S, B)"""
    regret: Tensor | None = None
    """(S, B): the best expected reward minus the chosen one, where that is known."""
    kept: Tensor | None = None
    """(S, B): in replay, False where the log does not say what the choice would have earned."""


@dataclass(slots=True)
class Examples:
    """Played rounds (K = 1) with their rewards: what is learned from."""

    rounds: Rounds
    reward: Tensor
    """(S, B)"""
    valid: Tensor | None = None
    """(S, B): False on the trailing rows that pad a seed with fewer examples than the others."""

    def __len__(self) -> int:
        return self.reward.shape[1]

    def __getitem__(self, rows: slice) -> "Examples":
        valid = None if self.valid is None else self.valid[:, rows]
        return Examples(self.rounds[rows], self.reward[:, rows], valid)
