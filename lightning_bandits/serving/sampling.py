"""One request's draw and its probabilities. The vectors are short, where NumPy is quicker than torch."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from lightning_bandits.core.propensities import win_probabilities

SLATE_DRAWS = 4000
_VALUES_AT_ONCE = 2**20
_RAREST = 1e-9  # the quadrature gives 0 to a win that takes six deviations, and a log must never hold 0


@dataclass(slots=True)
class Scores:
    """Independent Gaussians. The mean of a candidate that is not on offer is -inf."""

    mean: np.ndarray
    std: np.ndarray

    def draw(self, random: np.random.Generator, places: int, draws: int = 1) -> np.ndarray:
        """(draws, places): the candidates with the highest scores, best first."""
        shape = draws, len(self.mean)
        # Measured down from the best mean, so that a tiny deviation is not rounded away.
        scores = self.mean[self.mean.argmax()] - self.mean - self.std * random.standard_normal(shape)
        if np.count_nonzero(self.std) < len(self.std):  # certain scores can tie
            return np.lexsort((random.random(shape), scores))[:, :places]
        return scores.argmin(1, keepdims=True) if places == 1 else scores.argsort(1)[:, :places]

    def probabilities(self) -> torch.Tensor:
        mean = torch.from_numpy(self.mean)
        return win_probabilities(mean, torch.from_numpy(self.std), mean.isfinite())

    def propensities(self, slate: list[int], seed: list[int]) -> list[tuple[float, float]]:
        """For each place, the probability that its candidate lands there, and the standard error of that."""
        first = max(float(self.probabilities()[slate[0]]), _RAREST), 0.0
        if len(slate) == 1:
            return [first]
        random = np.random.default_rng(seed)
        # The slate itself counts as one of the draws, so no estimate is 0.
        hits, step = np.ones(len(slate)), max(1, _VALUES_AT_ONCE // len(self.mean))
        for done in range(1, SLATE_DRAWS, step):
            hits += (self.draw(random, len(slate), min(step, SLATE_DRAWS - done)) == slate).sum(0)
        shares = (hits[1:] / SLATE_DRAWS).tolist()
        return [first, *((share, math.sqrt(share * (1 - share) / SLATE_DRAWS)) for share in shares)]
