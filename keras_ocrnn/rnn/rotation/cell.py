"""The cell of damped plane rotations."""

from typing import Any

import keras
from keras import constraints, initializers, ops

from keras_ocrnn.native import seam
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.orthogonal.parametrization import mark_as_recurrent, read
from keras_ocrnn.rnn import arguments
from keras_ocrnn.rnn.arguments import Identifier
from keras_ocrnn.rnn.base_cell import COMMON_ARGUMENTS, BaseCell
from keras_ocrnn.rnn.rotation import planes, single
from keras_ocrnn.rnn.rotation.layer_function import Given, Rotations
from keras_ocrnn.rnn.rotation.normalization import zero_where_masked
from keras_ocrnn.rnn.sequences import Options, Outputs, Sequences, portable_scan
from keras_ocrnn.rnn.step import StepWeights, is_method


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class RotationRNNCell(BaseCell):
    """A linear cell whose `units / 2` planes each turn by a learned angle and fade with a learned time constant.

    With units 2k and 2k + 1 as one complex number, a step is
    `h = retention * exp(i * angle) * h + sqrt(1 - retention²) * (x @ kernel + bias)`, which costs n and not n².
    Given a 3D input, the cell runs over the whole sequence as `RotationRNN` does.

    Args:
        units: Positive even integer, the size of the state.
        use_bias: Whether the cell has a bias.
        kernel_initializer: Initializer for the input `kernel`.
        time_constant_initializer: Initializer for each plane's first time constant, in steps. `"auto"` spreads
            them from 1 to 24, evenly in their logarithm.
        angle_initializer: Initializer for each plane's first angle, in radians per step. `"auto"` spreads
            them from 0.04 to π in the same way.
        bias_initializer: Initializer for the bias.
        kernel_regularizer: Regularizer for `kernel`.
        bias_regularizer: Regularizer for the bias.
        kernel_constraint: Constraint for `kernel`.
        bias_constraint: Constraint for the bias.
        dropout: The fraction of input features to drop, the same ones at every step.
        recurrent_dropout: The fraction of the planes that lose their past at every step.
        seed: Random seed for dropout.
        memory: The longest time constant that a plane can learn, in steps.
        **kwargs: As for `OrthogonalCell`, which also describes the call arguments.

    Example:

    ```python
    x = np.random.random((32, 100, 8)).astype("float32")
    ko.RotationRNNCell(64)(x)  # (32, 64)
    keras.layers.RNN(ko.RotationRNNCell(64), return_sequences=True)(x)  # (32, 100, 64)
    ```
    """

    memory: float

    def __init__(
        self,
        units: int,
        use_bias: bool = True,
        kernel_initializer: Identifier = "glorot_uniform",
        time_constant_initializer: Identifier = "auto",
        angle_initializer: Identifier = "auto",
        bias_initializer: Identifier = "zeros",
        kernel_regularizer: Identifier = None,
        bias_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        memory: float = arguments.DEFAULT_MEMORY,
        **kwargs: Any,
    ) -> None:
        given = locals()
        super().__init__(**{name: given[name] for name in COMMON_ARGUMENTS}, **kwargs)
        arguments.checked_even_units(self.units)
        self.memory = arguments.checked_finite_memory(memory)
        self.bias_constraint = constraints.get(bias_constraint)
        self.time_constant_initializer = planes.time_constant_initializer_for(time_constant_initializer)
        self.angle_initializer = planes.angle_initializer_for(angle_initializer)

    def _add_weights(self, features: int) -> None:
        shape = (2, self.units // 2)
        # Files hold the weights in this order.
        self.kernel = self._add_parameter("kernel", (features, self.units))
        self.bias = self._add_parameter("bias", (self.units,)) if self.use_bias else None
        self.shifts = self._add_weight("shifts", shape, lambda: ops.zeros(shape))
        mark_as_recurrent(self.shifts)
        self.origin = self._add_weight(
            "origin",
            shape,
            lambda: planes.draw_origin(self.time_constant_initializer, self.angle_initializer, shape[1:]),
            trainable=False,
        )

    def read_weights(self) -> single.Weights:
        """Their values, in the type of the recurrence."""
        self._check_built()
        weights = self.kernel, self.bias, self.shifts, self.origin
        return single.Weights(*(None if weight is None else read(weight, self.recurrence_dtype) for weight in weights))

    def angles(self) -> Tensor:
        """Each plane's angle in radians per step, of shape `(units / 2,)`."""
        return self.read_weights().planes(self.memory).angles

    def time_constants(self) -> Tensor:
        """Each unit's time constant in steps, of shape `(units,)`. The two of a plane are equal."""
        return self.read_weights().planes(self.memory).time_constants()

    def recurrent_matrix(self) -> Tensor:
        """The orthogonal matrix W of the rotations, without their fading. No loop of this cell builds it."""
        angles = self.angles()
        identity = ops.eye(self.units, dtype=self.recurrence_dtype)
        return identity @ planes.Planes(ops.zeros_like(angles), angles).matrix()

    def prepare(self) -> StepWeights:
        weights = self.read_weights()
        return weights.prepared(weights.planes(self.memory))

    def draw_state_dropout_mask(self, rows: int | Tensor) -> Tensor:
        """Zeros and ones by plane. Scaled up as other masks are, the kept planes would grow at every step."""
        return ops.repeat(ops.sign(self._draw_mask(rows, self.units // 2, self.recurrent_dropout)), 2, axis=1)

    @property
    def is_plain(self) -> bool:
        """Whether the step is the linear one, which a subclass may have changed."""
        return is_method(self.step, self, BaseCell.step) and is_method(self.prepare, self, RotationRNNCell.prepare)

    def scan(self, batch: Sequences, options: Options, training: bool) -> Outputs:
        if not self.is_plain:
            return portable_scan(self, self.prepare(), batch, options)
        if options.go_backwards:
            batch = batch._replace(x=ops.flip(batch.x, 1), mask=None if batch.mask is None else ops.flip(batch.mask, 1))
        rotations = Rotations(self.memory, options.return_sequences, training)
        final, *states = seam.apply(rotations, Given(**batch._asdict(), **self.read_weights()._asdict()))
        shown = _shown_steps(batch, options)
        if options.return_sequences:
            return Outputs(zero_where_masked(states[0], shown), final)
        return Outputs(final if shown is None else ops.where(shown[:, -1:], final, 0), final)

    def get_config(self) -> dict[str, Any]:
        names = "time_constant_initializer", "angle_initializer"
        return super().get_config() | {name: initializers.serialize(getattr(self, name)) for name in names}


def _shown_steps(batch: Sequences, options: Options) -> Tensor | None:
    """Where Keras's own loop outputs the state and not zero, or `None` for everywhere."""
    if batch.mask is None or options.zero_output_for_mask:
        return batch.mask
    # Before the first live step, only JAX's loop outputs the initial state.
    if batch.initial_state is None or keras.config.backend() == "jax":
        return None
    return ops.cumsum(ops.cast(batch.mask, "int32"), 1) > 0
