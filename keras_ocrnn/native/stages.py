"""Threads that go through the stages of a job together, without returning to Python in between.

Each stage has the same number of parts. A thread takes its own part, and then any that nobody has taken, so the
job never waits for a thread that has not started. Whoever finishes a stage's last part opens the next stage.
"""

import time
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from keras_ocrnn.native import threads
from keras_ocrnn.native.simd import routine

# A job's progress: the open stage, how many of its parts are finished, and for each part the next stage to take.
_OPEN, _FINISHED, _PARTS = range(3)
# A thread looks this often for an open part, some hundreds of microseconds, before it gives up its core for a while.
_PATIENCE = 200_000
_PAUSE_SECONDS = 5e-5

_Emitter = Callable[[BaseContext, ir.IRBuilder, Signature, list[ir.Value]], ir.Value]


def _address(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
    array = context.make_array(signature.args[0])(context, builder, args[0])
    return cgutils.get_item_pointer(context, builder, signature.args[0], array, [args[1]])


@intrinsic
def _read(_: Context, counters: types.Array, index: types.Type) -> tuple[Signature, _Emitter]:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.load_atomic(_address(context, builder, signature, args), "seq_cst", 4)

    return types.int32(counters, types.intp), emit


@intrinsic
def _advance(_: Context, counters: types.Array, index: types.Type, expected: types.Type) -> tuple[Signature, _Emitter]:
    """Adds 1 to a counter if it has the expected value, and tells whether it had."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        following = builder.add(args[2], args[2].type(1))
        result = builder.cmpxchg(_address(context, builder, signature, args), args[2], following, "seq_cst")
        return builder.extract_value(result, 1)

    return types.boolean(counters, types.intp, types.int32), emit


@routine
def share(progress: np.ndarray, part: int, items: int, backwards: bool) -> range:
    """The numbers of the items that belong to a part."""
    parts = len(progress) - _PARTS
    first, stop = items * part // parts, items * (part + 1) // parts
    return range(stop - 1, first - 1, -1) if backwards else range(first, stop, 1)


@routine
def take(progress: np.ndarray, thread: int, stages: int) -> tuple[int, int]:
    """A stage and a part of it to work on. The part is -1 if the job is done, or if the wait is getting long."""
    parts, stage = len(progress) - _PARTS, 0
    for attempt in range(_PATIENCE):
        stage = _read(progress, _OPEN)
        if stage == stages:
            break
        # A thread that is awake has time to take its own part, whose data are in its cache.
        for offset in range(parts if attempt > 200 else 1):
            part = (thread + offset) % parts
            if _read(progress, _PARTS + part) == stage and _advance(progress, _PARTS + part, stage):
                return stage, part
    return stage, -1


@routine
def finish(progress: np.ndarray, stage: int) -> bool:
    """Marks one part as finished. If it was the stage's last, the caller must then call `open_next`."""
    while True:
        finished = _read(progress, _FINISHED)
        if _advance(progress, _FINISHED, finished):
            return finished + 1 == (stage + 1) * (len(progress) - _PARTS)


@routine
def open_next(progress: np.ndarray, stage: int) -> None:
    _advance(progress, _OPEN, stage)


def run(kernel: Callable[..., bool], workers: int, *arguments: object, parts: int | None = None) -> None:
    """Runs a job. `kernel(progress, thread, *arguments)` works until `take` gives no part, and tells if it is done.

    By default a stage has one part for each worker.
    """
    progress = np.zeros(_PARTS + (parts or workers), np.int32)

    def work(thread: int) -> None:
        while not kernel(progress, thread, *arguments):
            time.sleep(_PAUSE_SECONDS)

    for thread in range(1, workers):
        threads.start(work, thread)
    work(0)
