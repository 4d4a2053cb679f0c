"""The click network's kernel, for large batches. Events go through every layer 64 at a time, in cache."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.core.contracts import Explorer, Kernel, Precision
from lightning_bandits.core.history import History, Rows
from lightning_bandits.core.losses import LOSSES, Loss
from lightning_bandits.core.networks.embedding import EmbeddingMLP
from lightning_bandits.core.precision import (
    CountPrecision,
    DiagonalPrecision,
    FullPrecision,
    FullPrecisionWithItems,
    ScalarPrecision,
)
from lightning_bandits.core.randomness import Dropout, Randomness
from lightning_bandits.core.types import Gradient, Rounds, Selection
from lightning_bandits.explorers import PosteriorExplorer
from lightning_bandits.kernels.replay.model import as_models, suits_kernels

_PRECISIONS = FullPrecision, FullPrecisionWithItems, DiagonalPrecision, CountPrecision, ScalarPrecision


class ReplayKernel(Kernel):
    def choose(
        self, network: Any, explorer: Explorer, rounds: Rounds, pieces: Iterable[tuple[slice, Randomness]]
    ) -> Selection | None:
        if not (_has_kernel(explorer) and suits_kernels(network, rounds)):
            return None
        from lightning_bandits.kernels.replay.choosing import choose

        assert rounds.context is not None and rounds.arms is not None
        context, arms = rounds.context.numpy(), rounds.arms.numpy()
        mask = np.broadcast_to(True if rounds.mask is None else rounds.mask.numpy(), arms.shape)
        learned = list(zip(as_models(network, network.weights), *_tables(network, explorer), strict=True))
        action, std = np.zeros(arms.shape[:2], np.int64), np.zeros(arms.shape[:2])
        for part, random in pieces:
            shape = arms[0, part].shape
            draws = (explorer.ties if explorer.can_tie else explorer.noise)(random.arrays, *shape)
            for seed, (model, catalogue, root) in enumerate(learned):
                users, items, offered = (
                    np.require(values[seed, part], None, ["C", "W"]) for values in (context, arms, mask)
                )
                own, found = draws[seed].astype(users.dtype, copy=False), (action[seed, part], std[seed, part])
                if not choose(model, catalogue, root, users, items, offered, own, not explorer.can_tie, *found):
                    raise FloatingPointError
        return Selection(torch.from_numpy(action), None if type(explorer) is Explorer else torch.from_numpy(std))

    def gradients(
        self, network: Any, history: History, loss: Loss, dropout: Dropout | None
    ) -> Callable[[Rows, float], tuple[Gradient, Tensor]] | None:
        if dropout is not None or not _suits(network, history, loss):
            return None
        from lightning_bandits.kernels.replay.learning import add_gradient

        (context, items, reward), logistic = _columns(history), loss == LOSSES["logistic"]
        gradients = [torch.empty_like(weight) for weight in network.weights]  # each step is done with them in turn
        pairs = list(zip(as_models(network, network.weights), as_models(network, gradients), strict=True))

        def gradient(ages: Rows, scale: float) -> tuple[Gradient, Tensor]:
            rows = history.positions(ages).numpy()
            for part in gradients:
                part.zero_()
            output = np.empty(rows.shape, context.dtype)
            for seed, (model, sums) in enumerate(pairs):
                add_gradient(model, sums, context, items, reward, rows[seed], logistic, scale, output[seed])
            return (gradients, torch.from_numpy(output)), torch.from_numpy(reward[rows])

        return gradient

    def head_sums(self, network: Any, history: History, loss: Loss, rows: slice) -> Callable[[], Tensor] | None:
        if not _suits(network, history, loss):
            return None
        from lightning_bandits.kernels.replay.learning import fill_head_sums, split_output

        (context, items, reward), logistic = _columns(history), loss == LOSSES["logistic"]
        models, own = as_models(network, network.weights), np.arange(len(history))[rows]
        capacity = len(reward) // len(models)
        parts = [split_output(model, context, items, reward, own + at * capacity) for at, model in enumerate(models)]

        def head_sums() -> Tensor:
            catalogue, size = models[0].heads.shape
            sums = np.zeros((len(models), catalogue, size, size + 1), context.dtype)
            for seed, model in enumerate(models):
                fill_head_sums(model.heads, *parts[seed], logistic, sums[seed])
            return torch.from_numpy(sums)

        return head_sums


def _has_kernel(explorer: Explorer) -> bool:
    """Greedy, or a posterior over the last layer."""
    if type(explorer) is PosteriorExplorer:
        return explorer.layers == ("output",) and type(explorer.precision) in _PRECISIONS
    return type(explorer) is Explorer


def _tables(network: EmbeddingMLP, explorer: Explorer) -> tuple[np.ndarray, np.ndarray]:
    """Each seed's `catalogue` and `root` for `choose`."""
    from_items = network.item_parts()
    heads = from_items[..., :0] if network.item_heads is None else network.item_heads
    root, variances = heads.new_zeros(len(heads), 0, 1), torch.zeros_like(heads)
    if isinstance(explorer, PosteriorExplorer):
        root, own = _uncertainty(explorer.precision, network.width + 1)
        root = root * explorer.nu**0.5
        if network.item_heads is not None:
            variances += explorer.nu * own
    return torch.cat([from_items, heads, variances], 2).numpy(), root.to(heads.dtype).contiguous().numpy()


def _uncertainty(precision: Precision, width: int) -> tuple[Tensor, Tensor]:
    """The root of Z^-1 over the shared last layer, and its diagonal over the items' heads if there are any."""
    shared, own = precision.tensors()[0], precision.tensors()[-1]
    own = own.reciprocal().view(*own.shape[:2], -1)
    if not isinstance(precision, FullPrecision | FullPrecisionWithItems):
        return shared.rsqrt().view(len(shared), -1, 1).expand(-1, width, 1), own
    upper = torch.linalg.qr(shared[:, 0], mode="r").R
    return torch.stack([upper[:, row].roll(-row, 1) for row in range(width)], 1), own


def _suits(network: EmbeddingMLP, history: History, loss: Loss) -> bool:
    rounds = history.everything().rounds
    if loss not in LOSSES.values() or not suits_kernels(network, rounds):
        return False
    assert rounds.arms is not None
    lowest, highest = rounds.arms.aminmax()
    return bool(lowest >= 0 and highest < network.embedding.shape[1])


def _columns(history: History) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    columns = history.as_arrays()[0]
    return columns["context"], columns["arms"].ravel(), columns["reward"]
