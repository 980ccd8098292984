"""The sequence layer of damped plane rotations."""

from typing import Any, Self

import keras

from keras_ocrnn.rnn.arguments import DEFAULT_MEMORY, Identifier
from keras_ocrnn.rnn.base_cell import COMMON_ARGUMENTS
from keras_ocrnn.rnn.base_layer import BaseRNN
from keras_ocrnn.rnn.rotation.cell import RotationRNNCell


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class RotationRNN(BaseRNN):
    """A `RotationRNNCell` over whole sequences: a learned bank of linear filters.

    The layer is linear, so a classifier needs a nonlinearity after it. `RotationStack` is that network.

    Args:
        activity_regularizer: Regularizer for the layer's output.
        return_sequences: Whether to return every output, or only the last.
        return_state: Whether to return the final state after the output.
        go_backwards: Whether to read the input backwards and return the reversed sequence.
        stateful: Whether each row of a batch starts from that row's final state in the batch before.
        unroll: As in `keras.layers.RNN`, it needs a known length. There is no loop over steps to write out.

    The other arguments are those of `RotationRNNCell`, and are attributes of the layer too. The call
    arguments are those of `OrthogonalRNN`.

    Example:

    ```python
    x = np.random.random((32, 100, 8)).astype("float32")
    ko.RotationRNN(64, return_sequences=True)(x)  # (32, 100, 64)
    ```
    """

    cell_class = RotationRNNCell
    cell_arguments = (*COMMON_ARGUMENTS, "time_constant_initializer", "angle_initializer", "bias_constraint", "memory")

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
        activity_regularizer: Identifier = None,
        kernel_constraint: Identifier = None,
        bias_constraint: Identifier = None,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        return_sequences: bool = False,
        return_state: bool = False,
        go_backwards: bool = False,
        stateful: bool = False,
        unroll: bool = False,
        seed: int | None = None,
        memory: float = DEFAULT_MEMORY,
        **kwargs: Any,
    ) -> None:
        super().__init__(locals(), **kwargs)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)
