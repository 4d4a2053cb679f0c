"""The default recipe's round on a CPU, unrolled in NumPy.

A round of so small a network is mostly the cost of calling PyTorch, and a NumPy call costs a third as much.
This agent works on views of `Agent`'s own tensors, with the same random numbers, and hands it any batch that
is not a single round.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.core.agent import Agent
from lightning_bandits.core.history import History
from lightning_bandits.core.losses import LOSSES
from lightning_bandits.core.networks.base import Network
from lightning_bandits.core.networks.mlp import MLP
from lightning_bandits.core.precision import FullPrecision
from lightning_bandits.core.refit.base import Refit
from lightning_bandits.core.refit.gradient import GradientRefit
from lightning_bandits.core.types import Examples, Rounds, Selection
from lightning_bandits.explorers import Explorer, PosteriorExplorer


def is_default_recipe(network: Network, explorer: Explorer, refit: Refit | None, history: History) -> bool:
    """PlugTS with a full Z, one hidden layer and an output per arm, refitted on samples of all history."""
    return (
        type(network) is MLP
        and network.weights[0].is_cpu
        and [layer.blocks > 1 for layer in network.layers] == [False, True]
        and type(explorer) is PosteriorExplorer
        and (explorer.layers, explorer.can_tie) == (("output",), False)
        and type(explorer.precision) is FullPrecision
        and type(refit) is GradientRefit
        and (refit.schedule.batches, refit.schedule.restart, history.window) == ("sample", False, None)
    )


class FastAgent(Agent):
    explorer: PosteriorExplorer
    refit: GradientRefit

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._is_plain = self.timing == "after" and self.discount == 1 and self.team.size == 1
        self._posterior = _Posterior(self.acting.weights, *self.explorer.precision.tensors())
        self._sample = _SampleGradient(self.refit)

    # Divergence is reported once, by its NaN scores, and not by a warning from every step on the way.
    @np.errstate(all="ignore")
    def select(self, rounds: Rounds) -> Selection:
        if rounds.context is None or len(rounds) != 1 or rounds.mask is not None or rounds.arms is not None:
            return super().select(rounds)
        self.rounds_seen += 1
        mean, std = self._posterior(rounds.context.numpy(), self.explorer.nu)
        scores = mean + std * self.random.as_array("normal", mean.shape[1])
        if not math.isfinite(scores.sum()):
            raise self._diverged()
        action = scores.argmax(1, keepdims=True)
        return Selection(torch.from_numpy(action), torch.from_numpy(std[self._sample.seeds, action]))

    @np.errstate(all="ignore")
    def fit(self, examples: Examples) -> None:
        if (row := self._single_round(examples)) is None:
            return super().fit(examples)
        if not self.history.append_one(row):
            self.history.append(examples)
        for _ in range(self.refit.schedule.steps):
            self.refit.step(self._sample(self.history), len(self.history))
        return None

    @np.errstate(all="ignore")
    def update_posterior(self, examples: Examples) -> None:
        if (row := self._single_round(examples)) is None:
            return super().update_posterior(examples)
        return self._posterior.add(row["context"], row["arms"].tolist())

    def _single_round(self, examples: Examples) -> dict[str, np.ndarray] | None:
        """The history's columns as arrays, or None for examples that need the general agent."""
        context, arms = examples.rounds.context, examples.rounds.arms
        if not self._is_plain or len(examples) != 1 or examples.valid is not None or context is None or arms is None:
            return None
        return {"context": context.numpy(), "arms": arms.numpy(), "reward": examples.reward.numpy()}


class _Posterior:
    def __init__(self, weights: list[Tensor], root: Tensor) -> None:
        first, self.first_bias, last, self.last_bias = (weight.numpy() for weight in weights)
        self.first, self.last = first.mT, last.mT
        self.roots = root.numpy()
        self.stacked_roots = root.flatten(1, 2).numpy().mT
        self.phi = np.ones((len(last), 1, last.shape[2] + 1))
        self.outer = np.empty(self.roots.shape[2:])
        self.pair = np.zeros((2, 2, self.phi.shape[2]))

    def hidden(self, context: np.ndarray) -> np.ndarray:
        hidden = np.maximum(context @ self.first + self.first_bias, 0)
        self.phi[:, :, :-1] = hidden
        return hidden

    def __call__(self, context: np.ndarray, nu: float) -> tuple[np.ndarray, np.ndarray]:
        """One round's (S, K) means and deviations."""
        mean = (self.hidden(context) @ self.last + self.last_bias)[:, 0]
        whitened = (self.phi @ self.stacked_roots).reshape(self.roots.shape[:3])
        return mean, np.sqrt(nu * np.vecdot(whitened, whitened)).astype(mean.dtype)

    def add(self, context: np.ndarray, arms: list[Any]) -> None:
        """`FullPrecision`'s rank-one step, seed by seed so that each root is changed where it lies."""
        self.hidden(context)
        left, right = self.pair
        for roots, (phi,), ((arm,),) in zip(self.roots, self.phi, arms, strict=True):
            root = roots[arm]
            whitened = np.dot(root, phi, out=left[0])
            square = 1 + float(whitened.dot(whitened))
            np.divide(whitened.dot(root), square + math.sqrt(square), out=right[0])
            # The second rows are zeros: BLAS forms an outer product far sooner as a product of rank two.
            root -= np.dot(left.T, right, out=self.outer)


class _SampleGradient:
    """The mean loss's gradient on random rows of the history, the newest among them."""

    def __init__(self, refit: GradientRefit) -> None:
        self.refit, weights, self.size = refit, refit.network.weights, refit.schedule.batch_size
        first, self.first_bias, self.last, last_bias = (weight.numpy() for weight in weights)
        self.first, self.last_bias = first.mT, last_bias.mT
        self.gradients = [torch.empty_like(weight) for weight in weights]
        self.for_first, self.for_first_bias, self.for_last, for_last_bias = (part.numpy() for part in self.gradients)
        self.for_last_bias = for_last_bias.mT
        seeds, arms, width = self.last.shape
        self.seeds = np.arange(seeds)[:, None]
        self.first_arm = self.seeds * arms * self.size + np.arange(self.size)
        self.hidden, self.pulled, self.zeros = np.zeros((3, seeds, self.size, width), first.dtype)
        self.outputs = np.empty((seeds, arms, self.size), first.dtype)
        self.output, self.reward = np.empty((2, seeds, self.size), first.dtype)
        self.latest = torch.from_numpy(self.output), torch.from_numpy(self.reward)
        self.ones = np.ones((1, self.size), first.dtype)

    def __call__(self, history: History) -> list[Tensor]:
        rows = (self.refit.random.as_array("uniform", self.size) * len(history)).astype(np.int64)
        rows[:, 0] = len(history) - 1
        columns, capacity = history.as_arrays()
        rows += self.seeds * capacity
        context = columns["context"].take(rows, axis=0)
        played = columns["arms"].take(rows) * self.size + self.first_arm
        self.reward[:] = columns["reward"].take(rows)

        hidden, outputs = np.matmul(context, self.first, out=self.hidden), self.outputs
        hidden += self.first_bias
        np.maximum(hidden, self.zeros, out=hidden)
        np.matmul(self.last, hidden.mT, out=outputs)
        outputs += self.last_bias
        self.output[:] = outputs.take(played)
        self.refit.latest = self.latest

        expected = self.output if self.refit.loss is LOSSES["squared"] else 1 / (1 + np.exp(-self.output))
        upstream = outputs
        upstream.fill(0)
        upstream.put(played, (expected - self.reward) / self.size)
        np.matmul(upstream, hidden, out=self.for_last)
        np.matmul(upstream, self.ones.T, out=self.for_last_bias)
        pulled = np.matmul(upstream.mT, self.last, out=self.pulled)
        pulled *= hidden > 0
        np.matmul(pulled.mT, context, out=self.for_first)
        np.matmul(self.ones, pulled, out=self.for_first_bias)
        return self.gradients
