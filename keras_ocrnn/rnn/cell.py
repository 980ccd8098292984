"""The implementation that orRNN, pdRNN and scoRNN share."""

import warnings
from typing import Any, ClassVar, Self

import numpy as np
from keras import constraints, initializers, ops, regularizers

from keras_ocrnn.native import seam
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.coordinate import CoordinateRule
from keras_ocrnn.orthogonal.parametrization import RADIANS_PER_UNIT, Parametrization, read
from keras_ocrnn.orthogonal.retractions import RETRACTIONS
from keras_ocrnn.rnn import activations, arguments, recurrence, roles, stored
from keras_ocrnn.rnn.activations import modrelu
from keras_ocrnn.rnn.arguments import Identifier, Memory
from keras_ocrnn.rnn.base_cell import COMMON_ARGUMENTS, BaseCell
from keras_ocrnn.rnn.forgetting import Forgetting, Prepared
from keras_ocrnn.rnn.preparation import Preparation, Weights
from keras_ocrnn.rnn.sequences import Options, Outputs, Sequences, portable_scan
from keras_ocrnn.rnn.step import StepWeights, is_method


class OrthogonalCell(BaseCell):
    """A recurrent cell around a matrix W that is orthogonal by construction.

    W = R(Ω) D, for a trained skew matrix Ω and a diagonal D of ±1, the base point. Subclasses choose
    the retraction R. By default each unit also learns a time constant, and the state stays bounded on
    an endless stream. Given a 3D input, the cell runs over the whole sequence as the sequence layer does.

    To change what the cell computes, override `recurrent_matrix`, `activate`, `prepare` or `step`.
    Every loop and export goes through them.

    Args:
        units: Positive integer, the size of the state.
        activation: `"auto"` suits each unit's role, from ReLU6 to linear, and is modReLU in a
            lossless cell. `"modrelu"`, `"fading_relu"` or any Keras activation applies to all units.
        use_bias: Whether the cell has a bias. modReLU without one is the identity.
        kernel_initializer: Initializer for the input `kernel`.
        recurrent_initializer: Initializer for Ω, which takes the strict upper triangle of its
            `(units, units)` result. `"block_diagonal"` is `BlockDiagonal` for this retraction.
            `"auto"` is that in a lossless cell, and otherwise suits each unit's role.
        bias_initializer: Initializer for the bias.
        kernel_regularizer: Regularizer for `kernel`.
        recurrent_regularizer: Regularizer for `recurrent_kernel`, the vector that stores Ω.
        bias_regularizer: Regularizer for the bias.
        kernel_constraint: Constraint for `kernel`.
        recurrent_constraint: Constraint for `recurrent_kernel`. W is orthogonal without one.
        bias_constraint: Constraint for the bias. `"auto"` keeps modReLU's bias at or below zero,
            where the function is continuous, and leaves that of other activations free.
        dropout: The fraction of input features to drop, the same ones at every step.
        recurrent_dropout: The fraction of the state to drop, the same units at every step.
        seed: Random seed for dropout.
        negative_ones: How many entries of D are -1, from the first. By default they suit each unit's
            role; in a lossless cell they are half, rounded down to even.
        update: `"exact"` trains Ω through the retraction. `"coordinate"`, for orRNN and pdRNN, is
            the thesis's rule, under which W drifts from orthogonality. It is always lossless.
        memory: The longest time constant, in steps: the trace of an input shrinks by a factor of e
            in that time or less. Defaults to 2,000. `"lossless"` is the thesis's cell, which forgets
            nothing: `h = modrelu(x @ kernel + h @ recurrent_matrix(), bias)`.
        **kwargs: The usual layer arguments. A cell that is given whole sequences also takes
            `return_sequences`, `return_state`, `go_backwards`, `stateful`, `unroll` and
            `zero_output_for_mask`, as `keras.layers.RNN` does.

    Call arguments:
        sequences: One step `(batch, features)`, or sequences `(batch, timesteps, features)`.
        states: For one step, the state before it: `(batch, units)`, bare or in a list.
        mask: For sequences, booleans `(batch, timesteps)`; steps marked `False` are skipped.
        training: Whether dropout applies.
        initial_state: For sequences, the state before the first step. Defaults to zeros.

    Example:

    ```python
    x = np.random.random((32, 100, 8)).astype("float32")
    ko.OrRNNCell(64)(x)  # (32, 64)
    keras.layers.RNN(ko.OrRNNCell(64), return_sequences=True)(x)  # (32, 100, 64)
    ```
    """

    retraction: ClassVar[str]

    def __init__(
        self,
        units: int,
        activation: Identifier = "auto",
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        recurrent_initializer: Identifier = "auto",
        bias_initializer: Identifier = "zeros",
        kernel_regularizer: Identifier = None,
        recurrent_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        recurrent_constraint: Identifier = None,
        bias_constraint: Identifier = "auto",
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        negative_ones: int | None = None,
        update: str = "exact",
        memory: Memory | None = None,
        **kwargs: Any,
    ) -> None:
        given = locals()
        super().__init__(**{name: given[name] for name in COMMON_ARGUMENTS}, **kwargs)
        if negative_ones is not None:
            negative_ones = arguments.checked_integer("negative_ones", negative_ones, 0, self.units)
        self.negative_ones = negative_ones
        updates = ("exact",) if self.retraction == "cayley" else ("exact", "coordinate")
        if update not in updates:
            raise ValueError(f"Argument `update` must be one of {updates}. Received: update={update!r}")
        self.update = update
        self.recurrent_regularizer = regularizers.get(recurrent_regularizer)
        self.recurrent_constraint = constraints.get(recurrent_constraint)

        self._given = arguments.DependentArguments(activation, recurrent_initializer, bias_constraint)
        self._set_memory(arguments.checked_memory(memory, update))
        rule = Parametrization if update == "exact" else CoordinateRule
        speed = roles.radians_per_unit(self.forgetting.roles) if self.forgetting else RADIANS_PER_UNIT
        self.parametrization = rule(RETRACTIONS[self.retraction], self.units, self.recurrence_dtype, speed)

    def _set_memory(self, memory: Memory) -> None:
        """Sets `memory`, and the arguments whose `"auto"` depends on it."""
        self.memory = memory
        self.forgetting = None if memory == "lossless" else Forgetting(self.units, memory, self.recurrence_dtype)
        if self.negative_ones is None and not self.forgetting:
            self.negative_ones = self.units // 4 * 2

        self.activation = self._given.activation_for(self.forgetting)
        self.recurrent_initializer = self._given.initializer_for(self.forgetting, self.retraction, self.update)
        self.bias_constraint = self._given.bias_constraint_for(self.activation)

    def _add_weights(self, features: int) -> None:
        # Files hold the weights in this order.
        self.kernel = self._add_parameter("kernel", (features, self.units))
        self.parametrization.add_trained_weights(
            self._add_weight, self.recurrent_initializer, **self._training_options("recurrent")
        )
        self.bias = self._add_parameter("bias", (self.units,)) if self.use_bias else None
        if self.forgetting:
            self.forgetting.add_weights(self._add_weight)
        if self.negative_ones is None:
            signs = roles.initial_signs(roles.assign_roles(self.units))
        else:
            signs = np.where(np.arange(self.units) < self.negative_ones, -1.0, 1.0)
        self.parametrization.add_base_point(self._add_weight, signs)

    # The parametrisation's weights, under the names that the manual gives them.
    recurrent_kernel = property(lambda self: self.parametrization.omega)
    base_point = property(lambda self: self.parametrization.base_point)
    q = property(lambda self: self.parametrization.q)
    sigma = property(lambda self: self.parametrization.sigma)

    def skew_matrix(self) -> Tensor:
        """Ω, of shape `(units, units)`. For orRNN, before its singular values are squeezed below 1."""
        self._check_built()
        return self.parametrization.skew_matrix()

    def recurrent_matrix(self) -> Tensor:
        """The orthogonal matrix W, of shape `(units, units)`, from the current weights."""
        self._check_built()
        return self.parametrization.matrix()

    def time_constants(self) -> Tensor:
        """Each unit's time constant in steps, of shape `(units,)`. In a lossless cell they are infinite."""
        self._check_built()
        if not self.forgetting:
            return ops.full((self.units,), np.inf, self.recurrence_dtype)
        return self.forgetting.time_constants()

    @property
    def can_rebase(self) -> bool:
        """Whether `rebase` applies: only exact orRNN and pdRNN keep a whole matrix as their base point."""
        return self.parametrization.can_rebase

    def rebase(self) -> None:
        """Moves the base point to W and Ω to zero. W stays as it is, and can turn another 90° from there."""
        if not self.can_rebase:
            raise ValueError(f"Cell '{self.name}' has a fixed base point: only exact orRNN and pdRNN can move theirs.")
        self._check_built()
        self.parametrization.rebase()

    def activate(self, z: Tensor, bias: Tensor | None) -> Tensor:
        """What the state moves to, from the sum `z` of the input's and the old state's share."""
        if self.activation is modrelu:
            return z if bias is None else modrelu(z, bias)
        return ops.cast(self.activation(z if bias is None else z + bias), z.dtype)

    def prepare(self) -> StepWeights:
        """What `step` needs, from the current weights. A loop calls it once per sequence."""
        dtype = self.recurrence_dtype
        kernel, bias = read(self.kernel, dtype), None if self.bias is None else read(self.bias, dtype)
        if not self.forgetting:
            return StepWeights(kernel, self.recurrent_matrix(), bias, self.activate)
        shifts = self.forgetting.read_shifts()
        if is_method(self.recurrent_matrix, self, OrthogonalCell.recurrent_matrix):
            weights = Weights(kernel, *self.parametrization.read_weights(), bias, shifts)
            prepared = Prepared(*seam.apply(Preparation(self.parametrization.function, self.forgetting), weights))
        else:
            prepared = self.forgetting.apply(kernel, self.recurrent_matrix(), bias, shifts)
        return StepWeights(activate=self.activate, **prepared._asdict())

    def draw_state_dropout_mask(self, rows: int | Tensor) -> Tensor:
        """A new `(rows, units)` mask."""
        mask = self._draw_mask(rows, self.units, self.recurrent_dropout)
        return self.forgetting.state_dropout_mask(mask) if self.forgetting else mask

    def scan(self, batch: Sequences, options: Options, training: bool) -> Outputs:
        weights, form = self.prepare(), activations.form_of(self.activation)
        if not (
            form
            and is_method(self.step, self, OrthogonalCell.step)
            and is_method(weights.activate, self, OrthogonalCell.activate)
            and recurrence.has_usual_shapes(weights, *self.kernel.shape)
        ):
            return portable_scan(self, weights, batch, options)
        step = recurrence.Step(weights.activate, form, self._first_smoothed(weights))
        return recurrence.scan(recurrence.Recurrence(self, step, options, training), weights, batch)

    def _first_smoothed(self, weights: StepWeights) -> int:
        """The first unit that may have a carry, or an inflow other than 1."""
        if weights.carry is None:
            return 2 * arguments.MAX_UNITS
        return (
            self.forgetting.sources if self.forgetting and is_method(self.prepare, self, OrthogonalCell.prepare) else 0
        )

    def _adopt_memory(self, memory: Memory) -> None:
        # Once the cell has run, a traced function may hold its arithmetic, which must then stay as it is.
        if memory == "lossless" and self.memory == arguments.DEFAULT_MEMORY and self.built and not self._has_run:
            self._become_lossless()

    def _become_lossless(self) -> None:
        """For a model whose own code makes its layers: its format 1 file cannot give them `memory="lossless"`."""
        warnings.warn(
            f"Cell '{self.name}' is now lossless, like the one that saved these weights. To restore the "
            'optimizer\'s state too, pass `memory="lossless"` where you make the layer.',
            stacklevel=2,
        )
        if self.forgetting:
            # Deleting an attribute is the public way to take a weight from a layer.
            self._dropped = self.forgetting.shifts
            del self._dropped
        self._set_memory("lossless")
        self.parametrization.set_speed(RADIANS_PER_UNIT)
        if self.bias is not None:
            self.bias.constraint = self.bias_constraint

    def get_config(self) -> dict[str, Any]:
        return super().get_config() | {
            "activation": activations.serialize(self.activation),
            "recurrent_initializer": initializers.serialize(self.recurrent_initializer),
            "recurrent_regularizer": regularizers.serialize(self.recurrent_regularizer),
            "recurrent_constraint": constraints.serialize(self.recurrent_constraint),
            "negative_ones": self.negative_ones,
            "update": self.update,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(stored.upgraded_config(config))
