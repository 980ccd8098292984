"""The orRNN, pdRNN and scoRNN sequence layers."""

from typing import Any, ClassVar, Self

import keras

from keras_ocrnn.rnn import stored
from keras_ocrnn.rnn.arguments import Identifier, Memory
from keras_ocrnn.rnn.base_cell import COMMON_ARGUMENTS
from keras_ocrnn.rnn.base_layer import BaseRNN
from keras_ocrnn.rnn.cell import OrthogonalCell
from keras_ocrnn.rnn.cells import OrRNNCell, PdRNNCell, ScoRNNCell


class OrthogonalRNN(BaseRNN):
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
    cell_arguments = (
        *COMMON_ARGUMENTS, "activation", "recurrent_initializer", "recurrent_regularizer", "recurrent_constraint",
        "bias_constraint", "negative_ones", "update", "memory",
    )  # fmt: skip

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
        super().__init__(locals(), **kwargs)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**stored.upgraded_config(config))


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
