"""MC-Dropout's scores. A lane is a pair of an event and a candidate, which is how the masks lie in memory."""

from typing import Any

import numpy as np

from lightning_bandits.kernels.jit import kernel, part
from lightning_bandits.kernels.lanes import LANES, if_above, if_set, load, spread, store
from lightning_bandits.kernels.replay.layers import new_tile
from lightning_bandits.kernels.replay.model import Model
from lightning_bandits.kernels.tiles import filled_tile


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
    """Add to (B, K) zeros. `kept` has a mask for each hidden layer of each pass in turn, as tiles unit by unit.

    A column of `users` or of `catalogue` holds its part of the first layer, and then its side of the item's head.
    """
    tile, (width, joined), depth = new_tile(model), model.weights[0].shape, len(model.weights) - 1
    passes, gain, candidates = len(kept) // depth, tile.dtype.type(gain), arms.shape[1]
    tiles, output = len(kept[0]) // width, filled_tile(1, 0.0, tile.dtype)
    first = filled_tile(width * candidates, 0.0, tile.dtype)  # of LANES events, whose pairs fill K tiles
    by_pair, flat = first.reshape(width, LANES, candidates), scores.reshape(-1)
    for start in range(0, len(arms), LANES):
        count = min(LANES, len(arms) - start)
        _first_layer(users, catalogue, arms, start, count, by_pair, scores)
        for own in range(-(-count * candidates // LANES)):
            at, total = start // LANES * candidates + own, spread(tile.dtype.type(0))
            for turn in range(passes):
                for unit in range(width):
                    value = _rectified(gain * load(first, unit * candidates + own))
                    store(tile, joined + unit, if_set(kept[turn * depth], unit * tiles + at, value))
                row = joined
                for layer in range(1, depth + 1):
                    weight, bias = model.weights[layer], model.biases[layer]
                    outputs, inputs = weight.shape
                    for unit in range(outputs):
                        value = spread(bias[unit])
                        for column in range(inputs):
                            value += weight[unit, column] * load(tile, row + column)
                        if layer == depth:
                            total += value
                        else:
                            value = if_set(kept[turn * depth + layer], unit * tiles + at, _rectified(gain * value))
                            store(tile, row + inputs + unit, value)
                    row += inputs
            store(output, 0, total * tile.dtype.type(1 / passes))
            pairs = flat[at * LANES : (at + 1) * LANES]
            for lane in range(len(pairs)):
                pairs[lane] += output[0, lane]


@part
def _first_layer(
    users: np.ndarray,
    catalogue: np.ndarray,
    arms: np.ndarray,
    start: int,
    count: int,
    first: np.ndarray,
    scores: np.ndarray,
) -> None:
    """Some events' (width, events, K) first layer. Their scores begin as the heads' part."""
    for row in range(len(catalogue)):
        of_items = catalogue[row]
        for event in range(start, start + count):
            of_user, items = users[row, event], arms[event]
            if row < len(first):
                for at in range(len(items)):
                    first[row, event - start, at] = of_user + of_items[items[at]]
            else:
                for at in range(len(items)):
                    scores[event, at] += of_user * of_items[items[at]]


@part
def _rectified(value: Any) -> Any:
    return if_above(0, value, 0, value)
