"""`OrthogonalCell.step` over whole sequences.

A step is one product `[h, x] @ [matrix; kernel]`, with the activation and the smoothing fused behind it.
"""

from typing import Annotated, NamedTuple

import numpy as np

from keras_ocrnn.native.compiling import routine
from keras_ocrnn.native.frames import Axes, unpack
from keras_ocrnn.native.matmul import multiply
from keras_ocrnn.native.operation import Operation
from keras_ocrnn.native.simd import LANES, at, copy, flushed, load, prefetch, store
from keras_ocrnn.native.stages import share
from keras_ocrnn.rnn.kernels import batch
from keras_ocrnn.rnn.kernels.batch import Problem, Schedule, time_of
from keras_ocrnn.rnn.kernels.units import CARRY, INFLOW, TWO_SLOPES, activate


class _Outputs(NamedTuple):
    final: Annotated[np.ndarray, Axes("rows units", zeroed=False)]
    states: Annotated[np.ndarray, Axes("rows kept_length units", zeroed=False)]


class _Space(NamedTuple):
    schedule: Schedule
    weights: Annotated[np.ndarray, Axes("depth padded_units", zeroed=False)]  # The matrix above the kernel.
    operand: Annotated[np.ndarray, Axes("workers spaced_block padded_depth")]  # Each row's sources and then its input.
    previous: Annotated[np.ndarray, Axes("workers spaced_block padded_units")]  # Each row's state.
    z: Annotated[np.ndarray, Axes("workers spaced_block padded_units")]


class RecurrenceForward(NamedTuple):
    given: Problem
    results: _Outputs
    scratch: _Space


@routine
def _begin(call: RecurrenceForward, rows: np.ndarray, thread: int) -> None:
    p, (final, _), space = call
    sources, n = p.matrix.shape
    for r, b in enumerate(rows):
        for j in range(0, n, LANES):
            h = load(at(p.initial, b, j), n - j if len(p.initial) else 0)
            store(at(final, b, j), n - j, h)
            if len(p.dropout):
                h = h * load(at(p.dropout, b, j), n - j)
            if j < sources:
                store(at(space.operand, thread, r, j), LANES, h)
            store(at(space.previous, thread, r, j), LANES, h)


@routine
def _live_steps(call: RecurrenceForward, rows: np.ndarray, thread: int, usual: bool) -> None:
    p, (final, states), space = call
    (_, length, features), (sources, n) = p.x.shape, p.matrix.shape
    per_unit, counts, times = space.schedule.per_unit, space.schedule.counts, space.schedule.times
    operand, previous, z, live = space.operand[thread], space.previous[thread], space.z[thread], len(rows)
    kind, has_dropout = TWO_SLOPES if usual else p.kind, not usual and len(p.dropout) > 0
    first_smoothed = min(p.first_smoothed // LANES * LANES, n)
    for step in range(counts[rows[0]]):
        while counts[rows[live - 1]] <= step:
            live -= 1
        for r, b in enumerate(rows[:live]):
            t = time_of(times, b, step)
            for j in range(0, features, LANES):
                value = load(at(p.x, b, length - 1 - t if p.backwards else t, j), features - j)
                store(at(operand, r, sources + j), LANES, value)
        multiply(operand[:, : sources + features], space.weights, z[:live, :n], 0)
        for r, b in enumerate(rows[:live]):
            for j in range(0, first_smoothed, LANES):
                store(at(previous, r, j), LANES, flushed(activate(kind, load(at(z, r, j), LANES), per_unit, j)))
            for j in range(first_smoothed, n, LANES):
                kept = load(at(previous, r, j), LANES) * load(at(per_unit, CARRY, j), LANES)
                h = kept + activate(kind, load(at(z, r, j), LANES), per_unit, j) * load(at(per_unit, INFLOW, j), LANES)
                store(at(previous, r, j), LANES, flushed(h))
            if p.complete:
                t = time_of(times, b, step)
                for j in range(0, n, LANES):
                    store(at(states, b, t, j), n - j, load(at(previous, r, j), LANES))
                    prefetch(at(states, b, t + 2, j))
            if step == counts[np.uintp(b)] - 1:
                copy(previous[r, :n], final[b])
            for j in range(0, n if has_dropout else 0, LANES):
                store(at(previous, r, j), LANES, load(at(previous, r, j), LANES) * load(at(p.dropout, b, j), n - j))
            for j in range(0, sources, LANES):
                store(at(operand, r, j), LANES, load(at(previous, r, j), LANES))


@routine
def _masked_steps(call: RecurrenceForward, rows: np.ndarray) -> None:
    p, (_, states), space = call
    for b in rows:
        for t in space.schedule.times[b, space.schedule.counts[b] :]:
            if p.zero_masked or t == 0:
                states[b, t] = 0
            else:
                copy(states[b, t - 1], states[b, t])


def _prepare(frame: int, step: int) -> int:
    p, _, space = unpack(frame, RecurrenceForward)
    if step == 0:
        batch.fill_schedule(p, space.schedule)
        sources, n = p.matrix.shape
        for i in range(len(space.weights)):
            copy(p.matrix[i] if i < sources else p.kernel[i - sources], space.weights[i])
            space.weights[i, n:] = 0
    return step == 0


def _work(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    """A worker's blocks are cut into several parts, so that a thread that is ahead can take some of another's."""
    call = unpack(frame, RecurrenceForward)
    schedule = call.scratch.schedule
    workers = len(schedule.blocks)
    worker = part % workers
    for number in share(part // workers, parts // workers, batch.block_count(schedule, worker), False):
        rows = batch.rows_of_block(schedule, number, worker, thread)
        _begin(call, rows, thread)
        if batch.is_usual(call.given):
            _live_steps(call, rows, thread, True)
        else:
            _live_steps(call, rows, thread, False)
        if call.given.complete:
            _masked_steps(call, rows)
    return 0


FORWARD = Operation(RecurrenceForward, batch.SIZING, _prepare, _work, parts_per_worker=8)
