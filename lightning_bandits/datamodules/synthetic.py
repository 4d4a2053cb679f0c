"""Synthetic streams with known expected rewards."""

from collections.abc import Sequence

import torch

from lightning_bandits.datamodules.base import BanditDataModule
from lightning_bandits.environments.synthetic import SphereEnvironment, WheelEnvironment


class SphereDataModule(BanditDataModule):
    """A linear, quadratic or cosine reward over per-candidate features.

    Args:
        shape: "linear", "quadratic" or "cosine".
        arms: Candidates per round.
        features: Features per candidate.
        noise: The deviation of a reward.
        rounds: How many to play; by default 10,000.
        delay: Feedback comes in groups of this many rounds.
    """

    def __init__(
        self, shape: str, arms: int, features: int, noise: float, rounds: int | None = None, delay: int = 1
    ) -> None:
        super().__init__(rounds, delay)
        self.name, self._arguments = shape, (shape, arms, features, noise)

    def environment(self, seeds: Sequence[int], device: torch.device, dtype: torch.dtype) -> SphereEnvironment:
        return SphereEnvironment(*self._arguments, seeds, device, dtype)

    def fingerprint(self) -> str:
        return repr(self._arguments)


class WheelDataModule(BanditDataModule):
    """The wheel bandit, whose large rewards only exploring finds.

    Args:
        delta: The radius, below 1, beyond which the large rewards lie.
        noise: The deviation of a reward.
        rounds: How many to play; by default 10,000.
        delay: Feedback comes in groups of this many rounds.
    """

    name = "wheel"

    def __init__(self, delta: float, noise: float, rounds: int | None = None, delay: int = 1) -> None:
        super().__init__(rounds, delay)
        self.delta, self.noise = delta, noise

    def environment(self, seeds: Sequence[int], device: torch.device, dtype: torch.dtype) -> WheelEnvironment:
        return WheelEnvironment(self.delta, self.noise, seeds, device, dtype)

    def fingerprint(self) -> str:
        return repr((self.name, self.delta, self.noise))
