"""A whole stack over a whole batch, compiled by Numba.

In training each block needs the statistics of the block before it, so the blocks are stages of one job.
Stage s reads the input if s is 0, and else the states of block s - 1.
"""

from typing import NamedTuple

import numpy as np

from keras_ocrnn.native import stages
from keras_ocrnn.native.simd import job, routine
from keras_ocrnn.rnn.rotation import kernels, network, normalization, tables
from keras_ocrnn.rnn.rotation.kernels import CHUNK, Source, Sums, Turn, Upstream


class Problem(NamedTuple):
    """One call of the stack. `network` describes the arrays; an absent one has an axis of size 0 at the end."""

    x: np.ndarray
    mask: np.ndarray
    dropout_masks: np.ndarray
    kernel: np.ndarray
    shifts: np.ndarray
    origin: np.ndarray
    statistics: np.ndarray
    memory: float


class Space(NamedTuple):
    """What every pass works in. The width holds the features and the units, and is padded."""

    weights: np.ndarray  # (depth, width, units), or transposed in the backward pass
    factors: np.ndarray  # (depth, 4, width)
    scratch: np.ndarray  # (parts, 3, CHUNK, width)
    # The states of one chunk are in the middle, so that fetching ahead never touches those of another thread.
    chunk: np.ndarray  # (parts, 3, CHUNK, units), widened to whole vectors
    ones: np.ndarray  # (1, width)
    carried: np.ndarray  # (parts, depth, width)
    stage_sums: np.ndarray  # (depth + 1, parts, 2, width) in float64


class Saved(NamedTuple):
    """What the forward pass leaves for the backward one."""

    states: np.ndarray  # (depth, batch, length, units), widened to whole vectors
    readings: np.ndarray  # (depth + 1, 6, width), padded


class Output(NamedTuple):
    y: np.ndarray  # (batch, length, units), or (batch, 0, units) for a mean over time
    # ReLU is its slope times z, so the sums that the backward pass needs of each row give its mean too.
    row_sums: np.ndarray  # (batch, 2, units) in float64: `Sums.for_reading` for a gradient of ones
    statistics: np.ndarray  # A copy of the problem's, to update.


class Gradients(NamedTuple):
    """The first three are the results."""

    x: np.ndarray
    kernel: np.ndarray
    shifts: np.ndarray
    for_z: np.ndarray  # As one block's states.
    to_values: np.ndarray  # (3, width), padded
    for_weights: np.ndarray  # (depth, parts, width, units), padded
    for_factors: np.ndarray  # (depth, parts, 3, width) in float64
    pooled: bool  # Whether the output is a mean over time.


@routine
def _channels(p: Problem, stage: int) -> tuple[int, int]:
    n = p.kernel.shape[1]
    stop = p.x.shape[2] + stage * n
    return stop - n if stage else 0, stop


@routine
def _block(p: Problem, block: int) -> tables.Block:
    first, stop = _channels(p, block)
    return tables.Block(p.kernel[first:stop], p.shifts[block, network.PLANES].reshape(2, -1), p.origin[block], p.memory)


@routine
def _fill_blocks(p: Problem, space: Space, transposed: bool) -> None:
    for block in range(len(p.shifts)):
        tables.fill_block(_block(p, block), space.factors[block], space.weights[block], transposed)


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
    return Source(values, p.mask[b, start : start + CHUNK], dropout, readings[stage], width)


@routine
def _saved_source(p: Problem, saved: Saved, stage: int, b: int, start: int) -> Source:
    return _source(p, saved.readings, stage, saved.states[stage - 1, b, start : start + CHUNK], b, start)


@routine
def _turn(p: Problem, space: Space, block: int, part: int, fresh: bool) -> Turn:
    carried = space.carried[part, block, : p.kernel.shape[1]]
    if fresh:
        carried[:] = 0
    return Turn(space.weights[block], space.factors[block], carried[:0], carried)


@routine
def _put_out(source: Source, space: Space, out: Output, b: int, start: int, part: int) -> None:
    if out.y.shape[1]:
        kernels.read(source, out.y[b, start : start + CHUNK])
    else:
        kernels.read_backward(source, space.ones, space.scratch[part, 1], out.row_sums[b], space.scratch[part, 0])


@routine
def _predict_part(p: Problem, space: Space, readings: np.ndarray, out: Output, rows: range, thread: int) -> None:
    """Takes each chunk through all blocks, so that no states are stored."""
    length, depth, scratch = p.x.shape[1], len(p.shifts), space.scratch[thread]
    no_moments = space.stage_sums[0, 0, :0]
    for b in rows:
        for start in range(0, length, CHUNK):
            states = space.chunk[thread, 1, : length - start]
            for block in range(depth):
                turn = _turn(p, space, block, thread, start == 0)
                kernels.forward(_source(p, readings, block, states, b, start), turn, states, no_moments, scratch)
            _put_out(_source(p, readings, depth, states, b, start), space, out, b, start, thread)


@routine
def _forward_part(p: Problem, space: Space, saved: Saved, out: Output, stage: int, part: int, rows: range) -> None:
    for b in rows:
        for start in range(0, p.x.shape[1], CHUNK):
            source = _saved_source(p, saved, stage, b, start)
            if stage == len(p.shifts):
                kernels.fetch(source.values, CHUNK, len(source.values))
                _put_out(source, space, out, b, start, part)
            else:
                turn, states = _turn(p, space, stage, part, start == 0), saved.states[stage, b, start : start + CHUNK]
                kernels.forward(source, turn, states, space.stage_sums[stage + 1, part], space.scratch[part])


@job
def predict(progress: np.ndarray, thread: int, p: Problem, space: Space, readings: np.ndarray, out: Output) -> bool:
    """The output under the running statistics. The job's first stage only fills the tables."""
    while True:
        step, part = stages.take(progress, thread, 2)
        if part < 0:
            return step == 2
        if step:
            _predict_part(p, space, readings, out, stages.share(progress, part, len(p.x), False), thread)
        elif part == 0:
            _fill_blocks(p, space, False)
            for stage in range(len(readings)):
                _fill_reading(p, stage, tables.Seen(0, 0, space.stage_sums[0]), readings[stage], out.statistics)
        if stages.finish(progress, step):
            stages.open_next(progress, step)


@job
def forward(
    progress: np.ndarray, thread: int, p: Problem, space: Space, saved: Saved, out: Output, sequences: int, steps: int
) -> bool:
    """The output, for a batch that brings this many live sequences and steps to the statistics."""
    count = len(saved.readings) + 1
    while True:
        step, part = stages.take(progress, thread, count)
        if part < 0:
            return step == count
        rows = stages.share(progress, part, len(p.x), False)
        if step:
            _forward_part(p, space, saved, out, step - 1, part, rows)
        else:
            if part == 0:
                _fill_blocks(p, space, False)
            for b in rows:
                kernels.add_moments(p.x[b], p.mask[b], space.stage_sums[0, part])
        if stages.finish(progress, step):
            if step < count - 1:
                seen = tables.Seen(sequences, steps, space.stage_sums[step])
                _fill_reading(p, step, seen, saved.readings[step], out.statistics)
            stages.open_next(progress, step)


@routine
def _backward_part(
    p: Problem, space: Space, saved: Saved, upstream: np.ndarray, found: Gradients, stage: int, part: int, rows: range
) -> None:
    """Stage -1 finishes the gradient for the input."""
    length, depth = p.x.shape[1], len(p.shifts)
    scratch, for_reading = space.scratch[part], space.stage_sums[stage, part]
    for b in rows:
        for start in range((length - 1) // CHUNK * CHUNK, -1, -CHUNK):
            source, stop = _saved_source(p, saved, max(stage, 0), b, start), start + CHUNK
            gradient = for_z = found.for_z[b, start:stop]
            for_x = found.x[b, start:stop]
            if stage >= depth - 1:
                # Working this gradient out again for the last block takes less time than storing it.
                gradient = space.chunk[part, 1, : length - start]
                arriving = upstream[b, start:stop] if upstream.shape[1] > 1 else upstream[b]
                output, sums_once = _saved_source(p, saved, depth, b, start), for_reading[: 2 * (stage == depth)]
                kernels.read_backward(output, arriving, gradient, sums_once, scratch[0])
            if stage == depth:
                kernels.fetch(source.values, -CHUNK, len(source.values))
            elif stage < 0:
                kernels.input_backward(source, found.to_values, for_x)
            else:
                states = saved.states[stage, b]
                before = states[start - 1] if start else states[0, :0]
                arrived = Upstream(before, states[start:stop], gradient, found.to_values)
                sums = Sums(found.for_weights[stage, part], found.for_factors[stage, part], for_reading)
                turn = _turn(p, space, stage, part, stop >= length)
                kernels.backward(source, turn, arrived, for_z if stage else for_x, sums, scratch)


@job
def backward(
    progress: np.ndarray, thread: int, p: Problem, space: Space, saved: Saved, upstream: np.ndarray, found: Gradients
) -> bool:
    """The gradients. For a mean over time, `upstream` has one step: the gradient for each live one.

    The caller has then filled the last stage's sums, from `Output.row_sums`.
    """
    depth = len(p.shifts)
    while True:
        step, part = stages.take(progress, thread, depth + 2)
        if part < 0:
            return step == depth + 2
        stage = depth - step
        if step == 0 and part == 0:
            _fill_blocks(p, space, True)
        if stage < depth or not found.pooled:
            _backward_part(p, space, saved, upstream, found, stage, part, stages.share(progress, part, len(p.x), True))
        if stage < 0:
            for block in range(part, depth, len(space.scratch)):
                first, stop = _channels(p, block)
                for_planes = found.shifts[block, network.PLANES].reshape(2, -1)
                sums = found.for_weights[block], found.for_factors[block]
                tables.block_gradients(_block(p, block), *sums, found.kernel[first:stop], for_planes)
        if stages.finish(progress, step):
            if stage >= 0:
                tables.through_statistics(saved.readings[stage], space.stage_sums[stage], found.to_values)
            if stage > 0:
                tables.activation_gradients(stage - 1, saved.readings[stage], space.stage_sums[stage], found.shifts)
            stages.open_next(progress, step)
