"""A lone layer of rotations as a function with kernels."""

from typing import NamedTuple

from keras_ocrnn.native.function import Function, Pass, Runner, Tensors, Trace
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import single
from keras_ocrnn.rnn.sequences import Sequences


class Given(NamedTuple):
    """The fields of `Sequences` and of `single.Weights`, in the kernels' order."""

    x: Tensor
    initial_state: Tensor | None
    kernel: Tensor
    bias: Tensor | None
    shifts: Tensor
    origin: Tensor
    mask: Tensor | None
    state_dropout_mask: Tensor | None


class Rotations(Function[Given]):
    """The outputs are the final state and, with `return_sequences`, every state."""

    trained = "x", "initial_state", "kernel", "bias", "shifts"

    def __init__(self, memory: float, return_sequences: bool, training: bool) -> None:
        self.memory = memory
        self.return_sequences = return_sequences
        self.expects_gradient = training

    def portable(self, given: Given) -> Tensors:
        batch = Sequences(given.x, given.initial_state, given.mask, given.state_dropout_mask)
        weights = single.Weights(given.kernel, given.bias, given.shifts, given.origin)
        states, final = single.portable(batch, weights, self.memory)
        return [final, states] if self.return_sequences else [final]

    def forward(self, runner: Runner, given: Given, keep: bool) -> Pass:
        from keras_ocrnn.rnn.rotation.layer_kernels import FORWARD

        keep = keep or self.return_sequences
        final, states = runner.run(FORWARD, *given, self.memory, runner.threads(), keep)
        return Pass([final, states] if self.return_sequences else [final], [states] if keep else None)

    def backward(self, runner: Runner, trace: Trace[Given]) -> dict[str, Tensor]:
        from keras_ocrnn.rnn.rotation.layer_kernels import BACKWARD, Gradients

        problem = *trace.given, self.memory, runner.threads(), True
        for_states = trace.upstream[1] if self.return_sequences else None
        return Gradients(*runner.run(BACKWARD, *problem, *trace.saved, trace.upstream[0], for_states))._asdict()
