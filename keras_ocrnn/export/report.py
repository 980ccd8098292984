"""What an export says of itself."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ocrnn.native.tensor import Shape, Tensor

type Arrays = dict[str, np.ndarray]
type Tensors = dict[str, Tensor]
type Specs = dict[str, tf.TensorSpec]


class ExportError(ValueError):
    """The model cannot be exported as asked. Nothing was written."""


class State(NamedTuple):
    """One state of a file.

    Attributes:
        shape: Without the batch.
        dtype: Its type.
        memory: The longest time constant in input steps: 0 for a record of recent values, infinite for a state
            in which nothing fades, and `None` where it is unknown.
    """

    shape: tuple[int, ...]
    dtype: tf.DType
    memory: float | None


def table(title: object, rows: Mapping[str, object]) -> str:
    """Rows without content are left out."""
    return "\n".join([str(title), *(f"  {label:8} {text}" for label, text in rows.items() if text)])


@dataclass(frozen=True, kw_only=True)
class StreamFacts:
    """What the reports of all formats share. Times are in steps of the input.

    Attributes:
        sequences: How many sequences of the user's it was checked on, or `None` for random input.
        reset_after: For a state that keeps growing, how long it may run before it has to be set to zero.
        hop: The fewest steps that a streaming call can take. This and the rest are `None` unless it streams.
        steps_per_call: The number that it takes.
        lead: The number of steps at the start of the first call that it ignores.
        warm_up: How many steps it needs before every output means something.
        delay: By how many steps its outputs trail those of Keras, because a layer looks ahead.
        window: How many of the last steps its summaries cover, if it has any.
    """

    sequences: int | None = None
    reset_after: int | None = None
    hop: int | None = None
    steps_per_call: int | None = None
    lead: int | None = None
    warm_up: int | None = None
    delay: int | None = None
    window: int | None = None

    @property
    def tried_on(self) -> str:
        return f"{self.sequences:,} sequences" if self.sequences else "random input"

    def stream_rows(self) -> dict[str, object]:
        return {
            "call": (self.steps_per_call or 1) > 1 and f"{self.steps_per_call:,} steps",
            "lead": self.lead and f"the first call ignores its first {self.lead:,} steps",
            "warm-up": self.warm_up != self.steps_per_call and f"the first output comes after {self.warm_up:,} steps",
            "delay": self.delay and f"{self.delay:,} steps",
            "window": self.window and f"{self.window:,} steps",
            "reset": self.reset_after and f"the state may grow: set it to zero after {self.reset_after:,} steps",
        }


@dataclass(frozen=True)
class Report(StreamFacts):
    """The facts of a finished export, measured by running it, beside those of `StreamFacts`.

    Attributes:
        path: The file, or the version folder of a SavedModel.
        size: Bytes on disk.
        ops: The names of the operators it uses.
        error: The largest difference from Keras, as a fraction of Keras's largest output.
        latency_ms: The median time for one sequence; for a streaming TFLite file, one call.
        inputs: The shape of each named input, with `None` where any size will do.
        outputs: The names of the outputs.
        scales: With `integer_io`, what 1 stands for in each input and output.
        in_float: The operators of an `"int8"` file that still compute in float.
    """

    path: Path
    size: int
    ops: tuple[str, ...]
    error: float
    latency_ms: float
    inputs: dict[str, Shape]
    outputs: tuple[str, ...]
    scales: dict[str, float]
    in_float: tuple[str, ...]

    def __str__(self) -> str:
        rows: dict[str, object] = {
            "size": f"{self.size:,} bytes",
            "error": f"{self.error:.1e} of the largest output, on {self.tried_on}",
            "latency": f"{self.latency_ms:.3g} ms",
            "inputs": ", ".join(f"{name} {shape}" for name, shape in self.inputs.items()),
            "outputs": ", ".join(self.outputs),
            "scales": ", ".join(f"{name} {scale:.6g}" for name, scale in self.scales.items()),
        }
        return table(
            self.path, rows | self.stream_rows() | {"ops": " ".join(self.ops), "in float": " ".join(self.in_float)}
        )


@dataclass
class Gap:
    """Gathers, over any number of batches, how far one output is from its reference."""

    difference: float = 0.0
    largest: float = 0.0

    def add(self, found: np.ndarray, expected: np.ndarray) -> None:
        """Another shape, or NaN for a number, is infinitely far. Keras's NaN for a wholly masked mean is skipped."""
        if found.shape != expected.shape or (found != expected)[np.isinf(expected)].any():
            self.difference = np.inf
            return
        defined = np.isfinite(expected)
        found, expected = found[defined].astype(np.float64), expected[defined].astype(np.float64)
        difference = np.nan_to_num(np.abs(found - expected).max(initial=0), nan=np.inf, posinf=np.inf)
        self.difference = max(self.difference, float(difference))
        self.largest = max(self.largest, float(np.abs(expected).max(initial=0)))

    @property
    def error(self) -> float:
        return self.difference / max(self.largest, 1e-30)


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected value."""
    gap = Gap()
    gap.add(found, expected)
    return gap.error


def latency_ms(run: Callable[[], object]) -> float:
    """The median time of `run`, over about a fifth of a second after a first call."""
    run()
    times: list[float] = []
    end = time.perf_counter() + 0.2
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3
