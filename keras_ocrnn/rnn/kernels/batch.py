"""What the recurrence's kernels are given, and how they share it out.

Each thread takes some of the batch through the whole sequence, a block of rows at a time. Masked steps are not
computed at all: rows are sorted by their number of live steps, and leave the block as they finish.
"""

from typing import Annotated, NamedTuple

import numpy as np

from keras_ocrnn.native import operation, stages
from keras_ocrnn.native.compiling import inline, routine
from keras_ocrnn.native.frames import Axes, unpack
from keras_ocrnn.native.matmul import TILE_ROWS
from keras_ocrnn.native.simd import LANES, TINY, copy, padded_width
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.kernels.units import BIAS, CARRY, INFLOW, INVERSE_INFLOW, TWO_SLOPES
from keras_ocrnn.rnn.sequences import Sequences, check_shapes

_GATHERED_ROWS = 144  # For each update of the weights' gradient.
GAP = 16  # Unused rows between those of two threads. Without them, fetching ahead takes lines from the other thread.


class Sizes(NamedTuple):
    workers: int
    rows: int
    length: int
    kept_length: int  # 0 unless the problem is `complete`.
    masked_length: int  # 0 without a mask.
    possible_counts: int
    features: int
    units: int
    sources: int
    depth: int  # Of one step's product: the sources and the features.
    block: int
    spaced_block: int
    spaced_gathered: int
    padded_units: int
    padded_depth: int


class Problem(NamedTuple):
    """One call of the recurrence. `Sequences` and `StepWeights` describe most of the arrays."""

    x: Annotated[np.ndarray, Axes("rows length features")]
    initial: Annotated[np.ndarray, Axes("rows units", optional=True)]
    mask: Annotated[np.ndarray, Axes("rows length", "bool", optional=True)]
    dropout: Annotated[np.ndarray, Axes("rows units", optional=True)]
    kernel: Annotated[np.ndarray, Axes("features units")]
    matrix: Annotated[np.ndarray, Axes("sources units")]
    bias: Annotated[np.ndarray, Axes("units", optional=True)]
    carry: Annotated[np.ndarray, Axes("units", optional=True)]
    inflow: Annotated[np.ndarray, Axes("units", optional=True)]
    slopes: Annotated[np.ndarray, Axes("3 units")]  # The first rows of `Schedule.per_unit`.
    kind: int  # Of the activation.
    first_smoothed: int  # The units before this one have no carry, and an inflow of 1.
    backwards: bool
    zero_masked: bool  # Whether a masked step outputs zero, or the output before it.
    complete: bool  # Whether the forward kernel returns every state, and the backward one the gradient for x.
    threads: int


class Schedule(NamedTuple):
    """What both passes work out first."""

    per_unit: Annotated[np.ndarray, Axes("7 padded_units")]  # `units` names its rows.
    counts: Annotated[np.ndarray, Axes("rows", "int64")]  # Each row's live steps.
    # Each row's live steps and then its masked ones, counted in the order of processing.
    times: Annotated[np.ndarray, Axes("rows masked_length", "int32", zeroed=False)]
    order: Annotated[np.ndarray, Axes("rows", "int64")]  # The rows, longest first.
    places: Annotated[np.ndarray, Axes("possible_counts", "int64")]
    blocks: Annotated[np.ndarray, Axes("workers 8 block", "int64")]  # Only the first of the 8 is used.


def _measure(frame: int, address: int) -> int:
    p = unpack(frame, Problem)
    (rows, length, _), (features, units) = p.x.shape, p.kernel.shape
    sources, masked_length = min(len(p.matrix), units), length if p.mask.shape[1] else 0
    # Wide layers need more rows per block to pay for bringing W into the cache.
    block = TILE_ROWS * (2 if units <= 128 else 4 if units <= 256 else 8)
    flop = 2 * max(rows, TILE_ROWS) * length * max(units, 64) * (units + features)
    sizes = Sizes(
        workers=stages.thread_count(flop, min(rows, p.threads)),
        rows=rows,
        length=max(length, 1),
        kept_length=length * p.complete,
        masked_length=masked_length,
        possible_counts=masked_length + 2,
        features=features,
        units=units,
        sources=sources,
        depth=sources + features,
        block=block,
        spaced_block=min(block, rows) + GAP,
        spaced_gathered=min(_GATHERED_ROWS, rows * length) + GAP,
        padded_units=padded_width(units),
        padded_depth=padded_width(sources + features + LANES),
    )
    return operation.report(address, sizes)


def _explain(given: list[Tensor]) -> None:
    p = Problem(*given[: len(Problem._fields)])
    check_shapes(Sequences(p.x, p.initial, p.mask), *p.kernel.shape)


SIZING = operation.Sizing(Sizes._fields, _measure, _explain)


@routine
def _sort_by_live_steps(p: Problem, schedule: Schedule) -> None:
    """A counting sort."""
    length, counts, places = p.x.shape[1], schedule.counts, schedule.places
    for b in range(len(p.x)):
        counts[b] = p.mask[b].sum()
        live, masked = 0, counts[b]
        for t in range(length):
            is_live = p.mask[b, length - 1 - t if p.backwards else t]
            schedule.times[b, live if is_live else masked] = t
            live, masked = live + is_live, masked + (not is_live)
        places[length - counts[b] + 1] += 1
    for missing in range(length):
        places[missing + 1] += places[missing]
    for b in range(len(p.x)):
        schedule.order[places[length - counts[b]]] = b
        places[length - counts[b]] += 1


@routine
def fill_schedule(p: Problem, schedule: Schedule) -> None:
    table = schedule.per_unit
    for row in range(len(p.slopes)):
        copy(p.slopes[row], table[row])
    copy(p.bias, table[BIAS])
    copy(p.carry, table[CARRY])
    for j in range(len(p.inflow)):
        table[INFLOW, j], table[INVERSE_INFLOW, j] = p.inflow[j], 1 / max(p.inflow[j], TINY)
    if p.mask.shape[1]:
        _sort_by_live_steps(p, schedule)
    else:
        for b in range(len(p.x)):
            schedule.counts[b], schedule.order[b] = p.x.shape[1], b


@routine
def is_usual(p: Problem) -> bool:
    """Whether it has the default activation's kind and no dropout.

    The inner loops take this as a constant, so that Numba compiles a version for it without their branches.
    """
    return p.kind == TWO_SLOPES and not len(p.dropout)


@routine
def block_count(schedule: Schedule, worker: int) -> int:
    workers, _, block = schedule.blocks.shape
    return -(-len(schedule.order[worker::workers]) // block)


@inline
def rows_of_block(schedule: Schedule, number: int, worker: int, thread: int) -> np.ndarray:
    """The rows of one of a worker's blocks, longest first. Under a mask the workers take turns, to get equal work."""
    workers = len(schedule.blocks)
    mine = schedule.order[worker::workers]
    if not schedule.times.shape[1]:
        first = len(schedule.order) // workers * worker + min(worker, len(schedule.order) % workers)
        mine = schedule.order[first : first + len(mine) : 1]
    chosen = stages.share(number, block_count(schedule, worker), len(mine), False)
    rows = schedule.blocks[thread, 0, : len(chosen)]
    copy(mine[chosen.start : chosen.stop], rows)
    return rows


@inline
def time_of(times: np.ndarray, b: int, step: int) -> int:
    """When a row's live step with this number comes, in the order of processing."""
    return times[np.uintp(b), np.uintp(step)] if times.shape[1] else step
