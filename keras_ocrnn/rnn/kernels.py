"""`OrthogonalCell.step` over whole sequences, and its gradient, compiled by Numba.

Each thread takes some of the batch through the whole sequence, a block of rows at a time. A step
is one product `[h, x] @ [matrix; kernel]` with the activation and the smoothing fused behind it. Only
h is stored: the activations here all have a derivative that can be read from their output. Masked steps
are not computed at all: rows are sorted by their number of live steps, and leave the block as they finish.

The arithmetic of single units stays in this file, because Numba's cache watches only the file of a kernel.
"""

import enum
from typing import Any, NamedTuple

import numpy as np
from numba import types

from keras_ocrnn.native import threads
from keras_ocrnn.native.matmul import TILE_ROWS, matmul
from keras_ocrnn.native.simd import (
    LANES,
    TINY,
    at,
    empty,
    flushed,
    if_less,
    inline,
    kernel,
    load,
    magnitude,
    padded,
    prefetch,
    reads,
    store,
    writes,
)
from keras_ocrnn.rnn.step import StepWeights

type _Lanes = Any  # A register of floats, which exists only in compiled code.
_CHUNK = 144  # Rows gathered for each update of the weights' gradient.
_ROUNDING = 2.0**-22  # Two units in the last place of a float32.


class Kind(enum.IntEnum):
    """The activations that the kernels have."""

    MODRELU = 0
    TANH = 1
    TWO_SLOPES = 2  # One slope from zero to a bend and another outside: ReLU and its relatives, and the identity.


_MODRELU, _TANH = int(Kind.MODRELU), int(Kind.TANH)
# The rows of `Problem.per_unit`.
BIAS, SLOPE_OUTSIDE, SLOPE_INSIDE, BEND, CARRY, INFLOW, INVERSE_INFLOW = range(7)


class KernelActivation(NamedTuple):
    """An activation as the kernels know it. A number may be one for each unit."""

    kind: Kind
    slope_outside: float | np.ndarray = 1.0
    slope_inside: float = 1.0  # It must be 1 if there is a bend.
    bend: float = np.inf


class Problem(NamedTuple):
    """One call of the recurrence. An array with no rows stands for an absent one."""

    x: np.ndarray  # (batch, length, features)
    initial: np.ndarray  # (batch, units)
    dropout: np.ndarray  # (batch, units): the mask on the state
    per_unit: np.ndarray  # (7, units), padded: see `per_unit_table`
    counts: np.ndarray  # (batch,): live steps per row
    times: np.ndarray  # (batch, length): where they are, counted in the order of processing
    kind: int
    sources: int  # How many units, from the first, feed back.
    first_smoothed: int  # The units before this one have no carry, and an inflow of 1.
    backwards: bool
    zero_masked: bool  # Whether a masked step outputs zero, or the output before it.


class Gradients(NamedTuple):
    x: np.ndarray
    initial: np.ndarray
    weights: StepWeights


_PROBLEM = (
    *(reads(3), reads(2), reads(2), reads(2)),
    *(reads(1, types.intp), reads(2, types.intp)),
    *(types.intp, types.intp, types.intp, types.boolean, types.boolean),
)


@inline
def _activate(kind: int, z: _Lanes, per_unit: np.ndarray, j: int) -> _Lanes:
    bias = load(at(per_unit, BIAS, j), LANES)
    if kind == _MODRELU:
        size = magnitude(z) + bias
        size = if_less(size, 0.0, 0.0, size)
        return if_less(z, 0.0, 0.0 - size, if_less(0.0, z, size, z))
    z = z + bias
    if kind == _TANH:
        # Lambert's continued fraction at z / 2, then the double-angle formula.
        u = if_less(9.0, z, 9.0, if_less(z, -9.0, -9.0, z)) * 0.5
        s = u * u
        odd = u * (((s * 36.0 + 6930.0) * s + 270270.0) * s + 2027025.0)
        even = (((s + 630.0) * s + 51975.0) * s + 945945.0) * s + 2027025.0
        return odd * even * 2.0 / (odd * odd + even * even)
    bend = load(at(per_unit, BEND, j), LANES)
    inside = if_less(z, 0.0, 0.0, if_less(bend, z, bend, z))
    return inside * load(at(per_unit, SLOPE_INSIDE, j), LANES) + (z - inside) * _slope_outside(per_unit, j)


@inline
def _slope_outside(per_unit: np.ndarray, j: int) -> _Lanes:
    return load(at(per_unit, SLOPE_OUTSIDE, j), LANES)


@inline
def _differentiate(kind: int, g: _Lanes, target: _Lanes, per_unit: np.ndarray, j: int) -> tuple[_Lanes, _Lanes]:
    """The gradients for z and for the bias, from the gradient `g` for the activation's output `target`."""
    if kind == _MODRELU:
        g = if_less(0.0, magnitude(target), g, if_less(load(at(per_unit, BIAS, j), LANES), 0.0, 0.0, g))
        return g, if_less(target, 0.0, 0.0 - g, if_less(0.0, target, g, 0.0))
    if kind == _TANH:
        g = g * (1.0 - target * target)
    else:
        inside, outside = load(at(per_unit, SLOPE_INSIDE, j), LANES), _slope_outside(per_unit, j)
        g = g * if_less(0.0, target, if_less(target, load(at(per_unit, BEND, j), LANES), inside, outside), outside)
    return g, g


@inline
def _target_between(previous: _Lanes, h: _Lanes, per_unit: np.ndarray, j: int) -> _Lanes:
    """Undoes the smoothing. The slope jumps at zero and at the bend, so those two must come out exactly."""
    kept, bend = previous * load(at(per_unit, CARRY, j), LANES), load(at(per_unit, BEND, j), LANES)
    target = (h - kept) * load(at(per_unit, INVERSE_INFLOW, j), LANES)
    # With a target of zero, h is the rounded product itself. A fused multiply and subtract would not give zero.
    target = if_less(kept, h, target, if_less(h, kept, target, 0.0))
    at_bend = kept + bend * load(at(per_unit, INFLOW, j), LANES)
    return if_less(magnitude(h - at_bend), (magnitude(h) + magnitude(kept)) * _ROUNDING, bend, target)


@inline
def _add_to(array: np.ndarray, row: int, j: int, value: _Lanes) -> None:
    store(at(array, row, j), LANES, load(at(array, row, j), LANES) + value)


@kernel(*_PROBLEM, reads(1, types.intp), reads(2), writes(3), writes(2), writes(2), writes(2), writes(2))
def _forward(
    x: np.ndarray,
    initial: np.ndarray,
    dropout: np.ndarray,
    per_unit: np.ndarray,
    counts: np.ndarray,
    times: np.ndarray,
    kind: int,
    sources: int,
    first_smoothed: int,
    backwards: bool,
    zero_masked: bool,
    rows: np.ndarray,
    weights: np.ndarray,
    y: np.ndarray,
    final: np.ndarray,
    operand: np.ndarray,
    previous: np.ndarray,
    z: np.ndarray,
) -> None:
    """`operand` holds each row's sources and input side by side, and `previous` its smoothed units."""
    _, length, features = x.shape
    n, live = initial.shape[1], len(rows)
    for r in range(live):
        for j in range(0, n, LANES):
            h = load(at(initial, rows[r], j), n - j)
            store(at(final, rows[r], j), n - j, h)
            if len(dropout):
                h = h * load(at(dropout, rows[r], j), n - j)
            store(at(operand, r, j), LANES, h)
            store(at(previous, r, j), LANES, h)

    for step in range(counts[rows[0]]):
        while counts[rows[live - 1]] <= step:
            live -= 1
        for r in range(live):
            b = rows[r]
            t = times[b, step] if len(times) else step
            for j in range(0, features, LANES):
                value = load(at(x, b, length - 1 - t if backwards else t, j), features - j)
                store(at(operand, r, sources + j), LANES, value)
        matmul(
            live,
            n,
            sources + features,
            at(operand, 0, 0),
            operand.shape[1],
            1,
            at(weights, 0, 0),
            weights.shape[1],
            at(z, 0, 0),
            z.shape[1],
            False,
        )
        for r in range(live):
            b = rows[r]
            t = times[b, step] if len(times) else step
            last = step == counts[b] - 1
            for j in range(0, n, LANES):
                h = _activate(kind, load(at(z, r, j), LANES), per_unit, j)
                smoothed = j + LANES > first_smoothed
                if smoothed:
                    kept = load(at(previous, r, j), LANES) * load(at(per_unit, CARRY, j), LANES)
                    h = kept + h * load(at(per_unit, INFLOW, j), LANES)
                h = flushed(h)
                if len(y):
                    store(at(y, b, t, j), n - j, h)
                    prefetch(at(y, b, t + 2, j))
                if last:
                    store(at(final, b, j), n - j, h)
                if len(dropout):
                    h = h * load(at(dropout, b, j), n - j)
                if j < sources:
                    store(at(operand, r, j), LANES, h)
                if smoothed:
                    store(at(previous, r, j), LANES, h)

    if len(y) and len(times):
        for b in rows:
            for t in times[b, counts[b] :]:
                for j in range(0, n, LANES):
                    store(at(y, b, t, j), n - j, load(at(y, b, t - 1, j), 0 if zero_masked or t == 0 else n - j))


@inline
def _for_previous(dproduct: np.ndarray, bypass: np.ndarray, r: int, j: int, sources: int, smoothed: bool) -> _Lanes:
    """The gradient for the state that a step read: through the matrix, and past it through the smoothing."""
    if j >= sources:
        return load(at(bypass, r, j), LANES)
    g = load(at(dproduct, r, j), sources - j)
    return g + load(at(bypass, r, j), LANES) if smoothed else g


@kernel(*_PROBLEM, reads(1, types.intp), reads(2), reads(3), reads(3), writes(3), *[writes(2)] * 6)
def _backward(
    x: np.ndarray,
    initial: np.ndarray,
    dropout: np.ndarray,
    per_unit: np.ndarray,
    counts: np.ndarray,
    times: np.ndarray,
    kind: int,
    sources: int,
    first_smoothed: int,
    backwards: bool,
    zero_masked: bool,
    rows: np.ndarray,
    transposed: np.ndarray,
    y: np.ndarray,
    dy: np.ndarray,
    dx: np.ndarray,
    dstate: np.ndarray,
    dweights: np.ndarray,
    operands: np.ndarray,
    dz: np.ndarray,
    dproduct: np.ndarray,
    bypass: np.ndarray,
) -> None:
    """`dstate` comes in for the final state and leaves for the initial one.

    The last three rows of `dweights` are for the bias, the carry and the inflow.
    """
    _, length, features = x.shape
    n = initial.shape[1]
    depth = sources + features
    live = filled = 0
    for step in range(counts[rows[0]] - 1, -1, -1):
        while live < len(rows) and counts[rows[live]] > step:
            live += 1
        for r in range(live):
            b = rows[r]
            t, before, end = step, step - 1, step + 1
            if len(times):
                t, before = times[b, step], times[b, max(step - 1, 0)]
                # The masked steps that follow repeat this output, and send their gradient to it.
                end = t + 1 if zero_masked else times[b, step + 1] if step + 1 < counts[b] else length
            last = step == counts[b] - 1
            for j in range(0, n, LANES):
                smoothed = j + LANES > first_smoothed
                previous = load(at(y, b, before, j) if step else at(initial, b, j), n - j)
                prefetch(at(y, b, before - 2, j))
                g = _for_previous(dproduct, bypass, r, j, sources, smoothed)
                if len(dropout):
                    previous = previous * load(at(dropout, b, j), n - j)
                    g = g * load(at(dropout, b, j), n - j)
                if last:
                    g = load(at(dstate, b, j), n - j)
                if len(dy):
                    for later in range(t, end):
                        g = g + load(at(dy, b, later, j), n - j)
                    prefetch(at(dy, b, t - 2, j))
                g = flushed(g)
                target = h = load(at(y, b, t, j), n - j)
                if smoothed:
                    store(at(bypass, r, j), LANES, g * load(at(per_unit, CARRY, j), LANES))
                    target = _target_between(previous, h, per_unit, j)
                    _add_to(dweights, depth + 1, j, g * previous)
                    _add_to(dweights, depth + 2, j, g * target)
                    g = g * load(at(per_unit, INFLOW, j), LANES)
                g, dbias = _differentiate(kind, g, target, per_unit, j)
                store(at(dz, filled + r, j), LANES, g)
                _add_to(dweights, depth, j, dbias)
                if j < sources:
                    store(at(operands, filled + r, j), LANES, previous)
            for j in range(0, features, LANES):
                value = load(at(x, b, length - 1 - t if backwards else t, j), features - j)
                store(at(operands, filled + r, sources + j), LANES, value)
        matmul(
            live,
            depth,
            n,
            at(dz, filled, 0),
            dz.shape[1],
            1,
            at(transposed, 0, 0),
            transposed.shape[1],
            at(dproduct, 0, 0),
            dproduct.shape[1],
            False,
        )
        for r in range(live):
            b = rows[r]
            t = times[b, step] if len(times) else step
            for j in range(0, features, LANES):
                value = load(at(dproduct, r, sources + j), LANES)
                store(at(dx, b, length - 1 - t if backwards else t, j), features - j, value)
        filled += live
        if step == 0 or filled + len(rows) > len(dz):
            matmul(
                depth,
                n,
                filled,
                at(operands, 0, 0),
                1,
                operands.shape[1],
                at(dz, 0, 0),
                dz.shape[1],
                at(dweights, 0, 0),
                dweights.shape[1],
                True,
            )
            filled = 0

    for r in range(live):
        for j in range(0, n, LANES):
            g = _for_previous(dproduct, bypass, r, j, sources, j + LANES > first_smoothed)
            if len(dropout):
                g = g * load(at(dropout, rows[r], j), n - j)
            store(at(dstate, rows[r], j), n - j, g)


def per_unit_table(n: int, activation: KernelActivation, step: StepWeights) -> np.ndarray:
    """`Problem.per_unit`, for n units."""
    table = padded(7, n)
    table[SLOPE_OUTSIDE, :n] = activation.slope_outside
    table[SLOPE_INSIDE, :n] = activation.slope_inside
    table[BEND, :n] = activation.bend
    if step.bias is not None:
        table[BIAS, :n] = step.bias
    if step.carry is not None:
        table[CARRY, :n] = step.carry
        table[INFLOW, :n] = step.inflow
        table[INVERSE_INFLOW, :n] = 1 / np.maximum(table[INFLOW, :n], TINY)
    return table


def schedule(mask: np.ndarray | None, batch: int, length: int, backwards: bool) -> tuple[np.ndarray, np.ndarray]:
    """`Problem.counts` and `Problem.times` for a mask."""
    if mask is None:
        return np.full(batch, length, np.intp), np.empty((0, 0), np.intp)
    times = np.argsort(~(mask[:, ::-1] if backwards else mask), axis=1, kind="stable")
    return np.count_nonzero(mask, axis=1), np.ascontiguousarray(times)


def _blocks(p: Problem) -> tuple[list[list[np.ndarray]], int]:
    """Each thread's blocks of rows, the longest row of a block first, and the most rows in one."""
    (batch, length, features), n = p.x.shape, p.initial.shape[1]
    # Wide layers need more rows per block to pay for bringing W into the cache.
    most = TILE_ROWS * (2 if n <= 128 else 4 if n <= 256 else 8)
    parts = threads.count(2 * max(batch, TILE_ROWS) * length * max(n, 64) * (n + features), batch)
    order = np.argsort(-p.counts, kind="stable")
    shares = [order[part::parts].copy() for part in range(parts)]
    return [[share[i : i + most] for i in range(0, len(share), most)] for share in shares], min(most, batch)


def forward(p: Problem, step: StepWeights, sequences: bool) -> tuple[np.ndarray, np.ndarray]:
    """Every output (if `sequences`, else an array with no rows) and the final state."""
    (batch, length, features), n = p.x.shape, p.initial.shape[1]
    weights = padded(p.sources + features, n)
    weights[: p.sources, :n] = step.matrix
    weights[p.sources :, :n] = step.kernel
    y, final = empty(batch if sequences else 0, length, n), empty(batch, n)
    shares, most = _blocks(p)

    def work(part: int) -> None:
        scratch = padded(3, most, n + features + LANES)
        for rows in shares[part]:
            _forward(*p, rows, weights, y, final, *scratch)

    threads.run(work, len(shares))
    return y, final


def backward(p: Problem, step: StepWeights, y: np.ndarray, dy: np.ndarray, dfinal: np.ndarray) -> Gradients:
    """The gradients, from `forward`'s outputs `y` and the gradients for them and for the final state."""
    (batch, length, features), n = p.x.shape, p.initial.shape[1]
    depth = p.sources + features
    transposed = padded(n, depth)
    transposed[:, : p.sources] = step.matrix.T
    transposed[:, p.sources : depth] = step.kernel.T
    dx, dstate = empty(batch, length, features), dfinal.copy()
    if len(p.times):
        dx.fill(0)
    shares, most = _blocks(p)
    dweights = padded(len(shares), depth + 3, n)

    def work(part: int) -> None:
        chunk = min(_CHUNK, most * length)
        scratch = padded(chunk, depth + LANES), padded(chunk, n), *padded(2, most, n + features + LANES)
        for rows in shares[part]:
            _backward(*p, rows, transposed, y, dy, dx, dstate, dweights[part], *scratch)

    threads.run(work, len(shares))
    total = dweights[:, :, :n].sum(axis=0)
    dstep = step._replace(
        matrix=total[: p.sources],
        kernel=total[p.sources : depth],
        bias=total[depth],
        carry=total[depth + 1],
        inflow=total[depth + 2],
    )
    return Gradients(dx, dstate, dstep)
