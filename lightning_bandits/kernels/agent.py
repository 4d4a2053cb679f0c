"""`Agent` with a large batch of a click log scored by one kernel, from the same random numbers."""

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.core.agent import Agent
from lightning_bandits.core.networks.embedding import EmbeddingMLP
from lightning_bandits.core.precision import (
    CountPrecision,
    DiagonalPrecision,
    FullPrecision,
    FullPrecisionWithItems,
    Precision,
    ScalarPrecision,
)
from lightning_bandits.core.randomness import Randomness
from lightning_bandits.core.types import Rounds
from lightning_bandits.explorers import Explorer, PosteriorExplorer
from lightning_bandits.kernels.model import as_models, suits_kernels

_PRECISIONS = FullPrecision, FullPrecisionWithItems, DiagonalPrecision, CountPrecision, ScalarPrecision


class CompiledAgent(Agent):
    acting: EmbeddingMLP

    def _choose_pieces(self, rounds: Rounds, first: int, results: Tensor) -> None:
        if not (_has_kernel(self.explorer) and suits_kernels(self.acting, rounds)):
            super()._choose_pieces(rounds, first, results)
            return
        from lightning_bandits.kernels.choosing import choose

        assert rounds.context is not None and rounds.arms is not None
        network, thompson = self.acting, not self.explorer.can_tie
        context, arms = rounds.context.numpy(), rounds.arms.numpy()
        mask = (torch.tensor(True) if rounds.mask is None else rounds.mask).expand(arms.shape).numpy()
        learned = list(zip(as_models(network, network.weights), *self._tables(), strict=True))
        action, std = results.numpy()
        for part, random in self._pieces(len(rounds), first):
            draws = _draw(random, thompson, arms[0, part].size)
            for seed, (model, catalogue, root) in enumerate(learned):
                users, items, offered = (np.ascontiguousarray(values[seed, part]) for values in (context, arms, mask))
                found = action[seed, part], std[seed, part]
                own = draws[seed].reshape(items.shape).astype(users.dtype, copy=False)
                if not choose(model, catalogue, root, users, items, offered, own, thompson, *found):
                    raise self._diverged()
        if type(self.explorer) is Explorer:
            std.fill(np.nan)

    def _tables(self) -> tuple[np.ndarray, np.ndarray]:
        """Each seed's `catalogue` and `root` for `choose`."""
        network, explorer, from_items = self.acting, self.explorer, self.acting.item_parts()
        heads = from_items[..., :0] if network.item_heads is None else network.item_heads
        root, variances = torch.zeros(len(heads), 0, 1), torch.zeros_like(heads)
        if isinstance(explorer, PosteriorExplorer):
            root, own = _uncertainty(explorer.precision, network.width + 1)
            root = root * explorer.nu**0.5
            if network.item_heads is not None:
                variances += explorer.nu * own
        return torch.cat([from_items, heads, variances], 2).numpy(), root.to(heads.dtype).contiguous().numpy()


def _draw(fresh: Randomness, normal: bool, count: int) -> list[np.ndarray]:
    """Each seed's first numbers of a stream that has not been used."""
    from lightning_bandits.kernels.normals import normals

    if normal and count % 16 == 0:
        return [normals(seed, count) for seed in fresh.block_seeds("normal", 1)]
    return list(fresh.as_array("normal" if normal else "uniform", count))


def _has_kernel(explorer: Explorer) -> bool:
    """Greedy, or a posterior over the last layer."""
    if type(explorer) is PosteriorExplorer:
        return explorer.layers == ("output",) and type(explorer.precision) in _PRECISIONS
    return type(explorer) is Explorer


def _uncertainty(precision: Precision, width: int) -> tuple[Tensor, Tensor]:
    """The root of Z^-1 over the shared last layer, and its diagonal over the items' heads if there are any."""
    shared, own = precision.tensors()[0], precision.tensors()[-1]
    own = own.reciprocal().view(*own.shape[:2], -1)
    if not isinstance(precision, FullPrecision | FullPrecisionWithItems):
        return shared.rsqrt().view(len(shared), -1, 1).expand(-1, width, 1), own
    upper = torch.linalg.qr(shared[:, 0], mode="r").R
    return torch.stack([upper[:, row].roll(-row, 1) for row in range(width)], 1), own
