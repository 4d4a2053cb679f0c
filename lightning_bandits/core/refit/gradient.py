"""Refits by gradient steps, from one step on a small sample to the paper's 100 on everything."""

import inspect
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor
from torch.optim import Optimizer

from lightning_bandits.algorithm import RefitSettings
from lightning_bandits.config.class_paths import name_of
from lightning_bandits.core.contracts import NO_KERNEL, Kernel, Network, Refit
from lightning_bandits.core.history import History, Rows
from lightning_bandits.core.linalg import as_one, lay_end_to_end
from lightning_bandits.core.losses import Loss
from lightning_bandits.core.networks.embedding import EmbeddingMLP
from lightning_bandits.core.networks.mlp import BlockMLP
from lightning_bandits.core.optimizer import BETAS, adam_step, add_penalty
from lightning_bandits.core.randomness import Dropout, KeyedDropout, Randomness
from lightning_bandits.core.refit.newton import head_sums, take_newton_steps
from lightning_bandits.core.state import join_seeds, restore
from lightning_bandits.core.types import Examples, Gradient, Step, StepTensors, Team
from lightning_bandits.errors import BanditError

TakeStep = Callable[[Rows, Step], tuple[Rows, Rows]]

# The moving average moves by at least this over the number of steps, so it soon leaves w_1 behind.
_EMA_WARM_UP = 30
# Adam moves each weight by up to its rate. Together, trained weights move at most so far in a step.
_PRETRAINED_STEP_LENGTH = 0.1

_log = logging.getLogger(__name__)


class GradientRefit(Refit):
    """Descends the objective divided by the number of examples n, so the penalty weighs lambda / n.

    A parameter's state is its `start` (w_1), Adam's `exp_avg` and `exp_avg_sq`, and its moving
    average `ema`. The group's `lr` is the latest step's rate. If someone sets it, the decay goes on
    from there.

    Args:
        network: What to refit. Its weights now are w_1.
        loss: The squared or the logistic loss.
        lam: The paper's lambda.
        settings: The batches, the optimiser and the rate.
        seeds: Those of the network, for drawing batches.
        dropout: The rate of dropout in the steps.
        kernel: Compiled arithmetic that suits the network.
    """

    def __init__(
        self,
        network: Network,
        loss: Loss,
        lam: float,
        settings: RefitSettings,
        seeds: Sequence[int],
        dropout: float = 0.0,
        kernel: Kernel = NO_KERNEL,
    ) -> None:
        rate = settings.rate / network.width if settings.rate_over_width else settings.rate
        uses_adam = settings.optimizer == "adam"
        options = {"betas": BETAS} if uses_adam else {}
        super().__init__(rate, **options)
        self.attach(network)
        self.loss = loss
        self.lam = lam
        self.settings = settings
        self.kernel = kernel
        if settings.average is not None:
            self.ema_network = network.clone()
        self.random = Randomness(seeds, "refit", network.weights[0].device)
        self.steps_taken = 0
        self.latest: tuple[Rows, Rows] | None = None
        """The outputs and the rewards of the latest step's batch."""

        is_papers_refit = settings.batches == "full" and isinstance(network, BlockMLP)
        dropout_class = KeyedDropout if is_papers_refit else Dropout
        self._dropout = dropout_class(dropout, self.random) if dropout else None
        self._device_count: dict[int, Tensor] = {}
        self._base_rate = rate
        self._latest_rate = rate
        self._start = self.start
        self._anchor = self._start if settings.anchor == "start" else []
        adam_weights = network.weights if uses_adam else []
        self._exp_avg = [torch.zeros_like(weight) for weight in adam_weights]
        self._exp_avg_sq = [torch.zeros_like(weight) for weight in adam_weights]
        self._pretrained = network.pretrained() if uses_adam else []
        for tensors in (self._start, self._exp_avg, self._exp_avg_sq):
            lay_end_to_end(tensors)
        self._keep_tensors()

    @property
    def pretrained_rate(self) -> float | None:
        """The first rate of the weights that came trained, if there are any."""
        if not self._pretrained:
            return None
        if self.settings.pretrained_rate is not None:
            return self.settings.pretrained_rate
        count = sum(self._start[position][0].numel() for position in self._pretrained)
        return min(self.defaults["lr"], _PRETRAINED_STEP_LENGTH / math.sqrt(count))

    def run(self, history: History, fresh: Examples, team: Team) -> None:
        if self.settings.restart:
            self._restart()

        size = len(history)
        take_step = self._compiled_step(history) if team.size == 1 else None
        if take_step is not None:
            for ranks in self._batches(size, len(fresh)):
                self.latest = take_step(ranks, self._next_step(size))
        else:
            for (gradients, output), reward in self._gradients(history, len(fresh), team):
                team.all_reduce(*gradients)
                self.apply_gradients(gradients, size)
                self.latest = (output, reward)

        if self.settings.newton_steps:
            self._solve_item_heads(history, team)

    def apply_gradients(self, gradients: list[Tensor], examples: int) -> None:
        """Take one step.

        Args:
            gradients: Those of the mean loss. They may be overwritten.
            examples: The size of the history, which sets the penalty's weight.
        """
        step = self._next_step(examples)
        tensors = self._step_tensors()
        joined = self._joined_tensors(tensors)
        if joined is not None:
            tensors = joined
            whole = as_one(gradients)
            if whole is None:
                whole = torch.cat([gradient.flatten() for gradient in gradients])
            gradients = [whole]
        anchors: Sequence[Tensor | None] = tensors.anchor or [None] * len(gradients)
        for gradient, weight, anchor in zip(gradients, tensors.weights, anchors, strict=True):
            add_penalty(gradient, weight, anchor, step.penalty)
        self._descend(tensors, gradients, step)
        for average, weight in zip(tensors.ema_weights, tensors.weights, strict=False):
            average.lerp_(weight, step.ema_rate)

    def latest_loss(self) -> Tensor | None:
        if self.latest is None:
            return None
        output, reward = (torch.as_tensor(part, device=self.random.device) for part in self.latest)
        return self.loss.value(output, reward).mean(1)

    def state_dict(self) -> dict[str, Any]:
        self._keep_tensors()
        self._adopt_rate_if_set()
        return super().state_dict() | {
            "steps": self.steps_taken,
            "random": self.random.state_dict(),
            "base_rate": self._base_rate,
            "pretrained": self._pretrained,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._keep_tensors()
        super().load_state_dict(state_dict)
        self.steps_taken = state_dict["steps"]
        self.random.load_state_dict(state_dict["random"])
        self._pretrained = state_dict["pretrained"]
        saved_rate = state_dict["base_rate"]
        self._base_rate = self.defaults["lr"] if saved_rate is None else saved_rate
        self._schedule_rate()

    def _batches(self, size: int, fresh: int) -> Iterator[Rows]:
        """Yield each step's (S, B) age ranks in a history that ends with `fresh` new examples."""
        settings = self.settings
        if settings.batches == "sample":
            # Each fresh example gets its own steps, so late feedback teaches as much as prompt.
            for newest in range(max(size - fresh, 0), size):
                for _ in range(settings.steps):
                    uniform = self.random.take_array("uniform", (settings.batch_size,))
                    ranks = (uniform * size).astype(np.int64)
                    ranks[:, 0] = newest
                    yield ranks
            return
        batch_size = size if settings.batches == "full" else settings.batch_size
        batches = self._in_order(size).split(batch_size, 1)
        for _ in range(settings.steps):
            yield from batches

    def _gradients(
        self, history: History, fresh: int, team: Team
    ) -> Iterator[tuple[Gradient, Tensor]]:
        """Yield each step's gradient on this process's share of the batch, and its rewards."""
        compiled = self.kernel.gradients(self.network, history, self.loss, self._dropout)
        if compiled is None and self.settings.batches == "full" and self._dropout is None:
            batch = history.everything()[team.share()]
            full_gradient = self.network.repeated_gradient(batch, self.loss, 1 / len(history))
            for _ in range(self.settings.steps):
                yield full_gradient(), batch.reward
            return

        if self.settings.batches == "pass" and not self.network.weights[0].is_cpu:
            yield from self._gradients_of_pass(history, team)
            return

        for ranks in self._batches(len(history), fresh):
            scale = 1 / ranks.shape[1]
            own_ranks = ranks if team.size == 1 else ranks[:, team.share()]
            if compiled is not None:
                yield compiled(own_ranks, scale)
            else:
                batch = history.take(own_ranks)
                yield self.network.gradient(batch, self.loss, scale, self._dropout), batch.reward

    def _gradients_of_pass(self, history: History, team: Team) -> Iterator[tuple[Gradient, Tensor]]:
        """Do what `_gradients` does, but look all the batches up at once, which suits a GPU."""
        batches = self._in_order(len(history)).split(self.settings.batch_size, 1)
        own_ranks = [ranks[:, team.share()] for ranks in batches]
        examples = history.take(torch.cat(own_ranks, 1))
        gradient = self.network.gradient_by_rows(examples, self.loss, self._dropout)
        for _ in range(self.settings.steps):
            rows = slice(0)
            for ranks, own in zip(batches, own_ranks, strict=True):
                rows = slice(rows.stop, rows.stop + own.shape[1])
                yield gradient(rows, 1 / ranks.shape[1]), examples.reward[:, rows]

    def _in_order(self, size: int) -> Tensor:
        return torch.arange(size, device=self.random.device).expand(len(self.random.seeds), -1)

    def _joined_tensors(self, tensors: StepTensors) -> StepTensors | None:
        """Return each list as one flat tensor, if they lie so and all the weights move alike."""
        if self._pretrained or tensors.weights[0].is_cpu:
            return None
        fields = []
        for field in tensors:
            whole = as_one(field) if field else None
            if field and whole is None:
                return None
            fields.append([] if whole is None else [whole])
        return StepTensors(*fields)

    def _compiled_step(self, history: History) -> TakeStep | None:
        tensors = self._step_tensors()
        return self.kernel.steps(self.network, tensors, history, self.loss, self._dropout)

    def _descend(self, tensors: StepTensors, gradients: list[Tensor], step: Step) -> None:
        if not tensors.exp_avg:
            for weight, gradient in zip(tensors.weights, gradients, strict=True):
                weight.add_(gradient, alpha=-step.rate)
            return

        steps_taken: int | Tensor = step.number - 1
        if len(gradients) == 1:
            steps_taken = self._count_on_device(step.number - 1)

        def descend(positions: list[int], rate: float) -> None:
            fields = (tensors.weights, gradients, tensors.exp_avg, tensors.exp_avg_sq)
            chosen = [[field[position] for position in positions] for field in fields]
            adam_step(*chosen, steps_taken=steps_taken, rate=rate, fused=True)

        untrained = sorted(set(range(len(gradients))) - set(self._pretrained))
        if untrained:
            descend(untrained, step.rate)
        pretrained_rate = self.pretrained_rate
        if pretrained_rate is not None:
            if step.number == 1:
                _log.warning(f"Layers that come trained learn at the rate {pretrained_rate:.2g}.")
            descend(self._pretrained, pretrained_rate * step.rate / self.defaults["lr"])

    def _count_on_device(self, steps_taken: int) -> Tensor:
        """Return a count that Adam is about to add 1 to. The next step can then use it again."""
        count = self._device_count.get(steps_taken)
        if count is None:
            count = self.network.weights[0].new_full((1,), steps_taken, dtype=torch.float32)
        self._device_count = {steps_taken + 1: count}
        return count

    def _solve_item_heads(self, history: History, team: Team) -> None:
        network = self.ema_network
        assert isinstance(network, EmbeddingMLP)
        sums = self.kernel.head_sums(network, history, self.loss, team.share())
        if sums is None:
            sums = head_sums(network, history.everything()[team.share()], self.loss)
        penalty = self.settings.penalty * self.lam
        take_newton_steps(network, sums, self.loss, penalty, self.settings.newton_steps, team)

    def _restart(self) -> None:
        restore(self.network.weights, self._start)
        for moment in self._exp_avg + self._exp_avg_sq:
            moment.zero_()
        self.steps_taken = 0

    def _step_tensors(self) -> StepTensors:
        ema_weights = [] if self.ema_network is self.network else self.ema_network.weights
        return StepTensors(
            self.network.weights, self._anchor, self._exp_avg, self._exp_avg_sq, ema_weights
        )

    def _keep_tensors(self) -> None:
        """Point `state` at the live tensors. Copying or moving the optimiser can replace them."""
        self.keep(
            start=self._start,
            exp_avg=self._exp_avg,
            exp_avg_sq=self._exp_avg_sq,
            ema=self._step_tensors().ema_weights,
        )

    def _next_step(self, examples: int) -> Step:
        self._adopt_rate_if_set()
        self.steps_taken += 1
        rate = self._schedule_rate()
        penalty = self.settings.penalty * self.lam / examples
        ema_rate = max(self.settings.average or 1.0, _EMA_WARM_UP / self.steps_taken)
        return Step(self.steps_taken, rate, penalty, min(1.0, ema_rate))

    def _decay(self) -> float:
        """Return what the base rate is divided by at this step."""
        if self.settings.decay_steps is None:
            return 1.0
        return (1 + self.steps_taken / self.settings.decay_steps) ** 0.5

    def _schedule_rate(self) -> float:
        """Set the group's rate to this step's, and return it."""
        self._latest_rate = self._base_rate / self._decay()
        self.param_groups[0]["lr"] = self._latest_rate
        return self._latest_rate

    def _adopt_rate_if_set(self) -> None:
        """If someone else has set the group's rate, let the decay go on from that."""
        rate = self.param_groups[0]["lr"]
        if rate != self._latest_rate:
            self._base_rate = rate * self._decay()
            self._latest_rate = rate


class OptimizerRefit(GradientRefit):
    """The gradient refit, with its steps taken by a torch optimiser of the user's, at its own rate.

    The batches, the penalty and the moving average stay as the settings have them. Each seed has
    an optimiser to itself, since some optimisers look at a whole tensor at once.

    Args:
        optimizer: An optimiser over the one seed's parameters, or a function that makes one from
            a seed's parameters. The other arguments are `GradientRefit`'s.
    """

    def __init__(
        self,
        optimizer: Optimizer | Callable[..., Optimizer],
        network: Network,
        loss: Loss,
        lam: float,
        settings: RefitSettings,
        seeds: Sequence[int],
        dropout: float,
        kernel: Kernel,
    ) -> None:
        self._parameters = [network.weights_of(seed) for seed in range(len(seeds))]
        self.optimizers = [_make_optimizer(optimizer, own) for own in self._parameters]
        rate = float(self.optimizers[0].param_groups[0].get("lr", 0.0))
        no_schedule = {
            "optimizer": "sgd",
            "rate": rate,
            "rate_over_width": False,
            "decay_steps": None,
        }
        settings = settings.model_copy(update=no_schedule)
        super().__init__(network, loss, lam, settings, seeds, dropout, kernel)
        self._rate_of_optimizers = rate

    def state_dict(self) -> dict[str, Any]:
        by_seed = [
            apply_to_collection(optimizer.state_dict()["state"], Tensor, torch.unsqueeze, 0)
            for optimizer in self.optimizers
        ]
        return super().state_dict() | {"optimizers": join_seeds(by_seed)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for seed, optimizer in enumerate(self.optimizers):
            state = apply_to_collection(state_dict["optimizers"], Tensor, _copy_of_row, seed)
            optimizer.load_state_dict(optimizer.state_dict() | {"state": state})

    def _compiled_step(self, history: History) -> None:
        return None

    def _joined_tensors(self, tensors: StepTensors) -> None:
        return None

    def _descend(self, tensors: StepTensors, gradients: list[Tensor], step: Step) -> None:
        rate_was_set = step.rate != self._rate_of_optimizers
        self._rate_of_optimizers = step.rate
        for seed, optimizer in enumerate(self.optimizers):
            if rate_was_set:
                optimizer.param_groups[0]["lr"] = step.rate
            # The weights are looked up each time, since a copy of the network has other memory.
            weights = self.network.weights_of(seed)
            for parameter, weight, gradient in zip(
                self._parameters[seed], weights, gradients, strict=False
            ):
                parameter.data = weight.data
                parameter.grad = gradient[seed]
            optimizer.step()
            optimizer.zero_grad()

    def _restart(self) -> None:
        super()._restart()
        for optimizer in self.optimizers:
            optimizer.state.clear()


def _make_optimizer(
    given: Optimizer | Callable[..., Optimizer], parameters: list[Tensor]
) -> Optimizer:
    name = name_of(given)
    if isinstance(given, Optimizer):
        held = {id(parameter) for group in given.param_groups for parameter in group["params"]}
        if not held <= {id(parameter) for parameter in parameters}:
            raise BanditError(
                f"This {name} holds other parameters than a seed's network does. An optimiser "
                "object serves one seed of a network object; otherwise pass "
                f"functools.partial({name}, lr=...)."
            )
        optimizer = given
        # Loading puts any state where the parameters have been moved to since it was made.
        optimizer.load_state_dict(optimizer.state_dict())
    else:
        try:
            optimizer = given(parameters)
        except (TypeError, ValueError) as error:
            raise BanditError(f"Cannot build the optimiser {name}: {error}.") from error
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    if closure is not None and closure.default is closure.empty:
        raise BanditError(f"{name} evaluates the loss by itself, which takes a Refit of your own.")
    return optimizer


def _copy_of_row(tensor: Tensor, row: int) -> Tensor:
    return tensor[row].clone()
