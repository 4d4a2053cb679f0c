"""The prior variance of each family of effects, which is estimated from the effects themselves.

MacKay's rule sets it to the effects' squared size, over how many of them the rewards determine. So
a family that explains nothing shrinks, and then costs next to nothing. Variances are in units of
the noise's, and are for features of unit length.
"""

from typing import Any

import numpy as np

from lightning_bandits.serving.effects.terms import (
    AGE,
    CONSTANT,
    HEAD,
    OUTPUT,
    POSITION,
    UNSCORED,
    Terms,
)

# The first guesses.
_ITEM = 0.6
_ITEM_IN_SEGMENT = 0.04
_FEATURE = 0.1
_CROSS = 0.1
_OWN_FEATURES = {CONSTANT: 0.25, OUTPUT: 0.05, AGE: 0.05, HEAD: 0.25}
_GUESS_WEIGHT = 2  # how many effects a guess counts for

# Where rewards are exact, the noise would fall to 0 and these variances would diverge.
_DWARFS_NOISE = 1e4
_LARGEST = 1e6

# These are not estimated.
_POSITION = 1.0
# With much less, the items' effects would take on a large bias, which new items then lack.
_LOGISTIC_BIAS = 9.0
_SQUARED_BIAS = 1e4  # Rewards may be on any scale.


class Priors:
    """The families' variances. A family is known by its numbers in c and in f.

    Args:
        logistic: Whether the scores are logits.
    """

    def __init__(self, logistic: bool) -> None:
        self._bias = _LOGISTIC_BIAS if logistic else _SQUARED_BIAS
        self._local: dict[int, float] = {}
        self._shared: dict[tuple[int, int], float] = {}
        self._families: dict[tuple[int, int], tuple[float, list[int]]] = {}
        """The first guess and the terms of each family of shared terms that is estimated."""
        self._fixed = np.zeros(0)
        self._is_explored = np.zeros(0, bool)

    def local(self, terms: Terms) -> np.ndarray:
        """Return the prior variance of each of an item's effects."""
        strengths = [self._local.get(at, _local_guess(at)) for at in terms.context.family_of]
        return np.array(strengths) * terms.context.inverse_scales()

    def shared(self, terms: Terms) -> tuple[np.ndarray, np.ndarray]:
        """Return each shared term's prior variance, and whether its uncertainty is explored."""
        self._group(terms)
        strengths = self._fixed.copy()
        for family, (guess, members) in self._families.items():
            strengths[members] = self._shared.get(family, guess)
        return strengths * _inverse_scales(terms), self._is_explored

    def dwarf_noise(self) -> bool:
        """Return whether some family's effects are so large that the noise is next to nothing."""
        return max([0.0, *self._local.values(), *self._shared.values()]) > _DWARFS_NOISE

    def estimate_local(self, terms: Terms, evidence: np.ndarray) -> None:
        """Take a step, given each effect's two sums of MacKay's rule over all the items."""
        family_of = terms.context.family_of
        scales = terms.context.inverse_scales()
        squares = np.bincount(family_of, evidence[0] / np.where(scales, scales, np.inf))
        determined = np.bincount(family_of, evidence[1])
        for family in range(len(squares)):
            self._local[family] = _mackay(squares[family], determined[family], _local_guess(family))

    def estimate_shared(
        self, terms: Terms, theta: np.ndarray, prior_shares: np.ndarray, noise: float
    ) -> None:
        """Take a step, given theta and its posterior variances as shares of the prior ones."""
        scales = _inverse_scales(terms)
        squares = theta**2 / noise / np.where(scales, scales, np.inf)
        determined = 1 - prior_shares
        for family, (guess, members) in self._families.items():
            self._shared[family] = _mackay(squares[members].sum(), determined[members].sum(), guess)

    def state_dict(self) -> dict[str, Any]:
        return {"local": dict(self._local), "shared": list(self._shared.items())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._local = dict(state["local"])
        self._shared = dict(state["shared"])

    def _group(self, terms: Terms) -> None:
        """Sort any new terms into families."""
        if len(self._fixed) == len(terms.pairs):
            return
        self._families = {}
        self._fixed = np.zeros(len(terms.pairs))
        self._fixed[0] = self._bias
        self._is_explored = np.zeros(len(terms.pairs), bool)
        for term, (context_key, key, *family) in list(enumerate(terms.family_keys()))[1:]:
            if key in (POSITION, UNSCORED):
                self._fixed[term] = _POSITION if key == POSITION else self._bias
                continue
            guess = _OWN_FEATURES.get(key, _FEATURE if context_key == CONSTANT else _CROSS)
            _, members = self._families.setdefault((family[0], family[1]), (guess, []))
            members.append(term)
            self._is_explored[term] = key not in (CONSTANT, OUTPUT, AGE)


def _local_guess(family: int) -> float:
    return _ITEM_IN_SEGMENT if family else _ITEM


def _inverse_scales(terms: Terms) -> np.ndarray:
    of_context = terms.context.inverse_scales()[terms.context_places]
    return of_context * terms.features.inverse_scales()[terms.feature_places]


def _mackay(squares: float, determined: float, guess: float) -> float:
    variance = (max(squares, 0) + _GUESS_WEIGHT * guess) / (max(determined, 0) + _GUESS_WEIGHT)
    return min(float(variance), _LARGEST)
