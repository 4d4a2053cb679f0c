"""What evaluation asks of a policy."""

from typing import Protocol

import numpy as np

from lightning_bandits.logs.events import Events
from lightning_bandits.logs.log import ClickLog


class TargetPolicy(Protocol):
    def probabilities_on(self, log: ClickLog, events: Events) -> np.ndarray:
        """(N, K) chances of showing each of `events.candidates`. Rows sum to 1, and padding gets 0."""


class UniformPolicy:
    def probabilities_on(self, log: ClickLog, events: Events) -> np.ndarray:
        present = events.pools >= 0
        return (present / present.sum(axis=1, keepdims=True))[events.pool]
