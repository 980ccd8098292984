"""The weights that W is made of, and the way from them to W = R(Ω) B."""

from collections.abc import Callable
from typing import Protocol

import keras
import numpy as np
from keras import ops

from keras_ocrnn.native import seam
from keras_ocrnn.native.tensor import Shape, Tensor
from keras_ocrnn.orthogonal import base_point, spectral
from keras_ocrnn.orthogonal.matrix import Matrix, Stored
from keras_ocrnn.orthogonal.retractions import Cayley, Retraction

# Radians of rotation per stored unit, near Ω = 0. An optimiser such as Adam moves every weight by
# about its learning rate, and W is applied once per time step, so where nothing is forgotten W must
# move more slowly than the rest. Saved weights depend on this number.
RADIANS_PER_UNIT = 0.2


class AddWeight(Protocol):
    """Makes a weight of the layer that holds a parametrisation. `initial` is called without arguments."""

    def __call__(self, name: str, shape: Shape, initial: Callable[[], Tensor], **options: object) -> keras.Variable: ...


def read(weight: keras.Variable, dtype: str) -> Tensor:
    """The value of a weight in `dtype`."""
    return ops.cast(ops.convert_to_tensor(weight), dtype)


def mark_as_recurrent(weight: keras.Variable) -> None:
    weight.parametrizes_recurrent_matrix = True


def is_recurrent_weight(weight: keras.Variable) -> bool:
    """Whether W is trained through this weight."""
    return getattr(weight, "parametrizes_recurrent_matrix", False)


class Parametrization:
    """The exact rule: Ω's upper triangle is trained through the retraction, so W stays orthogonal.

    Args:
        retraction: The map R.
        units: The size of W.
        dtype: The type that W is computed in.
        radians_per_unit: How far a stored unit turns W: one number, or one for each entry of the triangle.

    Attributes:
        omega: The strict upper triangle of Ω, row by row, over `scale`.
        base_point: B. It is a vector of signs unless it can move.
    """

    def __init__(
        self, retraction: Retraction, units: int, dtype: str, radians_per_unit: float | np.ndarray = RADIANS_PER_UNIT
    ) -> None:
        self.retraction = retraction
        self.units = units
        self.dtype = dtype
        self.set_speed(radians_per_unit)

    def set_speed(self, radians_per_unit: float | np.ndarray) -> None:
        """Sets how the stored weights are read."""
        self.scale = np.asarray(radians_per_unit / abs(float(self.retraction.slope(np, 0.0))), self.dtype)
        self.function = Matrix(self.retraction, self.units, self.scale)

    @property
    def can_rebase(self) -> bool:
        """Whether the base point is a whole matrix. The Cayley map reaches every angle from signs alone."""
        return not isinstance(self.retraction, Cayley)

    def add_trained_weights(self, add_weight: AddWeight, initializer: keras.Initializer, **options: object) -> None:
        """Makes the weights that are trained. `options` are the regularizer and the constraint of `omega`."""
        size = self.units * (self.units - 1) // 2
        self.omega = self._add_trained(add_weight, "omega", (size,), lambda: self._initial(initializer), **options)

    def add_base_point(self, add_weight: AddWeight, signs: np.ndarray) -> None:
        """Makes the base point, from the diagonal of D."""
        base = np.diag(signs) if self.can_rebase else signs
        self.base_point = add_weight("base_point", base.shape, lambda: ops.array(base), trainable=False)

    def _add_trained(
        self, add_weight: AddWeight, name: str, shape: Shape, initial: Callable[[], Tensor], **options: object
    ) -> keras.Variable:
        weight = add_weight(name, shape, initial, **options)
        mark_as_recurrent(weight)
        return weight

    def _initial(self, initializer: keras.Initializer) -> Tensor:
        return self._pack(initializer((self.units, self.units), dtype=self.dtype))

    def _pack(self, skew: Tensor) -> Tensor:
        positions = np.flatnonzero(~np.tri(self.units, dtype=bool))
        return ops.divide(ops.take(ops.ravel(skew), positions), self.scale)

    def skew_matrix(self) -> Tensor:
        """Ω."""
        return self.function.skew(read(self.omega, self.dtype))

    def read_weights(self) -> Stored:
        return Stored(read(self.omega, self.dtype), read(self.base_point, self.dtype))

    def matrix(self) -> Tensor:
        """W, by the fastest path that is safe here."""
        return seam.apply(self.function, self.read_weights())[0]

    def rebase(self) -> None:
        """Moves the base point to W, and Ω to zero."""
        matrix = ops.stop_gradient(self.matrix())
        # A Newton step towards the nearest orthogonal matrix, or rounding would add up over the moves.
        nearer = base_point.newton_step(spectral.widened(matrix))
        self.base_point.assign(ops.cast(nearer, self.base_point.dtype))
        self.omega.assign(ops.zeros(self.omega.shape, self.omega.dtype))
