"""`Recurrence` on a GPU. The products over all steps at once are the backend's own."""

import triton
from keras import ops

from keras_ocrnn.native.function import Pass, Runner, Trace
from keras_ocrnn.native.seam import exact_matmul
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn import gpu_kernels
from keras_ocrnn.rnn.recurrence import Given, Recurrence, begun
from keras_ocrnn.rnn.rotation.normalization import zero_where_masked


class GpuRecurrence(Recurrence):
    def _in_order(self, sequences: Tensor) -> Tensor:
        """Between the order of the input and that of the steps. `None` stays as it is."""
        return ops.flip(sequences, 1) if self.options.go_backwards and sequences is not None else sequences

    def _zero_where_hidden(self, sequences: Tensor, given: Given) -> Tensor:
        """Zeros the steps at which the output is not the state."""
        if self.options.zero_output_for_mask:
            return zero_where_masked(sequences, self._in_order(given.mask))
        if given.mask is None or given.initial_state is None:
            return sequences
        return ops.where(begun(given.mask, self.options), sequences, 0)

    def _shared(self, runner: Runner, given: Given) -> list[Tensor | None]:
        """The arrays that both kernels take."""
        slopes = runner.constant(self.step.form.table(self.cell.units), given.x)
        mask = self._in_order(given.mask)
        return [given.initial_state, mask, given.state_dropout_mask, given.bias, given.carry, given.inflow, slopes]

    def _sizes(self, given: Given) -> dict[str, int]:
        sources, units = given.matrix.shape
        width = triton.next_power_of_2(units)
        warps = 1 if width <= 32 else 4 if width <= 128 else 16
        sizes = {"length": given.x.shape[1], "units": units, "sources": sources, "width": width}
        return sizes | {"kind": int(self.step.form.kind), "num_warps": warps}

    def forward(self, runner: Runner, given: Given, keep: bool) -> Pass:
        (rows, length, _), (sources, units) = given.x.shape, given.matrix.shape
        keeps_states = keep or self.options.return_sequences
        final, states, targets, operands = runner.launch(
            gpu_kernels.forward,
            rows,
            [exact_matmul(self._in_order(given.x), given.kernel), given.matrix, *self._shared(runner, given)],
            [
                (rows, units),
                (rows, length if keeps_states else 1, units),
                (rows, length if keep else 1, units),
                (rows, length if keep else 2, sources),
            ],
            keeps_states=keeps_states,
            keeps_all=keep,
            **self._sizes(given),
        )
        outputs = [final, self._zero_where_hidden(states, given)] if self.options.return_sequences else [final]
        return Pass(outputs, [states, targets, operands] if keep else None)

    def backward(self, runner: Runner, trace: Trace[Given]) -> dict[str, Tensor]:
        given, (states, targets, operands) = trace.given, trace.saved
        (rows, _, features), (sources, units) = given.x.shape, given.matrix.shape
        for_states = self._zero_where_hidden(trace.upstream[1], given) if self.options.return_sequences else None
        for_z, for_initial, for_units = runner.launch(
            gpu_kernels.backward,
            rows,
            [states, targets, trace.upstream[0], for_states, given.matrix.T, *self._shared(runner, given)],
            [states.shape, (rows, units), (rows, 3, units)],
            **self._sizes(given),
        )
        x, by_step = self._in_order(zero_where_masked(given.x, given.mask)), for_z.reshape(-1, units)
        for_bias, for_carry, for_inflow = for_units.sum(0)
        return {
            "x": self._in_order(exact_matmul(for_z, given.kernel.T)) if "x" in trace.wanted else None,
            "initial_state": for_initial,
            "kernel": exact_matmul(x.reshape(-1, features).T, by_step),
            "matrix": exact_matmul(operands.reshape(-1, sources).T, by_step),
            "bias": for_bias,
            "carry": for_carry,
            "inflow": for_inflow,
        }
