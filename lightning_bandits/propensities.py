"""The probability that each of several independent Gaussian scores is the highest."""

import math

import torch
from torch import Tensor

_REACH = 5.0  # deviations; a Gaussian has 3e-7 of its mass beyond
_POINTS_PER_E_FOLD = 24
_VALUES_AT_ONCE = 2**18


def win_probabilities(mean: Tensor, std: Tensor, mask: Tensor | None = None) -> Tensor:
    """Float64 probabilities over the last axis, which sum to 1. Exact ties share equally.

    The highest score is almost surely above `floor`, the largest of the candidates' lower ends. A candidate
    that can still win has its whole range within ten of its own deviations of that floor. So a grid that
    widens geometrically from the floor resolves every candidate, however much the deviations differ.
    """
    shape = mean.shape
    mean, std = (values.expand(shape).reshape(-1, shape[-1]).double() for values in (mean, std))
    if mask is not None:
        mean = mean.masked_fill(~mask.expand(shape).reshape(mean.shape), -math.inf)
    # Centring first keeps a deviation that is tiny beside its mean from being rounded away.
    mean = mean - mean.amax(1, keepdim=True)
    mean = mean - (mean - _REACH * std).amax(1, keepdim=True)
    top = mean + _REACH * std
    spread = (std > 0) & (top > 0)
    finest = std.masked_fill(~spread, math.inf).amin(1, keepdim=True).nan_to_num(posinf=1.0)
    e_folds = (top.amax(1, keepdim=True).relu() / finest).asinh()
    points = 2 + int(_POINTS_PER_E_FOLD * e_folds.max())
    steps = torch.linspace(0, 1, points, dtype=torch.float64, device=mean.device)
    rows = max(1, _VALUES_AT_ONCE // (points * shape[-1]))
    parts = zip(*(values.split(rows) for values in (mean, std, spread, finest, e_folds)), strict=True)
    wins = [_integrate(m, s, live, scale * (span * steps).sinh()) for m, s, live, scale, span in parts]
    return torch.cat(wins).view(shape)


def _integrate(mean: Tensor, std: Tensor, spread: Tensor, grid: Tensor) -> Tensor:
    """Share out each cell's rise in P(all scores < z) by the candidates' rises in log P(score < z)."""
    standard = (grid.unsqueeze(1) - mean.unsqueeze(2)) / std.unsqueeze(2)
    logs = torch.special.ndtr(standard.masked_fill_(~spread.unsqueeze(2), math.inf)).log_()
    all_logs = logs.sum(1)
    below = all_logs.exp()
    weight = (below.diff() / all_logs.diff()).nan_to_num(0.0, 0.0, 0.0)
    wins = (logs.diff() @ weight.unsqueeze(2)).squeeze(2).relu()
    # A certain score at the floor wins whenever all the others fall below it.
    certain = (std == 0) & (mean == 0)
    wins += below[:, :1] * certain / certain.sum(1, keepdim=True).clamp(min=1)
    return wins / wins.sum(1, keepdim=True)
