"""The orRNN, pdRNN and scoRNN sequence layers."""

from typing import Any, ClassVar

import keras

from keras_ocrnn.rnn import recurrence
from keras_ocrnn.rnn.cell import OrthogonalCell
from keras_ocrnn.rnn.cells import OrRNNCell, PdRNNCell, ScoRNNCell

_CELL_ARGUMENTS = (
    "units", "activation", "use_bias", "kernel_initializer", "recurrent_initializer", "bias_initializer",
    "kernel_regularizer", "recurrent_regularizer", "bias_regularizer", "kernel_constraint", "recurrent_constraint",
    "bias_constraint", "dropout", "recurrent_dropout", "seed", "negative_ones", "update",
)  # fmt: skip


class OrthogonalRNN(keras.layers.RNN):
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
        activation: Any = "modrelu",
        use_bias: bool = True,
        kernel_initializer: Any = "glorot_uniform",
        recurrent_initializer: Any = "block_diagonal",
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        recurrent_regularizer: Any = None,
        bias_regularizer: Any = None,
        activity_regularizer: Any = None,
        kernel_constraint: Any = None,
        recurrent_constraint: Any = None,
        bias_constraint: Any = "auto",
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

    @property
    def variables(self) -> list[Any]:
        """Includes a `stateful` layer's state, which is no weight, so that JAX carries it between batches."""
        return [*super().variables, *(self.states or ())]

    def call(
        self,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: bool = False,
        sequences_mask: Any = None,
    ) -> Any:
        # Beside a second tensor such as `initial_state`, Keras hands the input's mask over as `sequences_mask`.
        return recurrence.run(
            self, self.cell, sequences, initial_state, sequences_mask if mask is None else mask, training
        )

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        cell = config.pop("cell")["config"]
        return config | {name: cell[name] for name in _CELL_ARGUMENTS}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "OrthogonalRNN":
        return cls(**config)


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
