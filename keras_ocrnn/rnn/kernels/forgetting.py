"""`Forgetting.apply` and its gradient. As a backend's operations they take a tenth of a small model's step."""

import math
from typing import Annotated, NamedTuple

import numpy as np

from keras_ocrnn.native import operation
from keras_ocrnn.native.compiling import routine
from keras_ocrnn.native.frames import Axes, unpack
from keras_ocrnn.native.simd import LANES, at, load, total
from keras_ocrnn.rnn.forgetting import FIRST_LOGIT, GAIN, LARGEST_GAIN, SPEED, STATE_GAIN, TIME

# The rows of `_Space.per_unit`.
_RETENTION, _GAIN, _INPUT_GAIN, _FOR_GAIN = range(4)


class _Sizes(NamedTuple):
    workers: int
    features: int
    units: int
    sources: int


class _Problem(NamedTuple):
    kernel: Annotated[np.ndarray, Axes("features units")]
    matrix: Annotated[np.ndarray, Axes("sources units")]  # The first rows of W.
    bias: Annotated[np.ndarray, Axes("units", optional=True)]
    shifts: Annotated[np.ndarray, Axes("2 units")]
    constants: Annotated[np.ndarray, Axes("6 units")]  # `Forgetting.constants`
    memory: float


class _Prepared(NamedTuple):
    kernel: Annotated[np.ndarray, Axes("features units", zeroed=False)]
    matrix: Annotated[np.ndarray, Axes("sources units", zeroed=False)]
    carry: Annotated[np.ndarray, Axes("units", zeroed=False)]
    inflow: Annotated[np.ndarray, Axes("units", zeroed=False)]
    bias: Annotated[np.ndarray, Axes("units", optional=True)]


class _Space(NamedTuple):
    per_unit: Annotated[np.ndarray, Axes("4 units")]


class ForgettingForward(NamedTuple):
    given: _Problem
    results: _Prepared
    scratch: _Space


class _Trace(NamedTuple):
    problem: _Problem
    upstream: _Prepared


class Gradients(NamedTuple):
    kernel: Annotated[np.ndarray, Axes("features units", zeroed=False)]
    matrix: Annotated[np.ndarray, Axes("sources units", zeroed=False)]
    bias: Annotated[np.ndarray, Axes("units")]
    shifts: Annotated[np.ndarray, Axes("2 units", zeroed=False)]


class ForgettingBackward(NamedTuple):
    given: _Trace
    results: Gradients
    scratch: _Space


def _measure(frame: int, address: int) -> int:
    p = unpack(frame, _Problem)
    features, units = p.kernel.shape
    return operation.report(address, _Sizes(1, features, units, min(len(p.matrix), units)))


@routine
def _sigmoid(p: _Problem, row: int, j: int) -> float:
    return 1 / (
        1 + math.exp(-np.float64(p.shifts[row, j]) * p.constants[SPEED + row, j] - p.constants[FIRST_LOGIT + row, j])
    )


@routine
def _fill(p: _Problem, per_unit: np.ndarray) -> None:
    for j in range(per_unit.shape[1]):
        per_unit[_RETENTION, j] = _sigmoid(p, TIME, j) * math.exp(-1 / p.memory)
        per_unit[_GAIN, j] = _sigmoid(p, GAIN, j) * p.constants[LARGEST_GAIN, j]
        per_unit[_INPUT_GAIN, j] = per_unit[_GAIN, j] if j < len(p.matrix) else 1


@routine
def _scaled(source: np.ndarray, factor: float, factors: np.ndarray, target: np.ndarray) -> None:
    for j in range(len(source)):
        target[j] = np.float32(factor) * source[j] * factors[j]


@routine
def _scale_all(p: _Problem, per_unit: np.ndarray, source: _Prepared, target: _Prepared) -> None:
    """The map from the thesis's kernel, matrix and bias is diagonal, so it is also that of their gradients."""
    for i in range(len(p.kernel)):
        _scaled(source.kernel[i], 1.0, per_unit[_INPUT_GAIN], target.kernel[i])
    for i in range(len(p.matrix)):
        _scaled(source.matrix[i], np.float64(per_unit[_RETENTION, i]), p.constants[STATE_GAIN], target.matrix[i])
    _scaled(source.bias, 1.0, per_unit[_INPUT_GAIN], target.bias)


def _forward(frame: int, step: int) -> int:
    p, prepared, (per_unit,) = unpack(frame, ForgettingForward)
    _fill(p, per_unit)
    _scale_all(p, per_unit, p, prepared)
    for j in range(per_unit.shape[1]):
        retention, feeds_back = per_unit[_RETENTION, j], j < len(p.matrix)
        prepared.carry[j] = 0 if feeds_back else retention
        prepared.inflow[j] = 1 if feeds_back else (1 - retention) * per_unit[_GAIN, j]
    return False


@routine
def _through_matrix(p: _Problem, for_matrix: np.ndarray, i: int) -> float:
    """The gradient for the retention of a unit that feeds back."""
    n = p.matrix.shape[1]
    sums = load(at(for_matrix, i, 0), 0)
    for j in range(0, n, LANES):
        entries = load(at(p.matrix, i, j), n - j) * load(at(p.constants, STATE_GAIN, j), n - j)
        sums = sums + entries * load(at(for_matrix, i, j), n - j)
    return total(sums)


def _backward(frame: int, step: int) -> int:
    (p, upstream), found, (per_unit,) = unpack(frame, ForgettingBackward)
    _fill(p, per_unit)
    _scale_all(p, per_unit, upstream, found)
    sources, n = p.matrix.shape
    for i in range(len(p.kernel)):
        for j in range(sources):
            per_unit[_FOR_GAIN, j] += upstream.kernel[i, j] * p.kernel[i, j]
    for j in range(min(sources, len(p.bias), len(upstream.bias))):
        per_unit[_FOR_GAIN, j] += upstream.bias[j] * p.bias[j]
    for j in range(n):
        retention, gain = per_unit[_RETENTION, j], per_unit[_GAIN, j]
        if j < sources:
            for_retention, for_gain = _through_matrix(p, upstream.matrix, j), per_unit[_FOR_GAIN, j]
        else:
            for_retention, for_gain = (
                upstream.carry[j] - upstream.inflow[j] * gain,
                upstream.inflow[j] * (1 - retention),
            )
        found.shifts[TIME, j] = for_retention * retention * (1 - _sigmoid(p, TIME, j)) * p.constants[SPEED + TIME, j]
        found.shifts[GAIN, j] = for_gain * gain * (1 - _sigmoid(p, GAIN, j)) * p.constants[SPEED + GAIN, j]
    return False


_SIZING = operation.Sizing(_Sizes._fields, _measure)
FORWARD = operation.Operation(ForgettingForward, _SIZING, _forward)
BACKWARD = operation.Operation(ForgettingBackward, _SIZING, _backward)
