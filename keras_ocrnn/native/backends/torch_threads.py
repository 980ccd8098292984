"""Does a job of `stages` on torch's own OpenMP threads.

They spin for milliseconds after each of torch's operations, so any other thread would have to share a core with one.
"""

import ctypes
import functools
from collections.abc import Callable

import numpy as np
import torch
from numba.core.types import ExternalFunction, int32

from keras_ocrnn.native import stages
from keras_ocrnn.native.compiling import c_function
from keras_ocrnn.native.frames import vector_at

_sleep = ExternalFunction("usleep", int32(int32))
_BOARD, _BOARD_WORDS, _ARRIVED, _WORDS = range(4)


def _member(team_address: int) -> int:
    team = vector_at(team_address, _WORDS, np.int64)
    board, thread = vector_at(team[_BOARD], team[_BOARD_WORDS], np.int64), stages.add(team, _ARRIVED, 1) - 1
    while not stages.serve(board, thread):
        _sleep(stages.PAUSE_MICROSECONDS)
    return 0


@functools.cache
def _parallel() -> Callable[[int, int, int, int], None] | None:
    """What a compiler makes of `#pragma omp parallel`, if torch was built with GNU's or LLVM's OpenMP."""
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if function:
        function.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    return function


def run(board: np.ndarray, workers: int, memory: object) -> None:
    """As `stages.run`."""
    parallel = _parallel()
    if workers == 1 or parallel is None:
        stages.run(board, workers, memory)
        return
    team = np.array([board.ctypes.data, len(board), 0], np.int64)
    parallel(c_function(_member).address, team.ctypes.data, workers, 0)
