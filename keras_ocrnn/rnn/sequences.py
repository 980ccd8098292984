"""A cell's pass over whole sequences: what the sequence layer and the bare cell share."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import keras
from keras import ops

from keras_ocrnn.native.seam import uncompiled
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.step import StepWeights

if TYPE_CHECKING:
    from keras_ocrnn.rnn.base_cell import BaseCell


class Options(NamedTuple):
    """The arguments of `keras.layers.RNN` that shape the loop."""

    return_sequences: bool
    go_backwards: bool
    zero_output_for_mask: bool
    unroll: bool

    @classmethod
    def of(cls, layer: keras.Layer) -> Options:
        return cls(*(getattr(layer, name) for name in cls._fields))


class Sequences(NamedTuple):
    """One batch. The tensors of floats are in the recurrence's type."""

    x: Tensor  # (batch, length, features)
    initial_state: Tensor | None = None  # (batch, units)
    mask: Tensor | None = None  # (batch, length)
    state_dropout_mask: Tensor | None = None  # (batch, units)


class Outputs(NamedTuple):
    output: Tensor  # At every step if the options return sequences, and else at the last.
    final_state: Tensor


class _BareStep:
    """A function as the smallest cell that `keras.layers.RNN` accepts."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor], units: int) -> None:
        self.function = function
        self.state_size = units

    def call(self, inputs: Tensor, states: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        state = self.function(inputs, states[0])
        return state, [state]

    __call__ = call


def portable_scan(cell: BaseCell, weights: StepWeights, batch: Sequences, options: Options) -> Outputs:
    """Runs `cell.step` in Keras's own loop, because `keras.ops.scan` has no gradient under TensorFlow's XLA."""

    def step(projected: Tensor, state: Tensor) -> Tensor:
        dropout = batch.state_dropout_mask
        return cell.step(weights, projected, state if dropout is None else state * dropout)

    initial = batch.initial_state
    if initial is None:
        initial = ops.zeros((ops.shape(batch.x)[0], cell.units), batch.x.dtype)
    loop = keras.layers.RNN(_BareStep(step, cell.units), name="loop", **options._asdict())
    last, outputs, states = loop.inner_loop(ops.matmul(batch.x, weights.kernel), [initial], batch.mask)
    return Outputs(outputs if options.return_sequences else last, states[0])


def check_shapes(batch: Sequences, features: int, units: int) -> None:
    """Raises if a dimension that is known does not fit."""
    shape = tuple(batch.x.shape)
    expected = [
        ("sequences", batch.x, (None, None, features)),
        ("initial_state", batch.initial_state, (shape[0], units)),
        ("mask", batch.mask, shape[:2]),
    ]
    for name, tensor, wanted in expected:
        if tensor is None:
            continue
        found = tuple(tensor.shape)
        if len(found) != len(wanted) or any(
            None not in pair and pair[0] != pair[1] for pair in zip(found, wanted, strict=True)
        ):
            raise ValueError(f"Expected `{name}` to have shape {wanted}. Received: {name}.shape={found}")
    if shape[1] == 0:
        raise ValueError(f"Expected `sequences` to have at least one time step. Received: sequences.shape={shape}")


def single_state(states: Tensor | list[Tensor]) -> Tensor:
    """The one tensor in `states`, which may be wrapped in a list."""
    flat = keras.tree.flatten(states)
    if len(flat) != 1:
        raise ValueError(f"This cell has one state. Received {len(flat)} state tensors.")
    return flat[0]


def as_step_mask(mask: Tensor | list[Tensor] | None) -> Tensor | None:
    """Booleans `(batch, length)`, from a mask in any form that `keras.layers.RNN` takes."""
    bare = keras.tree.flatten(mask)[0]
    return None if bare is None else ops.cast(ops.squeeze(bare, 2) if len(bare.shape) == 3 else bare, "bool")


def _with_dropout(cell: BaseCell, batch: Sequences) -> Sequences:
    rows = ops.shape(batch.x)[0]
    if cell.dropout:
        batch = batch._replace(x=batch.x * ops.expand_dims(cell.draw_input_dropout_mask(rows), 1))
    if cell.recurrent_dropout:
        batch = batch._replace(state_dropout_mask=cell.draw_state_dropout_mask(rows))
    return batch


@uncompiled
def run(
    layer: keras.Layer,
    cell: BaseCell,
    sequences: Tensor,
    initial_state: Tensor | list[Tensor] | None,
    mask: Tensor | None,
    training: bool,
) -> Tensor | tuple[Tensor, Tensor]:
    """Does what `keras.layers.RNN.call` does, with the settings and the states of `layer`."""
    if layer.unroll and sequences.shape[1] is None:
        raise ValueError(
            f"`unroll=True` needs a known number of time steps. Received: sequences.shape={sequences.shape}"
        )
    dtype = cell.recurrence_dtype
    if initial_state is None and layer.stateful:
        initial_state = ops.copy(layer.states[0])  # torch would overwrite what the gradient still needs.
    initial = None if initial_state is None else ops.cast(single_state(initial_state), dtype)
    batch = Sequences(ops.cast(sequences, dtype), initial, as_step_mask(mask))
    check_shapes(batch, cell.kernel.shape[0], cell.units)

    output, final_state = cell.scan(_with_dropout(cell, batch) if training else batch, Options.of(layer), training)
    if layer.stateful:
        layer.states[0].assign(final_state)
    output = ops.cast(output, layer.compute_dtype)
    return (output, ops.cast(final_state, layer.compute_dtype)) if layer.return_state else output
