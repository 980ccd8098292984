"""One block of rotations over whole sequences, and its gradient, compiled by Numba.

A block reads its source (normalisation, ReLU and dropout), multiplies by its kernel, and turns. It takes a
sequence a chunk of steps at a time, so that only its states ever leave the first-level cache. A lone
`RotationRNN` is a block that reads its source unchanged. An array with no rows stands for an absent one.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numba import types

from keras_ocrnn.native.matmul import matmul
from keras_ocrnn.native.simd import (
    LANES,
    at,
    if_less,
    inline,
    kernel,
    load,
    magnitude,
    prefetch,
    reads,
    store,
    swap_pairs,
    writes,
)

_Lanes: TypeAlias = Any  # A register of floats, which exists only in compiled code.
CHUNK = 48
_TINY = 1e-30  # Smaller numbers become zero, because subnormal ones are very slow on some processors.

# The rows of `Source.reading`. A value v is read as z = (v - MEAN) * SCALE + OFFSET, times SLOPE if z is negative.
MEAN, SCALE, OFFSET, SLOPE = range(4)
# The rows of `Turn.factors`, and of the sums that are their gradients.
OWN, PARTNER, BIAS = range(3)
# The gradient for a state h is g * FROM_GRADIENT + h * FROM_STATE + CONSTANT, where g is that for the z read from it.
FROM_GRADIENT, FROM_STATE, CONSTANT = range(3)


class Source(NamedTuple):
    """Sequences, and how to read them."""

    values: np.ndarray  # (batch, length, width)
    mask: np.ndarray  # (batch, length)
    dropout: np.ndarray  # (batch, width)
    reading: np.ndarray  # (4, width), padded

    def rows(self, chosen: slice) -> "Source":
        return Source(self.values[chosen], self.mask[chosen], self.dropout[chosen], self.reading)


class Turn(NamedTuple):
    """A block's recurrence."""

    initial: np.ndarray  # (batch, units)
    state_dropout: np.ndarray  # (batch, units)
    factors: np.ndarray  # (3, units), padded

    def rows(self, chosen: slice) -> "Turn":
        return Turn(self.initial[chosen], self.state_dropout[chosen], self.factors)


_SOURCE = reads(3), reads(2, types.boolean), reads(2), reads(2)
_TURN = reads(2), reads(2), reads(2)
_SUMS = writes(2, types.float64)


@inline
def _vector(table: np.ndarray, row: int, j: int) -> _Lanes:
    return load(at(table, row, j), LANES)


@inline
def _dropped(value: _Lanes, dropout: np.ndarray, b: int, j: int) -> _Lanes:
    return value * load(at(dropout, b, j), dropout.shape[1] - j) if len(dropout) else value


@inline
def _is_live(mask: np.ndarray, b: int, t: int) -> bool:
    return len(mask) == 0 or mask[b, t]


@inline
def _any_live(mask: np.ndarray, b: int, start: int, stop: int) -> bool:
    t = start
    while t < stop and not _is_live(mask, b, t):
        t += 1
    return t < stop


@inline
def _add_rows(sums: np.ndarray, partial: np.ndarray, first: int, count: int) -> None:
    """Adds a chunk's float32 sums to the float64 ones, which long sequences need."""
    for row in range(count):
        for j in range(sums.shape[1]):
            sums[row, j] += partial[first + row, j]


@inline
def _read(
    values: np.ndarray,
    mask: np.ndarray,
    dropout: np.ndarray,
    reading: np.ndarray,
    b: int,
    start: int,
    stop: int,
    operand: np.ndarray,
) -> None:
    """Fills `operand` with a chunk as the block reads it. Masked steps are zero."""
    width = values.shape[2]
    for j in range(0, width, LANES):
        mean, slope = _vector(reading, MEAN, j), _vector(reading, SLOPE, j)
        # Dropout's factor is never negative, so it can come before the ReLU.
        scale = _dropped(_vector(reading, SCALE, j), dropout, b, j)
        offset = _dropped(_vector(reading, OFFSET, j), dropout, b, j)
        for t in range(start, stop):
            z = (load(at(values, b, t, j), width - j) - mean) * scale + offset
            prefetch(at(values, b, t + CHUNK, j))
            store(at(operand, t - start, j), LANES, if_less(z, 0.0, z * slope, z))
        if len(mask):
            for t in range(start, stop):
                if not mask[b, t]:
                    store(at(operand, t - start, j), LANES, load(at(operand, 0, 0), 0))


@inline
def _read_backwards(
    values: np.ndarray,
    mask: np.ndarray,
    dropout: np.ndarray,
    reading: np.ndarray,
    b: int,
    start: int,
    stop: int,
    upstream: np.ndarray,
    for_z: np.ndarray,
    partial: np.ndarray,
) -> None:
    """The gradient for a chunk's z from that for `_read`'s operand, and the two sums that normalisation needs."""
    width = values.shape[2]
    for j in range(0, width, LANES):
        mean, scale, offset = _vector(reading, MEAN, j), _vector(reading, SCALE, j), _vector(reading, OFFSET, j)
        zero = total = weighted = load(at(reading, 0, 0), 0)
        above, below = _dropped(zero + 1.0, dropout, b, j), _dropped(_vector(reading, SLOPE, j), dropout, b, j)
        for t in range(start, stop):
            g = zero
            if _is_live(mask, b, t):
                centred = load(at(values, b, t, j), width - j) - mean
                g = _vector(upstream, t - start, j) * if_less(0.0, centred * scale + offset, above, below)
                total, weighted = total + g, weighted + g * centred
            store(at(for_z, b, t, j), width - j, g)
        store(at(partial, 0, j), LANES, total)
        store(at(partial, 1, j), LANES, weighted)


@inline
def _product(rows: int, columns: int, depth: int, a: np.ndarray, b: np.ndarray, c: np.ndarray) -> None:
    matmul(rows, columns, depth, at(a, 0, 0), a.shape[1], 1, at(b, 0, 0), b.shape[1], at(c, 0, 0), c.shape[1], False)


@kernel(*_SOURCE, *_TURN, reads(2), writes(3), writes(2), _SUMS, writes(2), writes(2), writes(2))
def forward(
    values: np.ndarray,
    mask: np.ndarray,
    dropout: np.ndarray,
    reading: np.ndarray,
    initial: np.ndarray,
    state_dropout: np.ndarray,
    factors: np.ndarray,
    weights: np.ndarray,
    states: np.ndarray,
    final: np.ndarray,
    moments: np.ndarray,
    operand: np.ndarray,
    inputs: np.ndarray,
    partial: np.ndarray,
) -> None:
    """Writes `states`, which may be `values` itself, and adds the live ones and their squares to `moments`."""
    batch, length, width = values.shape
    n = final.shape[1]
    for b in range(batch):
        for j in range(0, n, LANES):
            store(at(final, b, j), n - j, load(at(initial, b, j), n - j if len(initial) else 0))
        for start in range(0, length, CHUNK):
            stop = min(start + CHUNK, length)
            if _any_live(mask, b, start, stop):
                _read(values, mask, dropout, reading, b, start, stop, operand)
                _product(stop - start, n, width, operand, weights, inputs)
            for j in range(0, n, LANES):
                own = _dropped(_vector(factors, OWN, j), state_dropout, b, j)
                partner = _dropped(_vector(factors, PARTNER, j), state_dropout, b, j)
                bias, h = _vector(factors, BIAS, j), load(at(final, b, j), n - j)
                total = squares = load(at(factors, 0, 0), 0)
                for t in range(start, stop):
                    if _is_live(mask, b, t):
                        h = swap_pairs(h) * partner + (h * own + (_vector(inputs, t - start, j) + bias))
                        total, squares = total + h, squares + h * h
                    if len(states):
                        store(at(states, b, t, j), n - j, h)
                        prefetch(at(states, b, t + CHUNK, j))
                store(at(final, b, j), n - j, if_less(magnitude(h), _TINY, 0.0, h))
                store(at(partial, 0, j), LANES, total)
                store(at(partial, 1, j), LANES, squares)
            _add_rows(moments, partial, 0, len(moments))


@kernel(*_SOURCE, *_TURN, reads(2), reads(3), reads(3), reads(2), writes(2), writes(3), writes(2), _SUMS, _SUMS,
        *[writes(2)] * 4)  # fmt: skip
def backward(
    values: np.ndarray,
    mask: np.ndarray,
    dropout: np.ndarray,
    reading: np.ndarray,
    initial: np.ndarray,
    state_dropout: np.ndarray,
    factors: np.ndarray,
    transposed: np.ndarray,
    states: np.ndarray,
    upstream: np.ndarray,
    to_states: np.ndarray,
    for_state: np.ndarray,
    for_z: np.ndarray,
    for_weights: np.ndarray,
    for_factors: np.ndarray,
    source_sums: np.ndarray,
    operand: np.ndarray,
    for_inputs: np.ndarray,
    for_operand: np.ndarray,
    partial: np.ndarray,
) -> None:
    """Writes `for_z`, which may be `upstream` itself, and adds to the three arrays after it.

    `to_states` turns `upstream` into the gradient for the states. `for_state` comes in for the final
    state and leaves for the initial one.
    """
    batch, length, width = values.shape
    n = states.shape[2]
    for b in range(batch):
        for start in range((length - 1) // CHUNK * CHUNK, -1, -CHUNK):
            stop = min(start + CHUNK, length)
            for j in range(0, n, LANES):
                own = _dropped(_vector(factors, OWN, j), state_dropout, b, j)
                partner = _dropped(_vector(factors, PARTNER, j), state_dropout, b, j)
                from_gradient, from_state = _vector(to_states, FROM_GRADIENT, j), _vector(to_states, FROM_STATE, j)
                constant, first = _vector(to_states, CONSTANT, j), load(at(initial, b, j), n - j if len(initial) else 0)
                zero = for_own = for_partner = for_bias = load(at(factors, 0, 0), 0)
                g, h = load(at(for_state, b, j), n - j), load(at(states, b, stop - 1, j), n - j)
                for t in range(stop - 1, start - 1, -1):
                    arriving = zero
                    if len(upstream):
                        arriving = load(at(upstream, b, t, j), n - j) * from_gradient
                        prefetch(at(upstream, b, t - CHUNK, j))
                    previous = load(at(states, b, t - 1, j), n - j) if t else first
                    prefetch(at(states, b, t - CHUNK, j))
                    if _is_live(mask, b, t):
                        g = g + (arriving + (h * from_state + constant))
                        store(at(for_inputs, t - start, j), LANES, g)
                        for_own, for_partner = for_own + g * previous, for_partner + g * swap_pairs(previous)
                        for_bias = for_bias + g
                        g = g * own - swap_pairs(g) * partner
                    else:
                        g = g + arriving
                        store(at(for_inputs, t - start, j), LANES, zero)
                    h = previous
                store(at(for_state, b, j), n - j, if_less(magnitude(g), _TINY, 0.0, g))
                store(at(partial, OWN, j), LANES, _dropped(for_own, state_dropout, b, j))
                store(at(partial, PARTNER, j), LANES, _dropped(for_partner, state_dropout, b, j))
                store(at(partial, BIAS, j), LANES, for_bias)
            _add_rows(for_factors, partial, 0, 3)

            if _any_live(mask, b, start, stop):
                _read(values, mask, dropout, reading, b, start, stop, operand)
                # The operand goes in transposed, by its strides.
                matmul(
                    width, n, stop - start,
                    at(operand, 0, 0), 1, operand.shape[1],
                    at(for_inputs, 0, 0), for_inputs.shape[1],
                    at(for_weights, 0, 0), for_weights.shape[1], True,
                )  # fmt: skip
                _product(stop - start, width, n, for_inputs, transposed, for_operand)
            _read_backwards(values, mask, dropout, reading, b, start, stop, for_operand, for_z, partial)
            _add_rows(source_sums, partial, 0, 2)


@kernel(*_SOURCE, writes(3), _SUMS, writes(2), writes(2))
def output(
    values: np.ndarray,
    mask: np.ndarray,
    dropout: np.ndarray,
    reading: np.ndarray,
    y: np.ndarray,
    totals: np.ndarray,
    operand: np.ndarray,
    partial: np.ndarray,
) -> None:
    """Reads the last block's states into `y`, or without one adds them up over time into `totals`."""
    batch, length, n = values.shape
    for b in range(batch):
        for start in range(0, length, CHUNK):
            stop = min(start + CHUNK, length)
            _read(values, mask, dropout, reading, b, start, stop, operand)
            for j in range(0, n, LANES):
                total = load(at(reading, 0, 0), 0)
                for t in range(start, stop):
                    total = total + _vector(operand, t - start, j)
                    if len(y):
                        store(at(y, b, t, j), n - j, _vector(operand, t - start, j))
                store(at(partial, 0, j), LANES, total)
            if not len(y):
                for j in range(n):
                    totals[b, j] += partial[0, j]


@kernel(*_SOURCE, reads(3), writes(3), _SUMS, writes(2), writes(2))
def output_backward(
    values: np.ndarray,
    mask: np.ndarray,
    dropout: np.ndarray,
    reading: np.ndarray,
    upstream: np.ndarray,
    for_z: np.ndarray,
    source_sums: np.ndarray,
    for_operand: np.ndarray,
    partial: np.ndarray,
) -> None:
    """The gradient of `output`. For its totals, `upstream` has one step, which stands for all."""
    batch, length, n = values.shape
    every_step = upstream.shape[1] > 1
    for b in range(batch):
        for start in range(0, length, CHUNK):
            stop = min(start + CHUNK, length)
            if every_step or start == 0:
                for t in range(start, stop):
                    for j in range(0, n, LANES):
                        g = load(at(upstream, b, t if every_step else 0, j), n - j)
                        store(at(for_operand, t - start, j), LANES, g)
            _read_backwards(values, mask, dropout, reading, b, start, stop, for_operand, for_z, partial)
            _add_rows(source_sums, partial, 0, 2)


@kernel(reads(3), reads(2, types.boolean), _SUMS)
def input_moments(x: np.ndarray, mask: np.ndarray, moments: np.ndarray) -> None:
    """Adds the live steps and their squares to `moments`, in float64 because raw signals can sit far from zero."""
    for b in range(x.shape[0]):
        for j in range(x.shape[2]):
            total = squares = 0.0
            for t in range(x.shape[1]):
                if _is_live(mask, b, t):
                    value = np.float64(x[b, t, j])
                    total, squares = total + value, squares + value * value
            moments[0, j] += total
            moments[1, j] += squares


@kernel(*_SOURCE, reads(2), writes(3))
def input_backward(
    x: np.ndarray, mask: np.ndarray, dropout: np.ndarray, reading: np.ndarray, to_input: np.ndarray, g: np.ndarray
) -> None:
    """Turns `g`, the gradient for the z read from `x`, into that for `x`. `to_input` is for centred values."""
    batch, length, width = x.shape
    for j in range(0, width, LANES):
        from_gradient, from_state = _vector(to_input, FROM_GRADIENT, j), _vector(to_input, FROM_STATE, j)
        mean, constant = _vector(reading, MEAN, j), _vector(to_input, CONSTANT, j)
        for b in range(batch):
            for t in range(length):
                if _is_live(mask, b, t):
                    through_statistics = (load(at(x, b, t, j), width - j) - mean) * from_state + constant
                    g_t = load(at(g, b, t, j), width - j)
                    store(at(g, b, t, j), width - j, g_t * from_gradient + through_statistics)
