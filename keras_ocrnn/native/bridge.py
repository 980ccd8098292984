"""Makes kernels TensorFlow operations, and a pair of them a differentiable one."""

import sys
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from keras_ocrnn.native.operation import Operation
from keras_ocrnn.native.tensor import Shape, Tensor

Kernel = Callable[..., Sequence[np.ndarray]]
Function = Callable[..., Sequence[Tensor]]
# Elsewhere the C API is in a library of another name, and the threads are not the same.
_HAS_CUSTOM_OPS = sys.platform == "linux"


def _call_back(kernel: Kernel, values: Sequence[Tensor | float | None], count: int) -> list[Tensor]:
    """Runs a kernel on the memory of those `values` that are tensors. It returns `count` arrays."""
    tensors: list[Tensor] = [value for value in values if tf.is_tensor(value)]
    others = {place: value for place, value in enumerate(values) if not tf.is_tensor(value)}
    places = range(len(values))

    def call(*arrays: np.ndarray) -> Sequence[np.ndarray]:
        supply = iter(arrays)
        return kernel(*(others[place] if place in others else next(supply) for place in places))

    if tf.executing_eagerly():  # Here `tf.numpy_function` would copy its inputs.
        return [tf.convert_to_tensor(array) for array in call(*(np.asarray(memoryview(t)) for t in tensors))]
    return tf.nest.flatten(tf.numpy_function(call, tensors, [tf.float32] * count, stateful=False))


def run(operation: Operation, *given: Tensor | float | None) -> list[Tensor]:
    """The operation's results, without a gradient. `None` stands for an absent array."""
    if tf.executing_eagerly() or not _HAS_CUSTOM_OPS:
        return _call_back(operation, given, len(operation.results))
    from keras_ocrnn.native import custom_op

    return custom_op.add_to_graph(operation, given)


def differentiable(
    forward: Function,
    backward: Function,
    portable: Function,
    inputs: Sequence[Tensor | None],
    constants: Sequence[Tensor | None],
    shapes: Sequence[Shape],
) -> list[Tensor]:
    """Returns the outputs of `forward`, with `backward` as their gradient.

    Args:
        forward: Takes `*inputs, *constants`. Returns the outputs, and then whatever else `backward` needs.
        backward: Takes `*inputs, *constants`, all that `forward` returned, and the gradient of
            each output. Returns one gradient per input, of which those for absent ones are not read.
        portable: The outputs of `forward` in `keras.ops`, for derivatives of higher order.
        inputs: float32 tensors to differentiate for; `None` for an absent one.
        constants: Other tensors, or `None`.
        shapes: The static shape of each output.
    """
    places = [i for i, tensor in enumerate(inputs) if tensor is not None]

    def arguments(values: Sequence[Tensor]) -> list[Tensor | None]:
        filled = dict(zip(places, values, strict=True))
        return [*(filled.get(i) for i in range(len(inputs))), *constants]

    @tf.custom_gradient
    def operation(*values: Tensor) -> tuple[Sequence[Tensor], Function]:
        results = forward(*arguments(values))
        for result, shape in zip(results, shapes, strict=False):
            result.set_shape(shape)

        @tf.custom_gradient
        def gradient(*both: Tensor) -> tuple[Sequence[Tensor], Function]:
            point, upstream = both[: len(values)], both[len(values) :]
            for_inputs = backward(*arguments(point), *results, *upstream)
            gradients = [for_inputs[i] for i in places]
            for result, value in zip(gradients, values, strict=True):
                result.set_shape(value.shape)

            def second_gradient(*directions: Tensor) -> Sequence[Tensor]:
                zero = tf.UnconnectedGradients.ZERO
                with tf.GradientTape() as outer:
                    outer.watch(both)
                    with tf.GradientTape() as inner:
                        inner.watch(point)
                        outputs = portable(*arguments(point))
                    first = inner.gradient(list(outputs), list(point), list(upstream), zero)
                    first = [tf.convert_to_tensor(g) for g in first]
                return outer.gradient(first, list(both), list(directions), zero)

            return gradients, second_gradient

        return results[: len(shapes)], lambda *upstream: gradient(*values, *map(tf.convert_to_tensor, upstream))

    return list(operation(*(tf.convert_to_tensor(inputs[i]) for i in places)))


def apply(
    forward: Kernel,
    backward: Kernel,
    portable: Function,
    inputs: Sequence[Tensor | None],
    constants: Sequence[Tensor | None],
    shapes: Sequence[Shape],
    saved: int = 0,
) -> list[Tensor]:
    """As `differentiable`, for Python functions of NumPy arrays. `forward` returns `saved` arrays after its outputs."""
    places = [i for i, tensor in enumerate(inputs) if tensor is not None]

    def present_gradients(*arrays: np.ndarray) -> list[np.ndarray]:
        gradients = backward(*arrays)
        return [gradients[i] for i in places]

    def outputs(*tensors: Tensor) -> list[Tensor]:
        return _call_back(forward, tensors, len(shapes) + saved)

    def gradients(*tensors: Tensor) -> list[Tensor]:
        found = iter(_call_back(present_gradients, tensors, len(places)))
        return [next(found) if i in places else None for i in range(places[-1] + 1)]

    return differentiable(outputs, gradients, portable, inputs, constants, shapes)
