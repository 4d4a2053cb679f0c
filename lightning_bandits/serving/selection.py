"""From requests to decisions: how a slate is drawn, and each choice's propensity."""

import math
import time
from bisect import bisect
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import accumulate, groupby
from statistics import NormalDist

import numpy as np

from lightning_bandits.errors import BanditError
from lightning_bandits.serving.decisions import Decision, TrackedDecision
from lightning_bandits.serving.gaussians import SLATE_DRAWS, Gaussians
from lightning_bandits.serving.learners.base import BaseLearner, Scores
from lightning_bandits.serving.observations import Offer
from lightning_bandits.serving.options import Options
from lightning_bandits.serving.requests import Request
from lightning_bandits.serving.tracker import DecisionTracker

# Unless `nu` is set, some choices are random, so that the log can judge another policy. Each of K
# candidates gets the first share over K, and each contender also gets the second. A contender is
# close to the best, or too uncertain to rule out: one that a new model is likely to pick.
_UNIFORM_SHARE = 0.01
_CONTENDER_SHARE = 0.1
_CONTENDER_DEVIATIONS = 4.0
_FEW_CANDIDATES = 5  # With more, both shares shrink: they would cost as much, and cover less.

# The quadrature gives 0 to a win that takes six deviations, and a log must never hold a 0.
_SMALLEST_PROPENSITY = 1e-9
_STANDARD = NormalDist()

Slates = list[list[int]]


class Mixture:
    """The ways in which requests are answered: by a draw, at random, or by the ranker alone.

    Args:
        scores: Those of all the requests' candidates, one request after another.
        requests: They have equally many candidates.
        options: The agent's.
        explore: If False, the candidates are ranked by their means.

    Attributes:
        mean: The (N, K) means, which are -inf where a candidate is not on offer.
        std: Their deviations.
        best: The (N, 1) highest means.
    """

    def __init__(
        self, scores: Scores, requests: list[Request], options: Options, explore: bool = True
    ) -> None:
        shape = (len(requests), requests[0].count)
        self.mean = _on_offer(scores.mean, requests)
        self.std = scores.std.reshape(shape) if explore else np.zeros(shape)
        self.best = self.mean.max(1, keepdims=True)
        self.has_holdout = explore and scores.ranking is not None

        gaps = self.mean - self.best
        self._ways = [Gaussians(gaps, self.std).within(options.max_gap)]
        self._shares = [[1.0]] * len(requests)
        """For each request, the probability of each way."""
        if explore and options.nu is None:
            self._add_coverage(gaps, requests, scores.small_gap, options.max_gap)
        if explore and scores.ranking is not None:
            ranking = _on_offer(scores.ranking, requests)
            self._add(Gaussians(ranking, np.zeros(shape)), [options.holdout] * len(requests))

    def draw(self, random: np.random.Generator, slate_size: int) -> tuple[Slates, list[bool]]:
        """Return each request's chosen indices, best first, and whether it is in the holdout."""
        requests, count = self.mean.shape
        # One more number picks the way, so a batch draws just what its requests would in turn.
        noise = random.standard_normal((requests, count + (len(self._ways) > 1)))
        ways = [
            bisect(list(accumulate(shares[:-1])), _STANDARD.cdf(noise.item(row, -1)))
            for row, shares in enumerate(self._shares)
        ]
        scores = self._ways[0]
        if any(ways):
            rows = np.arange(requests)
            mean = np.stack([way.mean for way in self._ways])[ways, rows]
            scores = Gaussians(mean, np.stack([way.std for way in self._ways])[ways, rows])
        is_holdout = [self.has_holdout and way == len(self._ways) - 1 for way in ways]
        return scores.draw(noise[:, :count], slate_size).tolist(), is_holdout

    def propensities(self, row: int, slate: list[int]) -> list[tuple[float, float]]:
        """Return the probability of each position's candidate, and its standard error."""
        first = 0.0
        for share, way in zip(self._shares[row], self._ways, strict=True):
            first += share * way.first_probabilities().item(row, slate[0])
        propensities = [(min(max(first, _SMALLEST_PROPENSITY), 1.0), 0.0)]
        if len(slate) > 1:
            lower = np.zeros((2, len(slate) - 1))
            for share, way in zip(self._shares[row], self._ways, strict=True):
                lower += share * np.array(way.lower_propensities(slate))
            # Sampling cannot tell smaller ones apart, unless a uniform draw accounts for them.
            least = 1 / SLATE_DRAWS if len(self._ways) == 1 else _SMALLEST_PROPENSITY
            propensities += zip(lower[0].clip(least, 1.0).tolist(), lower[1].tolist(), strict=True)
        return propensities

    def slate_probabilities(self, slate_size: int) -> np.ndarray:
        """Return one request's (positions, K) probabilities."""
        total = np.zeros(1)
        for share, way in zip(self._shares[0], self._ways, strict=True):
            chances = way.first_probabilities()
            if slate_size > 1:
                chances = np.concatenate([chances, way.lower_probabilities(slate_size)])
            total = total + share * chances
        return total

    def _add_coverage(
        self, gaps: np.ndarray, requests: list[Request], small_gap: float, max_gap: float | None
    ) -> None:
        """Add a uniform choice among all the candidates, and one among the contenders."""
        is_contender = gaps >= np.minimum(-_CONTENDER_DEVIATIONS * self.std, -small_gap)
        if max_gap is None and all(request.mask is None for request in requests):
            uniform = _all_tied(gaps.shape)
            offered = [gaps.shape[1]] * len(requests)
        else:
            is_allowed = np.isfinite(gaps) if max_gap is None else gaps >= -max_gap
            uniform = _tied(gaps, is_allowed)
            is_contender &= is_allowed
            offered = np.isfinite(gaps).sum(1).tolist()
        scales = [min(_FEW_CANDIDATES / count, 1.0) for count in offered]
        self._add(uniform, [_UNIFORM_SHARE * scale for scale in scales])

        if np.count_nonzero(is_contender) > len(requests):
            rows = zip(scales, is_contender.sum(1).tolist(), offered, strict=True)
            shares = [
                _CONTENDER_SHARE * scale * contenders / count if contenders > 1 else 0.0
                for scale, contenders, count in rows
            ]
            self._add(_tied(gaps, is_contender), shares)

    def _add(self, way: Gaussians, shares: list[float]) -> None:
        """Give a way that share of each request's probability, from the earlier ways'."""
        self._ways.append(way)
        self._shares = [
            [other * (1 - share) for other in earlier] + [share]
            for earlier, share in zip(self._shares, shares, strict=True)
        ]


def _on_offer(scores: np.ndarray, requests: list[Request]) -> np.ndarray:
    """Return the requests' scores as (N, K), with -inf where a candidate is not on offer."""
    rows = scores.astype(np.float64).reshape(len(requests), -1)
    for row, request in enumerate(requests):
        if request.mask is not None:
            rows[row, ~request.mask] = -math.inf
    return rows


def _tied(gaps: np.ndarray, is_tied: np.ndarray) -> Gaussians:
    """Return scores under which those candidates tie, and the others follow in order."""
    return Gaussians(np.where(is_tied, 0.0, gaps), np.zeros(gaps.shape))


@lru_cache(maxsize=16)
def _all_tied(shape: tuple[int, ...]) -> Gaussians:
    return Gaussians(np.zeros(shape), np.zeros(shape))


def decide(
    tracker: DecisionTracker,
    random: np.random.Generator,
    requests: list[Request],
    explore: bool,
    slate_size: int = 1,
) -> list[Decision]:
    """Make a decision for each request, or for each position of one's slate, and track them all.

    Args:
        tracker: Holds the learner, and keeps the decisions until their rewards arrive.
        random: The agent's stream of random numbers.
        requests: Checked requests.
        explore: If False, the candidates are ranked by their means.
        slate_size: How many candidates to choose.
    """
    learner = tracker.learner
    runs = _score_runs(learner, requests)
    for request in requests:
        learner.ranker.accept(request)
    are_own_ids = requests[0].ids is not None
    stream_before = random.bit_generator.state if are_own_ids else None

    decisions: list[Decision] = []
    tracked: list[TrackedDecision] = []
    for run, scores in runs:
        mixture = Mixture(scores, run, learner.options, explore)
        tracked += _draw(tracker, run, mixture, random, slate_size, decisions)

    try:
        is_stored = tracker.add(tracked, are_own_ids)
    except BanditError:
        if stream_before is not None:  # A refused id must change nothing.
            random.bit_generator.state = stream_before
        raise
    for decision in decisions:
        decision.stored = is_stored
    return decisions


def _score_runs(
    learner: BaseLearner, requests: list[Request]
) -> list[tuple[list[Request], Scores]]:
    """Return the requests in runs of equal length, each with its scores.

    All the requests whose rows have one shape share a forward pass.
    """
    if len(requests) == 1:
        return [(requests, learner.scores(requests))]
    groups: dict[Hashable, list[Request]] = {}
    keys = list(map(learner.ranker.group_key, requests))
    for key, request in zip(keys, requests, strict=True):
        groups.setdefault(key, []).append(request)
    scores = {key: learner.scores(group) for key, group in groups.items()}

    runs = []
    starts = dict.fromkeys(groups, 0)
    keyed = zip(keys, requests, strict=True)
    for (key, count), pairs in groupby(keyed, lambda pair: (pair[0], pair[1].count)):
        run = [request for _, request in pairs]
        rows = slice(starts[key], starts[key] + count * len(run))
        starts[key] = rows.stop
        mean, std, ranking, small_gap = scores[key]
        ranking = None if ranking is None else ranking[rows]
        runs.append((run, Scores(mean[rows], std[rows], ranking, small_gap)))
    return runs


def _draw(
    tracker: DecisionTracker,
    requests: list[Request],
    mixture: Mixture,
    random: np.random.Generator,
    slate_size: int,
    decisions: list[Decision],
) -> list[TrackedDecision]:
    """Append the requests' decisions as the caller gets them, and return them as tracked."""
    learner = tracker.learner
    ranker = learner.ranker
    slates, holdouts = mixture.draw(random, slate_size)
    is_slate = slate_size > 1
    offsets = [0.0]
    greedy_means = mixture.best
    if is_slate:
        greedy_means = -np.sort(-mixture.mean)
        offsets = learner.position_effects(1 + np.arange(slate_size)).tolist()
    expected_reward = _sigmoid if learner.options.loss == "logistic" else float
    logs_inputs = tracker.logs_inputs
    now = time.time()

    tracked = []
    for index, (request, slate) in enumerate(zip(requests, slates, strict=True)):
        item_ids = ranker.item_ids(request)
        names = request.items or item_ids
        ids = request.ids or tracker.ids.take(slate_size)
        offer = _offer(request, names)
        has_both = request.items is not None and item_ids is not None
        offered_ids = _offer(request, item_ids) if has_both else None
        logged_inputs = ranker.logged_inputs(request) if logs_inputs else None
        rows = ranker.pack(request, slate)
        propensities: Sequence[tuple[float | None, float]] = [(None, 0.0)] * slate_size
        if learner.options.propensities:
            propensities = mixture.propensities(index, slate)

        for rank, action in enumerate(slate):
            mean = mixture.mean.item(index, action)
            greedy_mean = greedy_means.item(index, rank)
            propensity, error = propensities[rank]
            decision = Decision(
                id=ids[rank],
                action=action,
                item=str(action if names is None else names[action]),
                propensity=propensity,
                mean=mean,
                std=mixture.std.item(index, action),
                propensity_error=error,
                greedy=mean == greedy_mean,
                holdout=holdouts[index],
            )
            decisions.append(decision)
            if request.mask is not None:
                action = int(np.count_nonzero(request.mask[:action]))
            tracked.append(
                TrackedDecision(
                    id=decision.id,
                    time=now,
                    candidates=offer,
                    item=decision.item,
                    propensity=decision.propensity,
                    context=request.contexts[0],
                    position=rank + 1 if is_slate else None,
                    row=rows[rank],
                    slate=ids[0] if is_slate else None,
                    inputs=logged_inputs,
                    action=action,
                    greedy=decision.greedy,
                    cost=expected_reward(greedy_mean) - expected_reward(mean),
                    version=ranker.version,
                    predicted=expected_reward(mean + offsets[rank]),
                    holdout=decision.holdout if mixture.has_holdout else None,
                    slate_size=slate_size,
                    item_ids=offered_ids,
                )
            )
    return tracked


def _offer(request: Request, names: list[str] | np.ndarray | None) -> Offer:
    """Return a copy of the names or ids of the candidates on offer."""
    if request.mask is None:
        return request.count if names is None else names.copy()
    if names is None:
        return np.flatnonzero(request.mask)
    on_offer = np.asarray(names)[request.mask]
    return on_offer.tolist() if isinstance(names, list) else on_offer


def _sigmoid(logit: float) -> float:
    return (1 + math.tanh(logit / 2)) / 2
