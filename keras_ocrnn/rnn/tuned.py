"""The tuned recurrence as one TensorFlow operation, W's construction included."""

from typing import Any

import numpy as np
import tensorflow as tf

from keras_ocrnn.native import bridge
from keras_ocrnn.rnn import kernels
from keras_ocrnn.rnn.recurrence import Options, check_shapes, portable

_ABSENT_2D, _ABSENT_3D = np.empty((0, 0), np.float32), np.empty((0, 0, 0), np.float32)


def tuned(
    cell: Any,
    options: Options,
    training: bool,
    x: Any,
    initial: Any,
    kernel: Any,
    stored: Any,
    bias: Any,
    base: Any,
    keep: Any,
    mask: Any,
) -> tuple[Any, Any]:
    """Returns what `portable` returns.

    Outside training no states are stored; a gradient then costs a second forward pass.
    """
    n, sequences, parametrization = cell.units, options.return_sequences, cell.parametrization
    activation = kernels.ACTIVATIONS.index(cell.fused_activation)

    def prepare(*arrays: Any) -> tuple[kernels.Problem, np.ndarray, np.ndarray]:
        x, initial, kernel, stored, bias, base, keep, mask = arrays
        check_shapes(cell, x, initial, mask)  # The kernels check nothing, and tracing may not have known.
        batch, length, _ = x.shape
        problem = kernels.Problem(
            x,
            np.zeros((batch, n), np.float32) if initial is None else initial,
            _ABSENT_2D if keep is None else keep,
            np.zeros(n, np.float32) if bias is None else bias,
            *kernels.schedule(mask, batch, length, options.go_backwards),
            activation,
            options.go_backwards,
            options.zero_output_for_mask,
        )
        return problem, parametrization.matrix(stored, base), kernel

    def forward(*arrays: Any) -> tuple[np.ndarray, np.ndarray]:
        y, final = kernels.forward(*prepare(*arrays), sequences or bool(training))
        return final, y

    def backward(*arrays: Any) -> tuple[np.ndarray, ...]:
        _, _, _, stored, _, base, _, _, _, y, dfinal, *dy = arrays
        setting = prepare(*arrays[:8])
        if not len(y):
            y, _ = kernels.forward(*setting, True)
        dx, dinitial, dmatrix, dkernel, dbias = kernels.backward(*setting, y, dy[0] if dy else _ABSENT_3D, dfinal)
        return dx, dinitial, dkernel, parametrization.gradient(stored, base, dmatrix), dbias

    shapes = [(x.shape[0], n), (*x.shape[:2], n)][: 1 + sequences]
    final, *y = bridge.apply(
        forward,
        backward,
        lambda *tensors: portable(cell, options, *tensors)[::-1][: len(shapes)],
        inputs=[x, initial, kernel, stored, bias],
        constants=[base, keep, mask],
        shapes=shapes,
        saved=2 - len(shapes),
    )
    if sequences:
        return y[0], final
    # The last output is the final state, or zero where Keras outputs zero at a masked step.
    if mask is not None and options.zero_output_for_mask:
        return tf.where(mask[:, 0 if options.go_backwards else -1, None], final, 0.0), final
    if mask is not None and initial is not None:
        return tf.where(tf.reduce_any(mask, 1, keepdims=True), final, 0.0), final
    return final, final
