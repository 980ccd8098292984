"""The two synthetic tests of long memory, from section 2.3 of Zhu's thesis."""

import math
from typing import Any

import numpy as np

ADDING_BASELINE = 1 / 6  # The mean squared error of always answering 1.


def copying(count: int, delay: int, symbols: int = 10, seed: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Sequences that show `symbols` digits from 1 to 8 and ask for them `delay` steps later.

    A 9, `symbols` steps from the end, gives the cue. Every other step is 0, as is its target.

    Returns:
        One-hot inputs `(count, delay + 2 * symbols, 10)`, and targets from 0 to 8 for each step.
    """
    if delay < 0 or symbols < 1:
        raise ValueError(f"Expected `delay` ≥ 0 and `symbols` ≥ 1. Received: delay={delay}, symbols={symbols}")
    digits, targets = np.zeros((2, count, delay + 2 * symbols), np.int32)
    digits[:, :symbols] = targets[:, -symbols:] = np.random.default_rng(seed).integers(1, 9, (count, symbols))
    digits[:, -symbols] = 9
    return np.eye(10, dtype=np.float32)[digits], targets


def copying_baseline(delay: int, symbols: int = 10) -> float:
    """The cross-entropy of answering 0 until the cue and guessing after it."""
    return symbols * math.log(8) / (delay + 2 * symbols)


def adding(count: int, length: int, seed: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """Uniform numbers beside a marker that is 1 once in each half. The target is the marked numbers' sum.

    Returns:
        Inputs `(count, length, 2)` and targets `(count, 1)`.
    """
    if length < 2:
        raise ValueError(f"Expected `length` ≥ 2. Received: length={length}")
    rng, x = np.random.default_rng(seed), np.zeros((count, length, 2), np.float32)
    x[..., 0] = rng.random((count, length), np.float32)
    for start, stop in (0, length // 2), (length // 2, length):
        x[np.arange(count), rng.integers(start, stop, count), 1] = 1
    return x, np.sum(x[..., 0] * x[..., 1], axis=1, keepdims=True)
