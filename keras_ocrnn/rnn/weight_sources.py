"""Where the tuned operation gets its `StepWeights`: from the stored weights, or from `cell.prepare`.

Each TensorFlow operation costs microseconds and each Python callback a hundred, which is a third of a small
model's training step. So unless a subclass has changed how the weights are prepared, that work and its gradient
are done in the recurrence's own callback.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.parametrization import Parametrization, read
from keras_ocrnn.rnn.cell import OrthogonalCell
from keras_ocrnn.rnn.step import StepWeights, is_method

type _Values = Sequence[Tensor]  # An absent one is `None`.


class InNumPy(NamedTuple):
    """The weights as arrays, and the way from their gradients to those for a source's `inputs`."""

    weights: StepWeights
    pull_back: Callable[[StepWeights], _Values]


class Prepared:
    """The tensors that `cell.prepare` gives.

    Attributes:
        inputs: The operation's tensors that have a gradient; `None` for an absent one.
        constants: Its other tensors.
        activate: As in `StepWeights`.
        has_usual_shapes: Whether the weights fit the kernels without broadcasting.
        first_smoothed: The first unit that may have a carry, or an inflow other than 1.
    """

    def __init__(self, cell: OrthogonalCell) -> None:
        weights, units = cell.prepare(), cell.units
        self.inputs: _Values = [weights.kernel, weights.matrix, weights.bias, weights.carry, weights.inflow]
        self.constants: _Values = []
        self.activate = weights.activate
        self.first_smoothed = 0
        self.has_usual_shapes = (
            tuple(weights.kernel.shape) == tuple(cell.kernel.shape)
            and tuple(weights.matrix.shape[1:]) == (units,)
            and weights.matrix.shape[0] in range(1, units + 1)
            and all(
                vector is None or np.shape(vector) == (units,)
                for vector in (weights.bias, weights.carry, weights.inflow)
            )
        )

    def portable(self, inputs: _Values, constants: _Values) -> StepWeights:
        """The weights, from tensors in place of `inputs` and `constants`."""
        kernel, matrix, bias, carry, inflow = inputs
        return StepWeights(kernel, matrix, bias, self.activate, carry, inflow)

    def in_numpy(self, inputs: _Values, constants: _Values) -> InNumPy:
        """The weights, from arrays in their place."""
        return InNumPy(self.portable(inputs, constants), lambda g: [g.kernel, g.matrix, g.bias, g.carry, g.inflow])


class Stored:
    """The cell's own weights, with the attributes and methods of `Prepared`."""

    has_usual_shapes = True

    def __init__(self, cell: OrthogonalCell) -> None:
        self._parametrization = cell.parametrization
        self._retraction = cell.parametrization.tuned()
        self._forgetting = cell.forgetting
        shifts = cell.forgetting.shifts if cell.forgetting else None
        trained = cell.kernel, cell.recurrent_kernel, cell.bias, shifts
        self.inputs: _Values = [None if weight is None else read(weight, "float32") for weight in trained]
        self.constants: _Values = [read(cell.base_point, "float32")]
        self.activate = cell.activate
        self.first_smoothed = cell.forgetting.sources if cell.forgetting else 0

    def portable(self, inputs: _Values, constants: _Values) -> StepWeights:
        kernel, omega, bias, shifts = inputs
        lossless = StepWeights(kernel, self._parametrization.portable_matrix(omega, *constants), bias, self.activate)
        return self._forgetting.apply(lossless, shifts) if self._forgetting else lossless

    def in_numpy(self, inputs: _Values, constants: _Values) -> InNumPy:
        kernel, omega, bias, shifts = inputs
        (base,) = constants
        lossless = StepWeights(kernel, self._retraction.matrix(omega, base), bias, self.activate)

        def pull_back(upstream: StepWeights) -> _Values:
            for_shifts = None
            if self._forgetting:
                upstream, for_shifts = self._forgetting.gradients(lossless, shifts, upstream)
            for_omega = self._retraction.gradient(omega, base, upstream.matrix)
            return [upstream.kernel, for_omega, upstream.bias, for_shifts]

        return InNumPy(self._forgetting.apply(lossless, shifts) if self._forgetting else lossless, pull_back)


type WeightSource = Prepared | Stored


def weight_source(cell: OrthogonalCell) -> WeightSource:
    """`Stored` if it gives what `cell.prepare` would."""
    unchanged = (
        is_method(cell.prepare, cell, OrthogonalCell.prepare)
        and is_method(cell.recurrent_matrix, cell, OrthogonalCell.recurrent_matrix)
        and type(cell.parametrization) is Parametrization
    )
    return Stored(cell) if unchanged else Prepared(cell)
