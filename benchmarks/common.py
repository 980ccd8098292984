"""Timing and tables for the benchmarks."""

import os
import platform
import statistics
import subprocess
import sys
import time
import timeit
from importlib.metadata import version

import keras
import numpy as np

BACKEND = keras.config.backend()
# Each peer gets the fastest of these. JAX without XLA is far slower, and `torch.compile` unrolls every step of a loop.
JIT_SETTINGS = {"tensorflow": (False, True), "jax": (True,), "torch": (False,)}[BACKEND]


def finish_pending_work():
    """JAX, and torch on a GPU, return before they have computed anything."""
    if BACKEND == "jax":
        import jax

        jax.block_until_ready(jax.live_arrays())
    elif BACKEND == "torch":
        import torch

        if torch.cuda.is_available():
            torch.cuda.synchronize()


def race(runners, rounds=3, budget=0.12):
    """Milliseconds per step of each runner: the best of several rounds, taken in turn.

    `run(steps, tick)` calls `tick()` before each step. The first step, which may compile, and the
    setting up around the steps are left out.
    """

    def step_time(run, steps):
        ticks = []

        def tick(*_):
            if len(ticks) in (1, steps + 1):
                finish_pending_work()
            ticks.append(time.perf_counter())

        run(steps + 2, tick)
        return (ticks[-1] - ticks[1]) / steps

    counts = {name: max(2, round(budget / step_time(run, 2))) for name, run in runners.items()}
    times = [{name: step_time(run, counts[name]) for name, run in runners.items()} for _ in range(rounds)]
    return {name: min(found[name] for found in times) * 1e3 for name in runners}


class _Ticker(keras.callbacks.Callback):
    def __init__(self, tick):
        super().__init__()
        self.on_train_batch_begin = self.on_predict_batch_begin = lambda batch, logs=None: tick()


def fit(model, x, y, steps, tick):
    """A runner, given a model and one batch."""
    model.fit(np.concatenate([x] * steps), np.concatenate([y] * steps), len(x), verbose=0, callbacks=[_Ticker(tick)])


def predict(model, x, steps, tick):
    """A runner, given a model and one batch."""
    model.predict(np.concatenate([x] * steps), len(x), verbose=0, callbacks=[_Ticker(tick)])


def batch_of(shape):
    """Inputs and targets of noise. Under a mask, each sequence ends in up to half its length of zeros."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=shape[:3]).astype("float32")
    y = rng.normal(size=(shape.batch, shape.length, 1) if shape.sequences else (shape.batch, 1)).astype("float32")
    if shape.masked:
        x[np.arange(shape.length) >= rng.integers(shape.length // 2, shape.length + 1, (shape.batch, 1))] = 0
    return x, y


def print_row(*cells):
    print(
        "| " + " | ".join(f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells) + " |", flush=True
    )


def print_header(*names):
    print()
    print_row(*names)
    print_row(*["---"] * len(names))


def spread(ratios):
    """The geometric mean, then the extremes."""
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.1f})"


def print_machine(*packages):
    print(f"{os.cpu_count()} cores, {platform.machine()};", ", ".join(f"{name} {version(name)}" for name in packages))


def repeat(function, steps, tick):
    """A runner, given any function."""
    for _ in range(steps):
        tick()
        function()


def best_of(function, rounds=3):
    """Milliseconds for a call too long to race."""
    return min(timeit.repeat(function, number=1, repeat=rounds)) * 1e3


def command(*arguments):
    """Milliseconds and peak megabytes of a Python process. A small parent starts it, as Linux counts that in."""
    script = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); "
        "subprocess.run([sys.executable, *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL); "
        "print((time.perf_counter() - start) * 1e3, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)"
    )
    done = subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return tuple(map(float, done.stdout.split()))


def ocrnn(*arguments):
    return command("-m", "ocrnn_launcher", *arguments)
