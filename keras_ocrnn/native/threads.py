"""The threads that help with a kernel that Python has called."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process, because threads do not survive a fork."""
    return ThreadPoolExecutor(thread_name_prefix="keras_ocrnn")


def available() -> int:
    """The cores that this process may use, unless the variable `NUMBA_NUM_THREADS` says otherwise."""
    import numba

    return numba.config.NUMBA_NUM_THREADS


def start(work: Callable[[int], None], part: int) -> Future[None]:
    """Calls `work(part)` in another thread."""
    return _pool(os.getpid()).submit(work, part)
