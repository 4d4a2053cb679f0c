"""Compiled code for the paper's refit: many steps of its network on the whole history.

`core.networks.mlp._GradientByArm` derives the gradient: all of it follows from one sum for each
arm, that of g a x'. Here the rows go in tiles, which have one arm, and a row in each lane.

Rows that are alike share a tile, so most hidden units are on in all of a tile's rows or off in all.
A refit moves the weights little, and a unit stays so until its weights have moved by its margin.
Units that are on add up to one linear function, and those that are off to nothing. So only the few
others are worked out row by row, and the gradient is still exact.
"""

from typing import Any, NamedTuple

import numpy as np

from lightning_bandits.kernels.compiling import EntryPoint, inlined
from lightning_bandits.kernels.lanes import (
    LANES,
    broadcast,
    empty_tiles,
    full_tile,
    if_greater,
    load,
    min_lanes,
    relu,
    store,
    sum_lanes,
    transpose,
    unequal_bits,
)
from lightning_bandits.kernels.round_choosing import dot
from lightning_bandits.kernels.round_learning import (
    Arrays,
    StepArrays,
    StepValues,
    apply_gradients,
    loss_gradient,
)
from lightning_bandits.kernels.threads import OverSeeds


class Tiles(NamedTuple):
    """A history as it is laid out for one refit, with room for T tiles for each seed."""

    inputs: np.ndarray
    """(S, T, d + 1, LANES) features that end with a 1. A tile's last row fills its spare lanes."""
    margins: np.ndarray
    """(S, T, m), how far a unit's weights can move before it switches in any of the tile's rows.
    That is negative for a unit that is off, and 0 for one that is on in only some of them."""
    first_layer: np.ndarray
    """(S, K, d + 1, m), the weights and the bias that the margins were measured at."""
    reward: np.ndarray
    """(S, n), in the tiles' order."""
    order: np.ndarray
    """(S, n), where each of those rows is in the history."""
    first_tiles: np.ndarray
    """(S, K + 1), where each arm's tiles start, and then where they end."""
    first_rows: np.ndarray
    """(S, T + 1), the same for each tile's rows."""


def lay_out(
    weights: Arrays, context: np.ndarray, played: np.ndarray, reward: np.ndarray, arms: int
) -> Arrays:
    """Return the fields of the `Tiles` for an (S, n, d) context, with its arms and rewards."""
    seeds, count, features = context.shape
    width = weights[1].shape[1]
    room = count // LANES + arms
    first_layer = np.empty((seeds, arms, features + 1, width), context.dtype)
    first_layer[:, :, :features] = weights[0].reshape(seeds, arms, width, features).mT
    first_layer[:, :, features] = weights[1][:, None]

    patterns = _find_patterns(first_layer, context, played)
    order = np.lexsort((patterns, played))
    inputs, margins, first_tiles, first_rows = _fill_tiles(
        first_layer, context, played, order, room
    )
    sorted_reward = np.take_along_axis(reward, order, 1)
    return inputs, margins, first_layer, sorted_reward, order, first_tiles, first_rows


@EntryPoint
def _find_patterns(first_layer: np.ndarray, context: np.ndarray, played: np.ndarray) -> np.ndarray:
    """Return which of the first LANES units are on in each row, as an integer's bits."""
    seeds, arms, columns, width = first_layer.shape
    patterns = np.empty(played.shape, np.int64)
    weight = full_tile(arms * columns, 0, context.dtype)
    for seed in range(seeds):
        for row in range(len(weight)):
            for unit in range(min(width, LANES)):
                weight[row, unit] = first_layer[seed, row // columns, row % columns, unit]
        for row in range(played.shape[1]):
            start = played[seed, row] * columns
            hidden = load(weight, start + columns - 1)
            for column in range(columns - 1):
                hidden += context[seed, row, column] * load(weight, start + column)
            patterns[seed, row] = unequal_bits(relu(hidden), 0)
    return patterns


@EntryPoint
def _fill_tiles(
    first_layer: np.ndarray, context: np.ndarray, played: np.ndarray, order: np.ndarray, room: int
) -> Arrays:
    """Return the `inputs`, `margins`, `first_tiles` and `first_rows` of the rows in this order."""
    seeds, arms, columns, width = first_layer.shape
    count = order.shape[1]
    inputs = empty_tiles(seeds * room, columns, context.dtype).reshape(seeds, room, columns, LANES)
    margins = np.empty((seeds, room, width), context.dtype)
    first_tiles = np.zeros((seeds, arms + 1), np.int64)
    first_rows = np.zeros((seeds, room + 1), np.int64)
    starts = np.empty(LANES, np.int64)
    for seed in range(seeds):
        tile = 0
        stop = 0
        for arm in range(arms):
            start = stop
            while stop < count and played[seed, order[seed, stop]] == arm:
                stop += 1
            for first in range(start, stop, LANES):
                for lane in range(LANES):
                    starts[lane] = order[seed, min(first + lane, stop - 1)] * (columns - 1)
                transpose(context[seed], starts, columns - 1, inputs[seed, tile], LANES)
                store(inputs[seed, tile], columns - 1, 1)
                _measure_margins(inputs[seed, tile], first_layer[seed, arm], margins[seed, tile])
                tile += 1
                first_rows[seed, tile] = min(first + LANES, stop)
            first_tiles[seed, arm + 1] = tile
    return inputs, margins, first_tiles, first_rows


@inlined
def _measure_margins(inputs: np.ndarray, weight: np.ndarray, margins: np.ndarray) -> None:
    """A unit's value in a row moves by at most the row's length times how far its weights do."""
    squared_lengths = load(inputs, 0) * load(inputs, 0)
    for column in range(1, len(inputs)):
        squared_lengths += load(inputs, column) * load(inputs, column)
    longest = np.sqrt(-min_lanes(0 - squared_lengths))
    for unit in range(len(margins)):
        values = _unit_values(inputs, weight, unit)
        lowest = min_lanes(values)
        highest = -min_lanes(0 - values)
        margins[unit] = (max(lowest, 0) + min(highest, 0)) / longest


@inlined
def _unit_values(inputs: np.ndarray, weight: np.ndarray, unit: int) -> Any:
    """Return a unit's value in each row of a tile, before the ReLU."""
    features = len(inputs) - 1
    values = broadcast(weight[features, unit])
    for column in range(features):
        values += weight[column, unit] * load(inputs, column)
    return values


class _Scratch(NamedTuple):
    """What a step works with, on one arm and one of its tiles."""

    weight: np.ndarray
    """(d + 1, m), the arm's weights and the bias."""
    weight_times_head: np.ndarray
    """The same, times each unit's weight in the output."""
    moved: np.ndarray
    """How far each unit's weights are from those that the margins were measured at."""
    sums: np.ndarray
    """(d + 1, m), the sum of g a x' over the arm's rows."""
    is_on: np.ndarray
    """1 for each unit that is on in all the tile's rows, and 0 for the others."""
    mixed: np.ndarray
    """The units that may be on in only some of them."""
    hidden: np.ndarray
    """A tile of those units' values."""
    output: np.ndarray
    """A tile of one row, which has the outputs and then g."""
    per_column: np.ndarray
    """Room for a number for each of the inputs' columns."""
    row_keys: np.ndarray
    """Dropout's key for each lane."""


@OverSeeds
def step_on_tiles(
    seeds: tuple[int, int],
    tensors: StepArrays,
    step: StepValues,
    tile_arrays: Arrays,
    logistic: bool,
    row_keys: np.ndarray,
    unit_keys: np.ndarray,
    highest_kept: int,
    gain: float,
    outputs: np.ndarray,
) -> int:
    """Take a step for each seed, and return 0.

    Args:
        seeds: The start and the stop of their range.
        tensors: What the step reads and changes.
        step: The schedule's values.
        tile_arrays: What `lay_out` returned.
        logistic: Whether the loss is the logistic one.
        row_keys: The (S, n) keys of a `KeyedDropout`, or (S, 0) without dropout.
        unit_keys: Its (S, m) keys for the units, or (S, 0).
        highest_kept: The highest product of two keys that it keeps.
        gain: Its factor on the units that it keeps.
        outputs: Where the (S, n) outputs go, in the tiles' order.
    """
    tiles = Tiles(*tile_arrays)
    first_weight, first_bias, head_weight, head_bias = tensors[0]
    _, arms, columns, width = tiles.first_layer.shape
    features = columns - 1
    dtype = outputs.dtype
    real = dtype.type
    scale = real(1 / outputs.shape[1])
    has_dropout = row_keys.shape[1] > 0
    scratch = _Scratch(
        weight=np.empty((columns, width), dtype),
        weight_times_head=np.empty((columns, width), dtype),
        moved=np.empty(width, dtype),
        sums=np.empty((columns, width), dtype),
        is_on=np.empty(width, dtype),
        mixed=np.empty(width, np.int64),
        hidden=empty_tiles(1, width, dtype)[0],
        output=empty_tiles(1, 1, dtype)[0],
        per_column=np.empty(columns, dtype),
        row_keys=np.zeros(LANES, np.int32),
    )
    head = np.empty(width, dtype)

    for seed in range(seeds[0], seeds[1]):
        own_weight = first_weight[seed].reshape(arms, width, features)
        for_weight = np.empty((arms, width, features), dtype)
        for_bias = np.zeros(width, dtype)
        for_head = np.zeros(width, dtype)
        for_head_bias = np.zeros(1, dtype)
        for unit in range(width):
            head[unit] = gain * head_weight[seed, unit]

        for arm in range(arms):
            measured_at = tiles.first_layer[seed, arm]
            _start_arm(own_weight[arm], first_bias[seed], head, measured_at, scratch)
            for tile in range(tiles.first_tiles[seed, arm], tiles.first_tiles[seed, arm + 1]):
                inputs = tiles.inputs[seed, tile]
                start = tiles.first_rows[seed, tile]
                stop = tiles.first_rows[seed, tile + 1]
                mixed = _sort_units(tiles.margins[seed, tile], has_dropout, scratch)
                _forward_hidden(inputs, mixed, scratch)
                if has_dropout:
                    for lane in range(stop - start):
                        scratch.row_keys[lane] = row_keys[seed, tiles.order[seed, start + lane]]
                    _apply_dropout(mixed, unit_keys[seed], highest_kept, scratch)
                _forward_output(mixed, head, head_bias[seed, 0], scratch)
                if not has_dropout:
                    _forward_units_on(inputs, scratch)

                reward = tiles.reward[seed, start:stop]
                _to_loss_gradient(reward, logistic, scale, outputs[seed, start:stop], scratch)
                for_head_bias[0] += sum_lanes(load(scratch.output, 0))
                _backward_mixed(inputs, mixed, scratch)
                if not has_dropout:
                    _backward_units_on(inputs, scratch)
            _finish_arm(head, real(gain), scratch, for_weight[arm], for_bias, for_head)

        gradients = (for_weight.reshape(-1), for_bias, for_head, for_head_bias)
        apply_gradients(seed, tensors, step, gradients)
    return 0


@inlined
def _start_arm(
    arm_weight: np.ndarray,
    bias: np.ndarray,
    head: np.ndarray,
    measured_at: np.ndarray,
    scratch: _Scratch,
) -> None:
    """Take an arm's (m, d) weights, find how far they have moved, and clear the sums."""
    weight = scratch.weight
    moved = scratch.moved
    width, features = arm_weight.shape
    for unit in range(width):
        for column in range(features):
            weight[column, unit] = arm_weight[unit, column]
        weight[features, unit] = bias[unit]
        moved[unit] = 0
    for column in range(features + 1):
        for unit in range(width):
            difference = weight[column, unit] - measured_at[column, unit]
            moved[unit] += difference * difference
        for unit in range(width):
            scratch.weight_times_head[column, unit] = weight[column, unit] * head[unit]
        for unit in range(width):
            scratch.sums[column, unit] = 0
    for unit in range(width):
        moved[unit] = np.sqrt(moved[unit])


@inlined
def _sort_units(margins: np.ndarray, has_dropout: bool, scratch: _Scratch) -> int:
    """Fill `is_on` and `mixed`, and return how many are mixed. One with a NaN weight is."""
    moved = scratch.moved
    for unit in range(len(margins)):
        scratch.is_on[unit] = margins[unit] > moved[unit]
    count = 0
    for unit in range(len(margins)):
        # Dropout switches a unit that is on off in some rows.
        margin = -margins[unit] if has_dropout else abs(margins[unit])
        scratch.mixed[count] = unit
        count += not margin > moved[unit]
    return count


@inlined
def _forward_hidden(inputs: np.ndarray, mixed: int, scratch: _Scratch) -> None:
    for position in range(mixed):
        values = _unit_values(inputs, scratch.weight, scratch.mixed[position])
        store(scratch.hidden, position, relu(values))


@inlined
def _apply_dropout(mixed: int, unit_keys: np.ndarray, highest_kept: int, scratch: _Scratch) -> None:
    hidden = scratch.hidden
    zero = hidden.dtype.type(0)
    for position in range(mixed):
        unit_key = unit_keys[scratch.mixed[position]]
        for lane in range(LANES):
            is_kept = np.int32(scratch.row_keys[lane] * unit_key) <= np.int32(highest_kept)
            hidden[position, lane] = hidden[position, lane] if is_kept else zero


@inlined
def _forward_output(mixed: int, head: np.ndarray, head_bias: float, scratch: _Scratch) -> None:
    """Fill in the outputs, as far as the bias and the mixed units make them."""
    output = broadcast(head_bias)
    for position in range(mixed):
        output += head[scratch.mixed[position]] * load(scratch.hidden, position)
    store(scratch.output, 0, output)


@inlined
def _forward_units_on(inputs: np.ndarray, scratch: _Scratch) -> None:
    """Add the linear function that the units which are on make."""
    per_column = scratch.per_column
    for column in range(len(inputs)):
        per_column[column] = dot(scratch.is_on, scratch.weight_times_head[column])
    output = load(scratch.output, 0)
    for column in range(len(inputs)):
        output += per_column[column] * load(inputs, column)
    store(scratch.output, 0, output)


@inlined
def _to_loss_gradient(
    reward: np.ndarray, logistic: bool, scale: float, outputs: np.ndarray, scratch: _Scratch
) -> None:
    """Copy the outputs, and replace them with g. In spare lanes that is 0."""
    values = scratch.output
    for lane in range(len(reward)):
        outputs[lane] = values[0, lane]
    store(values, 0, 0)
    if logistic:
        for lane in range(len(reward)):
            values[0, lane] = scale * loss_gradient(outputs[lane], reward[lane], logistic)
    else:
        for lane in range(len(reward)):
            values[0, lane] = scale * (outputs[lane] - reward[lane])


@inlined
def _backward_units_on(inputs: np.ndarray, scratch: _Scratch) -> None:
    """Add to the sums of the units that are on. They all get the same."""
    per_column = scratch.per_column
    upstream = load(scratch.output, 0)
    for column in range(len(inputs)):
        per_column[column] = sum_lanes(upstream * load(inputs, column))
    for column in range(len(inputs)):
        over_all_rows = per_column[column]
        for unit in range(len(scratch.is_on)):
            scratch.sums[column, unit] += scratch.is_on[unit] * over_all_rows


@inlined
def _backward_mixed(inputs: np.ndarray, mixed: int, scratch: _Scratch) -> None:
    sums = scratch.sums
    for position in range(mixed):
        unit = scratch.mixed[position]
        where_on = if_greater(load(scratch.hidden, position), 0, load(scratch.output, 0), 0)
        for column in range(len(inputs)):
            sums[column, unit] += sum_lanes(where_on * load(inputs, column))


@inlined
def _finish_arm(
    head: np.ndarray,
    gain: float,
    scratch: _Scratch,
    for_weight: np.ndarray,
    for_bias: np.ndarray,
    for_head: np.ndarray,
) -> None:
    """Fill the gradient for the arm's weights, and add to those for what the arms share."""
    sums = scratch.sums
    width, features = for_weight.shape
    for column in range(features + 1):
        for unit in range(width):
            for_head[unit] += gain * sums[column, unit] * scratch.weight[column, unit]
    for unit in range(width):
        for_bias[unit] += sums[features, unit] * head[unit]
        for column in range(features):
            for_weight[unit, column] = sums[column, unit] * head[unit]
