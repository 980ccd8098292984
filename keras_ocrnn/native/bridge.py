"""Makes a pair of NumPy kernels a differentiable TensorFlow operation."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf


def _invoke(function: Callable[..., Sequence[Any]], tensors: Sequence[Any], count: int) -> list[Any]:
    """Runs `function` on the memory of `tensors`, of which some may be `None`."""
    present = [tensor for tensor in tensors if tensor is not None]
    given = [tensor is not None for tensor in tensors]

    def call(*arrays: np.ndarray) -> Sequence[Any]:
        supply = iter(arrays)
        return function(*(next(supply) if there else None for there in given))

    if tf.executing_eagerly():  # Here `tf.numpy_function` would copy its inputs.
        return [tf.convert_to_tensor(array) for array in call(*(np.asarray(memoryview(t)) for t in present))]
    return tf.nest.flatten(tf.numpy_function(call, present, [tf.float32] * count, stateful=False))


def apply(
    forward: Callable[..., Sequence[np.ndarray]],
    backward: Callable[..., Sequence[np.ndarray]],
    portable: Callable[..., Sequence[Any]],
    inputs: Sequence[Any],
    constants: Sequence[Any],
    shapes: Sequence[Sequence[int | None]],
    saved: int = 0,
) -> list[Any]:
    """Returns the outputs of `forward`, with `backward` as their gradient.

    Args:
        forward: Takes `*inputs, *constants`. Returns the outputs, then `saved` more arrays.
        backward: Takes `*inputs, *constants`, all that `forward` returned, and the gradient of
            each output. Returns one gradient per input.
        portable: The outputs of `forward` from tensors, for derivatives of higher order.
        inputs: float32 tensors to differentiate for; `None` for an absent one.
        constants: Other tensors, or `None`.
        shapes: The static shape of each output.
        saved: How many arrays `forward` returns for `backward` alone.
    """
    places = [i for i, tensor in enumerate(inputs) if tensor is not None]

    def arguments(values: Sequence[Any]) -> list[Any]:
        filled = dict(zip(places, values, strict=True))
        return [*(filled.get(i) for i in range(len(inputs))), *constants]

    def present_gradients(*arrays: Any) -> list[np.ndarray]:
        gradients = backward(*arrays)
        return [gradients[i] for i in places]

    @tf.custom_gradient
    def operation(*values: Any) -> Any:
        results = _invoke(forward, arguments(values), len(shapes) + saved)
        for result, shape in zip(results, shapes, strict=False):
            result.set_shape(shape)

        @tf.custom_gradient
        def gradient(*both: Any) -> Any:
            point, upstream = both[: len(values)], both[len(values) :]
            gradients = _invoke(present_gradients, [*arguments(point), *results, *upstream], len(values))
            for result, value in zip(gradients, values, strict=True):
                result.set_shape(value.shape)

            def second_gradient(*directions: Any) -> Any:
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
