"""A whole step of the refit, for one hidden layer: the gradient, the penalty, the optimiser and the average.

`tensors` holds four arrays for each part of a `Descent`, in its order. `rates` is a `Step`'s numbers.
"""

from typing import Any

import numpy as np

from lightning_bandits.core.refit.gradient import BETAS, EPSILON
from lightning_bandits.kernels.jit import OverSeeds, part, routine

Arrays = tuple[np.ndarray, ...]
Rates = tuple[int, float, float, float]

_ROWS_AT_ONCE = 96  # of a full batch, so that their hidden values stay in cache
_TINY = 1e-18  # a dead unit's numbers fade towards the denormal range, where many CPUs crawl


@OverSeeds
def step_on_rows(
    seeds: tuple[int, int],
    tensors: Arrays,
    rates: Rates,
    context: np.ndarray,
    arms: np.ndarray,
    reward: np.ndarray,
    rows: np.ndarray,
    logistic: bool,
    kept: np.ndarray,
    dropout: float,
    latest: np.ndarray,
) -> int:
    """For an output per arm. `latest` gets the outputs and rewards. It counts the seeds with an unknown arm."""
    failed = 0
    for seed in range(seeds[0], seeds[1]):
        failed += _on_rows(seed, tensors, rates, context, arms, reward, rows, logistic, kept, dropout, latest)
    return failed


@OverSeeds
def step_on_blocks(
    seeds: tuple[int, int],
    tensors: Arrays,
    rates: Rates,
    inputs: np.ndarray,
    reward: np.ndarray,
    starts: np.ndarray,
    logistic: bool,
    output: np.ndarray,
) -> int:
    """For the paper's network, on (S, n, d + 1) inputs that end in 1. Arm k's rows begin at `starts[:, k]`."""
    for seed in range(seeds[0], seeds[1]):
        _on_blocks(seed, tensors, rates, inputs[seed], reward[seed], starts[seed], logistic, output[seed])
    return 0


@routine
def _on_rows(
    seed: int,
    tensors: Arrays,
    rates: Rates,
    context: np.ndarray,
    arms: np.ndarray,
    reward: np.ndarray,
    rows: np.ndarray,
    logistic: bool,
    kept: np.ndarray,
    dropout: float,
    latest: np.ndarray,
) -> int:
    first, bias, last, last_bias = tensors[0][seed], tensors[1][seed, 0], tensors[2][seed], tensors[3][seed, 0]
    count, (width, size), real = rows.shape[1], first.shape, first.dtype.type
    inputs, offset = np.empty((count, size), first.dtype), seed * (len(reward) // len(rows))
    played, no_mask = np.empty(count, np.int64), np.empty(0, np.bool_)
    for row in range(count):  # a short loop of its own, so that the reads from memory overlap
        played[row], latest[1, seed, row] = arms[offset + rows[seed, row], 0], reward[offset + rows[seed, row]]
        inputs[row, 0] = context[offset + rows[seed, row], 0]
    for row in range(count):
        source = offset + rows[seed, row]
        for column in range(size):
            inputs[row, column] = context[source, column]
    hidden = np.dot(inputs, first.T)
    for_bias, for_last = np.zeros((1, width), first.dtype), np.zeros(last.shape, first.dtype)
    for_last_bias, gain = np.zeros((1, len(last)), first.dtype), real(1 / (1 - dropout))
    for row in range(count):
        arm = played[row]
        if not 0 <= arm < len(last):
            return 1
        output = (
            _activate(hidden[row], bias, gain, last[arm], kept[seed, row] if len(kept) else no_mask) + last_bias[arm]
        )
        upstream = real(_error(output, latest[1, seed, row], logistic) / count)
        latest[0, seed, row], for_last_bias[0, arm] = output, for_last_bias[0, arm] + upstream
        _backward(hidden[row], upstream, gain, last[arm], for_last[arm], for_bias[0])
    _apply(seed, tensors, rates, (np.dot(hidden.T, inputs), for_bias, for_last, for_last_bias))
    return 0


@part
def _activate(values: np.ndarray, bias: np.ndarray, gain: float, head: np.ndarray, kept: np.ndarray) -> Any:
    """Turn a row's first products into its hidden values, and give their product with the head."""
    total = zero = values.dtype.type(0)
    if len(kept):
        for unit in range(len(values)):
            value = values[unit] + bias[unit]
            values[unit] = value = zero if (value < 0) | (not kept[unit]) else value * gain
            total += value * head[unit]
    else:
        for unit in range(len(values)):
            value = values[unit] + bias[unit]
            values[unit] = value = zero if value < 0 else value
            total += value * head[unit]
    return total


@part
def _backward(
    values: np.ndarray, upstream: float, gain: float, head: np.ndarray, for_head: np.ndarray, for_bias: np.ndarray
) -> None:
    """Turn a row's hidden values into the gradients of its first products."""
    for unit in range(len(values)):
        value, pulled = values[unit], upstream * gain * head[unit]
        values[unit] = pulled = pulled if value > 0 else values.dtype.type(0)
        for_head[unit] += upstream * value
        for_bias[unit] += pulled


@routine
def _on_blocks(
    seed: int,
    tensors: Arrays,
    rates: Rates,
    inputs: np.ndarray,
    reward: np.ndarray,
    starts: np.ndarray,
    logistic: bool,
    output: np.ndarray,
) -> None:
    """`networks.blocks` derives it: everything follows from each arm's sum of g a x'."""
    first, bias, head, head_bias = tensors[0][seed], tensors[1][seed, 0], tensors[2][seed, 0], tensors[3][seed, 0, 0]
    width, size, real = len(head), first.shape[1], first.dtype.type
    for_first, for_bias = np.empty(first.shape, first.dtype), np.zeros((1, width), first.dtype)
    for_head, for_head_bias = np.zeros((1, width), first.dtype), np.zeros((1, 1), first.dtype)
    weight, piece = np.empty((size + 1, width), first.dtype), np.empty((size + 1, width), first.dtype)
    scratch, scale = np.empty((_ROWS_AT_ONCE, width), first.dtype), real(1 / len(reward))
    for arm in range(len(starts) - 1):
        sums = np.zeros((size + 1, width), first.dtype)
        for unit in range(width):
            for column in range(size + 1):
                weight[column, unit] = first[arm * width + unit, column] if column < size else bias[unit]
        for start in range(starts[arm], starts[arm + 1], _ROWS_AT_ONCE):
            rows = inputs[start : min(start + _ROWS_AT_ONCE, starts[arm + 1])]
            hidden = np.dot(rows, weight, scratch[: len(rows)])
            for row in range(len(rows)):
                output[start + row] = head_bias + _rectified_dot(hidden, row, head)
            for row in range(len(rows)):
                upstream = real(_error(output[start + row], reward[start + row], logistic)) * scale
                for_head_bias[0, 0] += upstream
                for unit in range(width):
                    hidden[row, unit] = upstream if hidden[row, unit] > 0 else real(0)
            np.dot(rows.T, hidden, piece)
            for column in range(size + 1):
                for unit in range(width):
                    sums[column, unit] += piece[column, unit]
        for unit in range(width):
            for_bias[0, unit] += sums[size, unit] * head[unit]
            for column in range(size + 1):
                for_head[0, unit] += sums[column, unit] * weight[column, unit]
            for column in range(size):
                for_first[arm * width + unit, column] = sums[column, unit] * head[unit]
    _apply(seed, tensors, rates, (for_first, for_bias, for_head, for_head_bias))


@part
def _rectified_dot(hidden: np.ndarray, row: int, head: np.ndarray) -> Any:
    total = zero = head.dtype.type(0)
    for unit in range(len(head)):
        total += (zero if hidden[row, unit] < 0 else hidden[row, unit]) * head[unit]
    return total


@part
def _error(output: float, reward: float, logistic: bool) -> float:
    return (1 / (1 + np.exp(-output)) if logistic else output) - reward


@routine
def _apply(seed: int, tensors: Arrays, rates: Rates, gradients: Arrays) -> None:
    """`GradientRefit.apply_gradients`. An unused part of the descent has arrays of no seeds."""
    number, rate, penalty, average = rates
    real = gradients[0].dtype.type
    for at in range(4):
        gradient, weight = gradients[at].reshape(-1), tensors[at][seed].reshape(-1)
        anchor, means, squares, averaged = tensors[4 + at], tensors[8 + at], tensors[12 + at], tensors[16 + at]
        _penalise(gradient, weight, anchor[seed].reshape(-1) if len(anchor) else weight[:0], real(penalty))
        if len(means):
            _adam(gradient, means[seed].reshape(-1), squares[seed].reshape(-1), number)
        for entry in range(len(weight)):
            weight[entry] = _flushed(weight[entry] - real(rate) * gradient[entry], real(_TINY))
        if len(averaged):
            mean = averaged[seed].reshape(-1)
            for entry in range(len(weight)):
                mean[entry] = _flushed(mean[entry] + real(average) * (weight[entry] - mean[entry]), real(_TINY))


@part
def _penalise(gradient: np.ndarray, weight: np.ndarray, anchor: np.ndarray, penalty: float) -> None:
    if len(anchor):
        for entry in range(len(weight)):
            gradient[entry] += penalty * _flushed(weight[entry] - anchor[entry], weight.dtype.type(_TINY))
    else:
        for entry in range(len(weight)):
            gradient[entry] += penalty * weight[entry]


@part
def _adam(gradient: np.ndarray, means: np.ndarray, squares: np.ndarray, number: int) -> None:
    """Turn the gradient into the direction of Adam's step."""
    real = gradient.dtype.type
    for_mean, for_square = real(1 / (1 - BETAS[0] ** number)), real(1 / (1 - BETAS[1] ** number))
    for entry in range(len(gradient)):
        value = _flushed(gradient[entry], real(_TINY))
        mean = _flushed(means[entry] + real(1 - BETAS[0]) * (value - means[entry]), real(_TINY))
        square = _flushed(real(BETAS[1]) * squares[entry] + real(1 - BETAS[1]) * value * value, real(_TINY**2))
        means[entry], squares[entry] = mean, square
        gradient[entry] = for_mean * mean / (np.sqrt(for_square * square) + real(EPSILON))


@part
def _flushed(value: float, tiny: float) -> float:
    return tiny - tiny if abs(value) < tiny else value
