"""Drawing from candidates' independent Gaussian scores, and the probability of what is drawn.

This works in NumPy, which is several times quicker than torch on vectors as short as a request's.
Ties and slates are left to `core.choice`.
"""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch

from lightning_bandits.core.choice import choose, winning_chances

SLATE_DRAWS = 4000
"""How many slates are drawn, at most, to estimate the probabilities below the first position."""

_TARGET_ERROR = 0.5 / math.sqrt(SLATE_DRAWS)
_DRAWS_AT_ONCE = 256
_VALUES_AT_ONCE = 2**20
_FAR = 20.0  # deviations, which no draw crosses


@dataclass(slots=True)
class Gaussians:
    """The scores of N requests' K candidates, measured from each request's best mean.

    One that is not on offer has a mean of -inf.
    """

    mean: np.ndarray
    std: np.ndarray
    _first: np.ndarray | None = None

    def within(self, max_gap: float | None) -> "Gaussians":
        """Return scores that put the candidates beyond the gap last, in order of their means."""
        if max_gap is None:
            return self
        is_near = self.mean.max(1, keepdims=True) - self.mean <= max_gap
        out_of_reach = self.mean - _FAR * self.std.max(1, keepdims=True)
        return Gaussians(np.where(is_near, self.mean, out_of_reach), self.std * is_near)

    def draw(self, noise: np.ndarray, slate_size: int) -> np.ndarray:
        """Return the indices of the highest scores, best first, for each row of standard noise."""
        scores = self.mean + self.std * noise
        can_tie = np.count_nonzero(self.std) < self.std.size
        if slate_size == 1 and not can_tie:
            return scores.argmax(1, keepdims=True)
        # Only scores without noise can tie, so their noise is free to break the tie.
        ties = torch.from_numpy(noise).sigmoid() if can_tie else None
        return choose(torch.from_numpy(scores), None, ties, slate_size).numpy()

    def first_probabilities(self) -> np.ndarray:
        """Return each candidate's probability of coming first, as (N, K)."""
        if self._first is None:
            if np.count_nonzero(self.std):
                self._first = winning_chances(self.mean, self.std)
            else:
                is_best = self.mean == self.mean.max(1, keepdims=True)
                self._first = is_best / is_best.sum(1, keepdims=True)
        return self._first

    def lower_probabilities(self, slate_size: int) -> np.ndarray:
        """Return one request's probabilities below the first position, as (slate_size - 1, K)."""
        (mean,) = self.mean
        if not self.std.any():
            is_tied = mean == np.sort(mean)[::-1][1:slate_size, None]
            return is_tied / is_tied.sum(1, keepdims=True)

        probabilities = np.zeros((slate_size, len(mean)))
        indices = np.flatnonzero(self._is_contender(slate_size))
        contenders = Gaussians(self.mean[:, indices], self.std[:, indices])
        random = np.random.default_rng(self._seed([]))
        step = max(1, _VALUES_AT_ONCE // len(indices))
        for done in range(0, SLATE_DRAWS, step):
            noise = random.standard_normal((min(step, SLATE_DRAWS - done), len(indices)))
            slates = indices[contenders.draw(noise, slate_size)]
            np.add.at(probabilities, (np.arange(slate_size), slates), 1 / SLATE_DRAWS)
        return probabilities[1:].clip(0, 1)

    def lower_propensities(self, slate: list[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the propensities below one slate's first position, and their standard errors."""
        is_contender = self._is_contender(len(slate))
        is_contender[slate] = True
        mean = self.mean[0, is_contender] - self.mean[0, slate[-1]]
        std = self.std[0, is_contender]
        if std.min() > 1e-4 * np.abs(mean).max():
            slate_among_contenders = is_contender.cumsum()[slate] - 1
            return _estimate_lower_positions(mean, std, slate_among_contenders, self._seed(slate))

        # Some scores have next to no noise and may tie, so we count whole slates instead.
        shares = self.lower_probabilities(len(slate))[np.arange(len(slate) - 1), slate[1:]]
        return shares, np.sqrt(shares * (1 - shares) / SLATE_DRAWS) * self.std.any()

    def _is_contender(self, slate_size: int) -> np.ndarray:
        """Return which of one request's candidates can reach the slate within four deviations."""
        lowest_scores = (self.mean - 4 * self.std)[0]
        threshold = np.partition(lowest_scores, -slate_size)[-slate_size]
        return (self.mean + 4 * self.std)[0] >= threshold

    def _seed(self, slate: list[int]) -> int:
        """Return a seed for an estimate. Using the agent's own stream would change its choices."""
        return zlib.crc32(self.mean.tobytes() + self.std.tobytes() + np.array(slate).tobytes())


def _estimate_lower_positions(
    mean: np.ndarray, std: np.ndarray, slate: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the propensities below a slate's first position, and their standard errors.

    Given the other candidates' scores, the probability that a candidate's own score falls between
    two of them is exact. Averaging that takes far fewer draws than counting how often it does.
    """
    scale = std.max()
    mean = (mean / scale).astype(np.float32)
    std = (std / scale).astype(np.float32)
    generator = torch.Generator().manual_seed(seed)
    sums = np.zeros((2, len(slate) - 1))  # of the probabilities, and of their squares
    count = 0
    while count < SLATE_DRAWS:
        shape = (_DRAWS_AT_ONCE, len(mean))
        noise = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        scores = mean + std * noise.numpy()
        probabilities = _probabilities_given_others(scores, mean, std, slate)
        sums += np.stack([probabilities, probabilities**2]).sum(1)
        count += _DRAWS_AT_ONCE
        variances = (sums[1] / count - np.square(sums[0] / count)).clip(0)
        errors = np.sqrt(variances / count)
        if errors.max() <= _TARGET_ERROR:
            break
    return sums[0] / count, errors


def _probabilities_given_others(
    scores: np.ndarray, mean: np.ndarray, std: np.ndarray, slate: np.ndarray
) -> np.ndarray:
    """For each draw of all the scores, return each lower candidate's chance of its position."""
    lower = slate[1:]
    kept = len(slate) + 1
    best_scores = np.full((len(scores), kept), -np.inf, np.float32)
    best_scores[:, : len(mean)] = np.sort(scores)[:, ::-1][:, :kept]
    neighbours = np.stack([best_scores[:, :-1], best_scores[:, 1:]], 2)

    # These are the other candidates' scores just above and just below each position. Once the
    # candidate's own score is left out, every score from that one on moves up a position.
    bounds = neighbours[:, :-1]
    bounds = np.where(scores[:, lower, None] < bounds, bounds, neighbours[:, 1:])
    standardised = (bounds - mean[lower, None]) / std[lower, None]
    cdf = torch.special.ndtr(torch.from_numpy(standardised)).numpy()
    return (cdf[..., 0] - cdf[..., 1]).astype(np.float64)
