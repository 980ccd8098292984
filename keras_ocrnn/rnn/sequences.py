"""A cell's pass over whole sequences: what the sequence layer and the bare cell share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from keras_ocrnn.native.choice import tuned_here


@dataclass(frozen=True)
class Options:
    """The arguments of `keras.layers.RNN` that shape the loop."""

    return_sequences: bool
    go_backwards: bool
    zero_output_for_mask: bool
    unroll: bool


class _Step:
    """A function as the smallest cell that `keras.layers.RNN` accepts."""

    def __init__(self, function: Callable[[Any, Any], Any], units: int) -> None:
        self.function, self.state_size = function, units

    def call(self, inputs: Any, states: Any) -> tuple[Any, list[Any]]:
        h = self.function(inputs, states[0])
        return h, [h]

    __call__ = call


def portable(
    cell: Any,
    options: Options,
    x: Any,
    initial: Any,
    kernel: Any,
    stored: Any,
    bias: Any,
    base: Any,
    keep: Any,
    mask: Any,
) -> tuple[Any, Any]:
    """The output and the final state, in `keras.ops`.

    The loop is Keras's own, because `keras.ops.scan` cannot be differentiated under TensorFlow's XLA.
    """
    matrix = cell.parametrization.portable(stored, base)
    step = _Step(lambda driven, h: cell.activate(driven + (h if keep is None else h * keep) @ matrix, bias), cell.units)
    if initial is None:
        initial = ops.zeros((ops.shape(x)[0], cell.units), x.dtype)
    last, outputs, states = keras.layers.RNN(step, name="loop", **vars(options)).inner_loop(
        ops.matmul(x, kernel), [initial], mask
    )
    return outputs if options.return_sequences else last, states[0]


def recur(cell: Any, options: Options, x: Any, initial: Any, mask: Any, training: bool) -> tuple[Any, Any]:
    """The output and the final state, by the fastest path that is safe here."""
    keep = None
    if training and cell.dropout:
        x = x * cell.draw_dropout_mask(ops.shape(x)[0], x.shape[-1], cell.dropout)[:, None]
    if training and cell.recurrent_dropout:
        keep = cell.draw_dropout_mask(ops.shape(x)[0], cell.units, cell.recurrent_dropout)
    kernel, bias, (stored, base) = cell.read("kernel"), cell.read("bias"), cell.matrix_arguments()

    if cell.recurrence_dtype == "float32" and cell.fused_activation and tuned_here():
        from keras_ocrnn.rnn.tuned import tuned

        return tuned(cell, options, training, x, initial, kernel, stored, bias, base, keep, mask)
    return portable(cell, options, x, initial, kernel, stored, bias, base, keep, mask)


def check_shapes(cell: Any, x: Any, initial: Any, mask: Any) -> None:
    """Raises if a dimension that is known does not fit."""
    shape = tuple(x.shape)
    expected = [("sequences", x, (None, None, cell.kernel.shape[0]))]
    expected += [("initial_state", initial, (shape[0], cell.units)), ("mask", mask, shape[:2])]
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


def single_state(states: Any) -> Any:
    """The one tensor in `states`, which may be wrapped in a list."""
    flat = keras.tree.flatten(states)
    if len(flat) != 1:
        raise ValueError(f"An orthogonal cell has one state. Received {len(flat)} state tensors.")
    return flat[0]


def run(layer: Any, cell: Any, sequences: Any, initial_state: Any, mask: Any, training: bool) -> Any:
    """Does what `keras.layers.RNN.call` does, with the settings and the states of `layer`."""
    options = Options(layer.return_sequences, layer.go_backwards, layer.zero_output_for_mask, layer.unroll)
    if options.unroll and sequences.shape[1] is None:
        raise ValueError(
            f"`unroll=True` needs a known number of time steps. Received: sequences.shape={sequences.shape}"
        )
    dtype = cell.recurrence_dtype
    x = ops.cast(sequences, dtype)
    if initial_state is None and layer.stateful:
        initial_state = layer.states
    initial = None if initial_state is None else ops.cast(single_state(initial_state), dtype)
    mask = keras.tree.flatten(mask)[0]
    if mask is not None:
        mask = ops.cast(ops.squeeze(mask, 2) if len(mask.shape) == 3 else mask, "bool")
    check_shapes(cell, x, initial, mask)
    output, final = cell.recur(options, x, initial, mask, training)
    if layer.stateful:
        layer.states[0].assign(ops.cast(final, layer.states[0].dtype))
    output = ops.cast(output, layer.compute_dtype)
    return (output, ops.cast(final, layer.compute_dtype)) if layer.return_state else output
