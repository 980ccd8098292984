"""Lets a kernel keep a costly result for its next call, such as W from one batch of `predict` to the next.

A result is kept with copies of the arrays that it was computed from, and is used only if they are still equal. So
a graph holds no address, and a wrong or shared slot costs only time. Keys and values are tuples of float32 vectors.
"""

import itertools
import weakref

import numpy as np
from llvmlite import binding
from numba.core.types import ExternalFunction, int32, int64

from keras_ocrnn.native import heap, stages
from keras_ocrnn.native.compiling import inline, job, routine
from keras_ocrnn.native.frames import address_of, vector_at

type Vectors = tuple[np.ndarray, ...]
_SLOTS = 1024
# A slot's words. Nobody waits for a slot that is in use.
_IN_USE, _ADDRESS, _BYTES, _WORDS = range(4)
_TABLE_NAME = "keras_ocrnn_memo_slots"
_table = np.zeros((_SLOTS, _WORDS), np.int64)
binding.add_symbol(_TABLE_NAME, _table.ctypes.data)
_numbers = itertools.count()

_memcmp = ExternalFunction("memcmp", int32(int64, int64, int64))
_memcpy = ExternalFunction("memcpy", int64(int64, int64, int64))


@inline
def _slot(number: int) -> np.ndarray:
    return vector_at(heap.symbol_address(_TABLE_NAME) + number % _SLOTS * _WORDS * 8, _WORDS, np.int64)


@routine
def _byte_size(vectors: Vectors) -> int:
    size = 0
    for vector in vectors:
        size += len(vector) * 4
    return size


@routine
def recall(number: int, keys: Vectors, values: Vectors) -> bool:
    """Tells whether the slot has these keys, and if so fills the values."""
    slot = _slot(number)
    if not stages.replace(slot, _IN_USE, 0, 1):
        return False
    address, found = slot[_ADDRESS], slot[_BYTES] == _byte_size(keys) + _byte_size(values)
    for key in keys:
        found = found and _memcmp(address, address_of(key), len(key) * 4) == 0
        address += len(key) * 4
    if found:
        for value in values:
            _memcpy(address_of(value), address, len(value) * 4)
            address += len(value) * 4
    stages.replace(slot, _IN_USE, 1, 0)
    return found


@routine
def remember(number: int, keys: Vectors, values: Vectors) -> None:
    slot, size = _slot(number), _byte_size(keys) + _byte_size(values)
    if not stages.replace(slot, _IN_USE, 0, 1):
        return
    if slot[_BYTES] != size:
        heap.free(slot[_ADDRESS])
        slot[_ADDRESS] = heap.malloc(size)
        slot[_BYTES] = size if slot[_ADDRESS] else 0
    address = slot[_ADDRESS]
    if address:
        for vector in keys + values:
            _memcpy(address, address_of(vector), len(vector) * 4)
            address += len(vector) * 4
    stages.replace(slot, _IN_USE, 1, 0)


@job
def _forget(number: int) -> None:
    slot = _slot(number)
    if stages.replace(slot, _IN_USE, 0, 1):
        heap.free(slot[_ADDRESS])
        slot[_ADDRESS] = slot[_BYTES] = 0
        stages.replace(slot, _IN_USE, 1, 0)


def new_slot(owner: object) -> int:
    """The number of an empty slot, whose memory is freed with its owner."""
    number = next(_numbers) % _SLOTS
    _forget(number)  # This also compiles it, which must not happen inside the garbage collector.
    weakref.finalize(owner, _forget, number).atexit = False
    return number
