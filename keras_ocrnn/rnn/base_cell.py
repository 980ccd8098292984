"""What every cell of this package does: the step, dropout, states, and the ways to be called."""

from collections.abc import Callable
from typing import Any

import keras
from keras import constraints, initializers, ops, regularizers

# Keras has no public way to tell a run for shapes from a real one; tests/test_stored.py guards this one.
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

from keras_ocrnn.native.automatic_xla import TakesAnyLength
from keras_ocrnn.native.seam import exact_matmul
from keras_ocrnn.native.tensor import Shape, Tensor
from keras_ocrnn.orthogonal import orthogonality_error
from keras_ocrnn.rnn import arguments, keras_loop, stored
from keras_ocrnn.rnn import sequences as runner
from keras_ocrnn.rnn.arguments import Identifier, Memory
from keras_ocrnn.rnn.stateful import CarriesState
from keras_ocrnn.rnn.step import StepWeights

SEQUENCE_OPTIONS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "zero_output_for_mask")
COMMON_ARGUMENTS = (
    "units", "use_bias", "kernel_initializer", "bias_initializer", "kernel_regularizer", "bias_regularizer",
    "kernel_constraint", "dropout", "recurrent_dropout", "seed",
)  # fmt: skip
_PLAIN_ARGUMENTS = ("units", "use_bias", "dropout", "recurrent_dropout", "seed", "memory")


class BaseCell(TakesAnyLength, CarriesState, keras_loop.SequenceDropout):
    """A cell that turns its state by an orthogonal matrix W. `OrthogonalCell` describes the arguments.

    A subclass sets `memory` and `bias_constraint`, and has the methods that raise `NotImplementedError` here.
    """

    memory: Memory
    kernel: keras.Variable
    bias: keras.Variable | None

    def __init__(
        self,
        units: int,
        use_bias: bool,
        kernel_initializer: Identifier,
        bias_initializer: Identifier,
        kernel_regularizer: Identifier,
        bias_regularizer: Identifier,
        kernel_constraint: Identifier,
        dropout: float,
        recurrent_dropout: float,
        seed: int | None,
        **kwargs: Any,
    ) -> None:
        options = {name: kwargs.pop(name, False) for name in SEQUENCE_OPTIONS}
        super().__init__(**kwargs)
        for name, value in options.items():
            setattr(self, name, value)
        self.units = arguments.checked_integer("units", units, 1, arguments.MAX_UNITS)
        self.state_size = self.output_size = self.units
        self.dropout = arguments.checked_fraction("dropout", dropout)
        self.recurrent_dropout = arguments.checked_fraction("recurrent_dropout", recurrent_dropout)
        self.use_bias = use_bias
        self.kernel_initializer = initializers.get(kernel_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = regularizers.get(kernel_regularizer)
        self.bias_regularizer = regularizers.get(bias_regularizer)
        self.kernel_constraint = constraints.get(kernel_constraint)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)
        self._has_run = False

    def _add_weights(self, features: int) -> None:
        """Makes `kernel`, `bias` and the weights of W."""
        raise NotImplementedError

    def recurrent_matrix(self) -> Tensor:
        """The orthogonal matrix W, of shape `(units, units)`, from the current weights."""
        raise NotImplementedError

    def prepare(self) -> StepWeights:
        """What `step` needs, from the current weights. A loop calls it once per sequence."""
        raise NotImplementedError

    def scan(self, batch: runner.Sequences, options: runner.Options, training: bool) -> runner.Outputs:
        """Runs the cell over a batch, by the fastest path that is safe here."""
        raise NotImplementedError

    def draw_state_dropout_mask(self, rows: int | Tensor) -> Tensor:
        """A new `(rows, units)` mask."""
        raise NotImplementedError

    @property
    def recurrence_dtype(self) -> str:
        """The type the recurrence runs in. 16 bits cannot hold an orthogonal matrix."""
        return arguments.recurrence_dtype(self)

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
        self._add_weights(input_shape[-1])

    def _add_weight(self, name: str, shape: Shape, initial: Callable[[], Tensor], **options: object) -> keras.Variable:
        initializer = arguments.as_initializer(initial)
        return self.add_weight(name=name, shape=shape, initializer=initializer, autocast=False, **options)

    def _training_options(self, prefix: str) -> dict[str, object]:
        return {option: getattr(self, f"{prefix}_{option}") for option in ("regularizer", "constraint")}

    def _add_parameter(self, name: str, shape: Shape) -> keras.Variable:
        initializer = getattr(self, f"{name}_initializer")
        return self._add_weight(
            name, shape, lambda: initializer(shape, dtype=self.variable_dtype), **self._training_options(name)
        )

    def _check_built(self) -> None:
        if not hasattr(self, "kernel"):
            raise ValueError(f"Cell '{self.name}' has no weights yet. Call it on an input, or call `build`, first.")

    def orthogonality_error(self) -> float:
        """‖WᵀW − I‖_F."""
        return orthogonality_error(ops.convert_to_numpy(self.recurrent_matrix()))

    @property
    def can_rebase(self) -> bool:
        """Whether the cell has a base point for `OCRNNModel` to move."""
        return False

    def step(self, weights: StepWeights, projected: Tensor, state: Tensor) -> Tensor:
        """The next state, from `projected = x @ weights.kernel` and the last state. Both are `(batch, units)`."""
        sources = weights.matrix.shape[0]
        fed_back = state if sources == self.units else state[:, :sources]
        target = weights.activate(projected + exact_matmul(fed_back, weights.matrix), weights.bias)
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
        stored.save_extras(self, store)

    def load_own_variables(self, store: stored.Store) -> None:
        if store.keys():
            self._adopt_memory(stored.memory_in(store))
        stored.check_memory(self, store)
        super().load_own_variables(stored.weights_in(store))
        self.seed_generator.state.assign(store[stored.SEED_STATE])

    def _adopt_memory(self, memory: Memory) -> None:
        """Lets a cell take the memory of the weights that it is about to load, where that is safe."""

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | {name: getattr(self, name) for name in (*_PLAIN_ARGUMENTS, *SEQUENCE_OPTIONS)}
        modules = {"initializer": initializers, "regularizer": regularizers, "constraint": constraints}
        for weight in "kernel", "bias":
            for option, module in modules.items():
                config[f"{weight}_{option}"] = module.serialize(getattr(self, f"{weight}_{option}"))
        return config
