"""The kernels of a round, for one hidden layer. Arrays are views of torch's tensors, taken at each call.

Compiled code checks no shapes, so anything unusual is declined and left to torch, which does.
"""

from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.core.contracts import Explorer, Kernel
from lightning_bandits.core.history import History
from lightning_bandits.core.losses import LOSSES, Loss
from lightning_bandits.core.precision import CountPrecision, DiagonalPrecision, FullPrecision, ScalarPrecision
from lightning_bandits.core.randomness import Dropout, Randomness
from lightning_bandits.core.types import Descent, Examples, Rounds, Selection, Step
from lightning_bandits.explorers import DropoutExplorer, EpsilonGreedy, PosteriorExplorer

TakeStep = Callable[[Tensor, Step], tuple[Tensor, Tensor]]

_MOST_ROWS_INTO_Z = 24  # more cost less as one factorisation
_NARROW = 32  # below this width, torch lays a batch's hidden values and dropout masks out unit by unit


class RoundKernel(Kernel):
    """For an output per arm, as tables and the wheel have."""

    def choose(
        self, network: Any, explorer: Explorer, rounds: Rounds, pieces: Iterable[tuple[slice, Randomness]]
    ) -> Selection | None:
        weights, tables = _views(network.weights), _tables(explorer)
        context, (seeds, arms, width) = _context(rounds, weights), weights[2].shape
        if tables is None and type(explorer) not in (Explorer, EpsilonGreedy, DropoutExplorer):
            return None
        if context is None or rounds.arms is not None or (type(explorer) is DropoutExplorer and len(rounds) > 1):
            return None
        mask = None if rounds.mask is None else rounds.mask.expand(seeds, len(rounds), arms)
        action, std = np.zeros(context.shape[:2], np.int64), np.zeros(context.shape[:2], context.dtype)
        rule: Any = explorer
        for part, random in pieces:
            rows = np.ascontiguousarray(context[:, part])
            count, offered = rows.shape[1], _array(None if mask is None else mask[:, part], np.bool_)
            chosen, deviation = np.empty((seeds, count), np.int64), np.empty((seeds, count), context.dtype)
            kept = _masks(rule, random, width) if type(rule) is DropoutExplorer else _empty(np.bool_, 4)
            noise = _array(explorer.noise(random, count, arms), np.float64 if tables is None else np.float32)
            ties, work = _array(explorer.ties(random, count, arms), np.float64), count * _work(weights, tables)
            if tables is None:
                options = kept, getattr(rule, "rate", 0.0) + 0.0, noise, getattr(rule, "epsilon", 0.0) + 0.0
                failed = _compiled("choosing").choose_by_means(
                    seeds, work, weights, rows, offered, *options, ties, chosen
                )
            else:
                posterior = *tables, float(rule.precision.lam), float(rule.nu), noise, ties, chosen, deviation
                failed = _compiled("choosing").choose_by_posterior(seeds, work, weights, rows, offered, *posterior)
            if failed:
                raise FloatingPointError
            action[:, part], std[:, part] = chosen, deviation
        return Selection(torch.from_numpy(action), None if tables is None else torch.from_numpy(std))

    def update(self, network: Any, explorer: Explorer, examples: Examples) -> bool:
        tables, arms = _tables(explorer), examples.rounds.arms
        if tables is None or arms is None or examples.valid is not None or len(examples) > _MOST_ROWS_INTO_Z:
            return False
        weights = _views(network.weights)
        if (context := _context(examples.rounds, weights)) is None or arms.shape != (*context.shape[:2], 1):
            return False
        given = weights, np.ascontiguousarray(context), _array(arms, np.int64), *tables
        if _compiled("choosing").update(len(context), 2 * context.shape[1] * _work(weights, tables), *given):
            raise IndexError("An arm that was played is not among the network's outputs.")
        return True

    def steps(
        self, network: Any, descent: Descent, history: History, loss: Loss, dropout: Dropout | None
    ) -> TakeStep | None:
        tensors, (columns, _) = _descent(descent), history.as_arrays()
        (seeds, width, size), real = tensors[0].shape, tensors[0].dtype
        if columns.keys() != {"context", "arms", "reward"} or loss not in _LOSSES or (dropout and width < _NARROW):
            return None
        examples = context, _, reward = columns["context"], columns["arms"], columns["reward"]
        if context.shape[1:] != (size,) or not context.dtype == reward.dtype == real:
            return None

        def take_step(ages: Tensor, step: Step) -> tuple[Tensor, Tensor]:
            rows, count = _array(history.ring_positions(ages), np.int64), ages.shape[1]
            kept = _array(dropout and dropout.kept(count, 1, width, by_unit=False).squeeze(2), np.bool_)
            latest, rate = np.empty((2, seeds, count), real), dropout.rate if dropout else 0.0
            given = tensors, tuple(step), examples, rows, loss == _LOSSES[1], kept, rate, latest
            if _compiled("learning").step_on_rows(seeds, 2 * count * width * (size + 4), *given):
                raise IndexError("An arm that was played is not among the network's outputs.")
            return torch.from_numpy(latest[0]), torch.from_numpy(latest[1])

        return take_step


class BlockKernel(Kernel):
    """For the paper's network and its steps on the whole history, whose rows are grouped by arm once a refit."""

    def steps(
        self, network: Any, descent: Descent, history: History, loss: Loss, dropout: Dropout | None
    ) -> TakeStep | None:
        everything, tensors, blocks = history.everything(), _descent(descent), network.layers[0].blocks
        context, arms = _context(everything.rounds, tensors), everything.rounds.arms
        if context is None or arms is None or dropout is not None or loss not in _LOSSES:
            return None
        played = arms.numpy()[:, :, 0]
        if not 0 <= played.min() <= played.max() < blocks:
            return None
        order = played.argsort(1, kind="stable")
        inputs = np.stack(
            [np.pad(own[rows], ((0, 0), (0, 1)), constant_values=1) for own, rows in zip(context, order, strict=True)]
        )
        reward = np.take_along_axis(everything.reward.numpy(), order, 1).astype(inputs.dtype)
        starts = np.stack([np.r_[0, np.bincount(own, minlength=blocks).cumsum()] for own in played])
        output, work = np.empty_like(reward), 2 * inputs[0].size * network.width
        latest = torch.from_numpy(output), torch.from_numpy(reward)

        def take_step(ages: Tensor, step: Step) -> tuple[Tensor, Tensor]:
            given = tensors, tuple(step), inputs, reward, starts, loss == _LOSSES[1], output
            _compiled("learning").step_on_blocks(len(inputs), work, *given)
            return latest

        return take_step


_LOSSES = LOSSES["squared"], LOSSES["logistic"]


@cache
def _compiled(name: str) -> Any:
    return import_module(f"{__name__}.{name}")


@cache
def _empty(dtype: Any, axes: int = 3) -> np.ndarray:
    return np.empty((0,) * axes, dtype)


def _array(values: Tensor | None, dtype: Any) -> np.ndarray:
    """Always of one type and layout, so that a kernel is compiled once."""
    return _empty(dtype) if values is None else np.ascontiguousarray(values.numpy(), dtype)


def _views(tensors: list[Tensor]) -> tuple[np.ndarray, ...]:
    return tuple([tensor.numpy() for tensor in tensors])


def _descent(descent: Descent) -> tuple[np.ndarray, ...]:
    views = _views(descent.weights)
    for tensors in descent[1:]:
        views += _views(tensors) or (_empty(views[0].dtype),) * 4
    return views


def _context(rounds: Rounds, weights: tuple[np.ndarray, ...]) -> np.ndarray | None:
    if not isinstance(rounds.context, Tensor) or rounds.candidates is not None:
        return None
    context, first = rounds.context.numpy(), weights[0]
    return (
        context
        if context.ndim == 3 and context.shape[::2] == first.shape[::2] and context.dtype == first.dtype
        else None
    )


def _masks(explorer: DropoutExplorer, random: Randomness, width: int) -> np.ndarray:
    dropout = Dropout(explorer.rate, random)
    return np.stack([dropout.kept(1, 1, width, by_unit=False).numpy()[:, :, 0] for _ in range(explorer.passes)])


def _tables(explorer: Explorer) -> tuple[np.ndarray, np.ndarray] | None:
    """The kernels' `first` and `last`, if the explorer has a Z that they cover."""
    if type(explorer) is not PosteriorExplorer:
        return None
    form, tensors = type(explorer.precision), explorer.precision.tensors()
    if explorer.layers == ("hidden1", "output") and form is DiagonalPrecision:
        return tensors[0].numpy(), tensors[1].numpy()
    if explorer.layers != ("output",) or form not in (
        FullPrecision,
        DiagonalPrecision,
        CountPrecision,
        ScalarPrecision,
    ):
        return None
    last = tensors[0].numpy()
    return _empty(np.float64, 4), last if last.ndim == 4 else last.reshape(len(last), -1, 1, 1)


def _work(weights: tuple[np.ndarray, ...], tables: tuple[np.ndarray, np.ndarray] | None) -> int:
    """A row's cost, in the multiply-adds of a matrix product, which take about a sixth as long as these."""
    _, width, size = weights[0].shape
    return 6 * (width * size + (tables[1].shape[2] * tables[1].shape[3] if tables else 0))
