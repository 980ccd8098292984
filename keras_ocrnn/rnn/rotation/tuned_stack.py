"""The stack's kernels as one TensorFlow operation."""

from collections.abc import Sequence

import numpy as np

from keras_ocrnn.native import bridge, stages
from keras_ocrnn.native.recycling import recycled
from keras_ocrnn.native.simd import LANES, empty, padded, read_only
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import network, stack_kernels
from keras_ocrnn.rnn.rotation.kernels import CHUNK, OFFSET, SCALE, thread_count
from keras_ocrnn.rnn.rotation.network import Batch, Network, Weights
from keras_ocrnn.rnn.rotation.stack_kernels import Gradients, Output, Problem, Saved, Space
from keras_ocrnn.rnn.sequences import Sequences, check_shapes


class Pass:
    """One batch through one stack, in NumPy arrays."""

    def __init__(self, batch: Batch, weights: Weights, memory: float, return_sequences: bool) -> None:
        self.depth, _, self.units = weights.shifts.shape
        features = len(weights.kernel) - (self.depth - 1) * self.units
        # The kernels check nothing, and tracing may not have known the shapes.
        check_shapes(Sequences(batch.x, mask=batch.mask), features, self.units)
        self.rows, self.length, _ = batch.x.shape
        self.return_sequences = return_sequences
        self.live_steps = np.full(self.rows, self.length) if batch.mask is None else np.count_nonzero(batch.mask, 1)
        mask = np.empty((self.rows, 0), bool) if batch.mask is None else batch.mask
        dropout = (
            np.empty((self.depth, self.rows, 0), "float32") if batch.dropout_masks is None else batch.dropout_masks
        )
        self.problem = Problem._make([*map(read_only, (batch.x, mask, dropout, *weights)), float(memory)])

        self.parts = thread_count(self.rows, self.length, weights.kernel)
        self.width = max(features, self.units)
        self.room = -(-self.units // LANES) * LANES

    def _new_space(self, transposed: bool = False) -> Space:
        return Space(
            weights=padded(self.depth, *((self.units, self.width) if transposed else (self.width, self.units))),
            factors=padded(self.depth, 4, self.units),
            scratch=padded(self.parts, 3, CHUNK, self.width),
            chunk=empty(self.parts, 3, CHUNK, self.room),
            ones=np.ones((1, self.units), "float32"),
            carried=padded(self.parts, self.depth, self.units),
            stage_sums=np.zeros((self.depth + 1, self.parts, 2, self.width)),
        )

    def _new_output(self) -> Output:
        y = recycled(self.rows, self.length * self.return_sequences, self.units)
        return Output(y, np.zeros((self.rows, 2, self.units)), self.problem.statistics.copy())

    def _per_live_step(self, by_row: np.ndarray) -> np.ndarray:
        return (by_row / np.maximum(self.live_steps, 1)[:, None]).astype("float32")

    def _result(self, out: Output, readings: np.ndarray) -> np.ndarray:
        if self.return_sequences:
            return out.y
        scale, offset = readings[-1, SCALE, : self.units], readings[-1, OFFSET, : self.units]
        return self._per_live_step(out.row_sums[:, 0] * offset + out.row_sums[:, 1] * scale)

    def predict(self) -> np.ndarray:
        out, readings = self._new_output(), padded(self.depth + 1, 6, self.width)
        # With small parts, a thread that wakes late costs little.
        stages.run(
            stack_kernels.predict, self.parts, self.problem, self._new_space(), readings, out, parts=self.parts * 8
        )
        return self._result(out, readings)

    def forward(self, updating: bool) -> tuple[network.Result, Saved, np.ndarray]:
        """The result, and the first two arguments of `backward`."""
        out = self._new_output()
        saved = Saved(recycled(self.depth, self.rows, self.length, self.room), padded(self.depth + 1, 6, self.width))
        seen = (int(np.count_nonzero(self.live_steps)), int(self.live_steps.sum())) if updating else (0, 0)
        stages.run(stack_kernels.forward, self.parts, self.problem, self._new_space(), saved, out, *seen)
        return network.Result(self._result(out, saved.readings), out.statistics), saved, out.row_sums.astype("float32")

    def backward(self, saved: Saved, row_sums: np.ndarray, upstream: np.ndarray) -> list[np.ndarray]:
        """The gradients for the input, the kernel and the shifts."""
        p, space = self.problem, self._new_space(transposed=True)
        found = Gradients(
            x=recycled(*p.x.shape),
            kernel=empty(*p.kernel.shape),
            shifts=empty(*p.shifts.shape),
            for_z=recycled(*saved.states.shape[1:]),
            to_values=padded(3, self.width),
            for_weights=padded(self.depth, self.parts, self.width, self.units),
            for_factors=np.zeros((self.depth, self.parts, 3, self.width)),
            pooled=not self.return_sequences,
        )
        by_step = upstream if self.return_sequences else self._per_live_step(upstream)[:, None]
        if not self.return_sequences:
            space.stage_sums[-1, 0, :, : self.units] = (row_sums * by_step).sum(0, "float64")
        stages.run(
            stack_kernels.backward, self.parts, p, space, Saved(*map(read_only, saved)), read_only(by_step), found
        )
        return [found.x, found.kernel, found.shifts]


def run(
    batch: Batch, weights: Weights, memory: float, return_sequences: bool, training: bool, updating: bool
) -> network.Result:
    """What `network.portable` returns. Outside training no states are stored; a gradient then computes them again."""
    inputs = [batch.x, weights.kernel, weights.shifts]
    constants = [weights.origin, weights.statistics, batch.mask, batch.dropout_masks]
    count = len(inputs) + len(constants)

    def unpack(values: Sequence[Tensor]) -> tuple[Batch, Weights]:
        x, *stored, mask, dropout_masks = values
        return Batch(x, mask, dropout_masks), Weights(*stored)

    def start(arrays: Sequence[np.ndarray]) -> Pass:
        return Pass(*unpack(arrays), memory, return_sequences)

    def forward(*arrays: np.ndarray) -> list[Tensor]:
        if not training:
            return [start(arrays).predict()]
        result, saved, row_sums = start(arrays).forward(updating)
        return [result.output, result.statistics, *saved, row_sums]

    def backward(*arrays: np.ndarray) -> list[np.ndarray]:
        if not training:
            _, saved, row_sums = start(arrays[:count]).forward(False)
            return start(arrays[:count]).backward(saved, row_sums, arrays[-1])
        _, _, states, readings, row_sums, for_output, _ = arrays[count:]
        return start(arrays[:count]).backward(Saved(states, readings), row_sums, for_output)

    def portable(*tensors: Tensor) -> list[Tensor]:
        given, stored = unpack(tensors)
        output, statistics = network.portable(Network(stored, memory), given, return_sequences, updating)
        return [output, stored.statistics if statistics is None else statistics][: len(shapes)]

    output_shape = (*batch.x.shape[: 1 + return_sequences], weights.kernel.shape[1])
    shapes = [output_shape, weights.statistics.shape] if training else [output_shape]
    output, *statistics = bridge.apply(forward, backward, portable, inputs, constants, shapes, saved=3 * training)
    return network.Result(output, statistics[0] if updating else None)
