"""A whole stack over a whole batch, compiled by Numba.

In training each block needs the statistics of the block before it, so the blocks are steps of one job.
Stage s reads the input if s is 0, and else the states of block s - 1.
"""

import numpy as np

from keras_ocrnn.native.compiling import routine
from keras_ocrnn.native.frames import unpack
from keras_ocrnn.native.operation import Operation
from keras_ocrnn.native.simd import copy
from keras_ocrnn.native.stages import share
from keras_ocrnn.rnn.rotation import kernels, network, normalization, tables
from keras_ocrnn.rnn.rotation.kernels import CHUNK, OFFSET, SCALE, Source, Sums, Turn, Upstream
from keras_ocrnn.rnn.rotation.stack_arrays import (
    SIZING,
    Output,
    Problem,
    Saved,
    Space,
    StackBackward,
    StackForward,
    StackInputBackward,
    StackPrediction,
)


@routine
def _channels(p: Problem, stage: int) -> tuple[int, int]:
    n = p.kernel.shape[1]
    stop = p.x.shape[2] + stage * n
    return stop - n if stage else 0, stop


@routine
def _rows(p: Problem, stage: int, part: int, parts: int) -> range:
    """Each stage begins where the one before ended, whose last rows are still in the cache."""
    return share(part, parts, len(p.x), stage % 2 == 1)


@routine
def _block(p: Problem, block: int) -> tables.Block:
    first, stop = _channels(p, block)
    return tables.Block(p.kernel[first:stop], p.shifts[block, network.PLANES].reshape(2, -1), p.origin[block], p.memory)


@routine
def _fill_space(p: Problem, space: Space, weights: np.ndarray, transposed: bool) -> None:
    for block in range(len(p.shifts)):
        tables.fill_block(_block(p, block), space.factors[block], weights[block], transposed)
    space.ones[:] = 1
    for b in range(len(p.x)):
        space.live_steps[b] = p.mask[b].sum() if p.mask.shape[1] else p.x.shape[1]


@routine
def _fill_reading(p: Problem, stage: int, seen: tables.Seen, reading: np.ndarray, updated: np.ndarray) -> None:
    first, stop = _channels(p, stage)
    rule = normalization.STATES if stage else normalization.INPUT
    tables.normalize(rule, p.statistics[:, first:stop], seen, reading, updated[:, first:stop])
    if stage:
        tables.add_activation(p.shifts, stage - 1, reading)


@routine
def _source(p: Problem, readings: np.ndarray, stage: int, states: np.ndarray, b: int, start: int) -> Source:
    """A chunk of row b, given that chunk's states in the block before the stage."""
    dropout = p.dropout_masks[stage - 1, b] if 0 < stage < len(p.shifts) else p.kernel[0, :0]
    values, width = (states, p.kernel.shape[1]) if stage else (p.x[b, start : start + CHUNK], p.x.shape[2])
    return Source(values, kernels.live_from(p.mask[b], start), dropout, readings[stage], width)


@routine
def _saved_source(p: Problem, saved: Saved, stage: int, b: int, start: int) -> Source:
    return _source(p, saved.readings, stage, saved.states[stage - 1, b, start : start + CHUNK], b, start)


@routine
def _turn(p: Problem, space: Space, weights: np.ndarray, block: int, worker: int, fresh: bool) -> Turn:
    carried = space.carried[worker, block, : p.kernel.shape[1]]
    if fresh:
        carried[:] = 0
    return Turn(weights[block], space.factors[block], carried[:0], carried)


@routine
def _put_out(p: Problem, source: Source, space: Space, out: Output, b: int, start: int, worker: int) -> None:
    """Writes a chunk of the output, or adds it to the row's sums. After the last chunk those give the mean."""
    if p.return_sequences:
        kernels.read(source, out.sequences[b, start : start + CHUNK])
        return
    sums, scratch = space.output_sums[worker], space.scratch[worker]
    if start == 0:
        sums[:] = 0
    kernels.read_backward(source, space.ones, scratch[1], sums, scratch[0])
    if start + CHUNK >= p.x.shape[1]:
        for j in range(source.width):
            total = sums[0, j] * source.reading[OFFSET, j] + sums[1, j] * source.reading[SCALE, j]
            out.mean[b, j] = total / max(space.live_steps[b], 1)


def _prepare_prediction(frame: int, step: int) -> int:
    p, _, (space, weights, readings) = unpack(frame, StackPrediction)
    if step == 0:
        _fill_space(p, space, weights, np.bool_(False))
        for stage in range(len(readings)):
            _fill_reading(p, stage, tables.Seen(0, 0, space.stage_sums[0]), readings[stage], p.statistics)
    return step == 0


def _predict(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    """Takes each chunk through all blocks, so that no states are stored."""
    p, out, (space, weights, readings) = unpack(frame, StackPrediction)
    length, depth, scratch = p.x.shape[1], len(p.shifts), space.scratch[thread]
    no_moments = space.stage_sums[0, 0, :0]
    for b in share(part, parts, len(p.x), False):
        for start in range(0, length, CHUNK):
            states = space.chunk[thread, 1, : length - start]
            for block in range(depth):
                turn = _turn(p, space, weights, block, thread, start == 0)
                kernels.forward(_source(p, readings, block, states, b, start), turn, states, no_moments, scratch)
            _put_out(p, _source(p, readings, depth, states, b, start), space, out, b, start, thread)
    return 0


def _prepare_forward(frame: int, step: int) -> int:
    """Step 0 takes the input's moments, and step s + 1 is stage s."""
    p, (_, statistics, saved), (space, weights) = unpack(frame, StackForward)
    if step > len(saved.readings):
        return False
    if step == 0:
        _fill_space(p, space, weights, np.bool_(False))
        for row in range(len(statistics)):
            copy(p.statistics[row], statistics[row])
    else:
        sequences = steps = 0
        for live_steps in space.live_steps[: len(p.x) * p.updating]:
            sequences, steps = sequences + (live_steps > 0), steps + live_steps
        seen = tables.Seen(sequences, steps, space.stage_sums[step - 1])
        _fill_reading(p, step - 1, seen, saved.readings[step - 1], statistics)
    return True


def _forward(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    p, (out, _, saved), (space, weights) = unpack(frame, StackForward)
    stage, depth = step - 1, len(p.shifts)
    for b in _rows(p, stage, part, parts):
        if stage < 0:
            kernels.add_moments(p.x[b], p.mask[b], space.stage_sums[0, part])
            continue
        for start in range(0, p.x.shape[1], CHUNK):
            source = _saved_source(p, saved, stage, b, start)
            if stage == depth:
                kernels.fetch(source.values, CHUNK, len(source.values))
                _put_out(p, source, space, out, b, start, part)
            else:
                turn = _turn(p, space, weights, stage, part, start == 0)
                states = saved.states[stage, b, start : start + CHUNK]
                kernels.forward(source, turn, states, space.stage_sums[stage + 1, part], space.scratch[part])
        if stage == depth:
            for row in range(2):
                copy(space.output_sums[part, row, : p.kernel.shape[1]], saved.row_sums[b, row])
    return 0


def _prepare_backward(frame: int, step: int) -> int:
    """The steps go down from the last stage. Stage -1 finishes the gradients for the blocks' weights."""
    (p, saved, _), found, work = unpack(frame, StackBackward)
    finished = len(p.shifts) - step + 1
    if step == 0:
        _fill_space(p, work.space, work.transposed, np.bool_(True))
    elif finished > 0:
        reading, sums = saved.readings[finished], work.space.stage_sums[finished]
        tables.through_statistics(reading, sums, work.to_values)
        tables.activation_gradients(finished - 1, reading, sums, found.shifts)
    return finished >= 0


@routine
def _spread_over_steps(call: StackBackward, b: int, part: int) -> None:
    """The last stage for a mean over time, which needs no look at the states."""
    (_, saved, upstream), _, work = call
    sums, share_of_step = work.space.stage_sums[-1, part], 1 / max(work.space.live_steps[b], 1)
    for j in range(upstream.mean.shape[1]):
        work.by_step[b, 0, j] = upstream.mean[b, j] * share_of_step
        sums[0, j] += saved.row_sums[b, 0, j] * work.by_step[b, 0, j]
        sums[1, j] += saved.row_sums[b, 1, j] * work.by_step[b, 0, j]


@routine
def _backward_row(call: StackBackward, stage: int, b: int, part: int) -> None:
    (p, saved, upstream), found, work = call
    length, depth, space = p.x.shape[1], len(p.shifts), work.space
    scratch, for_reading = space.scratch[part], space.stage_sums[stage, part]
    for start in range((length - 1) // CHUNK * CHUNK, -1, -CHUNK):
        source, stop = _saved_source(p, saved, stage, b, start), start + CHUNK
        gradient = for_z = found.inputs[b, start:stop]
        if stage >= depth - 1:
            # Working this gradient out again for the last block takes less time than storing it.
            gradient = space.chunk[part, 1, : length - start]
            arriving = upstream.sequences[b, start:stop] if p.return_sequences else work.by_step[b]
            output, sums_once = _saved_source(p, saved, depth, b, start), for_reading[: 2 * (stage == depth)]
            kernels.read_backward(output, arriving, gradient, sums_once, scratch[0])
        if stage == depth:
            kernels.fetch(source.values, -CHUNK, len(source.values))
        else:
            states = saved.states[stage, b]
            before = states[start - 1] if start else states[0, :0]
            arrived = Upstream(before, states[start:stop], gradient, work.to_values)
            sums = Sums(work.for_weights[stage, part], work.for_factors[stage, part])
            turn = _turn(p, space, work.transposed, stage, part, stop >= length)
            kernels.turn_backward(source, turn, arrived, scratch[1] if stage else for_z, sums, scratch)
            if stage:
                kernels.source_backward(source, turn, scratch[1], for_z, for_reading, scratch)


def _backward(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    call = unpack(frame, StackBackward)
    (p, _, _), found, work = call
    stage = len(p.shifts) - step
    if stage >= 0:
        for b in _rows(p, stage - 1, part, parts):
            if step == 0 and not p.return_sequences:
                _spread_over_steps(call, b, part)
            else:
                _backward_row(call, stage, b, part)
    else:
        for block in range(part, len(p.shifts), parts):
            first, stop = _channels(p, block)
            for_planes = found.shifts[block, network.PLANES].reshape(2, -1)
            sums = work.for_weights[block], work.for_factors[block]
            tables.block_gradients(_block(p, block), *sums, found.kernel[first:stop], for_planes)
    return 0


def _prepare_input_backward(frame: int, step: int) -> int:
    (p, readings, _), _, work = unpack(frame, StackInputBackward)
    if step == 0:
        _fill_space(p, work.space, work.transposed, np.bool_(True))
    elif step == 1:
        tables.through_statistics(readings[0], work.space.stage_sums[0], work.to_values)
    return step < 2


def _input_backward(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    """Goes back through the first kernel, and then through the input's statistics."""
    (p, readings, for_inputs), found, work = unpack(frame, StackInputBackward)
    space, turn = work.space, _turn(p, work.space, work.transposed, 0, part, False)
    for b in _rows(p, step, part, parts):
        for start in range((p.x.shape[1] - 1) // CHUNK * CHUNK, -1, -CHUNK):
            arrived, for_x = for_inputs[b, start : start + CHUNK], found.x[b, start : start + CHUNK]
            source = _source(p, readings, 0, arrived, b, start)
            if step == 0:
                kernels.source_backward(source, turn, arrived, for_x, space.stage_sums[0, part], space.scratch[part])
            else:
                kernels.input_backward(source, work.to_values, for_x)
    return 0


PREDICT = Operation(StackPrediction, SIZING, _prepare_prediction, _predict, parts_per_worker=8)
FORWARD = Operation(StackForward, SIZING, _prepare_forward, _forward)
BACKWARD = Operation(StackBackward, SIZING, _prepare_backward, _backward)
# Few models need the gradient for their input. As an operation by itself, it is dropped from their graphs.
INPUT_BACKWARD = Operation(StackInputBackward, SIZING, _prepare_input_backward, _input_backward)
