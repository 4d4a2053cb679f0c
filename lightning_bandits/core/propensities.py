"""The probability that each of several independent Gaussian scores is the highest."""

import math

import torch
from torch import Tensor

_REACH = 5.6  # deviations; the tails of 10,000 candidates beyond that add up to 1e-4
_VALUES_AT_ONCE = 2**18


def win_probabilities(mean: Tensor, std: Tensor, mask: Tensor | None = None) -> Tensor:
    """Float64 probabilities over the last axis, which sum to 1. Exact ties share equally.

    The highest score is almost surely above `floor`, the largest of the candidates' lower ends. A candidate
    that can still win has its whole range within a dozen of its own deviations of that floor. So a grid that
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
    finest = _REACH * std.masked_fill(~spread, math.inf).amin(1, keepdim=True).nan_to_num(posinf=1.0)
    e_folds = (top.amax(1, keepdim=True).relu() / finest).asinh()
    # The best score of a crowd varies less than any one of them, so it needs finer cells.
    points = 3 + 2 * int((13 + math.sqrt(shape[-1]) / 6) * e_folds.max())
    steps = torch.linspace(0, 1, points, dtype=torch.float64, device=mean.device)
    rows = max(1, _VALUES_AT_ONCE // (points * shape[-1]))
    parts = zip(*(values.split(rows) for values in (mean, std, spread, finest, e_folds)), strict=True)
    wins = [_integrate(m, s, live, scale * (span * steps).sinh()) for m, s, live, scale, span in parts]
    return torch.cat(wins).view(shape)


def _integrate(mean: Tensor, std: Tensor, spread: Tensor, grid: Tensor) -> Tensor:
    standard = (grid.unsqueeze(1) - mean.unsqueeze(2)) / std.unsqueeze(2)
    logs = torch.special.ndtr(standard.masked_fill_(~spread.unsqueeze(2), math.inf)).log_()
    all_logs = logs.sum(1)
    # The error grows with the square of a cell's width, so a grid of half the points cancels most of it.
    wins = ((4 * _share_out(logs, all_logs) - _share_out(logs[..., ::2], all_logs[:, ::2])) / 3).relu()
    # A certain score at the floor wins whenever all the others fall below it.
    certain = (std == 0) & (mean == 0)
    wins += all_logs[:, :1].exp() * certain / certain.sum(1, keepdim=True).clamp(min=1)
    return wins / wins.sum(1, keepdim=True)


def _share_out(logs: Tensor, all_logs: Tensor) -> Tensor:
    """Share out each cell's rise in P(all scores < z) by the candidates' rises in log P(score < z)."""
    weight = (all_logs.exp().diff() / all_logs.diff()).nan_to_num(0.0, 0.0, 0.0)
    return (logs.diff() @ weight.unsqueeze(2)).squeeze(2)
