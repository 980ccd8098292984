"""Threads that go through the stages of a job together, without returning to Python in between.

Each stage has the same number of parts. A thread takes its own part, and then any that nobody has taken, so the
job never waits for a thread that has not started. Whoever finishes a stage's last part prepares the next stage.
A thread that comes too late touches only the job's board, so all else may be freed as soon as the job is done.
"""

import time

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from keras_ocrnn.native import threads
from keras_ocrnn.native.compiling import job, routine
from keras_ocrnn.native.frames import call
from keras_ocrnn.native.simd import Emitter

# A board holds three addresses, the open stage, how many parts are finished, and for each part its next stage.
_PREPARE, _WORK, _FRAME, _OPEN, _FINISHED, HEADER = range(6)
_BEGINNING, _NOT_BEGUN, _DONE = -1, -2, -3
# A thread looks this often for an open part, some hundreds of microseconds, before it gives up its core for a while.
_PATIENCE = 200_000
PAUSE_MICROSECONDS = 50
# Waking a thread takes about as long as this much arithmetic.
_FLOP_PER_THREAD = 15_000_000


def _address(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, signature.args[0], array, [args[1]])


@intrinsic
def _read(_: Context, counters: types.Array, index: types.Type) -> tuple[Signature, Emitter]:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.load_atomic(_address(context, builder, signature, args), "seq_cst", 8)

    return types.int64(counters, types.intp), emit


@intrinsic
def replace(
    _: Context, counters: types.Array, index: types.Type, old: types.Type, new: types.Type
) -> tuple[Signature, Emitter]:
    """Sets a counter if it has the old value, and tells whether it had."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        result = builder.cmpxchg(_address(context, builder, signature, args), args[2], args[3], "seq_cst")
        return builder.extract_value(result, 1)

    return types.boolean(counters, types.intp, types.int64, types.int64), emit


@routine
def add(counters: np.ndarray, index: int, amount: int) -> int:
    """Adds to a counter that threads share, and returns the sum."""
    while True:
        old = _read(counters, index)
        if replace(counters, index, old, old + amount):
            return old + amount


@routine
def thread_count(flop: int, most: int) -> int:
    """How many threads are worth starting for `flop` operations that split `most` ways."""
    return max(min(flop // _FLOP_PER_THREAD, most), 1)


@routine
def share(part: int, parts: int, items: int, backwards: bool) -> range:
    """The numbers of the items that belong to a part."""
    first, stop = items * part // parts, items * (part + 1) // parts
    return range(stop - 1, first - 1, -1) if backwards else range(first, stop, 1)


@routine
def post(board: np.ndarray, prepare: int, work: int, frame: int) -> None:
    """Puts a job on a board of zeros, which has `HEADER` words and one for each part.

    The C function `prepare(frame, stage)` runs alone before each stage, and returns 0 if there is no such stage.
    `work(frame, stage, part, parts, thread)` does one part.
    """
    board[_PREPARE], board[_WORK], board[_FRAME], board[_OPEN] = prepare, work, frame, _NOT_BEGUN


@routine
def _take(board: np.ndarray, thread: int) -> tuple[int, int]:
    """A stage and a part of it to work on. The part is -1 if the job is done, or if the wait is getting long."""
    parts, stage = len(board) - HEADER, 0
    for attempt in range(_PATIENCE):
        stage = _read(board, _OPEN)
        if stage == _DONE:
            break
        # A thread that is awake has time to take its own part, whose data are in its cache.
        for offset in range(parts if attempt > 200 else 1):
            part = (thread + offset) % parts
            if _read(board, HEADER + part) == stage and replace(board, HEADER + part, stage, stage + 1):
                return stage, part
    return stage, -1


@routine
def _open(board: np.ndarray, stage: int) -> None:
    replace(board, _OPEN, stage - 1, stage if call(board[_PREPARE], (board[_FRAME], stage)) else _DONE)


@job
def serve(board: np.ndarray, thread: int) -> bool:
    """Works until there is no part to take, and tells whether the job is done. The first thread begins it."""
    parts = len(board) - HEADER
    if replace(board, _OPEN, _NOT_BEGUN, _BEGINNING):
        _open(board, 0)
    while True:
        stage, part = _take(board, thread)
        if part < 0:
            return stage == _DONE
        call(board[_WORK], (board[_FRAME], stage, part, parts, thread))
        if add(board, _FINISHED, 1) == (stage + 1) * parts:
            _open(board, stage + 1)


def run(board: np.ndarray, workers: int, memory: object) -> None:
    """Does a posted job on Python's threads. They hold on to its `memory`, because the caller may be interrupted."""

    def work(thread: int, held: object = memory) -> None:
        while not serve(board, thread):
            time.sleep(PAUSE_MICROSECONDS / 1e6)

    for thread in range(1, workers):
        threads.start(work, thread)
    work(0)
