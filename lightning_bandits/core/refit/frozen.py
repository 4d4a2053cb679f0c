"""No refit, for a Trainer, which counts its steps by an optimiser's."""

from lightning_bandits.core.contracts import Network, Refit
from lightning_bandits.core.history import History
from lightning_bandits.core.team import Team
from lightning_bandits.core.types import Examples


class Frozen(Refit):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.attach(network)

    def run(self, history: History, fresh: Examples, team: Team) -> None:
        """The weights stay as they are."""
