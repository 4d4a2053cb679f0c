"""What an agent needs from a solver."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor

from lightning_bandits.core.history import History
from lightning_bandits.core.networks.base import Network
from lightning_bandits.core.team import Team
from lightning_bandits.core.types import Examples


class Refit(ABC):
    acting: Network
    """The network to choose with."""

    @abstractmethod
    def run(self, history: History, fresh: Examples, team: Team) -> None:
        """Move the weights. The history already ends with the fresh examples."""

    @abstractmethod
    def latest_loss(self) -> Tensor | None:
        """(S,): the mean loss on the examples of the latest step."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> None: ...
