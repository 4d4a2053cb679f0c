"""What a caller gets back from `select`."""

from dataclasses import dataclass

Id = int | str


@dataclass(slots=True)
class Decision:
    """One choice, which `PlugTS.observe(decision.id, reward)` completes."""

    id: Id
    """What `observe` knows this decision by: an integer below 2^53, unless the caller gave its own."""
    action: int
    """The chosen candidate's position in the request."""
    item: str
    """Its name or id if the candidates had any, else that position as text."""
    propensity: float | None
    """The probability that it was chosen, for its place if in a slate. None when switched off."""
    mean: float
    """The model's output for it, with any item effect: a logit under the logistic loss."""
    std: float
    """The deviation of the score that was drawn around that mean."""
    propensity_error: float = 0.0
    """The standard error of a propensity that was sampled, as those below a slate's first place are."""
    greedy: bool = True
    """Whether ranking by the means would have done as well at this place."""
    stored: bool = False
    """Whether it was in the agent's store when `select` returned."""
