"""Does a job of `stages` on threads that compiled code starts by itself.

Each job starts its own, so there is no pool to share between callers or to lose in a fork.
"""

import numpy as np
from numba.core.types import ExternalFunction, int32, int64, void

from keras_ocrnn.native import stages
from keras_ocrnn.native.frames import address_of, vector_at
from keras_ocrnn.native.simd import inline, routine

_calloc = ExternalFunction("calloc", int64(int64, int64))
free = ExternalFunction("free", void(int64))
_create = ExternalFunction("pthread_create", int32(int64, int64, int64, int64))
_detach = ExternalFunction("pthread_detach", int32(int64))
_self = ExternalFunction("pthread_self", int64())
_sleep = ExternalFunction("usleep", int32(int32))

# A crew's words. The last of its members to leave frees them.
_WORDS, _HELPER, _VACANCIES, _MEMBERS, _ARRIVED, _NEWEST_THREAD, _BOARD = range(7)


@inline
def new_words(count: int) -> np.ndarray:
    """Zeros, to `free`."""
    return vector_at(_calloc(count, 8), count, np.int64)


@inline
def new_crew(workers: int, board_words: int, helper_address: int) -> np.ndarray:
    """The caller is its first member. It posts a job on the crew's board, and then calls `join`."""
    crew = new_words(_BOARD + board_words)
    crew[_WORDS], crew[_HELPER], crew[_VACANCIES], crew[_MEMBERS] = len(crew), helper_address, workers - 1, 1
    return crew


@inline
def board_of(crew: np.ndarray) -> np.ndarray:
    return crew[_BOARD:]


@routine
def join(crew: np.ndarray, thread: int) -> None:
    """Starts up to two more threads, and works until the job is done. It gets done even if none can be started."""
    for _ in range(2):
        if stages.add(crew, _VACANCIES, -1) >= 0:
            stages.add(crew, _MEMBERS, 1)
            if _create(address_of(crew[_NEWEST_THREAD:]), 0, crew[_HELPER], address_of(crew)):
                stages.add(crew, _MEMBERS, -1)
    while not stages.serve(board_of(crew), thread):
        _sleep(stages.PAUSE_MICROSECONDS)
    if stages.add(crew, _MEMBERS, -1) == 0:
        free(address_of(crew))


def helper(crew_address: int) -> int:
    """What a new thread runs, as a C function."""
    _detach(_self())
    crew = vector_at(crew_address, vector_at(crew_address, 1, np.int64)[_WORDS], np.int64)
    join(crew, stages.add(crew, _ARRIVED, 1))
    return 0
