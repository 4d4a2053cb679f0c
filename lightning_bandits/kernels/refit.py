"""`GradientRefit` with its passes over a large history done by kernels."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.core.history import History
from lightning_bandits.core.losses import LOSSES
from lightning_bandits.core.networks.base import Gradient
from lightning_bandits.core.networks.embedding import EmbeddingMLP
from lightning_bandits.core.refit.gradient import GradientRefit
from lightning_bandits.core.refit.newton import HeadSums
from lightning_bandits.core.team import Team
from lightning_bandits.kernels.model import as_models, suits_kernels


class CompiledRefit(GradientRefit):
    network: EmbeddingMLP
    acting: EmbeddingMLP

    def _gradients(self, history: History, fresh: int, team: Team) -> Iterator[tuple[Gradient, Tensor]]:
        if self._dropout is not None or not self._suits(history):
            yield from super()._gradients(history, fresh, team)
            return
        from lightning_bandits.kernels.learning import add_gradient

        network, logistic = self.network, self.loss is LOSSES["logistic"]
        context, items, reward = _columns(history)
        gradients = [torch.empty_like(weight) for weight in network.weights]  # each step is done with them in turn
        pairs = list(zip(as_models(network, network.weights), as_models(network, gradients), strict=True))
        for ages in self._batches(len(history), fresh):
            rows = history.positions(ages[:, team.share()]).numpy()
            torch._foreach_zero_(gradients)
            output, scale = np.empty(rows.shape, context.dtype), 1 / ages.shape[1]
            for seed, (model, gradient) in enumerate(pairs):
                add_gradient(model, gradient, context, items, reward, rows[seed], logistic, scale, output[seed])
            yield (gradients, torch.from_numpy(output)), torch.from_numpy(reward[rows])

    def _head_sums(self, history: History, team: Team) -> HeadSums:
        if not self._suits(history):
            return super()._head_sums(history, team)
        from lightning_bandits.kernels.learning import fill_head_sums, split_output

        network, logistic = self.acting, self.loss is LOSSES["logistic"]
        context, items, reward = _columns(history)
        models = as_models(network, network.weights)
        capacity = len(reward) // len(models)
        rows = [np.arange(len(history))[team.share()] + seed * capacity for seed in range(len(models))]
        parts = [split_output(model, context, items, reward, own) for model, own in zip(models, rows, strict=True)]

        def head_sums() -> Tensor:
            catalogue, size = models[0].heads.shape
            sums = np.zeros((len(models), catalogue, size, size + 1), context.dtype)
            for seed, model in enumerate(models):
                fill_head_sums(model.heads, *parts[seed], logistic, sums[seed])
            return torch.from_numpy(sums)

        return head_sums

    def _suits(self, history: History) -> bool:
        rounds = history.everything().rounds
        if not suits_kernels(self.network, rounds):
            return False
        assert rounds.arms is not None
        lowest, highest = rounds.arms.aminmax()
        return bool(lowest >= 0 and highest < self.network.embedding.shape[1])


def _columns(history: History) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    columns = history.as_arrays()[0]
    return columns["context"], columns["arms"].ravel(), columns["reward"]
