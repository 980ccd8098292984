"""What every sequence layer of this package does with its cell."""

import operator
from typing import Any, ClassVar

import keras

from keras_ocrnn.native.automatic_xla import TakesAnyLength
from keras_ocrnn.native.tensor import Shape, Tensor
from keras_ocrnn.rnn import sequences as runner
from keras_ocrnn.rnn.base_cell import BaseCell
from keras_ocrnn.rnn.stateful import CarriesState

_LAYER_ARGUMENTS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "activity_regularizer")


class BaseRNN(TakesAnyLength, CarriesState, keras.layers.RNN):
    """Makes a cell and runs it over whole sequences.

    Args:
        given: The arguments of the subclass's constructor, by name.
        **kwargs: The usual layer arguments.

    Attributes:
        cell_class: The cell to make.
        cell_arguments: The arguments that go to the cell. Each is an attribute of the layer too.
    """

    cell_class: ClassVar[type[BaseCell]]
    cell_arguments: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in vars(cls).get("cell_arguments", ()):
            setattr(cls, name, property(operator.attrgetter(f"cell.{name}")))

    def __init__(self, given: dict[str, Any], **kwargs: Any) -> None:
        cell = self.cell_class(
            **{name: given[name] for name in self.cell_arguments},
            dtype=kwargs.get("dtype"),
            trainable=kwargs.get("trainable", True),
            name="cell",
        )
        cell.has_a_say = False
        super().__init__(cell, **{name: given[name] for name in _LAYER_ARGUMENTS}, **kwargs)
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
        return config | {name: cell[name] for name in self.cell_arguments}
