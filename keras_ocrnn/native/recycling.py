"""Large arrays whose memory is used again.

The allocator hands a large block back to the system when it is freed. Having its pages mapped and cleared again
at every training step takes longer than a fast kernel needs to fill them.
"""

import math
import threading
import weakref

import numpy as np

from keras_ocrnn.native.simd import empty

_SMALLEST = 2**16  # In numbers. The allocator keeps smaller blocks itself.
_MOST_SPARE = 2**26  # In numbers: 256 MB.

_spare: list[np.ndarray] = []
# The garbage collector may give a block back while this thread holds the lock.
_lock = threading.RLock()


def _give_back(block: np.ndarray) -> None:
    with _lock:
        _spare.append(block)
        while sum(map(len, _spare)) > _MOST_SPARE:
            _spare.pop(0)


def recycled(*shape: int) -> np.ndarray:
    """As `simd.empty`. The memory is taken back once the array and every view of it are gone."""
    size = math.prod(shape)
    if not _SMALLEST <= size <= _MOST_SPARE:
        return empty(*shape)
    with _lock:
        blocks, _spare[:] = _spare[:], []
        fitting = [block for block in blocks if size <= len(block) <= size * 3 // 2]
        chosen = fitting[-1] if fitting else empty(size)
        _spare[:0] = [block for block in blocks if block is not chosen]
    # NumPy makes each view refer to the last array before a buffer that is no array, so `owner` outlives them all.
    owner = np.frombuffer(chosen.data, np.float32, size)
    weakref.finalize(owner, _give_back, chosen).atexit = False
    return owner.reshape(shape)
