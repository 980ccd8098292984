"""An orthogonal cell's pass over whole sequences as a function with kernels, and which cells those serve."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import keras
import numpy as np
from keras import ops

from keras_ocrnn.native import seam
from keras_ocrnn.native.function import Function, Pass, Runner, Tensors, Trace
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.activations import Form
from keras_ocrnn.rnn.sequences import Options, Outputs, Sequences, portable_scan
from keras_ocrnn.rnn.step import StepWeights

if TYPE_CHECKING:
    from keras_ocrnn.rnn.base_cell import BaseCell


class Given(NamedTuple):
    """The fields of `Sequences`, and then the tensors of `StepWeights`."""

    x: Tensor
    initial_state: Tensor | None
    mask: Tensor | None
    state_dropout_mask: Tensor | None
    kernel: Tensor
    matrix: Tensor
    bias: Tensor | None
    carry: Tensor | None
    inflow: Tensor | None


class Step(NamedTuple):
    """What the kernels must know of a cell's step, beside its weights."""

    activate: Callable[[Tensor, Tensor | None], Tensor]
    form: Form  # Of that activation.
    first_smoothed: int  # The units before this one have no carry, and an inflow of 1.


class Recurrence(Function[Given]):
    """The outputs are the final state and, if the options return sequences, the output at every step.

    Before a row's first live step that is zero, as in Keras's loops for TensorFlow and torch.
    """

    trained = "x", "initial_state", "kernel", "matrix", "bias", "carry", "inflow"

    def __init__(self, cell: BaseCell, step: Step, options: Options, training: bool) -> None:
        self.cell = cell
        self.step = step
        self.options = options
        self.expects_gradient = training

    def portable(self, given: Given) -> Tensors:
        batch = Sequences(given.x, given.initial_state, given.mask, given.state_dropout_mask)
        weights = StepWeights(given.kernel, given.matrix, given.bias, self.step.activate, given.carry, given.inflow)
        output, final = portable_scan(self.cell, weights, batch, self.options)
        if not self.options.return_sequences:
            return [final]
        if _shows_initial_state(batch, self.options):
            output = ops.where(_begun(batch.mask, self.options), output, 0)
        return [final, output]

    def _problem(self, runner: Runner, given: Given, complete: bool) -> tuple[object, ...]:
        form, options = self.step.form, self.options
        settings = form.kind, self.step.first_smoothed, options.go_backwards, options.zero_output_for_mask
        return *given, form.table(self.cell.units), *settings, complete, runner.threads()

    def forward(self, runner: Runner, given: Given, keep: bool) -> Pass:
        from keras_ocrnn.rnn.kernels.forward import FORWARD

        sequences = self.options.return_sequences
        final, states = runner.run(FORWARD, *self._problem(runner, given, complete=keep or sequences))
        return Pass([final, states] if sequences else [final], [states] if keep or sequences else None)

    def backward(self, runner: Runner, trace: Trace[Given]) -> dict[str, Tensor]:
        from keras_ocrnn.rnn.kernels.backward import BACKWARD, Gradients

        problem = self._problem(runner, trace.given, complete="x" in trace.wanted)
        for_states = trace.upstream[1] if self.options.return_sequences else None
        return Gradients(*runner.run(BACKWARD, *problem, *trace.saved, trace.upstream[0], for_states))._asdict()


def has_usual_shapes(weights: StepWeights, features: int, units: int) -> bool:
    """Whether the weights are tensors that fit the kernels without broadcasting."""
    vectors = [vector for vector in (weights.bias, weights.carry, weights.inflow) if vector is not None]
    return (
        tuple(weights.kernel.shape) == (features, units)
        and tuple(weights.matrix.shape[1:]) == (units,)
        and weights.matrix.shape[0] in range(1, units + 1)
        and all(tuple(np.shape(vector)) == (units,) for vector in vectors)
    )


def _shows_initial_state(batch: Sequences, options: Options) -> bool:
    """Before a row's first live step, Keras's loop for JAX outputs the initial state."""
    can_differ = batch.mask is not None and batch.initial_state is not None and not options.zero_output_for_mask
    return can_differ and keras.config.backend() == "jax"


def _begun(mask: Tensor, options: Options) -> Tensor:
    """`(batch, length, 1)`, in the order of the outputs: whether there has been a live step."""
    live = ops.cast(ops.flip(mask, 1) if options.go_backwards else mask, "int32")
    return ops.expand_dims(ops.cumsum(live, 1) > 0, -1)


def _last_output(final: Tensor, batch: Sequences, options: Options) -> Tensor:
    """The final state, or zero where Keras outputs zero at a masked step."""
    if batch.mask is not None and options.zero_output_for_mask:
        return ops.where(batch.mask[:, 0 if options.go_backwards else -1, None], final, 0)
    if batch.mask is not None and batch.initial_state is not None and not _shows_initial_state(batch, options):
        return ops.where(ops.any(batch.mask, 1, keepdims=True), final, 0)
    return final


def scan(recurrence: Recurrence, weights: StepWeights, batch: Sequences) -> Outputs:
    """Returns what `portable_scan` returns."""
    options, dtype = recurrence.options, recurrence.cell.recurrence_dtype
    parts = weights.kernel, weights.matrix, weights.bias, weights.carry, weights.inflow
    tensors = (part if part is None or ops.is_tensor(part) else ops.convert_to_tensor(part, dtype) for part in parts)
    final, *outputs = seam.apply(recurrence, Given(*batch, *tensors))
    if not options.return_sequences:
        return Outputs(_last_output(final, batch, options), final)
    if _shows_initial_state(batch, options):
        return Outputs(
            ops.where(_begun(batch.mask, options), outputs[0], ops.expand_dims(batch.initial_state, 1)), final
        )
    return Outputs(outputs[0], final)
