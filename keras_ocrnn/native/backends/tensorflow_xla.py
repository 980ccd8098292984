"""Calls an `Operation` from a TensorFlow graph that XLA compiles, on Linux.

The call is written as a module of StableHLO, which unlike TensorFlow's own custom call can leave sizes open.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# This is how JAX's exports run in TensorFlow, but it is not in the public API. tests/test_on_tensorflow.py guards it.
from tensorflow.compiler.tf2xla.python.xla import call_module

from keras_ocrnn.native.backends import xla_handler
from keras_ocrnn.native.operation import Operation, Unknown
from keras_ocrnn.native.tensor import Tensor

type _Shape = Sequence[int | Unknown | None]
_ELEMENTS = {tf.float32: "f32", tf.bool: "i1", tf.uint8: "ui8"}
_MODULE_VERSION = 9
_registering = threading.Lock()


@functools.cache
def _register(job: Operation) -> None:
    library = ctypes.CDLL("libtensorflow_framework.so.2")
    library.XLA_FFI_GetApi.restype = ctypes.POINTER(ctypes.c_void_p)
    register = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(
        library.XLA_FFI_GetApi()[xla_handler.REGISTER_HANDLER]
    )
    name, platform = (np.frombuffer(text.encode(), np.uint8) for text in (xla_handler.target_name(job), "Host"))
    # An `XLA_FFI_Handler_Register_Args`: its size, no extension, two strings, five stages' handlers, and no traits.
    stages = [0, 0, 0, xla_handler.handler(job).address, 0]
    arguments = np.array([12 * 8, 0, name.ctypes.data, len(name), platform.ctypes.data, len(platform), *stages, 0])
    if register(arguments.ctypes.data):
        raise RuntimeError(f"XLA refused to register the kernel {job.name}.")


def _type(shape: _Shape, element: str = "f32") -> str:
    return "tensor<" + "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape) + f"{element}>"


def _shape_lines(name: str, shape: _Shape, operand_types: Sequence[str]) -> list[str]:
    """The statements that make a result's shape a tensor with this name."""
    lines = []
    for axis, size in enumerate(shape):
        if isinstance(size, Unknown):
            value = f"get_dimension_size %given{size.array}, dim = {size.axis} : ({operand_types[size.array]}) ->"
        else:
            value = f"constant dense<{size}> :"
        lines.append(f"{name}_size{axis} = stablehlo.{value} tensor<i32>")
        lines.append(f"{name}_axis{axis} = stablehlo.reshape {name}_size{axis} : (tensor<i32>) -> tensor<1xi32>")
    axes, types = ", ".join(f"{name}_axis{axis}" for axis in range(len(shape))), ["tensor<1xi32>"] * len(shape)
    return [
        *lines,
        f"{name} = stablehlo.concatenate {axes}, dim = 0 : ({', '.join(types)}) -> tensor<{len(shape)}xi32>",
    ]


def _module(job: Operation, operands: Sequence[Tensor], shapes: Sequence[_Shape]) -> str:
    given = {f"%given{i}": _type(tensor.shape, _ELEMENTS[tensor.dtype]) for i, tensor in enumerate(operands)}
    sizes = {f"%shape{i}": _type([len(shape)], "i32") for i, shape in enumerate(shapes)}
    lines = [
        line for name, shape in zip(sizes, shapes, strict=True) for line in _shape_lines(name, shape, [*given.values()])
    ]
    arguments, result_types = given | sizes, ", ".join(map(_type, shapes))
    results = ", ".join(f"%result{i}" for i in range(len(shapes)))
    body = "\n".join(lines)
    return f"""
        module attributes {{jax.uses_shape_polymorphism = true}} {{
          func.func public @main({", ".join(f"{name}: {kind}" for name, kind in given.items())}) -> ({result_types}) {{
            {body}
            {results} = stablehlo.custom_call @{xla_handler.target_name(job)}({", ".join(arguments)}) {{
              api_version = 4 : i32, backend_config = {{}},
              indices_of_shape_operands = dense<{[*range(len(given), len(arguments))]}> : tensor<{len(sizes)}xi64>
            }} : ({", ".join(arguments.values())}) -> ({result_types})
            return {results} : {result_types}
          }}
        }}"""


def add_to_graph(job: Operation, given: Sequence[object], shapes: Sequence[_Shape]) -> list[Tensor]:
    """The operation's results, which have these shapes."""
    with _registering:
        _register(job)
    operands = [tf.convert_to_tensor(value) for value in xla_handler.operands(job, given)]
    return call_module(
        operands,
        version=_MODULE_VERSION,
        module=_module(job, operands, shapes),
        Tout=[tf.float32] * len(shapes),
        Sout=[[size if isinstance(size, int) else None for size in shape] for shape in shapes],
        platforms=["CPU"],
    )
