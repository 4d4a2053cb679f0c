"""From scores to a choice and its probability, for training, serving and policies alike.

The candidates are always on the last axis.
"""

import math
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.core.linalg import constant

REACH = 5.6
"""In deviations. Beyond this, the tails of 10,000 candidates add up to 1e-4."""

_VALUES_AT_ONCE = 2**16
_FEW_CANDIDATES = 32
_CELLS = 2**16


def draw(mean: Tensor, std: Tensor, noise: Tensor) -> Tensor:
    """Return a posterior sample of each candidate's score, given standard normal noise."""
    return mean.addcmul(std, noise)


def choose(
    scores: Tensor, mask: Tensor | None = None, ties: Tensor | None = None, places: int = 1
) -> Tensor:
    """Return the positions of the highest scores on offer, best first, as (..., places).

    Args:
        scores: One for each candidate.
        mask: False where a candidate is not on offer.
        ties: Uniform random numbers, of which the highest wins among equal scores. Without them
            the first candidate wins.
        places: How many candidates to choose.
    """
    if mask is not None:
        scores = torch.where(mask, scores, constant(-math.inf, torch.float32, scores.device))
    if ties is None:
        return scores.argmax(-1, keepdim=True) if places == 1 else scores.topk(places).indices
    if places == 1:
        is_best = scores == scores.amax(-1, keepdim=True)
        return (is_best * (1 + ties)).argmax(-1, keepdim=True)

    # Shuffle the candidates, and then sort them stably by score.
    shuffled = ties.argsort(dim=-1, descending=True)
    shuffled_scores = scores.expand_as(shuffled).gather(-1, shuffled)
    ranking = shuffled_scores.argsort(dim=-1, descending=True, stable=True)
    return shuffled.gather(-1, ranking[..., :places])


def choose_by_probability(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Return (..., 1) positions, each drawn from its probabilities with one uniform number."""
    # The first candidate whose running total passes that number is chosen.
    totals = probabilities.cumsum(-1)
    has_passed = totals / totals[..., -1:] > uniform
    return choose(has_passed.double())


def share_best(scores: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return how likely `choose` is to put each candidate first, when ties are broken at random.

    The result is NaN if the highest score is not finite.
    """
    offered = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    is_best = (offered - offered.amax(-1, keepdim=True) == 0).double()
    return is_best / is_best.sum(-1, keepdim=True)


def win_probabilities(mean: Tensor, std: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the probability that each of several independent Gaussian scores is the highest.

    These are Thompson sampling's propensities. They are in float64, and exact ties share equally.
    """

    def as_rows(values: Tensor) -> np.ndarray:
        return values.double().numpy(force=True).reshape(-1, mean.shape[-1])

    offered_mean = mean if mask is None else mean.where(mask, -math.inf)
    means = as_rows(offered_mean)
    chances = winning_chances(means - means.max(1, keepdims=True), as_rows(std.expand_as(mean)))
    return torch.from_numpy(chances.reshape(mean.shape)).to(mean.device)


def winning_chances(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Compute `win_probabilities` for (N, K) float64 arrays. A mean of -inf is not on offer.

    Means should be measured from each row's best, or a tiny deviation may be rounded away.

    A candidate wins with the integral over z of P(all scores < z) times its density at z, divided
    by its P(score < z). The trapezoid rule converges exponentially on such a smooth bump.

    The highest score is almost surely above the floor, which is the largest of the candidates'
    lower ends. A candidate that can still win has its whole range within a dozen of its own
    deviations of that floor. So a grid that widens geometrically from the floor resolves every
    candidate, however much the deviations differ.
    """
    if np.count_nonzero(std) < std.size:
        # A certain score is given a deviation that is too small to matter.
        std = std + (1e-12 * std.max() + 1e-100)
    span = (2 * REACH) * std
    lower = mean - REACH * std
    lower -= lower.max(1, keepdims=True)  # The floor is now 0.
    if mean.shape[1] <= _FEW_CANDIDATES:
        return _integrate(lower, span)
    contenders = np.flatnonzero((lower + span > 0).any(0))
    chances = np.zeros(mean.shape)
    chances[:, contenders] = _integrate(lower[:, contenders], span[:, contenders])
    return chances


def _integrate(lower: np.ndarray, span: np.ndarray) -> np.ndarray:
    """Return the chances of (N, K) scores, given where their ranges start and how long they are."""
    upper = lower + span
    can_win = upper > 0
    narrowest = span.min(1, keepdims=True, where=can_win, initial=math.inf)
    # The best of many scores varies less than any one of them, so it needs a finer grid.
    contenders = np.count_nonzero(can_win if len(lower) == 1 else can_win.any(0))
    points_per_e_fold = round(9 + 3.3 * math.log(contenders))
    e_folds = math.asinh(2 * (upper / narrowest).max())
    grid, weights = _grid(points_per_e_fold, math.ceil(points_per_e_fold * e_folds))
    cells_per_unit = _CELLS / span

    wins = np.empty(lower.shape)
    rows_at_once = max(1, _VALUES_AT_ONCE // (len(grid) * lower.shape[1]))
    for first in range(0, len(lower), rows_at_once):
        rows = slice(first, first + rows_at_once)
        heights = narrowest[rows, :, None] * grid - lower[rows, :, None]
        cells = np.minimum(heights * cells_per_unit[rows, :, None], _CELLS).astype(np.intp)
        all_below = _CDF.take(cells).prod(1, keepdims=True)
        wins[rows] = np.vecdot(_DENSITY_OVER_CDF.take(cells), all_below * weights)
    wins *= cells_per_unit
    return wins / wins.sum(1, keepdims=True)


@lru_cache(maxsize=1024)
def _grid(points_per_e_fold: int, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Return heights above the floor, in narrowest spans, and their weights."""
    e_folds = np.arange(1, points + 1) / points_per_e_fold
    return np.sinh(e_folds) / 2, np.cosh(e_folds)


def _tabulate_normal() -> tuple[np.ndarray, np.ndarray]:
    """Return the distribution function over a score's range, and the density divided by it.

    One more cell stands for all that lies above. Looking these up is several times quicker than
    computing them, and is off by less than 0.0001 of a deviation.
    """
    middles = (np.arange(_CELLS) + 0.5) / _CELLS * (2 * REACH) - REACH
    cdf = np.fromiter(map(math.erfc, -middles / math.sqrt(2)), float) / 2
    density = np.exp(-(middles**2) / 2) / math.sqrt(2 * math.pi)
    return np.append(cdf, 1.0), np.append(density / cdf, 0.0)


_CDF, _DENSITY_OVER_CDF = _tabulate_normal()
