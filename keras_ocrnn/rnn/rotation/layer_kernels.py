"""A lone layer of rotations over a whole batch, compiled by Numba: a block that reads its input as it is."""

from typing import Annotated, NamedTuple

import numpy as np

from keras_ocrnn.native import operation
from keras_ocrnn.native.compiling import routine
from keras_ocrnn.native.frames import Axes, unpack
from keras_ocrnn.native.simd import copy, padded_width
from keras_ocrnn.native.stages import share
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import kernels, tables
from keras_ocrnn.rnn.rotation.kernels import BIAS, CHUNK, Source, Sums, Turn, Upstream
from keras_ocrnn.rnn.sequences import Sequences, check_shapes


class _Sizes(NamedTuple):
    workers: int
    rows: int
    length: int
    kept_length: int
    features: int
    inputs: int  # The features, and a 1 for the bias.
    units: int
    planes: int
    padded_units: int
    padded_inputs: int
    padded_width: int


class _Problem(NamedTuple):
    x: Annotated[np.ndarray, Axes("rows length features")]
    initial: Annotated[np.ndarray, Axes("rows units", optional=True)]
    kernel: Annotated[np.ndarray, Axes("features units")]
    bias: Annotated[np.ndarray, Axes("units", optional=True)]
    shifts: Annotated[np.ndarray, Axes("2 planes")]
    origin: Annotated[np.ndarray, Axes("2 planes")]
    mask: Annotated[np.ndarray, Axes("rows length", "bool", optional=True)]
    state_dropout: Annotated[np.ndarray, Axes("rows units", optional=True)]
    memory: float
    threads: int
    keep_states: bool


def _measure(frame: int, address: int) -> int:
    p = unpack(frame, _Problem)
    (rows, length, _), (features, units) = p.x.shape, p.kernel.shape
    sizes = _Sizes(
        workers=kernels.thread_count(p.x, p.kernel, p.threads),
        rows=rows,
        length=max(length, 1),
        kept_length=length * p.keep_states,
        features=features,
        inputs=features + 1,
        units=units,
        planes=units // 2,
        padded_units=padded_width(units),
        padded_inputs=padded_width(features + 1),
        padded_width=padded_width(max(features, units)),
    )
    return operation.report(address, sizes)


def _explain(given: list[Tensor]) -> None:
    p = _Problem(*given[: len(_Problem._fields)])
    check_shapes(Sequences(p.x, p.initial, p.mask), *p.kernel.shape)


class _Space(NamedTuple):
    kernel: Annotated[np.ndarray, Axes("inputs units")]  # With the bias as its last row.
    factors: Annotated[np.ndarray, Axes("4 padded_units")]
    reading: Annotated[np.ndarray, Axes("6 padded_inputs")]
    scratch: Annotated[np.ndarray, Axes(f"workers 3 {CHUNK} padded_width")]


class _Output(NamedTuple):
    final: Annotated[np.ndarray, Axes("rows units")]
    states: Annotated[np.ndarray, Axes("rows kept_length units", zeroed=False)]


class _ForwardSpace(NamedTuple):
    space: _Space
    weights: Annotated[np.ndarray, Axes("inputs padded_units")]


class RotationForward(NamedTuple):
    given: _Problem
    results: _Output
    scratch: _ForwardSpace


class _Trace(NamedTuple):
    problem: _Problem
    states: Annotated[np.ndarray, Axes("rows length units")]
    for_final: Annotated[np.ndarray, Axes("rows units")]
    for_states: Annotated[np.ndarray, Axes("rows length units", optional=True)]


class Gradients(NamedTuple):
    x: Annotated[np.ndarray, Axes("rows length features", zeroed=False)]
    initial_state: Annotated[np.ndarray, Axes("rows units", zeroed=False)]
    kernel: Annotated[np.ndarray, Axes("features units", zeroed=False)]
    bias: Annotated[np.ndarray, Axes("units", zeroed=False)]
    shifts: Annotated[np.ndarray, Axes("2 planes", zeroed=False)]


class _BackwardSpace(NamedTuple):
    space: _Space
    transposed: Annotated[np.ndarray, Axes("units padded_inputs")]
    to_values: Annotated[np.ndarray, Axes("3 padded_units")]
    for_weights: Annotated[np.ndarray, Axes("workers inputs padded_units")]
    for_factors: Annotated[np.ndarray, Axes("workers 3 padded_units", "float64")]
    for_kernel: Annotated[np.ndarray, Axes("inputs units", zeroed=False)]


class RotationBackward(NamedTuple):
    given: _Trace
    results: Gradients
    scratch: _BackwardSpace


@routine
def _block(p: _Problem, space: _Space) -> tables.Block:
    return tables.Block(space.kernel, p.shifts, p.origin, p.memory)


@routine
def _fill_space(p: _Problem, space: _Space, weights: np.ndarray, transposed: bool) -> None:
    for i in range(len(p.kernel)):
        copy(p.kernel[i], space.kernel[i])
    copy(p.bias, space.kernel[-1])
    tables.fill_block(_block(p, space), space.factors, weights, transposed)
    for j in range(len(p.bias)):
        space.factors[BIAS, j] = p.bias[j] * space.factors[kernels.GAIN, j]
    space.reading[kernels.SCALE] = space.reading[kernels.SLOPE] = 1


@routine
def _source(p: _Problem, space: _Space, b: int, start: int) -> Source:
    live, no_dropout = kernels.live_from(p.mask[b], start), p.bias[:0]
    return Source(p.x[b, start : start + CHUNK], live, no_dropout, space.reading, p.x.shape[2])


def _prepare_forward(frame: int, step: int) -> int:
    p, _, (space, weights) = unpack(frame, RotationForward)
    if step == 0:
        _fill_space(p, space, weights, np.bool_(False))
    return step == 0


def _forward(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    p, (final, states), (space, weights) = unpack(frame, RotationForward)
    no_moments = space.factors[:0]
    for b in share(part, parts, len(p.x), False):
        copy(p.initial[b], final[b])
        turn = Turn(weights, space.factors, p.state_dropout[b], final[b])
        for start in range(0, p.x.shape[1], CHUNK):
            source, chunk = _source(p, space, b, start), states[b, start : start + CHUNK]
            kernels.forward(source, turn, chunk, no_moments, space.scratch[part])
    return 0


def _prepare_backward(frame: int, step: int) -> int:
    """After the one step, it finishes the gradients."""
    (p, _, _, _), found, work = unpack(frame, RotationBackward)
    if step == 0:
        _fill_space(p, work.space, work.transposed, np.bool_(True))
        work.to_values[kernels.FROM_GRADIENT] = 1
        return True
    for part in range(len(work.for_weights)):
        copy(work.for_factors[part, BIAS], work.for_weights[part, -1])
    tables.block_gradients(_block(p, work.space), work.for_weights, work.for_factors, work.for_kernel, found.shifts)
    for i in range(len(p.kernel)):
        copy(work.for_kernel[i], found.kernel[i])
    copy(work.for_kernel[-1], found.bias)
    return False


def _backward(frame: int, step: int, part: int, parts: int, thread: int) -> int:
    (p, states, for_final, for_states), found, work = unpack(frame, RotationBackward)
    sums, scratch = Sums(work.for_weights[part], work.for_factors[part]), work.space.scratch[part]
    for b in share(part, parts, len(p.x), True):
        copy(for_final[b], found.initial_state[b])
        turn = Turn(work.transposed, work.space.factors, p.state_dropout[b], found.initial_state[b])
        for start in range((p.x.shape[1] - 1) // CHUNK * CHUNK, -1, -CHUNK):
            source, stop = _source(p, work.space, b, start), start + CHUNK
            before = states[b, start - 1] if start else p.initial[b]
            upstream = Upstream(before, states[b, start:stop], for_states[b, start:stop], work.to_values)
            kernels.turn_backward(source, turn, upstream, scratch[1], sums, scratch)
            kernels.source_backward(source, turn, scratch[1], found.x[b, start:stop], sums.for_factors[:0], scratch)
    return 0


_SIZING = operation.Sizing(_Sizes._fields, _measure, _explain)
FORWARD = operation.Operation(RotationForward, _SIZING, _prepare_forward, _forward)
BACKWARD = operation.Operation(RotationBackward, _SIZING, _prepare_backward, _backward)
