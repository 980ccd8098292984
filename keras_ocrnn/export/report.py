"""What an export says of itself, and the check behind it."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Arrays = dict[str, np.ndarray]


class ExportError(ValueError):
    """The model cannot be exported as asked. Nothing was written."""


@dataclass(frozen=True)
class Report:
    """The facts of a finished export, measured by running it.

    Attributes:
        path: The file, or the version folder of a SavedModel.
        size: Bytes on disk.
        ops: The names of the operators it uses.
        error: The largest difference from Keras, as a fraction of Keras's largest output.
        latency_ms: The median time for one sequence; for a streaming TFLite file, one step.
        inputs: The shape of each named input, with `None` where any size will do.
        outputs: The names of the outputs.
    """

    path: Path
    size: int
    ops: tuple[str, ...]
    error: float
    latency_ms: float
    inputs: dict[str, tuple[int | None, ...]]
    outputs: tuple[str, ...]

    def __str__(self) -> str:
        return (
            f"{self.path}\n"
            f"  size     {self.size:,} bytes\n"
            f"  error    {self.error:.1e} of the largest output\n"
            f"  latency  {self.latency_ms:.3g} ms\n"
            f"  inputs   {', '.join(f'{name} {shape}' for name, shape in self.inputs.items())}\n"
            f"  outputs  {', '.join(self.outputs)}\n"
            f"  ops      {' '.join(self.ops)}"
        )


def tolerance_for(tolerance: float | None, quantize: str | None = None) -> float:
    """The user's tolerance, or the default for this kind of export."""
    if tolerance is None:
        return 0.1 if quantize else 1e-4
    if not tolerance >= 0:
        raise ExportError(f"Argument `tolerance` must be zero or more. Received: tolerance={tolerance}")
    return tolerance


def relative_error(found: np.ndarray, expected: np.ndarray) -> float:
    """The largest difference over the largest expected value; infinite for NaN or another shape."""
    if found.shape != expected.shape:
        return np.inf
    found, expected = found.astype(np.float64), expected.astype(np.float64)
    error = np.abs(found - expected).max(initial=0) / max(np.abs(expected).max(initial=0), 1e-30)
    return float(np.nan_to_num(error, nan=np.inf, posinf=np.inf))


def check(found: Sequence[Arrays], expected: Sequence[Arrays], tolerance: float, advice: str) -> float:
    """The error of the worst output over all batches. Raises if it is past `tolerance`."""
    errors = {
        name: relative_error(*(np.concatenate([batch[name].ravel() for batch in side]) for side in (found, expected)))
        for name in expected[0]
    }
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > tolerance:
        raise ExportError(
            f"The export's `{worst}` differs from Keras by {errors[worst]:.2g} of its largest value, "
            f"past the tolerance of {tolerance:g}. Nothing was written. {advice}"
        )
    return errors[worst]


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
