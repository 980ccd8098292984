"""The recurrence and its gradient, compiled by Numba.

Each thread takes some of the batch through the whole sequence, a block of rows at a time. A step
is one product `[h, x] @ [W; kernel]` with the activation fused behind it. Only h is stored: the
activations here all have a derivative that can be read from their output. Masked steps are not
computed at all: rows are sorted by their number of live steps, and leave the block as they finish.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import types

from keras_ocrnn.native import threads
from keras_ocrnn.native.matmul import TILE_ROWS, matmul
from keras_ocrnn.native.simd import (
    LANES,
    at,
    empty,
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
from keras_ocrnn.rnn.activations import FADE

ACTIVATIONS = ("modrelu", "relu", "tanh", "fading_relu", "linear")
_MODRELU, _RELU, _TANH, _FADING = range(4)
_CHUNK = 144  # Rows gathered for each update of the weights' gradient.


class Problem(NamedTuple):
    """One call of the recurrence. An array with no rows stands for an absent one."""

    x: np.ndarray  # (batch, length, features)
    initial: np.ndarray  # (batch, units)
    keep: np.ndarray  # (batch, units): the recurrent dropout mask
    bias: np.ndarray  # (units,)
    counts: np.ndarray  # (batch,): live steps per row
    times: np.ndarray  # (batch, length): where they are, counted in the order of processing
    activation: int
    backwards: bool
    zero_masked: bool  # Whether a masked step outputs zero, or the output before it.


_PROBLEM = (
    reads(3),
    reads(2),
    reads(2),
    reads(1),
    reads(1, types.intp),
    reads(2, types.intp),
    types.intp,
    types.boolean,
    types.boolean,
)


@inline
def _activate(kind: int, z: Any, bias: Any) -> Any:
    if kind == _MODRELU:
        size = magnitude(z) + bias
        size = if_less(size, 0.0, 0.0, size)
        return if_less(z, 0.0, 0.0 - size, if_less(0.0, z, size, z))
    z = z + bias
    if kind == _RELU:
        return if_less(z, 0.0, 0.0, z)
    if kind == _FADING:
        return if_less(z, 0.0, 0.0, z * FADE)
    if kind == _TANH:
        # Lambert's continued fraction at z / 2, then the double-angle formula.
        u = if_less(9.0, z, 9.0, if_less(z, -9.0, -9.0, z)) * 0.5
        s = u * u
        odd = u * (((s * 36.0 + 6930.0) * s + 270270.0) * s + 2027025.0)
        even = (((s + 630.0) * s + 51975.0) * s + 945945.0) * s + 2027025.0
        return odd * even * 2.0 / (odd * odd + even * even)
    return z


@inline
def _differentiate(kind: int, g: Any, h: Any, bias: Any) -> tuple[Any, Any]:
    """The gradients for z and for the bias, from the gradient `g` for the output `h`."""
    g = if_less(magnitude(g), 1e-30, 0.0, g)  # Subnormal numbers are very slow on some processors.
    if kind == _MODRELU:
        g = if_less(0.0, magnitude(h), g, if_less(bias, 0.0, 0.0, g))
        return g, if_less(h, 0.0, 0.0 - g, if_less(0.0, h, g, 0.0))
    if kind == _RELU:
        g = if_less(0.0, h, g, 0.0)
    elif kind == _FADING:
        g = if_less(0.0, h, g * FADE, 0.0)
    elif kind == _TANH:
        g = g * (1.0 - h * h)
    return g, g


@kernel(*_PROBLEM, reads(1, types.intp), reads(2), writes(3), writes(2), writes(2), writes(2))
def _forward(
    x: np.ndarray,
    initial: np.ndarray,
    keep: np.ndarray,
    bias: np.ndarray,
    counts: np.ndarray,
    times: np.ndarray,
    kind: int,
    backwards: bool,
    zero_masked: bool,
    rows: np.ndarray,
    weights: np.ndarray,
    y: np.ndarray,
    final: np.ndarray,
    operand: np.ndarray,
    z: np.ndarray,
) -> None:
    _, length, features = x.shape
    n, live = len(bias), len(rows)
    for r in range(live):
        for j in range(0, n, LANES):
            h = load(at(initial, rows[r], j), n - j)
            store(at(final, rows[r], j), n - j, h)
            store(at(operand, r, j), LANES, h * load(at(keep, rows[r], j), n - j) if len(keep) else h)

    for step in range(counts[rows[0]]):
        while counts[rows[live - 1]] <= step:
            live -= 1
        for r in range(live):
            b = rows[r]
            t = times[b, step] if len(times) else step
            for j in range(0, features, LANES):
                value = load(at(x, b, length - 1 - t if backwards else t, j), features - j)
                store(at(operand, r, n + j), LANES, value)
        matmul(
            live,
            n,
            n + features,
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
                h = _activate(kind, load(at(z, r, j), LANES), load(at(bias, j), n - j))
                if len(y):
                    store(at(y, b, t, j), n - j, h)
                    prefetch(at(y, b, t + 2, j))
                if last:
                    store(at(final, b, j), n - j, h)
                store(at(operand, r, j), LANES, h * load(at(keep, b, j), n - j) if len(keep) else h)

    if len(y) and len(times):
        for b in rows:
            for t in times[b, counts[b] :]:
                for j in range(0, n, LANES):
                    store(at(y, b, t, j), n - j, load(at(y, b, t - 1, j), 0 if zero_masked or t == 0 else n - j))


@kernel(
    *_PROBLEM,
    reads(1, types.intp),
    reads(2),
    reads(3),
    reads(3),
    writes(3),
    writes(2),
    writes(2),
    writes(2),
    writes(2),
    writes(2),
)
def _backward(
    x: np.ndarray,
    initial: np.ndarray,
    keep: np.ndarray,
    bias: np.ndarray,
    counts: np.ndarray,
    times: np.ndarray,
    kind: int,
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
    carry: np.ndarray,
) -> None:
    """`dstate` comes in for the final state and leaves for the initial one. The last row of `dweights` is the bias."""
    _, length, features = x.shape
    n = len(bias)
    depth = n + features
    for r in range(len(rows)):
        for j in range(0, n, LANES):
            store(at(carry, r, j), LANES, load(at(dstate, rows[r], j), n - j))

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
            for j in range(0, n, LANES):
                g = load(at(carry, r, j), n - j)
                if len(dy):
                    for later in range(t, end):
                        g = g + load(at(dy, b, later, j), n - j)
                    prefetch(at(dy, b, t - 2, j))
                g, dbias = _differentiate(kind, g, load(at(y, b, t, j), n - j), load(at(bias, j), n - j))
                store(at(dz, filled + r, j), LANES, g)
                store(at(dweights, depth, j), LANES, load(at(dweights, depth, j), LANES) + dbias)
                h = load(at(y, b, before, j) if step else at(initial, b, j), n - j)
                prefetch(at(y, b, before - 2, j))
                store(at(operands, filled + r, j), LANES, h * load(at(keep, b, j), n - j) if len(keep) else h)
            for j in range(0, features, LANES):
                value = load(at(x, b, length - 1 - t if backwards else t, j), features - j)
                store(at(operands, filled + r, n + j), LANES, value)
        matmul(
            live,
            depth,
            n,
            at(dz, filled, 0),
            dz.shape[1],
            1,
            at(transposed, 0, 0),
            transposed.shape[1],
            at(carry, 0, 0),
            carry.shape[1],
            False,
        )
        for r in range(live):
            b = rows[r]
            t = times[b, step] if len(times) else step
            for j in range(0, features, LANES):
                value = load(at(carry, r, n + j), LANES)
                store(at(dx, b, length - 1 - t if backwards else t, j), features - j, value)
            if len(keep):
                for j in range(0, n, LANES):
                    store(at(carry, r, j), LANES, load(at(carry, r, j), LANES) * load(at(keep, b, j), n - j))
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

    for r in range(len(rows)):
        for j in range(0, n, LANES):
            store(at(dstate, rows[r], j), n - j, load(at(carry, r, j), LANES))


def schedule(mask: np.ndarray | None, batch: int, length: int, backwards: bool) -> tuple[np.ndarray, np.ndarray]:
    """`Problem.counts` and `Problem.times` for a mask."""
    if mask is None:
        return np.full(batch, length, np.intp), np.empty((0, 0), np.intp)
    times = np.argsort(~(mask[:, ::-1] if backwards else mask), axis=1, kind="stable")
    return np.count_nonzero(mask, axis=1), np.ascontiguousarray(times)


def _blocks(p: Problem) -> tuple[list[list[np.ndarray]], int]:
    """Each thread's blocks of rows, the longest row of a block first, and the most rows in one."""
    (batch, length, features), n = p.x.shape, len(p.bias)
    # Wide layers need more rows per block to pay for bringing W into the cache.
    most = TILE_ROWS * (2 if n <= 128 else 4 if n <= 256 else 8)
    parts = threads.count(2 * max(batch, TILE_ROWS) * length * max(n, 64) * (n + features), batch)
    order = np.argsort(-p.counts, kind="stable")
    shares = [order[part::parts].copy() for part in range(parts)]
    return [[share[i : i + most] for i in range(0, len(share), most)] for share in shares], min(most, batch)


def forward(p: Problem, matrix: np.ndarray, kernel: np.ndarray, sequences: bool) -> tuple[np.ndarray, np.ndarray]:
    """Every output (if `sequences`, else an array with no rows) and the final state."""
    (batch, length, features), n = p.x.shape, len(p.bias)
    weights = padded(n + features, n)
    weights[:n, :n], weights[n:, :n] = matrix, kernel
    y, final = empty(batch if sequences else 0, length, n), empty(batch, n)
    shares, most = _blocks(p)

    def work(part: int) -> None:
        operand, z = padded(most, n + features + LANES), padded(most, n)
        for rows in shares[part]:
            _forward(*p, rows, weights, y, final, operand, z)

    threads.run(work, len(shares))
    return y, final


def backward(
    p: Problem, matrix: np.ndarray, kernel: np.ndarray, y: np.ndarray, dy: np.ndarray, dfinal: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The gradients for x, the initial state, W, the kernel and the bias."""
    (batch, length, features), n = p.x.shape, len(p.bias)
    depth = n + features
    transposed = padded(n, depth)
    transposed[:, :n], transposed[:, n:depth] = matrix.T, kernel.T
    dx, dstate = empty(batch, length, features), dfinal.copy()
    if len(p.times):
        dx.fill(0)
    shares, most = _blocks(p)
    dweights = padded(len(shares), depth + 1, n)

    def work(part: int) -> None:
        chunk = min(_CHUNK, most * length)
        scratch = padded(chunk, depth + LANES), padded(chunk, n), padded(most, depth + LANES)
        for rows in shares[part]:
            _backward(*p, rows, transposed, y, dy, dx, dstate, dweights[part], *scratch)

    threads.run(work, len(shares))
    total = dweights[:, :, :n].sum(axis=0)
    return dx, dstate, total[:n], total[n:depth], total[depth]
