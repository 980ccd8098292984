"""Holds an export to Keras: on all of the data, and on streams many times as long."""

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from keras_ocrnn.export.form import Form, Runtime
from keras_ocrnn.export.report import Arrays, ExportError, Gap

STREAM_LENGTHS = 20  # A stream is this many times as long as the data.
MAX_STREAM_CALLS, MAX_STREAM_NUMBERS = 100_000, 2**25
# A state has outgrown the data once it is this many times its largest value there. Integers saturate at twice.
_OUTGROWN = 1.5
# A state of unknown memory keeps growing if a stream's last three quarters raise its peak by this factor.
_STILL_RISING = 1.3


class Tolerances(NamedTuple):
    on_data: float
    on_streams: float

    @classmethod
    def of(cls, tolerance: float | None, quantize: str | None = None) -> Tolerances:
        """The user's tolerance, or the defaults for this kind of export."""
        if tolerance is None:
            # The last digit of a float32 factor adds up over a memory of thousands of steps, in Keras too.
            return cls(0.1, 0.1) if quantize else cls(1e-4, 1e-3)
        if not tolerance >= 0:
            raise ExportError(f"Argument `tolerance` must be zero or more. Received: tolerance={tolerance}")
        return cls(tolerance, tolerance)


@dataclasses.dataclass
class Mismatch(Exception):
    """An output is further from Keras's than the tolerance."""

    output: str
    errors: dict[str, float]  # By runtime.
    tolerance: float
    batch: Arrays  # The sequences on which it is furthest.
    stream_steps: int | None  # Their length, if they are long streams.

    def only_of(self, runtime: str) -> Mismatch:
        """Without the errors of the others, if that runtime is past the tolerance."""
        error = self.errors.get(runtime, 0)
        return dataclasses.replace(self, errors={runtime: error}) if error > self.tolerance else self


class Verdict(NamedTuple):
    error: float
    reset_after: int | None


def stream_steps(form: Form, at_least: float = 0) -> int:
    """Enough to fill every window, in whole lengths of the data, or as many of those as the limits allow."""
    data = form.source.data
    wanted = max(STREAM_LENGTHS * data.length, form.filled_after + data.length, at_least)
    limit = min(
        MAX_STREAM_CALLS * (form.steps_per_call if form.states else 1), MAX_STREAM_NUMBERS // data.numbers_per_step()
    )
    return min(math.ceil(wanted / data.length), limit // data.length) * data.length


class _Trial:
    """Runs batches through every runtime, and keeps the errors and the peaks of the states."""

    def __init__(self, form: Form, runtimes: Mapping[str, Runtime], scales: Mapping[str, float]) -> None:
        self._form, self._runtimes = form, runtimes
        self.gaps = {output: {name: Gap(largest=scale) for name in runtimes} for output, scale in scales.items()}
        self._worst_batches: dict[str, Arrays] = {}
        # For each state that may grow, its largest magnitude after each call of the first runtime.
        self.peaks: dict[str, list[float]] = collections.defaultdict(list)

    def _watched(self, runtime: Runtime) -> Runtime:
        names = [name for name, state in self._form.states.items() if state.memory in (None, math.inf)]

        def call(inputs: Arrays) -> Arrays:
            outputs = runtime(inputs)
            for name in names:
                self.peaks[name].append(float(np.abs(outputs[f"next_{name}"]).max()))
            return outputs

        return call

    def add(self, batch: Arrays) -> None:
        batch = self._form.fitted(batch)
        expected = self._form.expected(batch)
        for number, (name, runtime) in enumerate(self._runtimes.items()):
            found = self._form.play(runtime if number else self._watched(runtime), batch)
            for output, gaps in self.gaps.items():
                before = max(gap.difference for gap in gaps.values())
                gaps[name].add(found[output], expected[output])
                if gaps[name].difference > before:
                    self._worst_batches[output] = batch

    @property
    def error(self) -> float:
        return max(gap.error for gaps in self.gaps.values() for gap in gaps.values())

    def mismatch(self, tolerance: float, steps: int | None) -> Mismatch:
        output = max(self.gaps, key=lambda output: max(gap.error for gap in self.gaps[output].values()))
        errors = {name: gap.error for name, gap in self.gaps[output].items()}
        return Mismatch(output, errors, tolerance, self._worst_batches[output], steps)


def _calls_within_range(form: Form, on_data: _Trial, on_stream: _Trial) -> float | None:
    """How many calls it takes a state that keeps growing to outgrow the data. `None` if no state does."""
    limits = []
    for name, peaks in on_stream.peaks.items():
        outgrown = np.flatnonzero(~(np.array(peaks) <= _OUTGROWN * max(on_data.peaks[name])))
        rising = not max(peaks) <= _STILL_RISING * max(peaks[: len(peaks) // 4 + 1])
        if form.states[name].memory == math.inf or (rising and len(outgrown)):
            limits.append(outgrown[0] if len(outgrown) else math.inf)
    return min(limits, default=None)


def check(form: Form, runtimes: Mapping[str, Runtime], tolerances: Tolerances) -> Verdict:
    """Raises `Mismatch` if an output of any runtime is past its tolerance."""
    data = form.source.data
    on_data = _Trial(form, runtimes, dict.fromkeys(form.source.sample_outputs, 0.0))
    for batch in data:
        on_data.add(batch)
    if on_data.error > tolerances.on_data:
        raise on_data.mismatch(tolerances.on_data, None)
    if not form.states:
        return Verdict(on_data.error, None)

    def on_streams(steps: int) -> _Trial:
        scales = {output: max(gap.largest for gap in gaps.values()) for output, gaps in on_data.gaps.items()}
        trial = _Trial(form, runtimes, scales)
        trial.add(data.streams(steps))
        return trial

    steps = max(stream_steps(form), data.length)
    trial = on_streams(steps)
    calls = _calls_within_range(form, on_data, trial)
    if calls is None:
        if trial.error > tolerances.on_streams:
            raise trial.mismatch(tolerances.on_streams, steps)
        return Verdict(max(on_data.error, trial.error), None)

    # Such a state is trusted for as many lengths of the data as it stays in range and agrees with Keras.
    lengths = int(min(calls * form.steps_per_call, steps) // data.length)
    while lengths > 1:
        shorter = trial if lengths * data.length == steps else on_streams(lengths * data.length)
        if shorter.error <= tolerances.on_streams:
            return Verdict(max(on_data.error, shorter.error), lengths * data.length)
        lengths //= 2
    return Verdict(on_data.error, data.length)
