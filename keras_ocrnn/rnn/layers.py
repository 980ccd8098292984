"""The orRNN, pdRNN and scoRNN sequence layers."""

from typing import Any, ClassVar, Self

import keras

from keras_ocrnn.native.tensor import Shape, Tensor
from keras_ocrnn.rnn import sequences as runner
from keras_ocrnn.rnn import stored
from keras_ocrnn.rnn.arguments import Identifier, Memory
from keras_ocrnn.rnn.cell import OrthogonalCell
from keras_ocrnn.rnn.cells import OrRNNCell, PdRNNCell, ScoRNNCell
from keras_ocrnn.rnn.stateful import CarriesState

_CELL_ARGUMENTS = (
    "units", "activation", "use_bias", "kernel_initializer", "recurrent_initializer", "bias_initializer",
    "kernel_regularizer", "recurrent_regularizer", "bias_regularizer", "kernel_constraint", "recurrent_constraint",
    "bias_constraint", "dropout", "recurrent_dropout", "seed", "negative_ones", "update", "memory",
)  # fmt: skip


class OrthogonalRNN(CarriesState, keras.layers.RNN):
    """An `OrthogonalCell` over whole sequences, with the arguments of `keras.layers.SimpleRNN`.

    Args:
        activity_regularizer: Regularizer for the layer's output.
        return_sequences: Whether to return every output, or only the last.
        return_state: Whether to return the final state after the output.
        go_backwards: Whether to read the input backwards and return the reversed sequence.
        stateful: Whether each row of a batch starts from that row's final state in the batch before.
        unroll: Whether the portable path writes its loop out step by step.

    The other arguments are those of `OrthogonalCell`, and are attributes of the layer too.

    Call arguments:
        sequences: A tensor `(batch, timesteps, features)`.
        initial_state: The state before the first step, `(batch, units)`. Defaults to zeros.
        mask: Booleans `(batch, timesteps)`; steps marked `False` are skipped.
        training: Whether dropout applies.

    Example:

    ```python
    x = np.random.random((32, 100, 8)).astype("float32")
    ko.OrRNN(64)(x)  # (32, 64)
    outputs, state = ko.OrRNN(64, return_sequences=True, return_state=True)(x)
    ```
    """

    cell_class: ClassVar[type[OrthogonalCell]]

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
        activity_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        recurrent_constraint: Identifier = None,
        bias_constraint: Identifier = "auto",
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        seed: int | None = None,
        negative_ones: int | None = None,
        update: str = "exact",
        memory: Memory | None = None,
        **kwargs: Any,
    ) -> None:
        given = locals()
        cell = self.cell_class(
            **{name: given[name] for name in _CELL_ARGUMENTS},
            dtype=kwargs.get("dtype"),
            trainable=kwargs.get("trainable", True),
            name="cell",
        )
        super().__init__(
            cell,
            return_sequences=return_sequences,
            return_state=return_state,
            go_backwards=go_backwards,
            stateful=stateful,
            unroll=unroll,
            activity_regularizer=activity_regularizer,
            **kwargs,
        )
        self.input_spec = [keras.InputSpec(ndim=3)]
        self.supports_masking = True

    def build(self, sequences_shape: Shape, initial_state_shape: Shape | None = None) -> None:
        if self.stateful:
            self._build_state(sequences_shape, self.cell.units, self.cell.recurrence_dtype)
        super().build(sequences_shape, initial_state_shape)

    def call(
        self,
        sequences: Tensor,
        initial_state: Tensor | list[Tensor] | None = None,
        mask: Tensor | None = None,
        training: bool = False,
        sequences_mask: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        self.cell.note_run()
        # Beside a second tensor such as `initial_state`, Keras hands the input's mask over as `sequences_mask`.
        return runner.run(self, self.cell, sequences, initial_state, sequences_mask if mask is None else mask, training)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        cell = config.pop("cell")["config"]
        return config | {name: cell[name] for name in _CELL_ARGUMENTS}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**stored.upgraded_config(config))


def _cell_attribute(name: str) -> property:
    return property(lambda layer: getattr(layer.cell, name))


for _name in _CELL_ARGUMENTS:
    setattr(OrthogonalRNN, _name, _cell_attribute(_name))


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class OrRNN(OrthogonalRNN):
    """`OrRNNCell` over whole sequences. `OrthogonalRNN` lists the arguments."""

    cell_class = OrRNNCell


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class PdRNN(OrthogonalRNN):
    """`PdRNNCell` over whole sequences. `OrthogonalRNN` lists the arguments."""

    cell_class = PdRNNCell


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class ScoRNN(OrthogonalRNN):
    """`ScoRNNCell` over whole sequences. `OrthogonalRNN` lists the arguments."""

    cell_class = ScoRNNCell
