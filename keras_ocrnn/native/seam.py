"""The one way from a layer to its kernels, on TensorFlow, JAX and torch."""

import functools
import importlib
import typing
from collections.abc import Callable
from typing import NamedTuple

import keras

from keras_ocrnn.native.function import Backend, Call, Function, PullBack, Tensors
from keras_ocrnn.native.tensor import Tensor

_WITH_KERNELS = "tensorflow", "jax", "torch"


@functools.cache
def backend() -> Backend:
    """The module for Keras's backend. No other framework is imported."""
    name = keras.config.backend() if keras.config.backend() in _WITH_KERNELS else "others"
    return typing.cast(Backend, importlib.import_module(f"keras_ocrnn.native.backends.on_{name}"))


def uncompiled[**Arguments, Result](function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps a function out of the graphs of `torch.compile`, which cannot hold a kernel and would unroll a loop."""
    if keras.config.backend() != "torch":
        return function
    import torch

    return torch.compiler.disable(function)


@uncompiled
def apply[Given: NamedTuple](function: Function[Given], given: Given) -> Tensors:
    """The function's outputs, by the fastest path that is safe where this call runs."""
    present = {field: tensor for field, tensor in given._asdict().items() if tensor is not None}
    tensors = list(present.values())
    fits = all(keras.backend.standardize_dtype(tensor.dtype) in ("float32", "bool") for tensor in tensors)
    if not fits or not backend().serves(tensors):
        return function.portable(given)
    return backend().differentiable(Call(backend(), function, type(given), list(present)), tensors)


def with_gradient(value: Callable[..., Tensor], pull_back: PullBack, *tensors: Tensor) -> Tensor:
    """`value(*tensors)`, whose gradients are `pull_back(tensors, upstream)`, with `None` for a constant.

    `keras.ops.custom_gradient` takes another function on each backend, and on TensorFlow never frees it.
    """
    return backend().with_gradient(value, pull_back, tensors)


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in full precision. GPUs may round float32 factors to 10 bits, and so rounded, W is not orthogonal."""
    return backend().exact_matmul(a, b) if keras.ops.is_tensor(b) else a @ b
