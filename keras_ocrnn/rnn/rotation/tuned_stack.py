"""The stack's kernels as one TensorFlow operation."""

from collections.abc import Sequence

import numpy as np

from keras_ocrnn.native import bridge, stages
from keras_ocrnn.native.recycling import recycled
from keras_ocrnn.native.simd import LANES, empty, padded
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import network, stack_kernels
from keras_ocrnn.rnn.rotation.kernels import CHUNK, thread_count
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
        self.problem = Problem(batch.x, mask, dropout, *weights, float(memory))

        self.parts = thread_count(self.rows, self.length, weights.kernel)
        self.width = max(features, self.units)
        self.space = Space(
            weights=padded(self.depth, self.width, self.width),
            factors=padded(self.depth, 4, self.units),
            scratch=padded(self.parts, 4, CHUNK, self.width),
            carried=padded(self.parts, self.depth, self.units),
            stage_sums=np.zeros((self.depth + 1, self.parts, 2, self.width)),
        )

    def _new_output(self) -> Output:
        y = recycled(self.rows, self.length * self.return_sequences, self.units)
        return Output(y, np.zeros((self.rows, 1, self.units)), self.problem.statistics.copy())

    def _per_live_step(self, by_row: np.ndarray) -> np.ndarray:
        return (by_row / np.maximum(self.live_steps, 1)[:, None]).astype("float32")

    def _result(self, out: Output) -> np.ndarray:
        return out.y if self.return_sequences else self._per_live_step(out.totals[:, 0])

    def predict(self) -> np.ndarray:
        out, readings = self._new_output(), padded(self.depth + 1, 6, self.width)
        stages.run(stack_kernels.predict, self.parts, self.problem, self.space, readings, out)
        return self._result(out)

    def forward(self, updating: bool) -> tuple[network.Result, Saved]:
        out = self._new_output()
        room = -(-self.units // LANES) * LANES
        saved = Saved(recycled(self.depth, self.rows, self.length, room), padded(self.depth + 1, 6, self.width))
        seen = (int(np.count_nonzero(self.live_steps)), int(self.live_steps.sum())) if updating else (0, 0)
        stages.run(stack_kernels.forward, self.parts, self.problem, self.space, saved, out, *seen)
        return network.Result(self._result(out), out.statistics), saved

    def backward(self, saved: Saved, upstream: np.ndarray) -> list[np.ndarray]:
        """The gradients for the input, the kernel and the shifts."""
        p = self.problem
        found = Gradients(
            x=recycled(*p.x.shape),
            kernel=empty(*p.kernel.shape),
            shifts=empty(*p.shifts.shape),
            for_z=recycled(*saved.states.shape[1:]),
            to_values=padded(3, self.width),
            for_weights=padded(self.depth, self.parts, self.width, self.units),
            for_factors=np.zeros((self.depth, self.parts, 3, self.width)),
        )
        by_step = upstream if self.return_sequences else self._per_live_step(upstream)[:, None]
        stages.run(stack_kernels.backward, self.parts, p, self.space, saved, by_step, found)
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

    def forward(*arrays: np.ndarray) -> list[np.ndarray]:
        if not training:
            return [start(arrays).predict()]
        result, saved = start(arrays).forward(updating)
        return [result.output, result.statistics, *saved]

    def backward(*arrays: np.ndarray) -> list[np.ndarray]:
        if not training:
            _, saved = start(arrays[:count]).forward(False)
            return start(arrays[:count]).backward(saved, arrays[-1])
        _, _, states, readings, for_output, _ = arrays[count:]
        return start(arrays[:count]).backward(Saved(states, readings), for_output)

    def portable(*tensors: Tensor) -> list[Tensor]:
        given, stored = unpack(tensors)
        output, statistics = network.portable(Network(stored, memory), given, return_sequences, updating)
        return [output, stored.statistics if statistics is None else statistics][: len(shapes)]

    output_shape = (*batch.x.shape[: 1 + return_sequences], weights.kernel.shape[1])
    shapes = [output_shape, weights.statistics.shape] if training else [output_shape]
    output, *statistics = bridge.apply(forward, backward, portable, inputs, constants, shapes, saved=2 * training)
    return network.Result(output, statistics[0] if updating else None)
