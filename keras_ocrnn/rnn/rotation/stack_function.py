"""A whole stack as a function with kernels."""

from typing import NamedTuple

from keras_ocrnn.native.function import Function, Pass, Runner, Tensors, Trace
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import network


class Given(NamedTuple):
    """The fields of `network.Batch` and of `network.Weights`, in the kernels' order."""

    x: Tensor
    kernel: Tensor
    shifts: Tensor
    origin: Tensor
    statistics: Tensor
    mask: Tensor | None
    dropout_masks: Tensor | None


class Stack(Function[Given]):
    """The outputs are the stack's own and, while `updating`, the new statistics."""

    trained = "x", "kernel", "shifts"

    def __init__(self, memory: float, return_sequences: bool, training: bool, updating: bool) -> None:
        self.memory = memory
        self.return_sequences = return_sequences
        self.expects_gradient = training
        self.updating = updating

    def portable(self, given: Given) -> Tensors:
        parts = network.Network(
            network.Weights(given.kernel, given.shifts, given.origin, given.statistics), self.memory
        )
        batch = network.Batch(given.x, given.mask, given.dropout_masks)
        output, statistics = network.portable(parts, batch, self.return_sequences, self.updating)
        return [output, statistics] if self.updating else [output]

    def _problem(self, runner: Runner, given: Given) -> tuple[object, ...]:
        return *given, self.memory, self.return_sequences, self.updating, runner.threads()

    def forward(self, runner: Runner, given: Given, keep: bool) -> Pass:
        from keras_ocrnn.rnn.rotation.stack_kernels import FORWARD, PREDICT

        if not keep and not self.updating:
            mean, sequences = runner.run(PREDICT, *self._problem(runner, given))
            return Pass([sequences if self.return_sequences else mean], None)
        mean, sequences, statistics, *saved = runner.run(FORWARD, *self._problem(runner, given))
        output = sequences if self.return_sequences else mean
        return Pass([output, statistics] if self.updating else [output], saved)

    def backward(self, runner: Runner, trace: Trace[Given]) -> dict[str, Tensor]:
        from keras_ocrnn.rnn.rotation.stack_arrays import Gradients, Saved
        from keras_ocrnn.rnn.rotation.stack_kernels import BACKWARD, INPUT_BACKWARD

        problem, saved = self._problem(runner, trace.given), Saved(*trace.saved)
        upstream = (None, trace.upstream[0]) if self.return_sequences else (trace.upstream[0], None)
        found = Gradients(*runner.run(BACKWARD, *problem, *saved, *upstream))
        for_x = runner.run(INPUT_BACKWARD, *problem, saved.readings, found.inputs)[0] if "x" in trace.wanted else None
        return {"x": for_x, "kernel": found.kernel, "shifts": found.shifts}
