"""Refits by gradient steps, from one step on a small sample to the paper's hundred on everything."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from lightning_bandits.algorithm import RefitSettings
from lightning_bandits.core.history import History
from lightning_bandits.core.losses import Loss
from lightning_bandits.core.networks.base import Dropout, Gradient, Network
from lightning_bandits.core.networks.embedding import EmbeddingMLP
from lightning_bandits.core.randomness import Randomness
from lightning_bandits.core.refit.base import Refit
from lightning_bandits.core.refit.newton import HeadSums, head_sums, take_newton_steps
from lightning_bandits.core.state import restore
from lightning_bandits.core.team import Team
from lightning_bandits.core.types import Examples


class GradientRefit(Refit):
    """Descends the objective divided by the number of examples n: the penalty weighs lambda / n."""

    def __init__(
        self,
        network: Network,
        loss: Loss,
        lam: float,
        schedule: RefitSettings,
        seeds: Sequence[int],
        dropout: float = 0.0,
    ) -> None:
        self.network, self.loss, self.lam, self.schedule = network, loss, lam, schedule
        self.acting = network if schedule.average is None else network.clone()
        self.start = [weight.clone() for weight in network.weights]
        """The paper's w_1."""
        self.steps_taken = 0
        adam = network.weights if schedule.optimizer == "adam" else []
        self._means = [torch.zeros_like(weight) for weight in adam]
        self._squares = [torch.zeros_like(weight) for weight in adam]
        self.random = Randomness(seeds, "refit", self.start[0].device)
        self._clock = torch.zeros((), dtype=torch.float32, device=self.random.device)
        self._dropout = Dropout(dropout, self.random) if dropout else None
        self.latest: tuple[Tensor, Tensor] | None = None
        """The outputs and rewards of the latest step."""

    def run(self, history: History, fresh: Examples, team: Team) -> None:
        if self.schedule.restart:
            restore(self.network.weights, self.start)
            for moment in self._means + self._squares:
                moment.zero_()
            self.steps_taken = 0
        for (gradients, output), reward in self._gradients(history, len(fresh), team):
            team.all_reduce(*gradients)
            self.step(gradients, len(history))
            self.latest = output, reward
        if self.schedule.newton_steps:
            assert isinstance(self.acting, EmbeddingMLP)
            sums, lam = self._head_sums(history, team), self.schedule.penalty * self.lam
            take_newton_steps(self.acting, sums, self.loss, lam, self.schedule.newton_steps, team)

    def latest_loss(self) -> Tensor | None:
        return self.latest and self.loss.value(*self.latest).mean(1)

    def state_dict(self) -> dict[str, Any]:
        return self._tensors() | {"steps": self.steps_taken, "random": self.random.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, tensors in self._tensors().items():
            restore(tensors, state[name])
        self.steps_taken = state["steps"]
        self.random.load_state_dict(state["random"])

    def _tensors(self) -> dict[str, Any]:
        averaged = [] if self.acting is self.network else self.acting.weights
        return {"start": self.start, "averaged": averaged, "means": self._means, "squares": self._squares}

    def _gradients(self, history: History, fresh: int, team: Team) -> Iterator[tuple[Gradient, Tensor]]:
        """Each step's gradient on this member's share of the batch, with that share's rewards."""
        if self.schedule.batches == "full" and self._dropout is None:
            batch = history.everything()[team.share()]
            gradient = self.network.repeated_gradient(batch, self.loss, 1 / len(history))
            for _ in range(self.schedule.steps):
                yield gradient(), batch.reward
            return
        for rows in self._batches(len(history), fresh):
            batch = history.take(rows if team.size == 1 else rows[:, team.share()])
            yield self.network.gradient(batch, self.loss, 1 / rows.shape[1], self._dropout), batch.reward

    def _head_sums(self, history: History, team: Team) -> HeadSums:
        assert isinstance(self.acting, EmbeddingMLP)
        return head_sums(self.acting, history.everything()[team.share()], self.loss)

    def _batches(self, size: int, fresh: int) -> Iterator[Tensor]:
        """Each step's (S, B) positions in the history."""
        schedule = self.schedule
        if schedule.batches == "sample":
            # Each fresh example gets its steps, so late feedback is learned from as much as prompt feedback.
            for newest in range(max(size - fresh, 0), size):
                for _ in range(schedule.steps):
                    rows = (self.random.uniform(schedule.batch_size) * size).long()
                    rows[:, 0] = newest
                    yield rows
            return
        rows = torch.arange(size, device=self.random.device).expand(len(self.random.seeds), -1)
        for _ in range(schedule.steps):
            yield from rows.split(size if schedule.batches == "full" else schedule.batch_size, 1)

    def step(self, gradients: list[Tensor], examples: int) -> None:
        """Add the penalty for a history of so many examples to the mean loss's gradients, and descend."""
        schedule, weights = self.schedule, self.network.weights
        penalty = schedule.penalty * self.lam / examples
        self.steps_taken += 1
        rate = schedule.rate / self.network.width if schedule.rate_over_width else schedule.rate
        if schedule.decay_steps is not None:
            rate /= (1 + self.steps_taken / schedule.decay_steps) ** 0.5
        # Subtracting first gives an untouched weight a gradient of exactly 0; Adam would amplify rounding.
        drift = torch._foreach_sub(weights, self.start) if schedule.anchor == "start" else weights
        torch._foreach_add_(gradients, drift, alpha=penalty)
        if schedule.optimizer == "sgd":
            torch._foreach_add_(weights, gradients, alpha=-rate)
        else:
            # This is the kernel of torch.optim.Adam(fused=True), whose Python side would double a round.
            clocks = [self._clock.fill_(self.steps_taken)] * len(weights)
            torch._fused_adam_(
                weights, gradients, self._means, self._squares, [], clocks,
                lr=rate, beta1=0.9, beta2=0.99, weight_decay=0.0, eps=1e-8, amsgrad=False, maximize=False,
            )  # fmt: skip
        if schedule.average is not None:
            step = min(1.0, max(schedule.average, 30 / self.steps_taken))
            torch._foreach_lerp_(self.acting.weights, weights, step)
