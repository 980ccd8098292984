"""Keras's other backends, such as NumPy. They have no gradients, and take the portable path."""

from collections.abc import Callable

from keras import ops

from keras_ocrnn.native.function import PullBack, Tensors
from keras_ocrnn.native.tensor import Tensor

exact_matmul = ops.matmul


def serves(tensors: Tensors) -> bool:
    return False


def with_gradient(value: Callable[..., Tensor], pull_back: PullBack, tensors: Tensors) -> Tensor:
    return value(*tensors)
