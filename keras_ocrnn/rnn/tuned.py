"""The tuned recurrence as one TensorFlow operation, and the check of which cells it serves."""

from collections.abc import Sequence
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.native import bridge
from keras_ocrnn.native.simd import LANES
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn import kernels
from keras_ocrnn.rnn.activations import FADE, Activation, LeakyReLU6, fading_relu, modrelu
from keras_ocrnn.rnn.cell import OrthogonalCell
from keras_ocrnn.rnn.kernels import KernelActivation, Kind
from keras_ocrnn.rnn.sequences import Options, Outputs, Sequences, check_shapes, portable_scan
from keras_ocrnn.rnn.step import StepWeights, is_method
from keras_ocrnn.rnn.weight_sources import WeightSource, weight_source

_ABSENT_2D, _ABSENT_3D = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)


class _Arguments(NamedTuple):
    """The operation's tensors, or their arrays. The last two are those of the `WeightSource`."""

    batch: Sequences
    inputs: list[Tensor | None]
    constants: list[Tensor]


_KNOWN = (
    (modrelu, KernelActivation(Kind.MODRELU)),
    (keras.activations.tanh, KernelActivation(Kind.TANH)),
    (keras.activations.linear, KernelActivation(Kind.TWO_SLOPES)),
    (keras.activations.relu, KernelActivation(Kind.TWO_SLOPES, 0.0)),
    (fading_relu, KernelActivation(Kind.TWO_SLOPES, 0.0, FADE)),
)


def _for_kernel(activation: Activation) -> KernelActivation | None:
    if type(activation) is LeakyReLU6:
        return KernelActivation(Kind.TWO_SLOPES, activation.leaks, bend=activation.BEND)
    return next((known for function, known in _KNOWN if function is activation), None)


def supports(cell: OrthogonalCell, source: WeightSource) -> bool:
    """Whether the kernels compute what `cell.step` does with these weights."""
    return (
        is_method(cell.step, cell, OrthogonalCell.step)
        and is_method(source.activate, cell, OrthogonalCell.activate)
        and _for_kernel(cell.activation) is not None
        and source.has_usual_shapes
    )


def scan(cell: OrthogonalCell, batch: Sequences, options: Options, training: bool) -> Outputs:
    """Returns what `portable_scan` returns, and leaves to it any cell that the kernels do not know.

    Outside training no states are stored; a gradient then costs a second forward pass.
    """
    source = weight_source(cell)
    if not supports(cell, source):
        return portable_scan(cell, source.portable(source.inputs, source.constants), batch, options)
    n, activation = cell.units, _for_kernel(cell.activation)
    assert activation is not None
    count = len(batch) + len(source.inputs) + len(source.constants)

    def unpack(values: Sequence[Tensor]) -> _Arguments:
        """In the order of the operation's inputs and constants, below."""
        x, initial_state, *stored, mask, state_dropout_mask = values
        split = len(source.inputs)
        return _Arguments(Sequences(x, initial_state, mask, state_dropout_mask), stored[:split], stored[split:])

    def problem(given: Sequences, weights: StepWeights) -> kernels.Problem:
        # The kernels check nothing, and tracing may not have known the shapes.
        check_shapes(given, len(weights.kernel), n)
        rows, length, _ = given.x.shape
        counts, times = kernels.schedule(given.mask, rows, length, options.go_backwards)
        return kernels.Problem(
            x=given.x,
            initial=np.zeros((rows, n), np.float32) if given.initial_state is None else given.initial_state,
            dropout=_ABSENT_2D if given.state_dropout_mask is None else given.state_dropout_mask,
            per_unit=kernels.per_unit_table(n, activation, weights),
            counts=counts,
            times=times,
            kind=int(activation.kind),
            sources=len(weights.matrix),
            first_smoothed=n + LANES if weights.carry is None else source.first_smoothed,
            backwards=options.go_backwards,
            zero_masked=options.zero_output_for_mask,
        )

    def forward(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        given = unpack(arrays)
        weights = source.in_numpy(given.inputs, given.constants).weights
        y, final = kernels.forward(problem(given.batch, weights), weights, options.return_sequences or training)
        return final, y

    def backward(*arrays: np.ndarray) -> list[np.ndarray]:
        given = unpack(arrays[:count])
        _, y, dfinal, *dy = arrays[count:]
        weights, pull_back = source.in_numpy(given.inputs, given.constants)
        setting = problem(given.batch, weights)
        if not len(y):
            y, _ = kernels.forward(setting, weights, True)
        found = kernels.backward(setting, weights, y, dy[0] if dy else _ABSENT_3D, dfinal)
        return [found.x, found.initial, *pull_back(found.weights)]

    def portable(*tensors: Tensor) -> list[Tensor]:
        given = unpack(tensors)
        output, final = portable_scan(cell, source.portable(given.inputs, given.constants), given.batch, options)
        return [final, output] if options.return_sequences else [final]

    final_shape, sequence_shape = (batch.x.shape[0], n), (*batch.x.shape[:2], n)
    final, *y = bridge.apply(
        forward,
        backward,
        portable,
        inputs=[batch.x, batch.initial_state, *source.inputs],
        constants=[*source.constants, batch.mask, batch.state_dropout_mask],
        shapes=[final_shape, sequence_shape] if options.return_sequences else [final_shape],
        saved=0 if options.return_sequences else 1,
    )
    return Outputs(y[0] if y else _last_output(final, batch, options), final)


def _last_output(final: Tensor, batch: Sequences, options: Options) -> Tensor:
    """The final state, or zero where Keras outputs zero at a masked step."""
    if batch.mask is not None and options.zero_output_for_mask:
        return tf.where(batch.mask[:, 0 if options.go_backwards else -1, None], final, 0.0)
    if batch.mask is not None and batch.initial_state is not None:
        return tf.where(tf.reduce_any(batch.mask, 1, keepdims=True), final, 0.0)
    return final
