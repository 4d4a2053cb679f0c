"""The built-in callbacks, and a place for your own: see `regret_budget.py`."""

from callbacks.regret_budget import RegretBudget
from lightning_bandits.callbacks import Checkpointer, PosteriorCallback, PrecisionBuilder, Reporter

__all__ = ["Checkpointer", "PosteriorCallback", "PrecisionBuilder", "RegretBudget", "Reporter"]
