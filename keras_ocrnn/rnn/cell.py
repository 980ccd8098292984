"""The implementation that the three cells share."""

import warnings
from collections.abc import Callable
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import constraints, initializers, ops, regularizers

# Keras has no public way to tell a run for shapes from a real one; tests/test_stored.py guards this one.
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from keras_ocrnn.native.tensor import Shape, Tensor
from keras_ocrnn.orthogonal import orthogonality_error
from keras_ocrnn.orthogonal.coordinate import CoordinateRule
from keras_ocrnn.orthogonal.parametrization import RADIANS_PER_UNIT, Parametrization, read
from keras_ocrnn.orthogonal.retractions import RETRACTIONS
from keras_ocrnn.rnn import activations, arguments, keras_loop, roles, stored
from keras_ocrnn.rnn import sequences as runner
from keras_ocrnn.rnn.activations import modrelu
from keras_ocrnn.rnn.arguments import Identifier, Memory
from keras_ocrnn.rnn.forgetting import Forgetting
from keras_ocrnn.rnn.stateful import CarriesState
from keras_ocrnn.rnn.step import StepWeights

SEQUENCE_OPTIONS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "zero_output_for_mask")
_PLAIN_ARGUMENTS = ("units", "use_bias", "dropout", "recurrent_dropout", "seed", "negative_ones", "update", "memory")


class OrthogonalCell(CarriesState, keras_loop.SequenceDropout):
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
    scan = runner.scan  # A method, so that export can put its own loop in its place.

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
        options = {name: kwargs.pop(name, False) for name in SEQUENCE_OPTIONS}
        super().__init__(**kwargs)
        for name, value in options.items():
            setattr(self, name, value)
        self.units = arguments.checked_integer("units", units, 1, arguments.MAX_UNITS)
        self.state_size = self.output_size = self.units
        if negative_ones is not None:
            negative_ones = arguments.checked_integer("negative_ones", negative_ones, 0, self.units)
        self.negative_ones = negative_ones
        self.dropout = arguments.checked_fraction("dropout", dropout)
        self.recurrent_dropout = arguments.checked_fraction("recurrent_dropout", recurrent_dropout)
        updates = ("exact",) if self.retraction == "cayley" else ("exact", "coordinate")
        if update not in updates:
            raise ValueError(f"Argument `update` must be one of {updates}. Received: update={update!r}")
        self.update = update
        self.use_bias = use_bias
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.recurrent_regularizer = regularizers.get(recurrent_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.recurrent_constraint = constraints.get(recurrent_constraint)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

        self._given = arguments.DependentArguments(activation, recurrent_initializer, bias_constraint)
        self._has_run = False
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

    @property
    def recurrence_dtype(self) -> str:
        """The type the recurrence runs in. 16 bits cannot hold an orthogonal matrix."""
        return "float64" if self.variable_dtype == "float64" else "float32"

    @property
    def compute_dtype(self) -> str:
        """`keras.layers.RNN` keeps the state in its cell's `compute_dtype`, so there it is the recurrence's."""
        call = keras_loop.running_call(self)
        return self.recurrence_dtype if call and call.caller.cell is self else super().compute_dtype

    def build(self, input_shape: Shape) -> None:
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
        if self.stateful:
            self._build_state(input_shape, self.units, self.recurrence_dtype)

        # Files hold the weights in this order.
        self.kernel = self._add_parameter("kernel", (input_shape[-1], self.units))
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

    def _add_weight(self, name: str, shape: Shape, initial: Callable[[], Tensor], **options: object) -> keras.Variable:
        def initializer(shape: Shape, dtype: str | None = None) -> Tensor:
            return ops.cast(initial(), dtype)

        return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False, **options)

    def _training_options(self, prefix: str) -> dict[str, object]:
        return {option: getattr(self, f"{prefix}_{option}") for option in ("regularizer", "constraint")}

    def _add_parameter(self, name: str, shape: Shape) -> keras.Variable:
        initializer = getattr(self, f"{name}_initializer")
        return self._add_weight(
            name, shape, lambda: initializer(shape, dtype=self.variable_dtype), **self._training_options(name)
        )

    # The parametrisation's weights, under the names that the manual gives them.
    recurrent_kernel = property(lambda self: self.parametrization.omega)
    base_point = property(lambda self: self.parametrization.base_point)
    q = property(lambda self: self.parametrization.q)
    sigma = property(lambda self: self.parametrization.sigma)

    def _check_built(self) -> None:
        if not hasattr(self, "base_point"):
            raise ValueError(f"Cell '{self.name}' has no weights yet. Call it on an input, or call `build`, first.")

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

    def orthogonality_error(self) -> float:
        """‖WᵀW − I‖_F."""
        return orthogonality_error(ops.convert_to_numpy(self.recurrent_matrix()))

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
        lossless = StepWeights(
            matrix=self.recurrent_matrix(),
            kernel=read(self.kernel, dtype),
            bias=None if self.bias is None else read(self.bias, dtype),
            activate=self.activate,
        )
        return self.forgetting.apply(lossless, self.forgetting.read_shifts()) if self.forgetting else lossless

    def step(self, weights: StepWeights, projected: Tensor, state: Tensor) -> Tensor:
        """The next state, from `projected = x @ weights.kernel` and the last state. Both are `(batch, units)`."""
        sources = weights.matrix.shape[0]
        fed_back = state if sources == self.units else state[:, :sources]
        target = weights.activate(projected + fed_back @ weights.matrix, weights.bias)
        return target if weights.carry is None else state * weights.carry + target * weights.inflow

    def call(
        self,
        sequences: Tensor,
        states: Tensor | list[Tensor] | None = None,
        mask: Tensor | None = None,
        training: bool = False,
        initial_state: Tensor | list[Tensor] | None = None,
        sequences_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor | list[Tensor]]:
        self.note_run()
        if len(sequences.shape) != 2:
            initial_state = states if initial_state is None else initial_state
            return runner.run(self, self, sequences, initial_state, sequences_mask if mask is None else mask, training)
        self._check_step(sequences.shape, states)
        x = ops.cast(sequences, self.recurrence_dtype)
        state = ops.cast(runner.single_state(states), self.recurrence_dtype)
        if training:
            x, state = keras_loop.dropped_out(self, x, state)
        weights = keras_loop.weights_for_step(self)
        state = ops.cast(self.step(weights, ops.matmul(x, weights.kernel), state), self.compute_dtype)
        return state, [state] if isinstance(states, list | tuple) else state

    def note_run(self) -> None:
        """Records that the cell has computed something, beyond a shape."""
        if not self._has_run and not in_symbolic_scope():
            self._has_run = True

    def _check_step(self, shape: Shape, states: object) -> None:
        if states is None:
            raise ValueError(
                f"`{type(self).__name__}` needs sequences (batch, timesteps, features), or one step together "
                f"with `states`. Received: sequences.shape={shape} and no states."
            )

    def get_initial_state(self, batch_size: int | Tensor | None = None) -> list[Tensor]:
        keras_loop.begin_sequence(self)
        return [ops.zeros((batch_size, self.units), self.compute_dtype)]

    def _draw_mask(self, rows: int | Tensor, width: int, rate: float) -> Tensor:
        return keras.random.dropout(ops.ones((rows, width), self.recurrence_dtype), rate, seed=self.seed_generator)

    def draw_input_dropout_mask(self, rows: int | Tensor) -> Tensor:
        """A new `(rows, features)` mask."""
        return self._draw_mask(rows, self.kernel.shape[0], self.dropout)

    def draw_state_dropout_mask(self, rows: int | Tensor) -> Tensor:
        """A new `(rows, units)` mask."""
        mask = self._draw_mask(rows, self.units, self.recurrent_dropout)
        return self.forgetting.state_dropout_mask(mask) if self.forgetting else mask

    def compute_output_shape(self, sequences_shape: Shape, states_shape: Shape | list[Shape] | None = None) -> Any:
        state = (sequences_shape[0], self.units)
        if len(sequences_shape) == 2:
            self._check_step(sequences_shape, states_shape)
            return state, [state] if states_shape and isinstance(states_shape[-1], list | tuple) else state
        output = (*sequences_shape[:2], self.units) if self.return_sequences else state
        return (output, state) if self.return_state else output

    def compute_mask(self, inputs: Tensor, previous_mask: Tensor | None) -> list[Tensor | None] | None:
        return [keras.tree.flatten(previous_mask)[0], None] if self.return_sequences else None

    def save_own_variables(self, store: stored.Store) -> None:
        super().save_own_variables(store)
        # Keras leaves this out, and training would resume with the first dropout masks again.
        store[stored.SEED_STATE] = self.seed_generator.state
        if self.forgetting:
            store[stored.MEMORY] = np.array(self.memory, "float64")

    def load_own_variables(self, store: stored.Store) -> None:
        memory = stored.memory_in(store)
        if store.keys() and memory != self.memory:
            # Once the cell has run, a traced function may hold its arithmetic, which must then stay as it is.
            if memory != "lossless" or self.memory != arguments.DEFAULT_MEMORY or self._has_run or not self.built:
                raise ValueError(
                    f"These weights are those of a cell with `memory={memory!r}`, and cell '{self.name}' has "
                    f"`memory={self.memory!r}`. Pass `memory={memory!r}` where you make the layer."
                )
            self._become_lossless()
        super().load_own_variables(stored.weights_in(store))
        self.seed_generator.state.assign(store[stored.SEED_STATE])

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
        config = super().get_config() | {name: getattr(self, name) for name in (*_PLAIN_ARGUMENTS, *SEQUENCE_OPTIONS)}
        config["activation"] = activations.serialize(self.activation)
        modules = {"initializer": initializers, "regularizer": regularizers, "constraint": constraints}
        for weight in "kernel", "recurrent", "bias":
            for option, module in modules.items():
                config[f"{weight}_{option}"] = module.serialize(getattr(self, f"{weight}_{option}"))
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return super().from_config(stored.upgraded_config(config))
