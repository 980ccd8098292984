"""The recurrence and its gradient on a GPU, in Triton. One program takes one row through the whole sequence.

The products are in full float32, because tensor cores would round W to 10 bits. A matrix of up to 128
columns stays in registers, and a wider one is read from the cache at every step. An absent array is `None`.
"""

import triton
import triton.language as tl

from keras_ocrnn.rnn.activations import Kind

_RESIDENT, _TILE = tl.constexpr(128), tl.constexpr(16384)
_MODRELU, _TANH = tl.constexpr(int(Kind.MODRELU)), tl.constexpr(int(Kind.TANH))
_STEPS_AHEAD = tl.constexpr(4)  # A step takes less time than a read from memory.


@triton.jit
def _vector(array: tl.tensor, offset: int, absent: float, units: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    j = tl.arange(0, width)
    return tl.full((width,), absent, tl.float32) if array is None else tl.load(array + offset + j, j < units, 0.0)


@triton.jit
def _rows(
    matrix: tl.tensor, first: int, count: tl.constexpr, rows: tl.constexpr, columns: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """Some rows of a matrix, with zeros outside it."""
    i, j = first + tl.arange(0, count)[:, None], tl.arange(0, width)[None, :]
    return tl.load(matrix + i * columns + j, (i < rows) & (j < columns), 0.0)


@triton.jit
def _product(
    vector: tl.tensor,
    resident: tl.tensor,
    matrix: tl.tensor,
    staged: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    """`vector[:rows] @ matrix`. The vector's first entries are also left at `staged`."""
    j = tl.arange(0, width)
    tl.store(staged + j, vector, j < rows)
    if width <= _RESIDENT:
        terms = tl.where(j < rows, vector, 0.0)[:, None] * resident
    else:
        tl.debug_barrier()
        count: tl.constexpr = _TILE // width
        terms = tl.zeros((count, width), tl.float32)
        for first in tl.static_range(0, rows, count):
            i = first + tl.arange(0, count)[:, None]
            terms += tl.load(staged + i, i < rows, 0.0) * _rows(matrix, first, count, rows, columns, width)
    return tl.sum(terms, 0)


@triton.jit
def _activate(
    z: tl.tensor, bias: tl.tensor, outside: tl.tensor, inside: tl.tensor, bend: tl.tensor, kind: tl.constexpr
) -> tl.tensor:
    if kind == _MODRELU:
        target = tl.where(tl.abs(z) < -bias, 0.0, z + tl.where(z > 0, bias, tl.where(z < 0, -bias, 0.0)))
    elif kind == _TANH:
        z += bias
        series = z * (1 + z * z * (-1 / 3 + z * z * (2 / 15 - z * z * 17 / 315)))
        target = tl.where(tl.abs(z) < 0.2, series, 1 - 2 / (tl.exp(2 * z) + 1))
    else:
        z += bias
        clipped = tl.minimum(tl.maximum(z, 0.0), bend)
        target = clipped * inside + (z - clipped) * outside
    return target


@triton.jit(do_not_specialize=["length"])
def forward(
    projected: tl.tensor,  # (batch, length, units): the input times the kernel.
    matrix: tl.tensor,
    initial: tl.tensor,
    mask: tl.tensor,
    dropout: tl.tensor,
    bias: tl.tensor,
    carry: tl.tensor,
    inflow: tl.tensor,
    slopes: tl.tensor,  # `Form.table`
    final: tl.tensor,
    states: tl.tensor,  # (batch, length, units). A masked step keeps the state.
    targets: tl.tensor,  # (batch, length, units): what the activation gave.
    operands: tl.tensor,  # (batch, length, sources): what the matrix multiplied.
    length: int,
    units: tl.constexpr,
    sources: tl.constexpr,
    width: tl.constexpr,  # The units, rounded up to a power of two.
    kind: tl.constexpr,
    keeps_states: tl.constexpr,
    keeps_all: tl.constexpr,  # Otherwise `targets` is not written, and `operands` has room for two steps.
) -> None:
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    state, kept = _vector(initial, row * units, 0.0, units, width), _vector(dropout, row * units, 1.0, units, width)
    biases = _vector(bias, 0, 0.0, units, width)
    carries, inflows = _vector(carry, 0, 0.0, units, width), _vector(inflow, 0, 1.0, units, width)
    outside, inside = _vector(slopes, 0, 0.0, units, width), _vector(slopes, units, 0.0, units, width)
    bend = _vector(slopes, 2 * units, 0.0, units, width)
    resident = _rows(matrix, 0, width if width <= _RESIDENT else 1, sources, units, width)
    for t in tl.range(length, num_stages=_STEPS_AHEAD if width <= _RESIDENT else 1):
        step = row * length + t
        previous = state * kept
        staged = operands + (step if keeps_all else row * 2 + t % 2) * sources
        z = tl.load(projected + step * units + j, j < units, 0.0)
        z += _product(previous, resident, matrix, staged, sources, units, width)
        target = _activate(z, biases, outside, inside, bend, kind)
        new = target if carry is None else previous * carries + target * inflows
        state = new if mask is None else tl.where(tl.load(mask + step), new, state)
        if keeps_states:
            tl.store(states + step * units + j, state, j < units)
        if keeps_all:
            tl.store(targets + step * units + j, target, j < units)
    tl.store(final + row * units + j, state, j < units)


@triton.jit(do_not_specialize=["length"])
def backward(
    states: tl.tensor,
    targets: tl.tensor,
    for_final: tl.tensor,
    for_states: tl.tensor,
    transposed: tl.tensor,  # (units, sources)
    initial: tl.tensor,
    mask: tl.tensor,
    dropout: tl.tensor,
    bias: tl.tensor,
    carry: tl.tensor,
    inflow: tl.tensor,
    slopes: tl.tensor,
    for_z: tl.tensor,  # (batch, length, units)
    for_initial: tl.tensor,
    for_units: tl.tensor,  # (batch, 3, units): each row's share of the gradients for the bias, carry and inflow.
    length: int,
    units: tl.constexpr,
    sources: tl.constexpr,
    width: tl.constexpr,
    kind: tl.constexpr,
) -> None:
    row, j = tl.program_id(0).to(tl.int64), tl.arange(0, width)
    first, kept = _vector(initial, row * units, 0.0, units, width), _vector(dropout, row * units, 1.0, units, width)
    biases = _vector(bias, 0, 0.0, units, width)
    carries, inflows = _vector(carry, 0, 0.0, units, width), _vector(inflow, 0, 1.0, units, width)
    outside, inside = _vector(slopes, 0, 0.0, units, width), _vector(slopes, units, 0.0, units, width)
    bend = _vector(slopes, 2 * units, 0.0, units, width)
    resident = _rows(transposed, 0, width if width <= _RESIDENT else 1, units, sources, width)
    for_state = _vector(for_final, row * units, 0.0, units, width)
    for_bias, for_carry = tl.zeros((width,), tl.float32), tl.zeros((width,), tl.float32)
    for_inflow = tl.zeros((width,), tl.float32)
    for back in tl.range(length, num_stages=_STEPS_AHEAD if width <= _RESIDENT else 1):
        t = length - 1 - back
        step = row * length + t
        if for_states is not None:
            for_state += tl.load(for_states + step * units + j, j < units, 0.0)
        live = True if mask is None else tl.load(mask + step)
        target = tl.where(live, tl.load(targets + step * units + j, j < units, 0.0), 0.0)
        g = tl.where(live, for_state, 0.0)
        if carry is not None:
            previous = tl.where(t > 0, tl.load(states + tl.maximum(step - 1, 0) * units + j, j < units, 0.0), first)
            for_carry += g * previous * kept
            for_inflow += g * target
        bypass, g = g * carries, g * inflows
        if kind == _MODRELU:
            g = tl.where((target == 0) & (biases < 0), 0.0, g)
            for_bias += tl.where(target > 0, g, tl.where(target < 0, -g, 0.0))
        else:
            g *= 1 - target * target if kind == _TANH else tl.where((target > 0) & (target < bend), inside, outside)
            for_bias += g
        through = _product(g, resident, transposed, for_z + step * units, units, sources, width)
        for_state = tl.where(live, (through + bypass) * kept, for_state)
    tl.store(for_initial + row * units + j, for_state, j < units)
    tl.store(for_units + 3 * row * units + j, for_bias, j < units)
    tl.store(for_units + (3 * row + 1) * units + j, for_carry, j < units)
    tl.store(for_units + (3 * row + 2) * units + j, for_inflow, j < units)
