"""The implementation that the three cells share."""

import functools
import numbers
import types
from typing import Any, ClassVar

import keras
import numpy as np
from keras import constraints, initializers, ops, regularizers

# Not public, but the only way `keras.layers.RNN` tells a cell that a sequence starts and ends.
# tests/test_paths.py checks that W is built once per sequence through it.
from keras.src.layers.rnn.dropout_rnn_cell import DropoutRNNCell

from keras_ocrnn.orthogonal import orthogonality_error
from keras_ocrnn.orthogonal.coordinate import CoordinateRule
from keras_ocrnn.orthogonal.initializers import BlockDiagonal
from keras_ocrnn.orthogonal.parametrization import Parametrization
from keras_ocrnn.orthogonal.retractions import RETRACTIONS
from keras_ocrnn.rnn import recurrence
from keras_ocrnn.rnn.activations import NonPositive, fading_relu, modrelu

MAX_UNITS = 8192
SEQUENCE_OPTIONS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "zero_output_for_mask")
_FUSED = {
    f: f.__name__ for f in (keras.activations.relu, keras.activations.tanh, keras.activations.linear, fading_relu)
}


def _checked(name: str, value: Any, kind: type, low: float, high: float) -> Any:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        expected = "an integer" if kind is numbers.Integral else "a number"
        raise ValueError(f"Argument `{name}` must be {expected} from {low} to {high}. Received: {name}={value!r}")
    return value


class OrthogonalCell(keras.layers.Layer, DropoutRNNCell):
    """A recurrent cell whose state matrix W is orthogonal by construction.

    One step is `h = modrelu(x @ kernel + h @ recurrent_matrix(), bias)`, with W = R(Ω) D for a
    trained skew matrix Ω and a diagonal D of ±1, the base point. Subclasses choose the retraction R.
    Given a 3D input, the cell runs over the whole sequence as the sequence layer does.

    Args:
        units: Positive integer, the size of the state.
        activation: `"modrelu"`, or any Keras activation, which is applied to `z + bias`.
        use_bias: Whether the cell has a bias. modReLU without one is the identity.
        kernel_initializer: Initializer for the input `kernel`.
        recurrent_initializer: Initializer for Ω, which takes the strict upper triangle of its
            `(units, units)` result. `"block_diagonal"` is `BlockDiagonal` for this retraction.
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
        negative_ones: How many entries of D are -1. Defaults to half, rounded down to even.
        update: `"exact"` trains Ω through the retraction. `"coordinate"`, for orRNN and pdRNN, is
            the thesis's rule, under which W drifts from orthogonality.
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
    recur = recurrence.recur  # A method, so that export can put its own loop in its place.

    def __init__(
        self,
        units: int,
        activation: Any = "modrelu",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "block_diagonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = "auto",
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        negative_ones: int | None = None,
        update: str = "exact",
        **kwargs: Any,
    ) -> None:
        options = {name: kwargs.pop(name, False) for name in SEQUENCE_OPTIONS}
        super().__init__(**kwargs)
        for name, value in options.items():
            setattr(self, name, value)
        self.units = self.state_size = self.output_size = int(_checked("units", units, numbers.Integral, 1, MAX_UNITS))
        if negative_ones is None:
            negative_ones = self.units // 4 * 2
        self.negative_ones = int(_checked("negative_ones", negative_ones, numbers.Integral, 0, self.units))
        self.dropout = float(_checked("dropout", dropout, numbers.Real, 0, 1))
        self.recurrent_dropout = float(_checked("recurrent_dropout", recurrent_dropout, numbers.Real, 0, 1))

        self.activation: Any = modrelu if activation in ("modrelu", modrelu) else keras.activations.get(activation)
        updates = ("exact",) if self.retraction == "cayley" else ("exact", "coordinate")
        if update not in updates:
            raise ValueError(f"Argument `update` must be one of {updates}. Received: update={update!r}")
        self.update = update
        if recurrent_initializer == "block_diagonal":
            # The coordinate rule needs ‖Ω‖ ≤ 1, which eq. 2.26 gives.
            recurrent_initializer = BlockDiagonal(self.retraction if update == "exact" else "cayley")
        if bias_constraint == "auto":
            bias_constraint = NonPositive() if self.activation is modrelu else None
        self.use_bias = use_bias
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.recurrent_initializer = initializers.get(recurrent_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.recurrent_regularizer = regularizers.get(recurrent_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.recurrent_constraint = constraints.get(recurrent_constraint)
        self.bias_constraint = constraints.get(bias_constraint)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self.parametrization = (Parametrization if update == "exact" else CoordinateRule)(RETRACTIONS[self.retraction])
        # Keras neither tracks nor saves what is in here.
        self._passing = types.SimpleNamespace(states=None, matrix=None, input_mask=None, state_mask=None)

    @property
    def recurrence_dtype(self) -> str:
        """The type the recurrence runs in. 16 bits cannot hold an orthogonal matrix."""
        return "float64" if self.variable_dtype == "float64" else "float32"

    @property
    def fused_activation(self) -> str | None:
        """The activation's name, if the tuned kernel has it."""
        return "modrelu" if self.activation is modrelu else _FUSED.get(self.activation)

    @property
    def states(self) -> Any:
        """The state that a `stateful` cell carries from batch to batch, in a list."""
        return self._passing.states

    @property
    def variables(self) -> list[Any]:
        """As in `OrthogonalRNN.variables`."""
        return [*super().variables, *(self.states or ())]

    def build(self, input_shape: tuple[int | None, ...]) -> None:
        if len(input_shape) not in (2, 3) or input_shape[-1] is None:
            raise ValueError(
                f"`{type(self).__name__}` expects one step (batch, features) or sequences "
                f"(batch, timesteps, features), with a known number of features. Received: input_shape={input_shape}"
            )
        chosen = [name for name in SEQUENCE_OPTIONS if getattr(self, name)]
        if chosen and len(input_shape) == 2:
            raise ValueError(
                f"Arguments {chosen} apply to a cell that is given whole sequences. Pass them to "
                f"`keras.layers.RNN` instead. Received: input_shape={input_shape}"
            )
        if self.stateful and input_shape[0] is None:
            raise ValueError(f"`stateful=True` needs a fixed batch size. Received: input_shape={input_shape}")
        n = self.units
        self.kernel = self._add_parameter("kernel", "kernel", (input_shape[-1], n), self.kernel_initializer)
        self.recurrent_kernel = self._add_parameter("omega", "recurrent", (n * (n - 1) // 2,), self._initial_omega)
        if isinstance(rule := self.parametrization, CoordinateRule):

            def factor(index: int, shape: tuple[int, ...], dtype: Any) -> Any:
                # A Keras initializer gives the same values at each call, so these fit Ω.
                return rule.initial_factors(rule.skew(self._initial_omega(), n))[index]

            self.q = self._add_weight("omega_q", (n, n), functools.partial(factor, 0))
            self.sigma = self._add_weight("omega_sigma", (n,), functools.partial(factor, 1))
        self.bias = self._add_parameter("bias", "bias", (n,), self.bias_initializer) if self.use_bias else None
        signs = np.where(np.arange(n) < self.negative_ones, -1.0, 1.0)
        base = np.diag(signs) if self.can_rebase else signs
        self.base_point = self._add_weight(
            "base_point", base.shape, lambda shape, dtype: ops.array(base), trainable=False
        )
        if self.stateful:
            self._passing.states = [
                keras.Variable("zeros", (input_shape[0], n), self.variable_dtype, trainable=False, name="rnn_state")
            ]

    def _add_weight(self, name: str, shape: tuple[int | None, ...], initial: Any, **options: Any) -> Any:
        def initializer(shape: tuple[int, ...], dtype: Any = None) -> Any:
            return ops.cast(initial(shape, dtype=dtype), dtype)

        return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False, **options)

    def _add_parameter(self, name: str, prefix: str, shape: tuple[int | None, ...], initial: Any) -> Any:
        options = {role: getattr(self, f"{prefix}_{role}") for role in ("regularizer", "constraint")}
        return self._add_weight(name, shape, initial, **options)

    def _initial_omega(self, shape: Any = None, dtype: Any = None) -> Any:
        return self.parametrization.pack(self.recurrent_initializer((self.units,) * 2, dtype=self.recurrence_dtype))

    def skew_matrix(self) -> Any:
        """Ω, of shape `(units, units)`. For orRNN, before its singular values are squeezed below 1."""
        return self.parametrization.skew(self.read("recurrent_kernel"), self.units)

    def read(self, name: str) -> Any:
        """The value of a weight in the recurrence's type, or `None` for an absent bias."""
        if not hasattr(self, name):
            raise ValueError(f"Cell '{self.name}' has no weights yet. Call it on an input, or call `build`, first.")
        weight = getattr(self, name)
        return None if weight is None else ops.cast(ops.convert_to_tensor(weight), self.recurrence_dtype)

    def matrix_arguments(self) -> tuple[Any, Any]:
        """What `parametrization` makes W from."""
        base = self.read("base_point")
        if isinstance(self.parametrization, CoordinateRule):
            return self.parametrization.combine(self.skew_matrix(), self.read("q"), self.read("sigma"), base), base
        return self.read("recurrent_kernel"), base

    def recurrent_matrix(self) -> Any:
        """The orthogonal matrix W, of shape `(units, units)`, from the current weights."""
        return self.parametrization(*self.matrix_arguments())

    def orthogonality_error(self) -> float:
        """‖WᵀW − I‖_F."""
        return orthogonality_error(ops.convert_to_numpy(self.recurrent_matrix()))

    @property
    def can_rebase(self) -> bool:
        """Whether the base point is a whole matrix. The Cayley map reaches every angle from D alone."""
        return self.update == "exact" and self.retraction != "cayley"

    def rebase(self) -> None:
        """Moves the base point to W and Ω to zero. W stays as it is, and can turn another 90° from there."""
        if not self.can_rebase:
            raise ValueError(f"Cell '{self.name}' has a fixed base point: only exact orRNN and pdRNN can move theirs.")
        w = ops.cast(self.recurrent_matrix(), "float64" if keras.config.backend() == "tensorflow" else "float32")
        # A Newton step towards the nearest orthogonal matrix, or rounding would add up over the moves.
        self.base_point.assign(ops.cast(1.5 * w - 0.5 * w @ (ops.transpose(w) @ w), self.base_point.dtype))
        self.recurrent_kernel.assign(ops.zeros(self.recurrent_kernel.shape, self.recurrent_kernel.dtype))

    def activate(self, z: Any, bias: Any) -> Any:
        """The new state, from `z = x @ kernel + h @ W`."""
        if self.activation is modrelu:
            return z if bias is None else modrelu(z, bias)
        return ops.cast(self.activation(z if bias is None else z + bias), z.dtype)

    def call(
        self,
        sequences: Any,
        states: Any = None,
        mask: Any = None,
        training: bool = False,
        initial_state: Any = None,
        sequences_mask: Any = None,
    ) -> Any:
        if len(sequences.shape) != 2:
            initial_state = states if initial_state is None else initial_state
            return recurrence.run(
                self, self, sequences, initial_state, sequences_mask if mask is None else mask, training
            )
        self._check_step(sequences.shape, states)
        x, h = (
            ops.cast(sequences, self.recurrence_dtype),
            ops.cast(recurrence.single_state(states), self.recurrence_dtype),
        )
        if training and self.dropout:
            x = x * self._step_mask(self._passing.input_mask, x, self.dropout)
        if training and self.recurrent_dropout:
            h = h * self._step_mask(self._passing.state_mask, h, self.recurrent_dropout)
        matrix = self.recurrent_matrix() if self._passing.matrix is None else self._passing.matrix
        z = ops.matmul(x, self.read("kernel")) + ops.matmul(h, matrix)
        h = ops.cast(self.activate(z, self.read("bias")), self.compute_dtype)
        return h, [h] if isinstance(states, list | tuple) else h

    def _check_step(self, shape: Any, states: Any) -> None:
        if states is None:
            raise ValueError(
                f"`{type(self).__name__}` needs sequences (batch, timesteps, features), or one step together "
                f"with `states`. Received: sequences.shape={shape} and no states."
            )

    def draw_dropout_mask(self, batch: Any, width: int, rate: float) -> Any:
        """A new `(batch, width)` mask of zeros and `1 / (1 - rate)`."""
        return keras.random.dropout(ops.ones((batch, width), self.recurrence_dtype), rate, seed=self.seed_generator)

    def _step_mask(self, held: Any, like: Any, rate: float) -> Any:
        return self.draw_dropout_mask(ops.shape(like)[0], like.shape[1], rate) if held is None else held

    # `keras.layers.RNN` calls the two `get_` methods before its loop and the `reset_` ones after.

    def get_dropout_mask(self, step_input: Any) -> Any:
        if self.dropout:
            self._passing.input_mask = self._step_mask(None, step_input, self.dropout)
        return self._passing.input_mask

    def get_recurrent_dropout_mask(self, step_input: Any) -> Any:
        self._passing.matrix = self.recurrent_matrix()
        if self.recurrent_dropout:
            self._passing.state_mask = self._step_mask(None, step_input, self.recurrent_dropout)
        return self._passing.state_mask

    def reset_dropout_mask(self) -> None:
        self._passing.input_mask = None

    def reset_recurrent_dropout_mask(self) -> None:
        self._passing.matrix = self._passing.state_mask = None

    def get_initial_state(self, batch_size: Any = None) -> list[Any]:
        return [ops.zeros((batch_size, self.units), self.compute_dtype)]

    def reset_state(self) -> None:
        """Sets the state of a `stateful` cell to zero."""
        for state in self.states or ():
            state.assign(ops.zeros(state.shape, state.dtype))

    reset_states = reset_state

    def compute_output_shape(self, sequences_shape: tuple[int | None, ...], states_shape: Any = None) -> Any:
        state = (sequences_shape[0], self.units)
        if len(sequences_shape) == 2:
            self._check_step(sequences_shape, states_shape)
            return state, [state] if isinstance(states_shape[-1], list | tuple) else state
        output = (*sequences_shape[:2], self.units) if self.return_sequences else state
        return (output, state) if self.return_state else output

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return [keras.tree.flatten(previous_mask)[0], None] if self.return_sequences else None

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        # Keras leaves this out, and training would resume with the first dropout masks again.
        store["seed_state"] = self.seed_generator.state

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables({key: store[key] for key in store.keys() if key != "seed_state"})  # noqa: SIM118
        self.seed_generator.state.assign(store["seed_state"])

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        for name in (
            "units",
            "use_bias",
            "dropout",
            "recurrent_dropout",
            "seed",
            "negative_ones",
            "update",
            *SEQUENCE_OPTIONS,
        ):
            config[name] = getattr(self, name)
        config["activation"] = "modrelu" if self.activation is modrelu else keras.activations.serialize(self.activation)
        for weight in ("kernel", "recurrent", "bias"):
            for role, module in (
                ("initializer", initializers),
                ("regularizer", regularizers),
                ("constraint", constraints),
            ):
                config[f"{weight}_{role}"] = module.serialize(getattr(self, f"{weight}_{role}"))
        return config


def all_layers(layer: keras.Layer) -> list[Any]:
    """`layer` and every layer inside it, outer ones first."""
    # Keras has no public walk that enters layers which are not models; the export tests guard this one.
    return list(layer._flatten_layers())


def find_cells(model: keras.Layer) -> list[OrthogonalCell]:
    """Every built orthogonal cell in a model or layer, at any depth."""
    return [layer for layer in all_layers(model) if isinstance(layer, OrthogonalCell) and layer.built]
