"""Saying in words what an evaluation shows, or why it shows nothing."""

from lightning_bandits.evaluation.estimators import Evaluation

_FEWEST_EFFECTIVE_EVENTS = 100
_FEWEST_EFFECTIVE_CLICKS = 10
_MEAN_WEIGHT_SLACK = 0.1
_ROUNDING = 1e-9


def doubts(evaluation: Evaluation) -> list[str]:
    """The reasons that the log cannot support a verdict."""
    found = []
    effective, weight = evaluation.effective_sample_size, evaluation.mean_weight
    effective_clicks = effective * max(evaluation.estimates["snips"].value, evaluation.logging_policy.value)
    if effective < _FEWEST_EFFECTIVE_EVENTS:
        found.append(
            f"The {evaluation.events:,} events weigh as much as {effective:.1f} of the policy's own,"
            f" and {_FEWEST_EFFECTIVE_EVENTS} are needed."
        )
    elif evaluation.clicks and effective_clicks < _FEWEST_EFFECTIVE_CLICKS:
        found.append(
            f"The effective sample of {effective:,.0f} events holds about {effective_clicks:.1f} clicks,"
            f" and {_FEWEST_EFFECTIVE_CLICKS} are needed."
        )
    if weight.high < 1 - _MEAN_WEIGHT_SLACK or weight.low > 1 + _MEAN_WEIGHT_SLACK:
        found.append(
            f"The weights average {weight.value:.3g}, not 1: the policy shows items that the log seldom or"
            " never did, or the propensities or the candidates are wrong."
        )
    return found


def verdict(evaluation: Evaluation) -> str:
    """One of `better`, `worse`, `unclear` and `unsupported`, from the doubly robust difference."""
    difference = evaluation.differences["dr"]
    if doubts(evaluation):
        return "unsupported"
    return "better" if difference.low > _ROUNDING else "worse" if difference.high < -_ROUNDING else "unclear"
