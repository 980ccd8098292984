"""W = R(Ω) B as a function with kernels."""

import functools
from typing import NamedTuple

import numpy as np
from keras import ops

from keras_ocrnn.native.function import Function, Pass, Runner, Tensors, Trace
from keras_ocrnn.native.seam import exact_matmul
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal import base_point, spectral
from keras_ocrnn.orthogonal.retractions import Retraction


class Stored(NamedTuple):
    omega: Tensor  # The strict upper triangle of Ω, row by row, over the scale.
    base: Tensor  # B, or the signs on its diagonal.


class _Slots(NamedTuple):
    """Where the kernels keep their last results."""

    matrix: int
    base: int


class Matrix(Function[Stored]):
    """The kernels keep the last W and its factors, for the next batch of `predict`.

    Args:
        retraction: The map R.
        units: The size of W.
        scale: The factor on the stored Ω: one number, or one for each entry.
    """

    trained = ("omega",)

    def __init__(self, retraction: Retraction, units: int, scale: np.ndarray) -> None:
        self.retraction = retraction
        self.units = units
        self.scale = scale

    def skew(self, omega: Tensor) -> Tensor:
        return spectral.skew(ops.multiply(omega, self.scale), self.units)

    def portable(self, given: Stored) -> Tensors:
        rotation, base = spectral.retract(self.skew(given.omega), self.retraction), base_point.nearest(given.base)
        return [rotation * base if len(base.shape) == 1 else exact_matmul(rotation, base)]

    @functools.cached_property
    def _slots(self) -> _Slots:
        from keras_ocrnn.native import memo

        return _Slots(memo.new_slot(self), memo.new_slot(self))

    def first_rows(self, runner: Runner, given: Stored, rows: int) -> Tensors:
        """These rows of W, and then the factors."""
        from keras_ocrnn.orthogonal.matrix_kernel import FORWARD

        base, signs = (None, given.base) if len(given.base.shape) == 1 else (given.base, None)
        settings = self.retraction.NUMBER, rows, *self._slots, runner.threads()
        return runner.run(FORWARD, given.omega, self.scale.reshape(-1), base, signs, *settings)

    def omega_gradient(self, runner: Runner, factors: Tensors, upstream: Tensor) -> Tensor:
        """From the gradient for the first rows of W."""
        from keras_ocrnn.orthogonal.gradient_kernel import BACKWARD

        settings = self.scale.reshape(-1), self.retraction.NUMBER, runner.threads()
        return runner.run(BACKWARD, upstream, *factors, *settings)[0]

    def forward(self, runner: Runner, given: Stored, keep: bool) -> Pass:
        matrix, *factors = self.first_rows(runner, given, self.units)
        return Pass([matrix], factors)

    def backward(self, runner: Runner, trace: Trace[Stored]) -> dict[str, Tensor]:
        return {"omega": self.omega_gradient(runner, trace.saved, trace.upstream[0])}
