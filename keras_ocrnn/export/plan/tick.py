"""One call of a streaming file, while it is traced: the states that it reads and leaves."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import tensorflow as tf

from keras_ocrnn.export.frozen.loops import Loop, LoopBody
from keras_ocrnn.export.frozen.target import Target
from keras_ocrnn.export.plan.graph import Signal
from keras_ocrnn.export.plan.timing import Clock
from keras_ocrnn.export.report import ExportError, State, Tensors
from keras_ocrnn.native.tensor import Tensor

MAX_STATE_NUMBERS = 2**24
_MAX_UNROLLED_STEPS, _MAX_UNROLLED_STEPS_IN_C = 64, 2
_COUNTER = "calls"


class Ledger:
    """The states of all steps, each under a key that names its step and its purpose.

    Args:
        given: The states by key, or `None` in the trace that finds out which there are.
        steps: The number of input steps in a call.
        rows: The size of the batch.
    """

    def __init__(self, given: Tensors | None, steps: int, rows: Tensor | int) -> None:
        self._given, self.steps, self._rows = given, steps, rows
        self.states: dict[str, State] = {}
        self._written: Tensors = {}
        self.calls_counted = 0

    def read(self, key: str, shape: tuple[int, ...], dtype: tf.DType, memory: float | None) -> Tensor:
        if math.prod(shape) > MAX_STATE_NUMBERS:
            raise ExportError(f"A state would have shape {shape}, past the limit of {MAX_STATE_NUMBERS:,} numbers.")
        self.states[key] = State(shape, dtype, memory)
        return tf.zeros((self._rows, *shape), dtype) if self._given is None else self._given[key]

    def write(self, key: str, value: Tensor) -> None:
        self._written[key] = value

    def calls(self, enough: int) -> Tensor:
        """`(batch, 1)`: how many calls have gone before this one, if they are fewer than `enough`."""
        self.calls_counted = max(self.calls_counted, enough)
        calls = self.read(_COUNTER, (1,), tf.float32, memory=0)
        # The count stops once it has no more to tell, so that it stays exact on an endless stream.
        self.write(_COUNTER, tf.minimum(calls + 1, self.calls_counted))
        return calls

    def next_states(self) -> Tensors:
        return {key: self._written[key] for key in self.states}


def _spread(leading: Tensor, values: Tensor) -> Tensor:
    """A tensor that has only the first axes of `values`, in a shape that broadcasts against them."""
    return tf.reshape(leading, [-1, *leading.shape[1:], *[1] * (values.shape.rank - leading.shape.rank)])


def where(chosen: Tensor | None, values: Tensor, otherwise: Tensor | float = 0) -> Tensor:
    """`values` where `chosen`, which has only their leading axes. `None` chooses all."""
    if chosen is None:
        return values
    return tf.where(_spread(chosen, values), values, tf.cast(otherwise, values.dtype))


class Tick:
    """The call as one step of the plan sees it.

    Attributes:
        clock: That of the step's input.
        count: The number of that input's steps in a call.
        target: What is being written.
        fence: Marks a tensor as an input of the layer's weights, if it has any.
    """

    def __init__(self, ledger: Ledger, name: str, clock: Clock, fence: Callable[[Tensor], Tensor], target: Target):
        self._ledger, self._name, self.target = ledger, name, target
        self.clock, self.fence = clock, fence
        self.count = int(ledger.steps / clock.period)
        self._loops = itertools.count()

    def real(self, start: int, stop: int) -> Tensor | None:
        """Which slots, counted from this call's first, hold one of Keras's steps. `None` if all always do."""
        needed = -((np.arange(start, stop) - self.clock.lag) // self.count)
        if needed.max() <= 0:
            return None
        return self._ledger.calls(int(needed.max())) > (np.maximum(needed, 0) - 1).astype("float32")

    def real_count(self, slots: int) -> Tensor | None:
        """`(batch, 1)`: how many of the latest slots are real, and at least one. `None` if all always are."""
        needed = math.ceil((slots + self.clock.lag) / self.count) - 1
        if needed <= 0:
            return None
        arrived = self._ledger.calls(needed) * self.count + (self.count - self.clock.lag)
        return tf.minimum(tf.maximum(arrived, 1), slots)

    def mean_of_real(self, mean: Tensor, count: Tensor, slots: int) -> Tensor:
        """From the mean of so many slots, of which `count` are real and the others zero. That is at least one."""
        if self.target.can_divide:
            return mean * _spread(slots / count, mean)
        # The factor comes from a table, as two square roots: 16 bits could not hold all of its range finely enough.
        counts = np.arange(1, slots + 1, dtype="float32")
        root = tf.reduce_max(tf.where(counts + 0.5 > tf.expand_dims(count, -1), np.sqrt(slots / counts), 0), -1)
        return mean * _spread(root, mean) * _spread(root, mean)

    def zeroed(self, values: Tensor) -> Tensor:
        """With zeros in the slots before Keras's first step."""
        real = None if self.clock.zeros_before else self.real(0, self.count)
        if real is not None and self.target.integer_io and not self.target.is_c and values.dtype.is_floating:
            # A choice ahead of `MFCC` would keep its booleans, on which Vela 5.3 crashes for the Ethos-U55.
            return values * _spread(tf.cast(real, values.dtype), values)
        return where(real, values)

    def recall(self, purpose: str, values: Tensor, earlier: int) -> Tensor:
        """This call's steps, behind as many earlier ones. Before the first call those are zeros."""
        if earlier <= 0:
            return values[:, -earlier:] if earlier else values
        if values.dtype == tf.bool:
            return self.recall(purpose, tf.cast(values, tf.float32), earlier) > 0.5
        key = f"{self._name}/{purpose}"
        joined = tf.concat([self._ledger.read(key, (earlier, *values.shape[2:]), values.dtype, memory=0), values], 1)
        self._ledger.write(key, joined[:, self.count :])
        return joined

    def delayed(self, signal: Signal, slots: int) -> Signal:
        if not slots:
            return signal
        values = self.recall("values", signal.values, slots)
        mask = None if signal.mask is None else self.recall("mask", signal.mask, slots)
        return Signal(values, mask).steps(0, self.count)

    def running_maximum(self, values: Tensor) -> Tensor:
        """The largest so far at each step, of values that are zero or more."""
        key, count = f"{self._name}/maximum", values.shape[1]
        largest = [self._ledger.read(key, (1, *values.shape[2:]), values.dtype, memory=0)]
        for t in range(count):
            largest.append(tf.maximum(largest[-1], values[:, t : t + 1]))
        self._ledger.write(key, largest[-1])
        return tf.concat(largest[1:], 1)

    def loop(self, memory: float | None) -> Loop:
        """A loop that goes on from its states of the last call, and skips the slots before Keras's first step."""
        input_steps = None if memory is None else memory * float(self.clock.period)

        def run(
            step: LoopBody, sequences: list[Tensor], zeros: list[Tensor], collect: bool
        ) -> tuple[Tensor, list[Tensor]]:
            stem, real = f"{self._name}/loop {next(self._loops)}", self.real(0, self.count)
            state = [
                self._ledger.read(f"{stem}/{i}", tuple(z.shape[1:]), z.dtype, input_steps) for i, z in enumerate(zeros)
            ]

            def gated(inputs: list[Tensor], old: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
                output, new = step(inputs[:-1], old)
                return output, [where(inputs[-1], *pair) for pair in zip(new, old, strict=True)]

            most_unrolled = _MAX_UNROLLED_STEPS_IN_C if self.target.is_c else _MAX_UNROLLED_STEPS
            loop = _unrolled if self.count <= most_unrolled else self.target.plain_loop
            body, sequences = (step, sequences) if real is None else (gated, [*sequences, real])
            outputs, state = loop(body, sequences, state, collect)
            for i, value in enumerate(state):
                self._ledger.write(f"{stem}/{i}", value)
            if collect:
                outputs.set_shape([None, self.count, *outputs.shape[2:]])
            return outputs, state

        return run


def _unrolled(
    step: LoopBody, sequences: list[Tensor], state: list[Tensor], collect: bool
) -> tuple[Tensor, list[Tensor]]:
    """In operators that have an integer kernel, which `tf.stack` and `tf.unstack` do not become."""
    count, outputs = sequences[0].shape[1], []
    for t in range(count):
        slots = sequences if count == 1 else [x[:, t : t + 1] for x in sequences]
        output, state = step([tf.reshape(x, (-1, *x.shape[2:])) for x in slots], state)
        outputs.append(tf.reshape(output, (-1, 1, *output.shape[1:])))
    return tf.concat(outputs, 1) if collect else None, state
