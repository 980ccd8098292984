"""A model as a function of a few time steps, with its state passed in and out."""

import math
import numbers

import numpy as np
import tensorflow as tf

from keras_ocrnn.export.form import Form, Runtime
from keras_ocrnn.export.frozen.layers import Freezer
from keras_ocrnn.export.plan.plan import Plan
from keras_ocrnn.export.plan.tick import Ledger
from keras_ocrnn.export.plan.timing import Clock, Timing
from keras_ocrnn.export.report import Arrays, ExportError, Tensors
from keras_ocrnn.export.source import Source
from ocrnn_runner import Feeder, Layout, Output, Port

MAX_CALLS_COUNTED_IN_16_BITS = 16_000


def check_options(streaming: bool, **options: int | None) -> None:
    """Of the arguments that count steps of a stream."""
    for name, value in options.items():
        if value is not None and not (streaming and isinstance(value, numbers.Integral) and value > 0):
            raise ExportError(
                f"Argument `{name}` must be a positive whole number, and needs `streaming=True`. "
                f"Received: {name}={value!r}, streaming={streaming}"
            )


def _output_for(timing: Timing, steps_per_call: int) -> Output:
    if isinstance(timing, Clock):
        return Output(int(steps_per_call / timing.period), timing.lag)
    return Output(1, math.ceil(timing.ready / steps_per_call) - 1) if timing else Output()


class Stream(Form):
    """Where a call has one step of an input or an output, that tensor has no time axis.

    Attributes:
        plan: The model's.
        layout: What a runner needs to know.
        warm_up: The number of steps after which every output means something.
        keys: For each state, the name under which its step keeps it.
    """

    def __init__(self, source: Source, freezer: Freezer, window: int | None, steps_per_call: int | None) -> None:
        self.source, timed = source, source.data.timed
        if not timed:
            raise ExportError("This model's input has no time axis to stream. Export with `streaming=False`.")
        freezer.frozen(source.model)  # All at once, so that every step and signature shares the constants.
        plan = self.plan = Plan(source, freezer, window and int(window), steps_per_call and int(steps_per_call))
        self.steps_per_call = plan.steps
        self.caveats = sorted({node.step.caveat for node in plan.nodes if node.step} - {""}) + freezer.caveats()
        outputs = {name: _output_for(plan.output_timing(name), plan.steps) for name in plan.outputs}
        self.layout = Layout(timed, outputs, plan.steps, plan.lead, plan.delay())
        self.warm_up = (self.layout.warm_up_calls() + 1) * plan.steps - plan.lead
        self.filled_after = self.warm_up + (plan.window or 0)

        time_axis = (plan.steps,) if plan.steps > 1 else ()
        self.inputs = {
            name: tf.TensorSpec((spec.shape[0], *time_axis, *spec.shape[2:]), spec.dtype) if name in timed else spec
            for name, spec in source.specs.items()
        }
        # A first trace, without states, finds out which ones the steps ask for.
        self.states, self.keys = {}, dict[str, str]()
        self.trace()
        self.keys = {f"state_{i}": key for i, key in enumerate(self._ledger.states)}
        self.states = {name: self._ledger.states[key] for name, key in self.keys.items()}
        if freezer.target.quantize == "int8" and self._ledger.calls_counted > MAX_CALLS_COUNTED_IN_16_BITS:
            raise ExportError(
                f"The warm-up and the window of this stream take {self._ledger.calls_counted:,} calls, and an integer "
                f"export counts up to {MAX_CALLS_COUNTED_IN_16_BITS:,}. Use a shorter `window`, or more steps per call."
            )

    def compute(self, inputs: Tensors) -> Tensors:
        plan, timed = self.plan, self.layout.timed
        given = {key: inputs[name] for name, key in self.keys.items()} or None
        self._ledger = Ledger(given, plan.steps, rows=inputs[timed[0]].shape[0] or tf.shape(inputs[timed[0]])[0])
        if plan.steps == 1:
            inputs = inputs | {name: tf.expand_dims(inputs[name], 1) for name in timed}
        outputs = plan.advance(self._ledger, inputs)
        for name, output in self.layout.outputs.items():
            if output.rows == 1 and isinstance(plan.output_timing(name), Clock):
                outputs[name] = tf.squeeze(outputs[name], 1)
        after = self._ledger.next_states()
        return outputs | {f"next_{name}": after[key] for name, key in self.keys.items()}

    def example(self) -> Arrays:
        first = self.source.data.first(1)
        shapes = {name: (len(first[name]), *self.inputs[name].shape[1:]) for name in self.layout.timed}
        zeros = {name: np.zeros(shape, first[name].dtype) for name, shape in shapes.items()}
        return first | zeros | self.zero_states(len(first[self.layout.timed[0]]))

    def fitted(self, batch: Arrays) -> Arrays:
        """Each sequence goes on with the next ones, until its own end has reached the outputs at the end of a call."""
        layout = self.layout
        length = batch[layout.timed[0]].shape[1]
        wanted = max(length + layout.delay, self.warm_up)
        wanted += -(wanted + layout.lead) % layout.steps_per_call

        def longer(array: np.ndarray) -> np.ndarray:
            return np.concatenate([np.roll(array, -i, 0) for i in range(math.ceil(wanted / length))], 1)[:, :wanted]

        return batch if wanted == length else batch | {name: longer(batch[name]) for name in layout.timed}

    def play(self, runtime: Runtime, batch: Arrays) -> Arrays:
        """Every step of an output that is a sequence, and the last value of any other."""
        ports = {name: Port(state.shape, state.dtype.as_numpy_dtype) for name, state in self.states.items()}
        found = Feeder(runtime, self.layout, ports).feed(batch, self.layout.timed)
        return {
            name: np.stack(steps, 1) if isinstance(self.plan.output_timing(name), Clock) else steps[-1]
            for name, steps in found.items()
        }

    def expected(self, batch: Arrays) -> Arrays:
        time, outputs = batch[self.layout.timed[0]].shape[1] + self.layout.lead, {}
        for name, output in self.plan.reference(batch, time).items():
            timing, values = self.plan.output_timing(name), np.asarray(output)
            outputs[name] = values[:, : timing.arrived(time)] if isinstance(timing, Clock) else values
        return outputs

    def facts(self) -> dict[str, int | None]:
        plan = self.plan
        sizes = {"hop": plan.hop, "steps_per_call": plan.steps, "lead": plan.lead, "window": plan.window}
        return super().facts() | sizes | {"warm_up": self.warm_up, "delay": self.layout.delay}
