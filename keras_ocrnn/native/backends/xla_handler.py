"""An `Operation` as a handler of XLA's foreign function interface, for JAX and TensorFlow alike.

The places of the fields are those of `xla/ffi/api/c_api.h`, which both ship, on a 64-bit system. XLA may add
fields at the end of a structure, and keeps the others in their places.
"""

import functools
from collections.abc import Sequence

import numba
import numpy as np
from numba.core.types import int64

from keras_ocrnn.native import frames, heap, operation, posix_threads
from keras_ocrnn.native.compiling import c_function, inline, routine
from keras_ocrnn.native.frames import ADDRESS, COLUMNS, MAX_RANK, RANK, SHAPE, address_of, unpack, vector_at
from keras_ocrnn.native.operation import Operation, Plan
from keras_ocrnn.native.simd import CACHE_LINE

# In words of 8 bytes. `XLA_FFI_CallFrame`:
_EXTENSION, _API, _ARGUMENT_COUNT, _ARGUMENTS, _RESULT_COUNT, _RESULTS = 1, 2, 7, 9, 12, 14
# `XLA_FFI_Buffer`:
_DATA, _BUFFER_RANK, _DIMENSIONS = 3, 4, 5
# `XLA_FFI_Api`:
_API_VERSION, _CREATE_ERROR, REGISTER_HANDLER = 4, 6, 9
# `XLA_FFI_Metadata_Extension` and `XLA_FFI_Metadata`:
_EXTENSION_TYPE, _METADATA, _HANDLER_VERSION, _TRAITS = 1, 3, 3, 4
_METADATA_EXTENSION = 1
_INVALID_ARGUMENT, _RESOURCE_EXHAUSTED = 3, 8
_MISFIT = np.frombuffer(b"A kernel of keras_ocrnn was given arrays whose shapes do not fit together.\0", np.uint8)
_NO_MEMORY = np.frombuffer(b"A kernel of keras_ocrnn could not allocate its working memory.\0", np.uint8)


@inline
def _words(address: int) -> np.ndarray:
    return vector_at(address, 2**16, np.int64)


@routine
def _error(call: np.ndarray, message: np.ndarray, code: int) -> int:
    arguments = heap.new_words(4)
    arguments[0], arguments[2], arguments[3] = 4 * 8, address_of(message), code
    error = frames.call(_words(call[_API])[_CREATE_ERROR], (address_of(arguments),))
    heap.free(address_of(arguments))
    return error


@routine
def _read_buffers(call: np.ndarray, plan: Plan, frame: np.ndarray) -> None:
    for i in range(plan.given):
        buffer, row = _words(_words(call[_ARGUMENTS])[i]), frame[i]
        is_number = operation.rank_of(plan, i) == 0
        row[ADDRESS], row[RANK] = buffer[_DATA], 0 if is_number else buffer[_BUFFER_RANK]
        for axis in range(min(row[RANK], MAX_RANK)):
            row[SHAPE + axis] = _words(buffer[_DIMENSIONS])[axis]


@routine
def _place_results(call: np.ndarray, plan: Plan, frame: np.ndarray) -> bool:
    """Tells whether XLA's buffers have the sizes that the kernel will fill."""
    for i in range(plan.results):
        buffer, row = _words(_words(call[_RESULTS])[i]), frame[plan.given + i]
        row[ADDRESS] = buffer[_DATA]
        count = row[SHAPE : SHAPE + row[RANK]].prod()
        if _words(buffer[_DIMENSIONS])[: buffer[_BUFFER_RANK]].prod() != count:
            return False
        heap.ask_for_huge_pages(row[ADDRESS], 4 * count)
    return True


@routine
def _execute(plan_address: int, call: np.ndarray, frame: np.ndarray, sizes: np.ndarray) -> int:
    plan = unpack(plan_address, Plan)
    if call[_ARGUMENT_COUNT] != plan.given or call[_RESULT_COUNT] != plan.results:
        return _error(call, _MISFIT, _INVALID_ARGUMENT)
    _read_buffers(call, plan, frame)
    scratch_bytes = operation.fit(plan_address, frame, sizes)
    if scratch_bytes == operation.MISFIT or not _place_results(call, plan, frame):
        return _error(call, _MISFIT, _INVALID_ARGUMENT)
    scratch = heap.malloc(scratch_bytes + CACHE_LINE)
    if not scratch:
        return _error(call, _NO_MEMORY, _RESOURCE_EXHAUSTED)
    posix_threads.run(plan_address, frame, scratch + -scratch % CACHE_LINE, sizes[0])
    heap.free(scratch)
    return 0


def _handle(plan_address: int, call_address: int) -> int:
    """Returns the address of an error, or 0."""
    call = _words(call_address)
    if call[_EXTENSION] and _words(call[_EXTENSION])[_EXTENSION_TYPE] & 0xFFFFFFFF == _METADATA_EXTENSION:
        # XLA asks which version the handler was built for. It needs nothing that any version lacks.
        metadata = _words(_words(call[_EXTENSION])[_METADATA])
        metadata[_HANDLER_VERSION] = _words(call[_API])[_API_VERSION]
        vector_at(address_of(metadata[_TRAITS:]), 1, np.int32)[0] = 0
        return 0
    plan = unpack(plan_address, Plan)
    frame_words = len(plan.arrays) * COLUMNS
    memory = heap.new_words(frame_words + plan.sizes)
    error = _execute(plan_address, call, memory[:frame_words].reshape(-1, COLUMNS), memory[frame_words:])
    heap.free(address_of(memory))
    return error


@functools.cache
def handler(job: Operation) -> numba.core.ccallback.CFunc:
    """An `XLA_FFI_Handler`. It is kept until the process ends."""
    handle, plan = c_function(_handle).address, job.plan
    return numba.cfunc(int64(int64))(lambda call: frames.call(handle, (plan, call)))


def target_name(job: Operation) -> str:
    return f"keras_ocrnn_{job.name}"


def operands(job: Operation, given: Sequence[object]) -> list[object]:
    """What a custom call takes. A number goes as its bytes, because JAX would cut it to 32 bits."""
    pairs = zip(job.filled(given), job.given, strict=True)
    return [value if axes.rank else np.array([value], axes.dtype).view(np.uint8) for value, axes in pairs]
