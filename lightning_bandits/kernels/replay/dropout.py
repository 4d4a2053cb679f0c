"""MC-Dropout's scores. A lane is a pair of an event and a candidate, which is how the masks lie in memory."""

import numpy as np

from lightning_bandits.kernels.jit import kernel, part
from lightning_bandits.kernels.replay.lanes import LANES, if_above, load, spread, store
from lightning_bandits.kernels.replay.layers import new_tile
from lightning_bandits.kernels.replay.model import Model


@kernel
def mean_of_passes(
    model: Model,
    users: np.ndarray,
    catalogue: np.ndarray,
    arms: np.ndarray,
    kept: tuple[np.ndarray, ...],
    gain: float,
    scores: np.ndarray,
) -> None:
    """Fill in the (B K,) scores. `kept` has a (width, B K) mask for each hidden layer of each pass in turn.

    A row of `users` or of `catalogue` holds its part of the first layer, and then its side of the item's head.
    """
    tile, (width, joined), depth = new_tile(model), model.weights[0].shape, len(model.weights) - 1
    first, total = np.zeros((width, LANES), tile.dtype), np.zeros((1, LANES), tile.dtype)
    passes, gain, items, candidates = len(kept) // depth, tile.dtype.type(gain), arms.ravel(), arms.shape[1]
    for start in range(0, len(scores), LANES):
        count, event = min(LANES, len(scores) - start), start // candidates
        for lane in range(count):
            event += start + lane >= (event + 1) * candidates
            item, head = items[start + lane], tile.dtype.type(0)
            if not 0 <= item < len(catalogue):
                raise IndexError("A candidate's number is not among the network's items.")
            for unit in range(width):
                first[unit, lane] = users[event, unit] + catalogue[item, unit]
            for column in range(width, users.shape[1]):
                head += users[event, column] * catalogue[item, column]
            scores[start + lane] = head
        store(total, 0, 0)
        for turn in range(passes):
            for unit in range(width):
                store(tile, joined + unit, load(first, unit))
            at = joined
            for layer in range(1, depth + 1):
                weight, bias, mask = model.weights[layer], model.biases[layer], kept[turn * depth + layer - 1]
                outputs, inputs = weight.shape
                for unit in range(inputs):
                    if count == LANES:  # a length that the compiler knows
                        _drop(tile[at + unit], mask[unit, start:], LANES)
                    else:
                        _drop(tile[at + unit], mask[unit, start:], count)
                    store(tile, at + unit, gain * if_above(0, load(tile, at + unit), 0, load(tile, at + unit)))
                for unit in range(outputs):
                    value = spread(bias[unit])
                    for column in range(inputs):
                        value += weight[unit, column] * load(tile, at + column)
                    store(tile, at + inputs + unit, value)
                at += inputs
            store(total, 0, load(total, 0) + load(tile, at))
        for lane in range(count):
            scores[start + lane] += total[0, lane] / passes


@part
def _drop(values: np.ndarray, kept: np.ndarray, count: int) -> None:
    for lane in range(count):
        values[lane] *= values.dtype.type(kept[lane])
