"""Kernels on TensorFlow: in eager mode, in graphs, and under XLA."""

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import tensorflow as tf

# TensorFlow publishes no way to give forward mode a custom gradient. tests/test_derivatives.py guards these two.
from tensorflow.python.eager import forwardprop_util, record

from keras_ocrnn.native import threads as cores
from keras_ocrnn.native.backends import tensorflow_place
from keras_ocrnn.native.function import Call, PullBack, Tensors, replaced
from keras_ocrnn.native.tensor import Tensor

if TYPE_CHECKING:
    from keras_ocrnn.native.operation import Operation

type _Gradient = Callable[..., Tensors]
type _WithGradient = Callable[[Tensors], tuple[Tensors, _Gradient]]
# Elsewhere the C API is in a library of another name, and the threads are not the same.
_HAS_CUSTOM_OPS = sys.platform == "linux"
# Nothing here branches on a tensor, so AutoGraph would only cost time and print warnings.
do_not_convert = tf.autograph.experimental.do_not_convert


@do_not_convert
def serves(tensors: Tensors) -> bool:
    can_call = _HAS_CUSTOM_OPS or not tensorflow_place.under_xla()
    return can_call and tensorflow_place.on_cpu() and tensorflow_place.may_hold_kernels()


def threads() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or cores.available()


def _call_back(operation: Operation, given: list[Tensor]) -> list[Tensor]:
    """Through Python, for systems without custom operations."""

    def call(*arrays: np.ndarray) -> list[np.ndarray]:
        return operation(*(array if array.ndim else array.item() for array in arrays))

    results = tf.numpy_function(call, given, [tf.float32] * len(operation.results), stateful=False)
    return tf.nest.flatten(results)


def run(operation: Operation, *given: object) -> list[Tensor]:
    if tf.executing_eagerly():  # Here `tf.numpy_function` would copy its inputs.
        arrays = (np.asarray(memoryview(value)) if tf.is_tensor(value) else value for value in given)  # type: ignore[arg-type]
        return [tf.convert_to_tensor(array) for array in operation(*arrays)]
    pairs = zip(operation.filled(given), operation.given, strict=True)
    tensors = [tf.convert_to_tensor(value, axes.dtype) for value, axes in pairs]
    for tensor, axes in zip(tensors, operation.given, strict=True):
        tensor.set_shape([None] * axes.rank)  # A gradient may come without even a rank.
    shapes = operation.result_shapes(given)
    if tensorflow_place.under_xla():
        from keras_ocrnn.native.backends import tensorflow_xla

        return tensorflow_xla.add_to_graph(operation, given, shapes)
    if _HAS_CUSTOM_OPS:
        from keras_ocrnn.native.backends import tensorflow_op

        results = tensorflow_op.add_to_graph(operation, tensors)
    else:
        results = _call_back(operation, tensors)
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape([size if isinstance(size, int) else None for size in shape])
    return results


def _in_a_graph(outputs: _WithGradient, tensors: Tensors) -> tuple[Tensors, _Gradient]:
    """Also writes the gradient into the graph. TensorFlow keeps that function for ever, so it gets a weak reference."""
    graph = tf.compat.v1.get_default_graph()

    @tf.custom_gradient
    def operation(*values: Tensor) -> tuple[Tensors, _Gradient]:
        results, gradient = outputs(values)
        graph.keras_ocrnn_gradients = [*getattr(graph, "keras_ocrnn_gradients", ()), gradient]
        while_the_graph_lives = weakref.proxy(gradient)
        return results, lambda *upstream: while_the_graph_lives(*upstream)

    return operation(*tensors), graph.keras_ocrnn_gradients[-1]


def _custom_gradient(outputs: _WithGradient, tensors: Tensors) -> Tensors:
    """As `tf.custom_gradient`, under which forward mode would differentiate the operations inside and not the rule."""
    with record.stop_recording():
        results, gradient = outputs(tensors) if tf.executing_eagerly() else _in_a_graph(outputs, tensors)
    record.record_operation("KerasOcrnn", list(results), list(tensors), gradient)
    return results


@do_not_convert
def with_gradient(value: Callable[..., Tensor], pull_back: PullBack, tensors: Tensors) -> Tensor:
    def outputs(values: Tensors) -> tuple[Tensors, _Gradient]:
        return [value(*values)], lambda upstream: list(pull_back(values, tf.convert_to_tensor(upstream)))

    return _custom_gradient(outputs, tensors)[0]


def pull_back(function: Callable[[Tensors], Tensors], tensors: Tensors, upstream: Tensors) -> Tensors:
    with forwardprop_util.push_forwardprop_state():  # Without it, a tape inside forward mode records nothing.
        with tf.GradientTape() as tape:
            tape.watch(list(tensors))
            outputs = function(tensors)
        gradients = tape.gradient(list(outputs), list(tensors), list(upstream), tf.UnconnectedGradients.ZERO)
    return [tf.convert_to_tensor(gradient) for gradient in gradients]


@do_not_convert
def differentiable(call: Call, tensors: Tensors) -> Tensors:
    tensors, places = [tf.convert_to_tensor(tensor) for tensor in tensors], call.trained

    def portable_gradients(both: Tensors) -> Tensors:
        return call.portable_backward(replaced(tensors, places, both[: len(places)]), both[len(places) :], places)

    def outputs(point: Tensors) -> tuple[Tensors, _Gradient]:
        found = call.forward(replaced(tensors, places, point), call.function.expects_gradient)

        def gradient(*upstream: Tensor) -> Tensors:
            """Its own gradient is that of the portable path."""
            both = [*point, *map(tf.convert_to_tensor, upstream)]
            # A portable gradient needs a tape, so it is taken before `_custom_gradient` stops all recording.
            first = call.backward(replaced(tensors, places, point), found.saved, both[len(places) :], places)

            def with_second(both: Tensors) -> tuple[Tensors, _Gradient]:
                return list(map(tf.identity, first)), lambda *directions: pull_back(
                    portable_gradients, both, directions
                )

            return _custom_gradient(with_second, both)

        return list(found.outputs), gradient

    if not places:
        return call.forward(tensors, keep=False).outputs
    return _custom_gradient(outputs, [tensors[place] for place in places])


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """TensorFlow has only one switch for TF32 in the whole process, so the product is taken in float64."""
    # A matrix that is a constant of the graph belongs to an export, whose runtime may have no float64.
    is_exported = not tf.executing_eagerly() and not tf.is_symbolic_tensor(b)
    rounds = b.dtype == tf.float32 and tf.config.experimental.tensor_float_32_execution_enabled()
    if is_exported or not rounds or tensorflow_place.on_cpu():
        return a @ b
    return tf.cast(tf.cast(a, tf.float64) @ tf.cast(b, tf.float64), tf.float32)
