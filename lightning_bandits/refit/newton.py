"""Newton's method for the weights that each item has in the last layer.

A new item has a few hundred rows in a window of many thousands, so gradient steps barely move it. With the
rest of the network fixed, each item's weights are a small convex problem of their own.
"""

import torch

from lightning_bandits.linalg import dot_each, flat_index, take_rows
from lightning_bandits.losses import Loss
from lightning_bandits.networks.embedding import EmbeddingMLP
from lightning_bandits.team import Team
from lightning_bandits.types import Examples


def solve_item_heads(network: EmbeddingMLP, examples: Examples, loss: Loss, lam: float, steps: int, team: Team) -> None:
    """The heads start at 0, so that is the penalty's centre. A team's members each pass their share."""
    heads, items = network.item_heads, examples.rounds.arms
    assert heads is not None and items is not None
    output, factors = network.score(examples.rounds, ("output",))
    inputs, size = factors[-1].inputs, heads.shape[2]
    assert inputs is not None
    index = flat_index(items, heads.shape[1])
    columns = inputs.squeeze(2).flatten(0, 1).T.contiguous()
    identity = torch.eye(size, dtype=heads.dtype, device=heads.device)
    for _ in range(steps):
        weighted = columns * loss.curvature(output).flatten()
        # Row i holds the Hessian's row i from its diagonal on, and then the gradient's entry i.
        sums = heads.new_zeros(size, size + 1, len(heads) * heads.shape[1])
        for row in range(size):
            sums[row, row:size].index_add_(1, index, weighted[row] * columns[row:])
        sums[:, size].index_add_(1, index, columns * loss.slope(output.squeeze(2), examples.reward).flatten())
        team.total(sums)
        sums = sums.movedim(2, 0).unflatten(0, heads.shape[:2])
        hessian = sums[..., :size] + sums[..., :size].triu(1).mT + lam * identity
        step = torch.linalg.solve_ex(hessian, sums[..., size] + lam * heads).result
        # Far from the solution the logistic loss is flatter than near it, and a whole step overshoots.
        step /= (step.norm(dim=2, keepdim=True) / loss.trusted_step).clamp(min=1)
        heads -= step
        output = output - dot_each(inputs, take_rows(step, items))
