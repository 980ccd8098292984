"""One block of rotations over one chunk of a sequence, and its gradient, compiled by Numba.

A block reads its source (normalisation, ReLU and dropout), multiplies by its kernel, and turns. A chunk is
short enough that only the states ever leave the first-level cache. An empty array stands for an absent one.
"""

from typing import NamedTuple

import numpy as np
from numba import literal_unroll

from keras_ocrnn.native import stages
from keras_ocrnn.native.compiling import inline, routine
from keras_ocrnn.native.matmul import TILE_ROWS, matmul
from keras_ocrnn.native.simd import (
    CACHE_LINE,
    LANES,
    Lanes,
    at,
    flushed,
    if_less,
    load,
    prefetch,
    store,
    swap_pairs,
)

CHUNK = 72

# The rows of `Source.reading`. A value v is read as z = (v - MEAN) * SCALE + OFFSET, times SLOPE if z is negative.
# The last two rows are for the gradient through the statistics; WEIGHT is each value's share in them.
MEAN, SCALE, OFFSET, SLOPE, INVERSE_DEVIATION, WEIGHT = range(6)
# The rows of `Turn.factors`. The first three are also the rows of their gradients.
OWN, PARTNER, BIAS, GAIN = range(4)
# The gradient for a value v is g * FROM_GRADIENT + v * FROM_VALUE + CONSTANT, where g is that for the z read from it.
FROM_GRADIENT, FROM_VALUE, CONSTANT = range(3)


class Source(NamedTuple):
    """A chunk, and how to read it."""

    values: np.ndarray  # (steps, width), or wider with zeros: whole vectors are faster
    live: np.ndarray  # (steps,)
    dropout: np.ndarray  # (width,)
    reading: np.ndarray  # (6, width), padded
    width: int


class Turn(NamedTuple):
    """A block's recurrence for one sequence."""

    weights: np.ndarray  # The kernel, padded. The backward pass takes it transposed.
    factors: np.ndarray  # (4, units), padded
    state_dropout: np.ndarray  # (units,)
    carried: np.ndarray  # (units,): the state, or in the backward pass its gradient


class Sums(NamedTuple):
    """What the backward pass adds up. Sums over whole sequences need float64."""

    for_weights: np.ndarray  # (width, units), padded, float32
    for_factors: np.ndarray  # (3, units)


@routine
def thread_count(x: np.ndarray, kernel: np.ndarray, allowed: int) -> int:
    """For a batch that goes through this kernel. Reading and turning cost about as much as 24 more of its rows."""
    flop = 3 * len(x) * x.shape[1] * (len(kernel) + 24) * max(kernel.shape[1], LANES)
    return stages.thread_count(flop, min(len(x), allowed))


@inline
def live_from(mask: np.ndarray, start: int) -> np.ndarray:
    """A chunk of one row's mask. It is absent if every step is live, because that is faster."""
    live = mask[start : start + CHUNK]
    return live[: 0 if live.all() else CHUNK]


@inline
def _vector(table: np.ndarray, row: int, j: int) -> Lanes:
    return load(at(table, row, j), LANES)


@inline
def _zero(anything: np.ndarray) -> Lanes:
    return load(at(anything, 0, 0), 0)


@inline
def _dropped(value: Lanes, dropout: np.ndarray, j: int) -> Lanes:
    return value * load(at(dropout, j), len(dropout) - j) if len(dropout) else value


@inline
def _turned(h: Lanes, own: Lanes, partner: Lanes, plus: Lanes) -> Lanes:
    return swap_pairs(h) * partner + (h * own + plus)


@inline
def _add_rows(sums: np.ndarray, partial: np.ndarray, width: int) -> None:
    for row in range(len(sums)):
        for j in range(width):
            sums[row, j] += partial[row, j]


@routine
def fetch(chunk: np.ndarray, first: int, count: int) -> None:
    """Starts to bring steps into the cache. They may lie before or after the chunk."""
    for j in range(0, count * chunk.shape[1] if len(chunk) else 0, CACHE_LINE // 4):
        prefetch(at(chunk, first, j))


@routine
def _product(
    shape: tuple[int, int, int], a: np.ndarray, b: np.ndarray, c: np.ndarray, chunks: tuple[np.ndarray, ...], ahead: int
) -> None:
    """`c = a @ b` for (rows, columns, depth). Meanwhile it fetches the steps `ahead` of those in `chunks`."""
    rows, columns, depth = shape
    a_row, b_row, c_row = a.shape[1], b.shape[1], c.shape[1]
    for first in range(0, rows, TILE_ROWS):
        count = min(TILE_ROWS, rows - first)
        for chunk in literal_unroll(chunks):
            fetch(chunk, first + ahead, count)
        matmul(count, columns, depth, at(a, first, 0), a_row, 1, at(b, 0, 0), b_row, at(c, first, 0), c_row, False)


@routine
def _add_transposed_product(
    shape: tuple[int, int, int], a: np.ndarray, b: np.ndarray, c: np.ndarray, chunks: tuple[np.ndarray, ...]
) -> None:
    """`c += a.T @ b` for (rows, columns, depth). Meanwhile it fetches the steps before those in `chunks`."""
    rows, columns, depth = shape
    a_row, b_row, c_row = a.shape[1], b.shape[1], c.shape[1]
    for first in range(0, rows, TILE_ROWS):
        count = min(TILE_ROWS, rows - first)
        for chunk in literal_unroll(chunks):
            fetch(chunk, depth * first // rows - CHUNK, depth * count // rows + 1)
        matmul(count, columns, depth, at(a, 0, first), 1, a_row, at(b, 0, 0), b_row, at(c, first, 0), c_row, True)


@routine
def read(source: Source, target: np.ndarray) -> None:
    """Writes the chunk as a block reads it. Masked steps are zero."""
    values, live, dropout, reading, _ = source
    (steps, width), room = values.shape, target.shape[1]
    for j in range(0, width, LANES):
        mean, slope = _vector(reading, MEAN, j), _vector(reading, SLOPE, j)
        # Dropout's factor is never negative, so it can come before the ReLU.
        scale = _dropped(_vector(reading, SCALE, j), dropout, j)
        offset = _dropped(_vector(reading, OFFSET, j), dropout, j)
        for t in range(steps):
            z = (load(at(values, t, j), width - j) - mean) * scale + offset
            store(at(target, t, j), room - j, if_less(z, 0.0, z * slope, z))
        for t in range(len(live)):
            if not live[t]:
                store(at(target, t, j), room - j, _zero(reading))


@routine
def read_backward(
    source: Source, upstream: np.ndarray, for_z: np.ndarray, sums: np.ndarray, partial: np.ndarray
) -> None:
    """Writes g, the gradient for the chunk's z. It adds g and g * (v - MEAN) to the two rows of `sums`.

    `upstream` is the gradient for what `read` writes. If it has one step, that stands for all.
    """
    values, live, dropout, reading, _ = source
    (steps, width), stride = values.shape, int(len(upstream) > 1)
    for j in range(0, width, LANES):
        mean, scale, offset = _vector(reading, MEAN, j), _vector(reading, SCALE, j), _vector(reading, OFFSET, j)
        zero = total = weighted = _zero(reading)
        above, below = _dropped(zero + 1.0, dropout, j), _dropped(_vector(reading, SLOPE, j), dropout, j)
        for t in range(steps):
            g = zero
            if len(live) == 0 or live[t]:
                centred = load(at(values, t, j), width - j) - mean
                g = load(at(upstream, t * stride, j), upstream.shape[1] - j) * if_less(
                    0.0, centred * scale + offset, above, below
                )
                total, weighted = total + g, weighted + g * centred
            store(at(for_z, t, j), width - j, g)
        store(at(partial, 0, j), LANES, total)
        store(at(partial, 1, j), LANES, weighted)
    _add_rows(sums, partial, source.width)


@routine
def _is_skipped(live: np.ndarray) -> bool:
    return len(live) > 0 and not live.any()


@routine
def forward(source: Source, turn: Turn, states: np.ndarray, moments: np.ndarray, scratch: np.ndarray) -> None:
    """Writes `states`, which may be the source's values, and adds the live ones and their squares to `moments`."""
    weights, factors, state_dropout, state = turn
    steps, width, n, live = len(source.values), source.width, len(state), source.live
    operand, inputs = scratch[0], scratch[1]
    if not _is_skipped(live):
        read(source, operand)
        _product((steps, n, width), operand, weights, inputs, (source.values, states), CHUNK)
    for j in range(0, n, LANES):
        own = _dropped(_vector(factors, OWN, j), state_dropout, j)
        partner = _dropped(_vector(factors, PARTNER, j), state_dropout, j)
        bias, h = _vector(factors, BIAS, j), load(at(state, j), n - j)
        total = squares = _zero(factors)
        # Each step waits for the one before, so where none is masked the state takes two at once.
        in_pairs = 0 if len(live) or not len(states) else steps // 2 * 2
        own_twice, partner_twice = own * own - partner * partner, own * partner * 2.0
        for t in range(0, in_pairs, 2):
            first, second = _vector(inputs, t, j) + bias, _vector(inputs, t + 1, j) + bias
            between = _turned(h, own, partner, first)
            h = _turned(h, own_twice, partner_twice, _turned(first, own, partner, second))
            total, squares = total + (between + h), squares + (between * between + h * h)
            store(at(states, t, j), states.shape[1] - j, between)
            store(at(states, t + 1, j), states.shape[1] - j, h)
        for t in range(in_pairs, steps):
            if len(live) == 0 or live[t]:
                h = _turned(h, own, partner, _vector(inputs, t, j) + bias)
                total, squares = total + h, squares + h * h
            if len(states):
                store(at(states, t, j), states.shape[1] - j, h)
        store(at(state, j), n - j, flushed(h))
        store(at(operand, 0, j), LANES, total)
        store(at(operand, 1, j), LANES, squares)
    _add_rows(moments, operand, n)


class Upstream(NamedTuple):
    """A chunk's states, and the gradient that reaches them from outside the block."""

    before: np.ndarray  # (units,): the state before the chunk
    states: np.ndarray  # (steps, units)
    gradient: np.ndarray  # (steps, units)
    to_values: np.ndarray  # (3, units), padded: from that gradient to the one for the states


@routine
def turn_backward(
    source: Source, turn: Turn, upstream: Upstream, for_inputs: np.ndarray, sums: Sums, scratch: np.ndarray
) -> None:
    """Writes the gradient for the kernel's products in whole vectors. It may take the place of `upstream.gradient`."""
    _, factors, state_dropout, for_state = turn
    before, states, gradient, to_values = upstream
    steps, width, n, live = len(source.values), source.width, len(for_state), source.live
    room = states.shape[1]
    operand, partial = scratch[0], scratch[2]
    for j in range(0, n, LANES):
        own = _dropped(_vector(factors, OWN, j), state_dropout, j)
        partner = _dropped(_vector(factors, PARTNER, j), state_dropout, j)
        from_gradient, from_value = _vector(to_values, FROM_GRADIENT, j), _vector(to_values, FROM_VALUE, j)
        constant, first = _vector(to_values, CONSTANT, j), load(at(before, j), len(before) - j)
        zero = for_own = for_partner = for_bias = _zero(factors)
        g, h = load(at(for_state, j), n - j), load(at(states, steps - 1, j), room - j)
        for t in range(steps - 1, -1, -1):
            arriving = zero
            if len(gradient):
                arriving = load(at(gradient, t, j), room - j) * from_gradient
            previous = load(at(states, t - 1, j), room - j) if t else first
            if len(live) == 0 or live[t]:
                arriving = arriving + (h * from_value + constant)
                whole = g + arriving
                store(at(for_inputs, t, j), LANES, whole)
                for_own, for_partner = for_own + whole * previous, for_partner + whole * swap_pairs(previous)
                for_bias = for_bias + whole
                # Turning the two terms apart shortens the chain of operations that each step has to wait for.
                g = (g * own + (arriving * own - swap_pairs(arriving) * partner)) - swap_pairs(g) * partner
            else:
                g = g + arriving
                store(at(for_inputs, t, j), LANES, zero)
            h = previous
        store(at(for_state, j), n - j, flushed(g))
        store(at(partial, OWN, j), LANES, _dropped(for_own, state_dropout, j))
        store(at(partial, PARTNER, j), LANES, _dropped(for_partner, state_dropout, j))
        store(at(partial, BIAS, j), LANES, for_bias)
    _add_rows(sums.for_factors, partial, n)

    if not _is_skipped(live):
        read(source, operand)
        _add_transposed_product((width, n, steps), operand, for_inputs, sums.for_weights, (states, gradient))


@routine
def source_backward(
    source: Source, turn: Turn, for_inputs: np.ndarray, for_z: np.ndarray, for_reading: np.ndarray, scratch: np.ndarray
) -> None:
    """From what `turn_backward` wrote to the gradient for the source's z. The rest is as in `read_backward`."""
    if not _is_skipped(source.live):
        shape = len(source.values), source.width, len(turn.carried)
        _product(shape, for_inputs, turn.weights, scratch[0], (source.values, for_z), -CHUNK)
    read_backward(source, scratch[0], for_z, for_reading, scratch[2])


@routine
def add_moments(x: np.ndarray, live: np.ndarray, moments: np.ndarray) -> None:
    """Adds the live steps and their squares to `moments`, in float64 because raw signals can sit far from zero."""
    for t in range(len(x)):
        if len(live) == 0 or live[t]:
            for j in range(x.shape[1]):
                value = np.float64(x[t, j])
                moments[0, j] += value
                moments[1, j] += value * value


@routine
def input_backward(source: Source, to_values: np.ndarray, g: np.ndarray) -> None:
    """Turns `g`, the gradient for the source's z, into that for its values."""
    values, live = source.values, source.live
    steps, width = values.shape
    for j in range(0, width, LANES):
        from_gradient, from_value = _vector(to_values, FROM_GRADIENT, j), _vector(to_values, FROM_VALUE, j)
        constant = _vector(to_values, CONSTANT, j)
        for t in range(steps):
            if len(live) == 0 or live[t]:
                through_statistics = load(at(values, t, j), width - j) * from_value + constant
                store(at(g, t, j), width - j, load(at(g, t, j), width - j) * from_gradient + through_statistics)
