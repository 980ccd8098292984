"""The gradient of the recurrence. It needs only the states that the forward kernel stored."""

from typing import Annotated, NamedTuple

import numpy as np

from keras_ocrnn.native.compiling import inline, routine
from keras_ocrnn.native.frames import Axes, unpack
from keras_ocrnn.native.matmul import multiply
from keras_ocrnn.native.operation import Operation
from keras_ocrnn.native.simd import LANES, Lanes, at, copy, flushed, load, prefetch, store, transpose
from keras_ocrnn.rnn.kernels import batch
from keras_ocrnn.rnn.kernels.batch import Problem, Schedule, time_of
from keras_ocrnn.rnn.kernels.units import CARRY, INFLOW, TWO_SLOPES, differentiate, target_between

# The rows of `_Space.for_units`.
_FOR_BIAS, _FOR_CARRY, _FOR_INFLOW = range(3)


class _Trace(NamedTuple):
    problem: Problem
    states: Annotated[np.ndarray, Axes("rows length units")]
    for_final: Annotated[np.ndarray, Axes("rows units")]
    for_states: Annotated[np.ndarray, Axes("rows length units", optional=True)]


class Gradients(NamedTuple):
    x: Annotated[np.ndarray, Axes("rows kept_length features", zeroed=False)]
    initial_state: Annotated[np.ndarray, Axes("rows units", zeroed=False)]
    kernel: Annotated[np.ndarray, Axes("features units")]
    matrix: Annotated[np.ndarray, Axes("sources units")]
    bias: Annotated[np.ndarray, Axes("units")]
    carry: Annotated[np.ndarray, Axes("units")]
    inflow: Annotated[np.ndarray, Axes("units")]


class _Space(NamedTuple):
    schedule: Schedule
    transposed: Annotated[np.ndarray, Axes("units padded_depth")]  # The matrix beside the kernel.
    # The operands of several steps' products, and the gradients for their results.
    operands: Annotated[np.ndarray, Axes("workers spaced_gathered padded_depth")]
    for_z: Annotated[np.ndarray, Axes("workers spaced_gathered padded_units")]
    for_operand: Annotated[np.ndarray, Axes("workers spaced_block padded_depth")]
    bypass: Annotated[np.ndarray, Axes("workers spaced_block padded_units")]  # For the state, through the smoothing.
    for_weights: Annotated[np.ndarray, Axes("workers depth padded_units")]
    for_units: Annotated[np.ndarray, Axes("workers spaced_block padded_units")]


class RecurrenceBackward(NamedTuple):
    given: _Trace
    results: Gradients
    scratch: _Space


@inline
def _add_to(array: np.ndarray, row: int, j: int, value: Lanes) -> None:
    store(at(array, row, j), LANES, load(at(array, row, j), LANES) + value)


@inline
def _for_previous(for_operand: np.ndarray, bypass: np.ndarray, r: int, j: int, sources: int, smoothed: bool) -> Lanes:
    """The gradient for the state that a step read: through the matrix, and past it through the smoothing."""
    if j >= sources:
        return load(at(bypass, r, j), LANES)
    g = load(at(for_operand, r, j), sources - j)
    return g + load(at(bypass, r, j), LANES) if smoothed else g


@routine
def _through_units(call: RecurrenceBackward, rows: np.ndarray, step: int, filled: int, part: int, usual: bool) -> None:
    """Takes one step of these rows back to z, and puts it in the gathered rows from `filled` on."""
    (p, states, for_final, for_states), _, space = call
    (_, length, features), (sources, n) = p.x.shape, p.matrix.shape
    per_unit, counts, times = space.schedule.per_unit, space.schedule.counts, space.schedule.times
    operands, for_z, for_operand = space.operands[part], space.for_z[part], space.for_operand[part]
    bypass, for_units = space.bypass[part], space.for_units[part]
    for r in range(len(rows)):
        b = rows[r]
        t, before, is_last = time_of(times, b, step), time_of(times, b, max(step - 1, 0)), step == counts[b] - 1
        # The masked steps that follow repeat this output, and send their gradient to it.
        end = t + 1 if p.zero_masked else length if is_last else time_of(times, b, step + 1)
        for j in range(0, n, LANES):
            smoothed = j + LANES > p.first_smoothed
            if step:
                previous = load(at(states, b, before, j), n - j)
            else:
                previous = load(at(p.initial, b, j), n - j if len(p.initial) else 0)
            prefetch(at(states, b, before - 2, j))
            g = _for_previous(for_operand, bypass, r, j, sources, smoothed)
            if not usual and len(p.dropout):
                previous = previous * load(at(p.dropout, b, j), n - j)
                g = g * load(at(p.dropout, b, j), n - j)
            if is_last:
                g = load(at(for_final, b, j), n - j)
            if len(for_states):
                for later in range(t, end):
                    g = g + load(at(for_states, b, later, j), n - j)
                prefetch(at(for_states, b, t - 2, j))
            g = flushed(g)
            target = h = load(at(states, b, t, j), n - j)
            if smoothed:
                store(at(bypass, r, j), LANES, g * load(at(per_unit, CARRY, j), LANES))
                target = target_between(previous, h, per_unit, j)
                _add_to(for_units, _FOR_CARRY, j, g * previous)
                _add_to(for_units, _FOR_INFLOW, j, g * target)
                g = g * load(at(per_unit, INFLOW, j), LANES)
            g, for_bias = differentiate(TWO_SLOPES if usual else p.kind, g, target, per_unit, j)
            store(at(for_z, filled + r, j), LANES, g)
            _add_to(for_units, _FOR_BIAS, j, for_bias)
            if j < sources:
                store(at(operands, filled + r, j), LANES, previous)
        for j in range(0, features, LANES):
            value = load(at(p.x, b, length - 1 - t if p.backwards else t, j), features - j)
            store(at(operands, filled + r, sources + j), LANES, value)


@routine
def _block(call: RecurrenceBackward, rows: np.ndarray, part: int, usual: bool) -> None:
    (p, _, for_final, _), found, space = call
    (_, length, features), (sources, n) = p.x.shape, p.matrix.shape
    counts, times = space.schedule.counts, space.schedule.times
    operands, for_z, for_operand = space.operands[part], space.for_z[part], space.for_operand[part]
    live = filled = 0
    for step in range(counts[rows[0]] - 1, -1, -1):
        while live < len(rows) and counts[rows[live]] > step:
            live += 1
        _through_units(call, rows[:live], step, filled, part, usual)
        multiply(for_z[filled:, :n], space.transposed, for_operand[:live, : sources + features * p.complete], 0)
        for r in range(live * p.complete):
            t = time_of(times, rows[r], step)
            for j in range(0, features, LANES):
                value = load(at(for_operand, r, sources + j), LANES)
                store(at(found.x, rows[r], length - 1 - t if p.backwards else t, j), features - j, value)
        filled += live
        if step == 0 or filled + len(rows) > len(for_z) - batch.GAP:
            multiply(operands[:filled].T, for_z, space.for_weights[part, :, :n], 1)
            filled = 0

    for r in range(live):
        for j in range(0, n, LANES):
            g = _for_previous(for_operand, space.bypass[part], r, j, sources, j + LANES > p.first_smoothed)
            if len(p.dropout):
                g = g * load(at(p.dropout, rows[r], j), n - j)
            store(at(found.initial_state, rows[r], j), n - j, g)
    for b in rows[live:]:
        copy(for_final[b], found.initial_state[b])


@routine
def _add(source: np.ndarray, target: np.ndarray) -> None:
    for j in range(len(target)):
        target[j] += source[j]


def _prepare(frame: int, step: int) -> int:
    """After the one step, it adds up the threads' sums."""
    (p, _, _, _), found, space = unpack(frame, RecurrenceBackward)
    sources = len(p.matrix)
    if step == 0:
        batch.fill_schedule(p, space.schedule)
        transpose(p.matrix, space.transposed[:, :sources])
        transpose(p.kernel, space.transposed[:, sources:])
        if p.mask.shape[1]:
            found.x[:] = 0
        return True
    for part in range(len(space.for_weights)):
        for i, row in enumerate(space.for_weights[part]):
            _add(row, found.matrix[i] if i < sources else found.kernel[i - sources])
        _add(space.for_units[part, _FOR_BIAS], found.bias)
        _add(space.for_units[part, _FOR_CARRY], found.carry)
        _add(space.for_units[part, _FOR_INFLOW], found.inflow)
    return False


def _work(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    call = unpack(frame, RecurrenceBackward)
    schedule = call.scratch.schedule
    for number in range(batch.block_count(schedule, part)):
        rows = batch.rows_of_block(schedule, number, part, part)
        if batch.is_usual(call.given.problem):
            _block(call, rows, part, True)
        else:
            _block(call, rows, part, False)
    return 0


BACKWARD = Operation(RecurrenceBackward, batch.SIZING, _prepare, _work)
