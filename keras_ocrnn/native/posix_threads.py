"""Runs an `Operation` on threads that compiled code starts by itself.

Each job starts its own, so there is no pool to share between callers or to lose in a fork.
"""

import numpy as np
from llvmlite import binding
from numba.core.types import ExternalFunction, int32, int64

from keras_ocrnn.native import operation, stages
from keras_ocrnn.native.compiling import c_function, routine
from keras_ocrnn.native.frames import address_of, unpack, vector_at
from keras_ocrnn.native.heap import free, new_words, symbol_address

_create = ExternalFunction("pthread_create", int32(int64, int64, int64, int64))
_detach = ExternalFunction("pthread_detach", int32(int64))
_self = ExternalFunction("pthread_self", int64())
_sleep = ExternalFunction("usleep", int32(int32))

# A crew's words. The last of its members to leave frees them.
_WORDS, _HELPER, _VACANCIES, _MEMBERS, _ARRIVED, _NEWEST_THREAD, _BOARD = range(7)


@routine
def _join(crew: np.ndarray, thread: int) -> None:
    """Starts up to two more threads, and works until the job is done. It gets done even if none can be started."""
    for _ in range(2):
        if stages.add(crew, _VACANCIES, -1) >= 0:
            stages.add(crew, _MEMBERS, 1)
            if _create(address_of(crew[_NEWEST_THREAD:]), 0, crew[_HELPER], address_of(crew)):
                stages.add(crew, _MEMBERS, -1)
    while not stages.serve(crew[_BOARD:], thread):
        _sleep(stages.PAUSE_MICROSECONDS)
    if stages.add(crew, _MEMBERS, -1) == 0:
        free(address_of(crew))


def _helper(crew_address: int) -> int:
    """What a new thread runs, as a C function."""
    _detach(_self())
    crew = vector_at(crew_address, vector_at(crew_address, 1, np.int64)[_WORDS], np.int64)
    _join(crew, stages.add(crew, _ARRIVED, 1))
    return 0


_HELPER_NAME = "keras_ocrnn_helper_thread"
binding.add_symbol(_HELPER_NAME, c_function(_helper).address)


@routine
def run(plan_address: int, frame: np.ndarray, scratch: int, workers: int) -> None:
    """Does the job of a frame that has been through `operation.fit`, and has the addresses of its results."""
    parts = operation.part_count(workers, unpack(plan_address, operation.Plan).parts_per_worker)
    crew = new_words(_BOARD + stages.HEADER + parts)
    crew[_WORDS], crew[_HELPER] = len(crew), symbol_address(_HELPER_NAME)
    crew[_VACANCIES], crew[_MEMBERS] = workers - 1, 1
    operation.post(plan_address, frame, scratch, crew[_BOARD:])
    _join(crew, 0)
