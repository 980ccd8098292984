"""The kinds of step that a rule can make of a layer."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.plan.graph import Call, Signal
from keras_ocrnn.export.plan.tick import Tick, where
from keras_ocrnn.export.plan.timing import Clock, Latest, Timing
from keras_ocrnn.export.report import ExportError
from keras_ocrnn.native.tensor import Tensor


class Site(NamedTuple):
    """Where a step stands in the plan."""

    call: Call  # With the layer as Keras computes it.
    frozen: keras.Operation
    nominal_time: int  # The time by which an input of the plan's nominal length has arrived.

    def sequence(self, inputs: Sequence[Signal]) -> Signal:
        """The one input of a layer, with its mask if the layer takes one."""
        if "mask" not in inspect.signature(type(self.call.layer).call).parameters:
            return Signal(inputs[0].values)
        return Signal(inputs[0].values, tf.cast(inputs[1].values, tf.bool)) if inputs[1:] else inputs[0]


class Step:
    """What a layer does in one call of a streaming file.

    Attributes:
        caveat: A known way in which the step can differ from Keras, for the message of a failed check.
        has_one_input: Whether the layer must get one sequence, and nothing else but its mask.
        reads_padding: Whether the step finds the zeros of a `ZeroPadding1D` in its own history, which
            saves the delay of handing them over one by one.
        needs_window: Whether the step covers the last `window` steps.
    """

    caveat = ""
    has_one_input, reads_padding, needs_window = True, False, False

    def timing(self, site: Site, clock: Clock) -> list[Timing]:
        """That of each output, from that of the input."""
        raise NotImplementedError

    def advance(self, site: Site, tick: Tick, inputs: list[Signal]) -> list[Signal]:
        """This call's outputs, from this call's slots of the inputs."""
        raise NotImplementedError

    def reference(self, site: Site, clock: Clock, time: int, inputs: list[Signal]) -> list[Signal]:
        """What Keras's layer makes of whole sequences. A summary covers only what has arrived by `time`."""
        return site.call.invoke(site.call.layer, inputs)


@dataclasses.dataclass
class PerStep(Step):
    """A layer that treats each time step by itself.

    Args:
        function: Takes the layer's arguments, with any number of steps. Defaults to the layer.
    """

    function: Callable[..., object] | None = None
    has_one_input = False

    def timing(self, site: Site, clock: Clock) -> list[Timing]:
        return [clock._replace(zeros_before=False)] * len(site.call.outputs)

    def advance(self, site: Site, tick: Tick, inputs: list[Signal]) -> list[Signal]:
        if self.function:
            inputs = [Signal(tick.fence(signal.values), signal.mask) for signal in inputs]
        return site.call.invoke(self.function or site.frozen, inputs)


def same_padding(length: int, span: int, stride: int) -> tuple[int, int]:
    """Before and after an axis of this length, by Keras's rule."""
    total = max(span - (length % stride or stride), 0)
    return total // 2, total - total // 2


@dataclasses.dataclass
class Sliding(Step):
    """A layer whose every output comes from a few neighbouring steps, as a convolution's does.

    Args:
        function: From `(batch, steps, ...)` to the outputs of all spans that fit in it, with no padding.
        span: The number of steps that one output reads.
        stride: The number of steps from one span to the next.
        padding: How many steps of zeros the layer puts before and after the sequence, or `"same"` for Keras's
            rule. Those after it become a delay.
        yields: The number of output steps for each span.
    """

    function: Callable[[Tensor], Tensor]
    span: int
    stride: int = 1
    padding: tuple[int, int] | str = (0, 0)
    yields: int = 1
    reads_padding = True

    def __post_init__(self) -> None:
        sizes = self.span, self.stride, self.yields
        if min(sizes) < 1 or (self.padding != "same" and np.shape(self.padding) != (2,)):
            raise ExportError(
                'Expected a positive `span`, `stride` and `yields`, and two numbers or "same" as `padding`. '
                f"Received: span, stride, yields={sizes}, padding={self.padding!r}"
            )

    def _padding(self, length: int) -> tuple[int, int]:
        return same_padding(length, self.span, self.stride) if isinstance(self.padding, str) else self.padding

    def _length(self, length: int) -> int:
        return ((length + sum(self._padding(length)) - self.span) // self.stride + 1) * self.yields

    def _first_span_end(self, clock: Clock) -> int:
        """The number of slots up to the end of the span of Keras's first output."""
        return clock.lag - self._padding(clock.length)[0] + self.span

    def _empty_spans(self, clock: Clock) -> int:
        """One span is computed for every `stride` slots. So many come before that of Keras's first output."""
        return max(math.ceil(self._first_span_end(clock) / self.stride) - 1, 0)

    def timing(self, site: Site, clock: Clock) -> list[Timing]:
        period, lag = clock.period * Fraction(self.stride, self.yields), self._empty_spans(clock) * self.yields
        window = None if clock.window is None else self._length(clock.window)
        return [Clock(period, lag, self._length(clock.length), window)]

    def advance(self, site: Site, tick: Tick, inputs: list[Signal]) -> list[Signal]:
        values = tick.zeroed(inputs[0].values) if self._padding(tick.clock.length)[0] > 0 else inputs[0].values
        # The newest slots wait for the next call if the spans end before them.
        waiting = (self._empty_spans(tick.clock) + 1) * self.stride - self._first_span_end(tick.clock)
        earlier = self.span - self.stride + waiting
        steps = tick.recall("history", values, earlier)
        return [self.apply(tick, steps[:, :-waiting] if waiting else steps, -earlier)]

    def apply(self, tick: Tick, steps: Tensor, start: int) -> Signal:
        """The outputs for `steps`, which begin at slot `start` of this call."""
        return Signal(self.function(tick.fence(steps)))


class Recurrence(Step):
    """A step that keeps its states in the loops of its `Tick`."""

    def _are_sequences(self, site: Site) -> list[bool]:
        """For each output, whether it has a value at every step."""
        return [len(site.call.outputs[0].shape) >= len(site.call.inputs[0].shape)]

    def timing(self, site: Site, clock: Clock) -> list[Timing]:
        latest = Latest(clock.time_of(1), clock.delay(site.nominal_time), clock.period)
        return [clock._replace(zeros_before=False) if is_one else latest for is_one in self._are_sequences(site)]

    def advance(self, site: Site, tick: Tick, inputs: list[Signal]) -> list[Signal]:
        signal = site.sequence(inputs)
        passed_on = signal.mask if site.call.layer.supports_masking else None
        pairs = zip(self.scan(site, tick, signal), self._are_sequences(site), strict=True)
        return [Signal(values, passed_on if is_sequence else None) for values, is_sequence in pairs]

    def scan(self, site: Site, tick: Tick, signal: Signal) -> list[Tensor]:
        """The layer's outputs."""
        raise NotImplementedError

    def reference(self, site: Site, clock: Clock, time: int, inputs: list[Signal]) -> list[Signal]:
        are_sequences, arrived = self._are_sequences(site), clock.arrived(time)
        if all(are_sequences) or arrived >= inputs[0].values.shape[1]:
            return super().reference(site, clock, time, inputs)
        so_far = super().reference(site, clock, time, [signal.steps(0, arrived) for signal in inputs])
        whole = super().reference(site, clock, time, inputs) if any(are_sequences) else so_far
        return [a if is_sequence else b for a, b, is_sequence in zip(whole, so_far, are_sequences, strict=True)]


@dataclasses.dataclass
class Recurrent(Recurrence):
    """A layer that carries a state from step to step, from zero. A masked step leaves the state as it is.

    Args:
        step: From one step `(batch, ...)` and a list of states, to that step's output and the list of new states.
        state_shapes: The shape of each state, without the batch.
        memory: The longest time constant in steps, or `math.inf` if nothing fades. By default the export
            watches whether the state keeps growing.
    """

    step: Callable[[Tensor, list[Tensor]], tuple[Tensor, list[Tensor]]]
    state_shapes: Sequence[tuple[int, ...]]
    memory: float | None = None

    def scan(self, site: Site, tick: Tick, signal: Signal) -> list[Tensor]:
        def body(inputs: list[Tensor], old: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            output, new = self.step(tick.fence(inputs[0]), [tick.fence(state) for state in old])
            return output, [where(inputs[1] if inputs[1:] else None, *pair) for pair in zip(new, old, strict=True)]

        zeros = [tf.zeros((1, *shape)) for shape in self.state_shapes]
        sequences = [signal.values] if signal.mask is None else [signal.values, signal.mask]
        outputs = tick.loop(self.memory)(body, sequences, zeros, True)[0]
        return [outputs if self._are_sequences(site)[0] else outputs[:, -1]]


@dataclasses.dataclass
class Windowed(Step):
    """A layer that sums up a sequence. It gets the last `window` steps, once there have been that many.

    Args:
        function: From `(batch, window, ...)` to the output. Defaults to the layer.
        stride: The fewest steps between two outputs.
    """

    function: Callable[[Tensor], Tensor] | None = None
    stride: int = 1
    needs_window = True

    def _size(self, site: Site, clock: Clock) -> int:
        subject = f"Layer '{site.call.layer.name}' covers the last `window` steps of a stream"
        if clock.window is None:
            raise ExportError(f"{subject}, and this model has no fixed length. Pass `window` or `representative_data`.")
        if clock.window < 1:
            raise ExportError(f"{subject}, and the layers before it leave no step of so few. Pass a longer `window`.")
        return clock.window

    def _steps_needed(self, site: Site, clock: Clock) -> int:
        size = self._size(site, clock)
        if site.call.inputs[0].shape[1] not in (None, size):
            raise site.call.refusal("it needs the model's own length as `window`")
        return size

    def timing(self, site: Site, clock: Clock) -> list[Timing]:
        ready = clock.time_of(self._steps_needed(site, clock))
        return [Latest(ready, clock.delay(site.nominal_time), clock.period * self.stride)] * len(site.call.outputs)

    def advance(self, site: Site, tick: Tick, inputs: list[Signal]) -> list[Signal]:
        signal, earlier = site.sequence(inputs), self._size(site, tick.clock) - tick.count
        values = tick.recall("window", signal.values, earlier)
        if self.function:
            return [Signal(self.function(tick.fence(values)))]
        mask = None if signal.mask is None else tick.recall("mask", signal.mask, earlier)
        return site.call.invoke(site.frozen, [Signal(values, mask), Signal(mask)][: len(inputs)])

    def reference(self, site: Site, clock: Clock, time: int, inputs: list[Signal]) -> list[Signal]:
        stop = clock.arrived(time)
        start = max(stop - self._size(site, clock), 0)
        return super().reference(site, clock, time, [signal.steps(start, stop) for signal in inputs])
