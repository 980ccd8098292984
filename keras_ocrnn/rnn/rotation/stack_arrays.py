"""The arrays that the stack's kernels are given, return and work in."""

from typing import Annotated, NamedTuple

import numpy as np

from keras_ocrnn.native import operation
from keras_ocrnn.native.frames import Axes, unpack
from keras_ocrnn.native.simd import LANES, padded_width
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation.kernels import CHUNK, thread_count
from keras_ocrnn.rnn.sequences import Sequences, check_shapes


class Sizes(NamedTuple):
    workers: int
    rows: int
    length: int
    output_length: int  # 0 for a mean over time.
    features: int
    units: int
    planes: int
    depth: int
    stages: int  # The input and each block's states.
    handovers: int  # From one block to the next.
    kernel_rows: int
    channels: int
    room: int  # The units, widened to whole vectors.
    width: int  # The more of features and units.
    padded_units: int
    padded_width: int


class Problem(NamedTuple):
    """One call of the stack. `network` describes the arrays."""

    x: Annotated[np.ndarray, Axes("rows length features")]
    kernel: Annotated[np.ndarray, Axes("kernel_rows units")]
    shifts: Annotated[np.ndarray, Axes("depth 3 units")]
    origin: Annotated[np.ndarray, Axes("depth 2 planes")]
    statistics: Annotated[np.ndarray, Axes("3 channels")]
    mask: Annotated[np.ndarray, Axes("rows length", "bool", optional=True)]
    dropout_masks: Annotated[np.ndarray, Axes("handovers rows units", optional=True)]
    memory: float
    return_sequences: bool
    updating: bool
    threads: int


def _measure(frame: int, address: int) -> int:
    p = unpack(frame, Problem)
    (rows, length, _), (depth, _, units) = p.x.shape, p.shifts.shape
    features = len(p.kernel) - (depth - 1) * units
    width = max(features, units)
    sizes = Sizes(
        workers=thread_count(p.x, p.kernel, p.threads),
        rows=rows,
        length=max(length, 1),
        output_length=length * p.return_sequences,
        features=features,
        units=units,
        planes=units // 2,
        depth=depth,
        stages=depth + 1,
        handovers=depth - 1,
        kernel_rows=len(p.kernel),
        channels=len(p.kernel) + units,
        room=-(-units // LANES) * LANES,
        width=width,
        padded_units=padded_width(units),
        padded_width=padded_width(width),
    )
    return operation.report(address, sizes)


def _explain(given: list[Tensor]) -> None:
    p = Problem(*given[: len(Problem._fields)])
    depth, _, units = p.shifts.shape
    check_shapes(Sequences(p.x, mask=p.mask), len(p.kernel) - (depth - 1) * units, units)


SIZING = operation.Sizing(Sizes._fields, _measure, _explain)

Weights = Annotated[np.ndarray, Axes("depth width padded_units")]
Readings = Annotated[np.ndarray, Axes("stages 6 padded_width")]


class Space(NamedTuple):
    """What every pass works in."""

    factors: Annotated[np.ndarray, Axes("depth 4 padded_units")]
    scratch: Annotated[np.ndarray, Axes(f"workers 3 {CHUNK} padded_width")]
    # The states of one chunk are in the middle, so that fetching ahead never touches those of another thread.
    chunk: Annotated[np.ndarray, Axes(f"workers 3 {CHUNK} room", zeroed=False)]
    ones: Annotated[np.ndarray, Axes("1 units")]
    carried: Annotated[np.ndarray, Axes("workers depth padded_units")]
    stage_sums: Annotated[np.ndarray, Axes("stages workers 2 padded_width", "float64")]
    output_sums: Annotated[np.ndarray, Axes("workers 2 padded_units", "float64")]  # Of one row, as `Saved.row_sums`.
    live_steps: Annotated[np.ndarray, Axes("rows", "int64")]


class Output(NamedTuple):
    """Only one of the two is filled."""

    mean: Annotated[np.ndarray, Axes("rows units", optional=True, zeroed=False)]
    sequences: Annotated[np.ndarray, Axes("rows output_length units", optional=True, zeroed=False)]


class Saved(NamedTuple):
    """What the forward pass leaves for the backward one."""

    states: Annotated[np.ndarray, Axes("depth rows length room", zeroed=False)]
    readings: Readings
    # ReLU is its slope times z, so the sums that the backward pass needs of each row give its mean too.
    row_sums: Annotated[np.ndarray, Axes("rows 2 units", zeroed=False)]  # Those of `read_backward`, for ones.


class _PredictionSpace(NamedTuple):
    space: Space
    weights: Weights
    readings: Readings


class StackPrediction(NamedTuple):
    given: Problem
    results: Output
    scratch: _PredictionSpace


class ForwardResults(NamedTuple):
    output: Output
    statistics: Annotated[np.ndarray, Axes("3 channels")]
    saved: Saved


class _ForwardSpace(NamedTuple):
    space: Space
    weights: Weights


class StackForward(NamedTuple):
    given: Problem
    results: ForwardResults
    scratch: _ForwardSpace


class _Trace(NamedTuple):
    problem: Problem
    saved: Saved
    upstream: Output


class Gradients(NamedTuple):
    # At the end it is that for the first kernel's products. Until then it holds the one for each stage's z.
    inputs: Annotated[np.ndarray, Axes("rows length room", zeroed=False)]
    kernel: Annotated[np.ndarray, Axes("kernel_rows units", zeroed=False)]
    shifts: Annotated[np.ndarray, Axes("depth 3 units", zeroed=False)]


class _BackwardSpace(NamedTuple):
    space: Space
    transposed: Annotated[np.ndarray, Axes("depth units padded_width")]
    by_step: Annotated[np.ndarray, Axes("rows 1 units", zeroed=False)]  # The gradient for a mean, per live step.
    to_values: Annotated[np.ndarray, Axes("3 padded_width")]
    for_weights: Annotated[np.ndarray, Axes("depth workers width padded_units")]
    for_factors: Annotated[np.ndarray, Axes("depth workers 3 padded_width", "float64")]


class StackBackward(NamedTuple):
    given: _Trace
    results: Gradients
    scratch: _BackwardSpace


class _InputTrace(NamedTuple):
    problem: Problem
    readings: Readings
    for_inputs: Annotated[np.ndarray, Axes("rows length room")]


class _InputGradient(NamedTuple):
    x: Annotated[np.ndarray, Axes("rows length features", zeroed=False)]


class StackInputBackward(NamedTuple):
    given: _InputTrace
    results: _InputGradient
    scratch: _BackwardSpace
