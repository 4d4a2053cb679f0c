"""The directions in which users' features vary, which a network can start from."""

import numpy as np
import torch
from torch import Tensor

_ROWS, _MOST_COMPONENTS = 20_000, 64
# Of the largest variance. Without it, a few rare features that share one row would outweigh everything else.
_VARIANCE_FLOOR = 0.02


def principal_components(context: np.ndarray) -> tuple[Tensor, Tensor]:
    """Those of the covariance and those of the correlations, as `Problem` describes them."""
    rows = context[:: max(1, len(context) // _ROWS)].astype(np.float64)
    moments = rows.T @ rows / len(rows)
    variances = moments.diagonal()
    evened = (variances + (_VARIANCE_FLOOR * variances.max() or 1)) ** -0.5
    return _components(moments, np.ones_like(evened)), _components(moments, evened)


def _components(moments: np.ndarray, weights: np.ndarray) -> Tensor:
    variances, directions = np.linalg.eigh(moments * np.outer(weights, weights))
    strong = np.flatnonzero(variances > 1e-6 * variances.max())[::-1][:_MOST_COMPONENTS]
    components = (directions[:, strong] / np.sqrt(variances[strong])).T * weights
    # An eigenvector's sign is arbitrary, and must not depend on the LAPACK at hand.
    largest = np.take_along_axis(components, np.abs(components).argmax(1, keepdims=True), 1)
    return torch.from_numpy((components * np.sign(largest)).astype(np.float32))
