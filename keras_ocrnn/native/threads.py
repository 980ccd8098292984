"""Spreads a kernel over the cores that TensorFlow is allowed to use."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import numba
import tensorflow as tf
from numba.extending import register_jitable

# Waking a thread takes about as long as this much arithmetic.
_FLOP_PER_THREAD = 15_000_000


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, because threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="keras_ocrnn")


def allowed() -> int:
    return tf.config.threading.get_intra_op_parallelism_threads() or numba.config.NUMBA_NUM_THREADS


@register_jitable
def worth_starting(flop: int, most: int) -> int:
    """How many threads to use for `flop` operations that split `most` ways."""
    return max(min(flop // _FLOP_PER_THREAD, most), 1)


def count(flop: int, most: int) -> int:
    """As `worth_starting`, and no more than are allowed."""
    return worth_starting(flop, min(most, allowed()))


def start(work: Callable[[int], None], part: int) -> Future[None]:
    """Calls `work(part)` in another thread."""
    return _pool(os.getpid()).submit(work, part)


def run(work: Callable[[int], None], parts: int) -> None:
    """Calls `work(0)`, ..., `work(parts - 1)` side by side and waits for them."""
    others = [start(work, part) for part in range(1, parts)]
    work(0)
    for other in others:
        other.result()
