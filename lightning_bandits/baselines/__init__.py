"""Other neural bandits, written as a user's own Explorer, Refit and Network would be. Each has a preset."""

from lightning_bandits.baselines.ensemble import BootstrapRefit, Ensemble, RandomMember
from lightning_bandits.baselines.langevin import LangevinRefit
from lightning_bandits.baselines.neural_linear import NeuralLinear

__all__ = ["BootstrapRefit", "Ensemble", "LangevinRefit", "NeuralLinear", "RandomMember"]
