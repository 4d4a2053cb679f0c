"""Refits that suit a model which is already trained, and which its owner may go on training."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_bandits.algorithm import RefitSettings
from lightning_bandits.core.contracts import Refit
from lightning_bandits.core.history import History
from lightning_bandits.core.losses import LOSSES
from lightning_bandits.core.networks.wrapped import ModuleNetwork
from lightning_bandits.core.refit.gradient import GradientRefit
from lightning_bandits.core.state import restore
from lightning_bandits.core.team import Team
from lightning_bandits.core.types import Examples
from lightning_bandits.serving.options import Options


class _GroupStep(GradientRefit):
    """One step on all the fresh examples and a batch drawn from the whole history."""

    def _batches(self, size: int, fresh: int) -> Iterator[Tensor]:
        drawn = (self.random.uniform(self.schedule.batch_size) * size).long()
        yield torch.cat([torch.arange(size - fresh, size, device=drawn.device).unsqueeze(0), drawn], 1)


class ServingRefit(Refit):
    """A step touches every trainable weight, so it is taken once for a group of rewards.

    If the owner has changed the weights since the last step, theirs become w_1. The penalty would otherwise
    undo their work.
    """

    def __init__(self, network: ModuleNetwork, options: Options) -> None:
        super().__init__(options.refit_rate)
        self.acting, self._options, self._unfitted = network, options, 0
        self._start_afresh()

    def run(self, history: History, fresh: Examples, team: Team) -> None:
        self._unfitted += len(fresh)
        if self._unfitted >= self._options.refit_every:
            self._follow_owner()
            newest = torch.arange(max(len(history) - self._unfitted, 0), len(history), device=fresh.reward.device)
            self._solver.run(history, history.take(newest.unsqueeze(0)), team)
            restore(self._left, self.acting.weights)
            self._unfitted = 0

    def latest_loss(self) -> Tensor | None:
        return self._solver.latest_loss()

    def state_dict(self) -> dict[str, Any]:
        self._follow_owner()
        return {"solver": self._solver.seed_state(), "unfitted": self._unfitted}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        """There is nothing to go on from if refits were off, or other parameters were frozen."""
        self._start_afresh()
        if state is not None and _shapes(state["solver"]["start"]) == _shapes(self._left):
            self._solver.load_seed_state(state["solver"])
            self._unfitted = state["unfitted"]

    def _follow_owner(self) -> None:
        weights = self.acting.weights
        if _shapes(weights) != _shapes(self._left) or not all(map(torch.equal, weights, self._left)):
            self._start_afresh()

    def _start_afresh(self) -> None:
        options = self._options
        schedule = RefitSettings(
            batch_size=options.refit_every, rate=options.refit_rate, decay_steps=None, average=None
        )
        self._solver = _GroupStep(self.acting, LOSSES[options.loss], options.lam, schedule, [options.seed])
        self._left = [weight.clone() for weight in self.acting.weights]


def _shapes(tensors: list[Tensor]) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors]
