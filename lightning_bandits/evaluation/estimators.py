"""IPS, self-normalised IPS, the direct method and doubly robust, in memory that a long log does not grow."""

from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from lightning_bandits.errors import BanditError
from lightning_bandits.evaluation.intervals import Interval, Z, for_difference, for_value
from lightning_bandits.evaluation.policies import TargetPolicy
from lightning_bandits.evaluation.reward_model import FOLDS, RewardModel, shown_items
from lightning_bandits.logs.events import Events
from lightning_bandits.logs.log import ClickLog

_CHUNK_CELLS = 1 << 21


@dataclass(frozen=True)
class Evaluation:
    """Mean rewards per event. The dictionaries' keys are `ips`, `snips`, `dm` and `dr`."""

    events: int
    clicks: bool
    """Whether the rewards run from 0 to 1, so that their mean is a click rate."""
    estimates: dict[str, Interval]
    logging_policy: Interval
    differences: dict[str, Interval]
    """Each estimate minus the logging policy's value."""
    effective_sample_size: float
    largest_weight: float
    mean_weight: Interval
    """1 in expectation, if the propensities are right and the log covers what the policy does."""
    true_value: float | None
    """Known only for a synthetic log."""


def evaluate(log: ClickLog, policy: TargetPolicy) -> Evaluation:
    """Estimate what `policy` would have earned on the log's events."""
    log.require_propensities()
    chunk_size = max(1, _CHUNK_CELLS // (log.most_candidates + len(log.context_names)))
    model, totals = RewardModel(log, chunk_size), _Totals()
    for events in log.chunks(chunk_size):
        chances = _checked(policy.probabilities_on(log, events), log, events, totals.events)
        folds = model.folds(totals.events + np.arange(len(events)))
        direct = model.expected(folds, events.context, events.candidates, chances)
        shown = model.expected(folds, events.context, shown_items(events)[:, None], np.ones((len(events), 1)))
        weight = chances[np.arange(len(events)), events.shown] / events.propensity
        totals.add(weight, events.click, direct, shown, folds)
        if events.rates is not None:
            totals.true_reward += float((chances * events.rates).sum())
    return totals.conclude(_reward_bounds(log), log.synthetic)


def _reward_bounds(log: ClickLog) -> tuple[float, float]:
    """0 and 1 for clicks, even in a log that has none; otherwise the range of the rewards and 0."""
    lowest, highest = log.reward_range
    return (0.0, 1.0) if {lowest, highest} <= {0, 1} else (min(lowest, 0.0), max(highest, 0.0))


def _checked(chances: np.ndarray, log: ClickLog, events: Events, start: int) -> np.ndarray:
    chances, padding = np.asarray(chances, np.float64), events.candidates < 0
    if chances.shape != padding.shape:
        raise BanditError(f"The policy gave probabilities of shape {chances.shape}, not {padding.shape}.")
    chances = np.where(padding, 0, chances)
    sound = (chances >= 0).all(axis=1) & (abs(chances.sum(axis=1) - 1) < 0.01)
    if not sound.all():
        place = log.where(start + int(sound.argmin()))
        raise BanditError(f"{place}: the policy's probabilities are negative or do not sum to 1.")
    return chances / chances.sum(axis=1, keepdims=True)


class _Totals:
    """Running sums of four terms an event: weight, reward, their product, and the doubly robust value.

    Every estimate but the direct one is, to first order, a mixture of the four, and so is its difference
    from the mean reward. One covariance matrix therefore gives all their variances.
    """

    def __init__(self) -> None:
        self.events = 0
        self.sums, self.products = np.zeros(4), np.zeros((4, 4))
        self.direct_sums, self.fold_sizes = np.zeros((2, FOLDS))
        self.largest_weight = self.true_reward = 0.0

    def add(
        self, weight: np.ndarray, reward: np.ndarray, direct: np.ndarray, shown: np.ndarray, folds: np.ndarray
    ) -> None:
        terms = np.stack([weight, reward, weight * reward, direct + weight * (reward - shown)])
        self.events += len(weight)
        self.sums += terms.sum(axis=1)
        self.products += terms @ terms.T
        self.direct_sums += np.bincount(folds, direct, FOLDS)
        self.fold_sizes += np.bincount(folds, minlength=FOLDS)
        self.largest_weight = max(self.largest_weight, float(weight.max()))

    def conclude(self, bounds: tuple[float, float], synthetic: bool) -> Evaluation:
        count, means = self.events, self.sums / self.events
        covariance = (self.products / count - np.outer(means, means)) / max(count - 1, 1)

        def variance(mixture: np.ndarray) -> float:
            return max(float(mixture @ covariance @ mixture), 0.0)

        weight, reward, weighted, robust = np.eye(4)
        mean_weight, logged, ips, doubly_robust = means.tolist()
        squared_weights = float(self.products[0, 0])
        effective = (mean_weight * count) ** 2 / squared_weights if squared_weights else 0.0
        snips = ips / (mean_weight or 1)
        mixtures = {
            "ips": (ips, weighted),
            "snips": (snips, (weighted - snips * weight) / (mean_weight or 1)),
            "dr": (doubly_robust, robust),
        }
        # With no effective sample at all, the intervals span the rewards' whole range.
        resolution = 1 / (effective or 1e-9)
        # Where the two policies agree, a missing click says nothing about their difference.
        disagreement = max(resolution - 1 / count, 0.0)
        estimates, differences = {}, {}
        for name, (value, mixture) in mixtures.items():
            estimates[name] = for_value(value, variance(mixture), resolution, bounds)
            differences[name] = for_difference(value, logged, variance(mixture - reward), disagreement, bounds)
        direct, spread = self._direct_method(bounds)
        estimates["dm"] = for_value(direct, spread, 1 / count, bounds)
        differences["dm"] = for_difference(direct, logged, spread + variance(reward), 1 / count, bounds)
        margin = Z * variance(weight) ** 0.5
        return Evaluation(
            events=count,
            clicks=bounds == (0, 1),
            estimates={name: estimates[name] for name in ("ips", "snips", "dm", "dr")},
            logging_policy=for_value(logged, variance(reward), 1 / count, bounds),
            differences={name: differences[name] for name in ("ips", "snips", "dm", "dr")},
            effective_sample_size=effective,
            largest_weight=self.largest_weight,
            mean_weight=Interval(mean_weight, mean_weight - margin, mean_weight + margin),
            true_value=self.true_reward / count if synthetic else None,
        )

    def _direct_method(self, bounds: tuple[float, float]) -> tuple[float, float]:
        """The estimate and its variance, by the jackknife over the folds' models.

        The spread of the predictions alone would leave out the noise in the fit, which is most of it.
        """
        used = self.fold_sizes > 0
        by_fold, freedom = self.direct_sums[used] / self.fold_sizes[used], max(int(used.sum()) - 1, 1)
        widening = (stdtrit(freedom, 0.975) / Z) ** 2
        value = np.clip(self.direct_sums.sum() / self.events, *bounds)
        return float(value), float(freedom * by_fold.var() * widening)
