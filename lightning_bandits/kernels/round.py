"""The kernels for a table's rounds, whose network has one hidden layer.

Compiled code works on NumPy views of torch's tensors, and checks no shapes. So anything unusual is
declined here and left to torch, which does. Checking and making some thirty views would cost more
than a seed's whole round, so both are done once and reused while the same memory is in use.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lightning_bandits.core.contracts import Explorer, Kernel, Network
from lightning_bandits.core.history import History, Rows
from lightning_bandits.core.linalg import is_narrow
from lightning_bandits.core.losses import LOSSES, Loss
from lightning_bandits.core.networks.softmax import SHARE_RATE, SoftmaxMixture, SoftmaxMLP
from lightning_bandits.core.precision import (
    CountPrecision,
    DiagonalPrecision,
    FullPrecision,
    ScalarPrecision,
)
from lightning_bandits.core.randomness import Dropout, KeyedDropout, Randomness
from lightning_bandits.core.types import Examples, Rounds, Selection, Step, StepTensors
from lightning_bandits.explorers import DropoutExplorer, EpsilonGreedy, PosteriorExplorer

TakeStep = Callable[[Rows, Step], tuple[Rows, Rows]]
Chunks = Iterable[tuple[slice, Randomness]]

# More examples than this go into Z faster as one factorisation.
_MOST_EXAMPLES_INTO_Z = 24
# Choosing takes about this many times as long for a multiply-add as a matrix product does.
_COST_OF_CHOOSING = 10
# Beside the features, a step does about so many multiply-adds for a row and a hidden unit.
_COST_OF_A_UNIT = 16
# A tile of wider rows leaves a core's first cache, and torch's matrix products are then faster.
_MOST_FEATURES_IN_TILES = 128
_PRECISIONS = (FullPrecision, DiagonalPrecision, CountPrecision, ScalarPrecision)
_UNKNOWN_ARM = "An arm that was played is not among the network's outputs."

# What compiled code is given for an array that a rule does not have.
_NO_MASK = np.empty((0, 0, 0), np.bool_)
_NO_DROPOUT_MASKS = np.empty((0, 0, 0, 0), np.bool_)
_NO_NORMALS = np.empty((0, 0, 0), np.float32)
_NO_UNIFORMS = np.empty((0, 0, 0), np.float64)
_NO_ARMS = np.empty((0, 0), np.int64)
_NO_REWARDS = np.empty((0, 0), np.float64)
_NO_Z = np.empty((0, 0, 0, 0), np.float64)


class RoundKernel(Kernel):
    """Chooses, updates Z and takes the refit's steps, for a network with an output per arm."""

    def __init__(self) -> None:
        # The latest chooser and step, each with what it was made for. A view keeps its memory
        # alive, so an equal address cannot be another tensor's.
        self._chooser: _Chooser | None = None
        self._explorer: Explorer | None = None
        self._chooser_addresses: list[int] = []
        self._take_step: TakeStep | None = None
        self._columns: dict[str, np.ndarray] | None = None
        self._step_key: object = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        # A copy must make views of its own memory.
        return type(self), ()

    def choose(
        self, network: Network, explorer: Explorer, rounds: Rounds, chunks: Chunks
    ) -> Selection | None:
        chooser = self._chooser_for(network, explorer)
        if chooser is None or rounds.arms is not None:
            return None
        return chooser.choose(rounds, chunks)

    def update(self, network: Network, explorer: Explorer, examples: Examples) -> bool:
        chooser = self._chooser_for(network, explorer)
        return chooser is not None and chooser.update(examples)

    def record_errors(self, network: Network, examples: Examples) -> bool:
        chooser = self._chooser
        if chooser is None or _addresses(network.tensors()) != chooser.mixture_addresses:
            return False
        context = _context_array(examples.rounds, chooser.weights[0])
        if context is None or examples.rounds.arms is None:
            return False
        played = np.ascontiguousarray(examples.rounds.arms.numpy()[:, :, 0], np.int64)
        if played.min() < 0 or played.max() >= chooser.arms:
            raise IndexError(_UNKNOWN_ARM)
        reward = np.ascontiguousarray(examples.reward.numpy(), np.float64)
        chooser.means(np.ascontiguousarray(context), played, reward)
        return True

    def steps(
        self,
        network: Network,
        tensors: StepTensors,
        history: History,
        loss: Loss,
        dropout: Dropout | None,
    ) -> TakeStep | None:
        key = (_addresses(chain(*tensors)), loss, dropout)
        # The history makes a new dict whenever its memory changes.
        columns = history.as_arrays()
        if key != self._step_key or columns is not self._columns:
            self._take_step = _make_step(network, tensors, history, loss, dropout)
            self._step_key = key
            self._columns = columns
        return self._take_step

    def _chooser_for(self, network: Network, explorer: Explorer) -> "_Chooser | None":
        tensors = network.tensors()
        if type(explorer) is PosteriorExplorer:
            tensors = [*tensors, *explorer.precision.tensors()]
        addresses = _addresses(tensors)
        if explorer is not self._explorer or addresses != self._chooser_addresses:
            self._chooser = _make_chooser(network, explorer)
            self._explorer = explorer
            self._chooser_addresses = addresses
        return self._chooser


class BlockKernel(Kernel):
    """Takes the paper's network's steps on the whole history, which it lays out once a refit."""

    def steps(
        self,
        network: Any,
        tensors: StepTensors,
        history: History,
        loss: Loss,
        dropout: Dropout | None,
    ) -> TakeStep | None:
        first_weight = tensors.weights[0].numpy()
        seeds, _, features = first_weight.shape
        if features > _MOST_FEATURES_IN_TILES or loss not in LOSSES.values():
            return None
        if not isinstance(dropout, KeyedDropout | None):
            return None
        count = len(history)
        examples = history.take(torch.arange(count, device="cpu").expand(seeds, -1))
        context = _context_array(examples.rounds, first_weight)
        if context is None or examples.rounds.arms is None:
            return None
        played = np.ascontiguousarray(examples.rounds.arms.numpy()[:, :, 0], np.int64)
        arms = network.layers[0].blocks
        if played.min() < 0 or played.max() >= arms:
            return None
        from lightning_bandits.kernels.round_blocks import Tiles, lay_out, step_on_tiles

        arrays = _step_arrays(tensors)
        reward = examples.reward.numpy().astype(context.dtype)
        tiles = lay_out(arrays[0], context, played, reward, arms)
        sorted_reward = Tiles(*tiles).reward
        output = np.empty_like(reward)
        logistic = loss == LOSSES["logistic"]
        work = count * features * network.width
        no_keys = np.empty((seeds, 0), np.int32)
        highest_kept = 0 if dropout is None else dropout.highest_kept
        gain = 1.0 if dropout is None else 1 / (1 - dropout.rate)

        def take_step(ranks: Rows, step: Step) -> tuple[Rows, Rows]:
            keys = (no_keys, no_keys) if dropout is None else dropout.keys(count, network.width)
            step_on_tiles(
                seeds, work, arrays, tuple(step), tiles, logistic, *keys, highest_kept, gain, output
            )
            return output, sorted_reward

        return take_step


# Choosing, and updating Z


class _Chooser(ABC):
    """An explorer that compiled code covers, with views of the network that it chooses with."""

    def __init__(self, network: Network, explorer: Any) -> None:
        from lightning_bandits.kernels import round_choosing

        self.compiled = round_choosing
        self.explorer = explorer
        # Of a mixture, these are the first member's, which give the features.
        self.weights = tuple(weight.numpy() for weight in network.weights[:4])
        mixture = network.tensors() if isinstance(network, SoftmaxMixture) else []
        self.mixture = tuple(tensor.numpy() for tensor in mixture)
        self.mixture_addresses = _addresses(mixture)
        self.no_means = np.empty((0, 0, 0), self.weights[0].dtype)
        self.seeds, self.arms, self.width = network.weights[2].shape
        self.work_per_round = _COST_OF_CHOOSING * self.weights[0][0].size

    @abstractmethod
    def choose(self, rounds: Rounds, chunks: Chunks) -> Selection | None:
        """Do what `Kernel.choose` does."""

    def update(self, examples: Examples) -> bool:
        """Do what `Kernel.update` does. An explorer without a Z declines."""
        return False

    def means(
        self, context: np.ndarray, played: np.ndarray = _NO_ARMS, reward: np.ndarray = _NO_REWARDS
    ) -> np.ndarray:
        """Return a mixture's (S, B, K) chances, and record its errors on any (S, B) rewards.

        For any other network the array is empty, since its means are its outputs.
        """
        if not self.mixture:
            return self.no_means
        from lightning_bandits.kernels.round_mixture import mix_chances

        members = (self.mixture[:4], self.mixture[4:8])
        errors = self.mixture[8]
        mixed = np.empty((*context.shape[:2], self.arms), context.dtype)
        work = 2 * context.shape[1] * self.work_per_round
        mix_chances(self.seeds, work, members, errors, SHARE_RATE, context, played, reward, mixed)
        return mixed

    def mask_array(self, rounds: Rounds, rows: slice) -> np.ndarray:
        """Return a chunk's (S, B, K) mask, or an empty array if all arms are on offer."""
        if rounds.mask is None:
            return _NO_MASK
        mask = np.broadcast_to(rounds.mask.numpy(), (self.seeds, len(rounds), self.arms))
        return mask[:, rows].copy()


class _MeanChooser(_Chooser):
    """Greedy, epsilon-greedy or MC-Dropout."""

    def choose(self, rounds: Rounds, chunks: Chunks) -> Selection | None:
        explorer = self.explorer
        context = _context_array(rounds, self.weights[0])
        has_dropout = type(explorer) is DropoutExplorer
        if context is None or (has_dropout and context.shape[1] != 1):
            return None
        dropout_rate = float(explorer.rate) if has_dropout else 0.0
        epsilon = float(explorer.epsilon) if type(explorer) is EpsilonGreedy else 0.0

        action = np.zeros(context.shape[:2], np.int64)
        for rows, random in chunks:
            inputs = np.ascontiguousarray(context[:, rows])
            count = inputs.shape[1]
            draws = random.arrays
            kept = self._draw_dropout_masks(random) if has_dropout else _NO_DROPOUT_MASKS
            noise = _laid_out_like(explorer.noise(draws, count, self.arms), _NO_UNIFORMS)
            ties = _laid_out_like(explorer.ties(draws, count, self.arms), _NO_UNIFORMS)
            failed = self.compiled.choose_by_means(
                self.seeds,
                count * self.work_per_round,
                self.weights,
                inputs,
                self.means(inputs),
                self.mask_array(rounds, rows),
                kept,
                dropout_rate,
                noise,
                epsilon,
                ties,
                rows.start or 0,
                action,
            )
            if failed:
                raise FloatingPointError
        return Selection(torch.from_numpy(action))

    def _draw_dropout_masks(self, random: Randomness) -> np.ndarray:
        dropout = Dropout(self.explorer.rate, random)
        return np.array([dropout.as_array(1, self.width) for _ in range(self.explorer.passes)])


class _PosteriorChooser(_Chooser):
    """Thompson sampling or UCB, with any Z over the last layer or a diagonal one over both."""

    def __init__(self, network: Network, explorer: PosteriorExplorer) -> None:
        super().__init__(network, explorer)
        *hidden_z, output_z = (tensor.numpy() for tensor in explorer.precision.tensors())
        self.hidden_z = hidden_z[0] if hidden_z else _NO_Z
        # Counts and a scalar become blocks of one number.
        if output_z.ndim < 4:
            output_z = output_z.reshape(len(output_z), -1, 1, 1)
        self.output_z = output_z
        self.work_per_round += _COST_OF_CHOOSING * output_z[0, 0].size

    def z_fits_network(self) -> bool:
        seeds, _, rows, columns = self.output_z.shape
        if seeds != self.seeds or columns not in (1, self.width + 1) or rows not in (1, columns):
            return False
        features = self.weights[0].shape[2]
        return self.hidden_z is _NO_Z or self.hidden_z.shape == (seeds, 1, self.width, features + 1)

    def choose(self, rounds: Rounds, chunks: Chunks) -> Selection | None:
        explorer = self.explorer
        context = _context_array(rounds, self.weights[0])
        if context is None:
            return None

        shape = context.shape[:2]
        action = np.zeros(shape, np.int64)
        std = np.zeros(shape, context.dtype)
        for rows, random in chunks:
            inputs = np.ascontiguousarray(context[:, rows])
            count = inputs.shape[1]
            draws = random.arrays
            noise = _laid_out_like(explorer.noise(draws, count, self.arms), _NO_NORMALS)
            ties = _laid_out_like(explorer.ties(draws, count, self.arms), _NO_UNIFORMS)
            failed = self.compiled.choose_by_posterior(
                self.seeds,
                count * self.work_per_round,
                self.weights,
                inputs,
                self.means(inputs),
                self.mask_array(rounds, rows),
                self.hidden_z,
                self.output_z,
                float(explorer.precision.lam),
                float(explorer.nu),
                noise,
                ties,
                rows.start or 0,
                action,
                std,
            )
            if failed:
                raise FloatingPointError
        return Selection(torch.from_numpy(action), torch.from_numpy(std))

    def update(self, examples: Examples) -> bool:
        rounds = examples.rounds
        context = _context_array(rounds, self.weights[0])
        if context is None or rounds.arms is None or examples.valid is not None:
            return False
        count = context.shape[1]
        played = np.ascontiguousarray(rounds.arms.numpy(), np.int64)
        if played.shape != (self.seeds, count, 1) or count > _MOST_EXAMPLES_INTO_Z:
            return False
        failed = self.compiled.update_precision(
            self.seeds,
            2 * count * self.work_per_round,
            self.weights,
            np.ascontiguousarray(context),
            played,
            self.hidden_z,
            self.output_z,
        )
        if failed:
            raise IndexError(_UNKNOWN_ARM)
        return True


def _make_chooser(network: Network, explorer: Explorer) -> _Chooser | None:
    """Return None for an explorer that compiled code does not cover, such as any subclass."""
    if type(explorer) is DropoutExplorer and isinstance(network, SoftmaxMixture):
        return None
    if type(explorer) in (Explorer, EpsilonGreedy, DropoutExplorer):
        return _MeanChooser(network, explorer)
    if type(explorer) is not PosteriorExplorer:
        return None
    form = type(explorer.precision)
    is_last_layer = explorer.layers == ("output",) and form in _PRECISIONS
    is_diagonal_of_both = explorer.layers == ("hidden1", "output") and form is DiagonalPrecision
    if not (is_last_layer or is_diagonal_of_both):
        return None
    chooser = _PosteriorChooser(network, explorer)
    return chooser if chooser.z_fits_network() else None


def _laid_out_like(draws: np.ndarray | None, empty: np.ndarray) -> np.ndarray:
    """Return the draws, or `empty` for none. One dtype and layout means one compilation."""
    return empty if draws is None else np.ascontiguousarray(draws, empty.dtype)


# The refit's steps


def _make_step(
    network: Network, tensors: StepTensors, history: History, loss: Loss, dropout: Dropout | None
) -> TakeStep | None:
    """Do what `RoundKernel.steps` does. The function serves while the tensors' memory does."""
    columns = history.as_arrays()
    if columns.keys() != {"context", "arms", "reward"} or loss not in LOSSES.values():
        return None
    context = columns["context"]
    arms = columns["arms"]
    reward = columns["reward"]
    dtype = context.dtype
    first_weight = tensors.weights[0].numpy()
    if _context_array(history.everything().rounds, first_weight) is None or reward.dtype != dtype:
        return None
    from lightning_bandits.kernels.round_learning import step_on_rows

    seeds, width, features = first_weight.shape
    arrays = _step_arrays(tensors)
    logistic = loss == LOSSES["logistic"]
    softmax = isinstance(network, SoftmaxMLP)
    mixing = float(network.mixing) if isinstance(network, SoftmaxMLP) else 0.0
    dropout_rate = 0.0 if dropout is None else dropout.rate
    work_per_row = 2 * width * (features + _COST_OF_A_UNIT)

    def take_step(ranks: Rows, step: Step) -> tuple[Rows, Rows]:
        slots = np.ascontiguousarray(history.slots(ranks))
        count = slots.shape[1]
        kept = _NO_MASK if dropout is None else _draw_dropout_mask(dropout, count, width)
        outputs = np.empty((seeds, count), dtype)
        rewards = np.empty((seeds, count), dtype)
        failed = step_on_rows(
            seeds,
            count * work_per_row,
            arrays,
            tuple(step),
            context,
            arms,
            reward,
            slots,
            logistic,
            softmax,
            mixing,
            kept,
            dropout_rate,
            outputs,
            rewards,
        )
        if failed:
            raise IndexError(_UNKNOWN_ARM)
        return outputs, rewards

    return take_step


def _draw_dropout_mask(dropout: Dropout, rows: int, width: int) -> np.ndarray:
    """Draw the (S, rows, width) mask that torch would, which goes unit by unit if narrow."""
    if is_narrow(width, rows):
        return dropout.as_array(width, rows).mT.copy()
    return dropout.as_array(rows, width)


def _step_arrays(tensors: StepTensors) -> tuple[tuple[np.ndarray, ...], ...]:
    """Return each field as four (S, n) views, which are empty for an unused field."""
    unused = [tensors.weights[0].new_empty(0, 0)] * len(tensors.weights)
    fields = [field or unused for field in tensors]
    return tuple(tuple(tensor.flatten(1).numpy() for tensor in field) for field in fields)


# Views


def _addresses(tensors: Iterable[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def _context_array(rounds: Rounds, first_weight: np.ndarray) -> np.ndarray | None:
    """Return a view of the (S, B, d) context, if that is all the input and it fits the weight."""
    if not isinstance(rounds.context, Tensor) or rounds.candidates is not None:
        return None
    context = rounds.context.numpy()
    if context.ndim != 3 or context.dtype != first_weight.dtype:
        return None
    seeds, _, features = first_weight.shape
    if len(context) != seeds or context.shape[2] != features:
        return None
    return context
