"""What must be known about a stream of rounds to build a network for it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Problem:
    arms: int
    """Candidates per round; for a click log, the most that any event has."""
    context_size: int = 0
    candidate_size: int = 0
    typical_reward: float = 0.0
    """What a candidate picked at random is expected to earn; a neutral network starts there."""
    unit_rewards: bool = True
    """Whether rewards lie between 0 and 1, as the logistic loss needs."""
    item_features: Tensor | None = None
    """(items, f), for a click log only. f may be 0."""
    context_components: Tensor | None = None
    """(c, d): directions in which the context is known to vary, strongest first, each giving variance 1."""
    correlation_components: Tensor | None = None
    """The same, ranked as if every feature had the same variance."""
