"""The options of a wrapped model."""

from typing import Literal

from lightning_bandits.algorithm import Fraction, NonNegative, Positive
from lightning_bandits.config.settings import Count, Settings, Whole


class Options(Settings):
    nu: NonNegative = 0.05
    """A score's variance is nu phi' M^-1 phi. 0 plays the model greedily."""
    loss: Literal["logistic", "squared"] = "logistic"
    """logistic: the head gives a logit, and rewards lie between 0 and 1. squared: it gives the reward."""
    seed: Whole = 0
    lam: Positive = 1.0
    """The paper's lambda: the prior precision, and the weight of the penalty towards w_1."""
    head: str | None = None
    """The name of the model's last Linear, if that is ambiguous."""
    layers: Count | Literal["all"] | list[str] = 1
    """Whose gradient is the feature map: the last N layers, all, or a list of names."""
    precision: Literal["auto", "full", "diagonal", "scalar"] = "auto"
    """The form of Z. auto is full up to 2^20 entries, and diagonal above."""
    propensities: bool = True

    refit: bool = True
    """Whether rewards change the model's trainable parameters."""
    refit_every: Count = 32
    """How many rewards make one Adam step."""
    refit_rate: Positive = 0.0001
    """Adam's rate. At ten times the default, noisy clicks already wear down a well-trained model."""

    max_history: Count = 100_000
    """How many of the newest rewards are kept for refits and rebuilds."""
    window: Count | None = None
    """Keep this many in place of max_history, and drop older ones from Z too."""
    discount: Fraction = 1.0
    """The share of Z, above its prior, that is kept at each reward."""

    max_pending: Count = 10_000
    """With more decisions than this awaiting a reward, the oldest expires."""
    expire_after: Positive | None = None
    """Seconds after which a decision expires."""
    default_reward: float | None = None
    """What an expired decision earned. Without it, one is neither learned from nor logged."""
