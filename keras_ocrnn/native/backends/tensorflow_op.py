"""Registers an `Operation` as a TensorFlow operation, through the C API for kernels, on Linux.

A Python callback in a graph waits for the interpreter's lock and drives the kernels' data from the caches,
which costs more than the arithmetic of a small batch. This operation never enters Python, but to report an error.
"""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
import tensorflow as tf
from numba.core.types import ExternalFunction, int32, int64, void

from keras_ocrnn.native import frames, heap, operation, posix_threads
from keras_ocrnn.native.compiling import address_of_function, c_function, external, routine
from keras_ocrnn.native.frames import ADDRESS, COLUMNS, MAX_RANK, RANK, SHAPE, address_of, unpack
from keras_ocrnn.native.operation import Operation, Plan
from keras_ocrnn.native.tensor import Tensor

# Importing TensorFlow has loaded it, so its name is enough wherever it is installed.
_LIBRARY = ctypes.CDLL("libtensorflow_framework.so.2")
_FLOAT32, _INVALID_ARGUMENT = tf.float32.as_datatype_enum, tf.errors.INVALID_ARGUMENT
_POINTER = ctypes.c_void_p
_callbacks: list[object] = []  # TensorFlow has only their addresses.
_registering = threading.Lock()


def _for_numba(name: str, signature: numba.core.typing.Signature) -> ExternalFunction:
    """A function of the C API, with int64 for each pointer."""
    return external(name, address_of_function(_LIBRARY[name]), signature)


_new_status = _for_numba("TF_NewStatus", int64())
_delete_status = _for_numba("TF_DeleteStatus", void(int64))
_code = _for_numba("TF_GetCode", int32(int64))
_fail = _for_numba("TF_OpKernelContext_Failure", void(int64, int64))
_get_input = _for_numba("TF_GetInput", void(int64, int32, int64, int64))
_allocate_output = _for_numba("TF_AllocateOutput", int64(int64, int32, int32, int64, int32, int64, int64))
_data = _for_numba("TF_TensorData", int64(int64))
_rank = _for_numba("TF_NumDims", int32(int64))
_dimension = _for_numba("TF_Dim", int64(int64, int32))
_delete_tensor = _for_numba("TF_DeleteTensor", void(int64))


def _call(name: str, *arguments: int | str | None) -> int:
    """Calls a function of the C API from Python. Numbers and the result are pointers."""
    function = _LIBRARY[name]
    function.restype = _POINTER
    return function(*(value.encode() if isinstance(value, str) else _POINTER(value) for value in arguments))


class _Kernel(NamedTuple):
    """Addresses."""

    plan: int
    refuse: int  # Of a C function that takes a frame and a status, and puts the error into the status.


@routine
def _read_input(context: int, index: int, row: np.ndarray, status: int) -> None:
    """The context keeps a tensor's memory alive, so no handle to it is kept."""
    _get_input(context, index, address_of(row), status)
    tensor = row[0]
    row[ADDRESS], row[RANK] = _data(tensor), _rank(tensor)
    for axis in range(min(row[RANK], MAX_RANK)):
        row[SHAPE + axis] = _dimension(tensor, axis)
    _delete_tensor(tensor)


@routine
def _new_output(context: int, index: int, shape: np.ndarray, status: int) -> int:
    """Its address. After a failure, which the status tells of, no more are made."""
    if _code(status):
        return 0
    tensor = _allocate_output(context, index, _FLOAT32, address_of(shape), len(shape), shape.prod() * 4, status)
    if _code(status):
        return 0
    address = _data(tensor)
    heap.ask_for_huge_pages(address, shape.prod() * 4)
    _delete_tensor(tensor)
    return address


@routine
def _run(kernel: _Kernel, context: int, frame: np.ndarray, sizes: np.ndarray, status: int) -> None:
    plan = unpack(kernel.plan, Plan)
    for i in range(plan.given):
        _read_input(context, i, frame[i], status)
    scratch_bytes = operation.fit(kernel.plan, frame, sizes)
    if scratch_bytes == operation.MISFIT:
        frames.call(kernel.refuse, (address_of(frame), status))
        return
    for i in range(plan.results):
        row = frame[plan.given + i]
        row[ADDRESS] = _new_output(context, i, row[SHAPE : SHAPE + row[RANK]], status)
    # The scratch arrays are one more output, which nothing reads.
    workers, sizes[0] = sizes[0], scratch_bytes // 4
    scratch = _new_output(context, plan.results, sizes[:1], status)
    if not _code(status):
        posix_threads.run(kernel.plan, frame, scratch, workers)


def _compute(kernel_address: int, context: int) -> int:
    kernel = unpack(kernel_address, _Kernel)
    plan, status = unpack(kernel.plan, Plan), _new_status()
    frame_words = len(plan.arrays) * COLUMNS
    memory = heap.new_words(frame_words + plan.sizes)
    _run(kernel, context, memory[:frame_words].reshape(-1, COLUMNS), memory[frame_words:], status)
    if _code(status):
        _fail(context, status)
    heap.free(address_of(memory))
    _delete_status(status)
    return 0


def _check(name: str, *arguments: int | str) -> None:
    """Calls a function whose last argument is a status."""
    status = _call("TF_NewStatus")
    _call(name, *arguments, status)
    message = ctypes.string_at(_call("TF_Message", status)).decode()
    _call("TF_DeleteStatus", status)
    if message:
        raise RuntimeError(f"{name} failed: {message}")


def _define(name: str, job: Operation) -> None:
    builder = _call("TF_NewOpDefinitionBuilder", name)
    for i, axes in enumerate(job.given):
        _call("TF_OpDefinitionBuilderAddInput", builder, f"given_{i}: {axes.dtype}")
    for i in range(len(job.results) + 1):
        _call("TF_OpDefinitionBuilderAddOutput", builder, f"result_{i}: float32")
    unknown_shapes = address_of_function(_LIBRARY["TF_ShapeInferenceContextSetUnknownShape"])
    _call("TF_OpDefinitionBuilderSetShapeInferenceFunction", builder, unknown_shapes)
    _check("TF_RegisterOpDefinition", builder)
    tf.no_gradient(name)


@functools.cache
def _registered(job: Operation) -> str:
    """The operation's name in TensorFlow. No address is in its graphs, so a graph from a file cannot choose one."""

    @ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)
    def refuse(frame: int, status: int) -> int:
        rows = ctypes.string_at(frame, len(job.given) * COLUMNS * 8)
        try:
            job.refuse(np.frombuffer(rows, np.int64).reshape(-1, COLUMNS))
        except Exception as error:  # ctypes would only print it, and the results would be missing.
            _call("TF_SetStatus", status, _INVALID_ARGUMENT, str(error))
        return 0

    kernel = frames.pinned([job.plan, address_of_function(refuse)])
    create = numba.cfunc(int64(int64))(lambda construction: kernel)
    _callbacks.extend([refuse, create])

    name = f"KerasOcrnn{job.name}"
    _define(name, job)
    builder = _call("TF_NewKernelBuilder", name, "CPU", create.address, c_function(_compute).address, None)
    _check("TF_RegisterKernelBuilder", name, builder)
    return name


def add_to_graph(job: Operation, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The operation's results, in the graph that is being built."""
    with _registering:
        name = _registered(job)
    return list(tf.compat.v1.get_default_graph().create_op(name, inputs).outputs[:-1])
