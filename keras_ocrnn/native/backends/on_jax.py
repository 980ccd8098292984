"""Kernels on JAX: called directly on arrays, and through XLA's foreign function interface under `jit`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax.interpreters import ad

from keras_ocrnn.native import choice
from keras_ocrnn.native import threads as cores
from keras_ocrnn.native.backends.jax_primitive import Ways
from keras_ocrnn.native.function import Call, PullBack, Tensors, replaced
from keras_ocrnn.native.tensor import Tensor

if TYPE_CHECKING:
    from keras_ocrnn.native.operation import Operation

threads = cores.available
_HAS_HANDLERS = os.name == "posix"  # A handler starts POSIX threads.


def _is_traced(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def serves(tensors: Tensors) -> bool:
    """A kernel needs its sizes, and cannot be split among devices."""
    is_split = keras.distribution.distribution() is not None or not jax.sharding.get_abstract_mesh().empty
    has_sizes = all(isinstance(size, int) for tensor in tensors for size in tensor.shape)
    if choice.requested() == "portable" or is_split or not has_sizes:
        return False
    if any(map(_is_traced, tensors)):
        device = jax.config.jax_default_device or jax.default_backend()
        return getattr(device, "platform", device) == "cpu"
    return all(device.platform == "cpu" for tensor in tensors for device in jnp.asarray(tensor).devices())


@functools.cache
def _target(operation: Operation) -> str:
    from keras_ocrnn.native.backends import xla_handler

    name = xla_handler.target_name(operation)
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(xla_handler.handler(operation).ctypes), platform="cpu")
    return name


def _call_back(operation: Operation, given: Sequence[object], results: Sequence[jax.ShapeDtypeStruct]) -> Tensors:
    """Through Python, for systems without handlers."""
    places = [place for place, value in enumerate(given) if _is_traced(value)]
    fixed = [None if _is_traced(value) else value for value in given]
    return jax.pure_callback(
        lambda *arrays: operation(*replaced(fixed, places, arrays)), results, *(given[place] for place in places)
    )


def run(operation: Operation, *given: object) -> list[Tensor]:
    if not any(map(_is_traced, given)):  # XLA would compile the call for each new shape.
        return jax.device_put(operation(*given), may_alias=True)
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in operation.result_shapes(given)]
    if not _HAS_HANDLERS:
        return list(_call_back(operation, given, results))
    from keras_ocrnn.native.backends import xla_handler

    return jax.ffi.ffi_call(_target(operation), results)(*xla_handler.operands(operation, given))


def pull_back(function: Callable[[Tensors], Tensors], tensors: Tensors, upstream: Tensors) -> Tensors:
    return jax.vjp(lambda values: list(function(values)), list(tensors))[1](list(upstream))[0]


def _kinds(arrays: Tensors) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def _tangents(call: Call, count: int, places: Sequence[int], fixed: Tensors, outputs: Tensors) -> Ways:
    """The outputs' tangents, from the `fixed` arrays and the tangents of the tensors at `places`.

    The fixed ones are the `count` tensors of the call and what its forward kernel saved. Reverse mode never
    evaluates this function: it runs its transpose, which is the backward kernel.
    """
    split, output_kinds = len(fixed), _kinds(outputs)
    backward = Ways(
        _kinds([fixed[place] for place in places]),
        portable=lambda arrays: call.portable_backward(arrays[:count], arrays[split:], places),
        tuned=lambda arrays: call.backward(arrays[:count], arrays[count:split], arrays[split:], places),
    )

    def push_forward(arrays: Tensors) -> Tensors:
        """By transposing the gradient, because parts of the portable path have a rule for reverse mode alone."""
        zeros = [jnp.zeros(kind.shape, kind.dtype) for kind in output_kinds]
        return pull_back(lambda upstream: backward.portable([*arrays[:split], *upstream]), zeros, arrays[split:])

    return Ways(output_kinds, push_forward, transposed=lambda fixed, upstream: backward([*fixed, *upstream]))


def _forward(call: Call, tensors: Tensors, keep: bool) -> Ways:
    """The outputs, followed if `keep` by what the backward kernel needs."""

    def tuned(arrays: Tensors) -> Tensors:
        found = call.forward(arrays, keep)
        return [*found.outputs, *((found.saved or ()) if keep else ())]

    def portable(arrays: Tensors) -> Tensors:
        outputs = call.portable(arrays)
        return [*outputs, *(jnp.zeros(kind.shape, kind.dtype) for kind in results[len(outputs) :])]

    results = jax.eval_shape(tuned, _kinds(tensors))
    return Ways(results, portable, tuned)


def differentiable(call: Call, tensors: Tensors) -> Tensors:
    if not any(map(_is_traced, tensors)):
        with jax.ensure_compile_time_eval():  # Inside a trace, no kernel may get into the program past `Ways`.
            return call.forward(tensors, keep=False).outputs

    def derivative(arrays: Tensors, places: Sequence[int], tangents: Tensors) -> tuple[Tensors, Tensors]:
        results = _forward(call, arrays, keep=True)(arrays)
        outputs, saved = results[: len(plain.results)], results[len(plain.results) :]
        moving = {place: tangent for place, tangent in zip(places, tangents, strict=True) if place in call.trained}
        if not moving:
            return outputs, [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
        fixed = [*arrays, *saved]
        return outputs, _tangents(call, len(arrays), list(moving), fixed, outputs)([*fixed, *moving.values()])

    plain = dataclasses.replace(_forward(call, tensors, keep=False), derivative=derivative)
    return plain(tensors)


def with_gradient(value: Callable[..., Tensor], pull_back: PullBack, tensors: Tensors) -> Tensor:
    function = jax.custom_vjp(value)
    function.defvjp(
        lambda *arrays: (function(*arrays), arrays), lambda arrays, upstream: (*pull_back(arrays, upstream),)
    )
    return function(*tensors)


def exact_matmul(a: Tensor, b: Tensor) -> Tensor:
    return jnp.matmul(a, b, precision="highest")
