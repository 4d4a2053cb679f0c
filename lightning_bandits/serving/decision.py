"""What a caller gets back from `select`."""

from dataclasses import dataclass


@dataclass(slots=True)
class Decision:
    id: int
    """What `observe` knows this decision by."""
    action: int
    """The chosen candidate's position in the request."""
    item: str
    """Its name if the candidates had names, else that position as text."""
    propensity: float | None
    """The probability that it was chosen, for its place if in a slate. None when switched off."""
    mean: float
    """The model's output for it: a logit under the logistic loss."""
    std: float
    """The deviation of the score that was drawn around that mean."""
    propensity_error: float = 0.0
    """The standard error of a propensity that was sampled, as those below a slate's first place are."""
