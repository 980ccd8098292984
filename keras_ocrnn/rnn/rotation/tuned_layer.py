"""A lone layer of rotations on the kernels, as one TensorFlow operation: a block that reads its input as it is."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_ocrnn.native import bridge, stages
from keras_ocrnn.native.recycling import recycled
from keras_ocrnn.native.simd import empty, job, padded, read_only, routine
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import kernels, single, tables
from keras_ocrnn.rnn.rotation.kernels import CHUNK, Source, Sums, Turn, Upstream
from keras_ocrnn.rnn.sequences import Outputs, Sequences, check_shapes


class _Problem(NamedTuple):
    """One call. An absent array has an axis of size 0 at the end."""

    x: np.ndarray  # (batch, length, features)
    mask: np.ndarray
    initial: np.ndarray
    state_dropout: np.ndarray
    reading: np.ndarray
    weights: np.ndarray
    factors: np.ndarray
    scratch: np.ndarray  # (parts, 3, CHUNK, width), padded


@routine
def _source(p: _Problem, b: int, start: int) -> Source:
    stop, no_dropout = start + CHUNK, p.state_dropout[b, :0]
    return Source(p.x[b, start:stop], p.mask[b, start:stop], no_dropout, p.reading, p.x.shape[2])


@job
def _forward(progress: np.ndarray, thread: int, p: _Problem, states: np.ndarray, final: np.ndarray) -> bool:
    (rows, length, _), no_moments = p.x.shape, p.factors[:0]
    while True:
        step, part = stages.take(progress, thread, 1)
        if part < 0:
            return step == 1
        for b in stages.share(progress, part, rows, False):
            turn = Turn(p.weights, p.factors, p.state_dropout[b], final[b])
            for start in range(0, length, CHUNK):
                stop = start + CHUNK
                source = _source(p, b, start)
                kernels.forward(source, turn, states[b, start:stop], no_moments, p.scratch[part])
        if stages.finish(progress, step):
            stages.open_next(progress, step)


class _Gradients(NamedTuple):
    states: np.ndarray  # Given, or absent.
    to_values: np.ndarray
    state: np.ndarray  # It comes in for the final state and leaves for the initial one.
    x: np.ndarray
    for_weights: np.ndarray  # (parts, features, units), padded
    for_factors: np.ndarray  # (parts, 3, units)


@job
def _backward(progress: np.ndarray, thread: int, p: _Problem, states: np.ndarray, found: _Gradients) -> bool:
    rows, length, _ = p.x.shape
    while True:
        step, part = stages.take(progress, thread, 1)
        if part < 0:
            return step == 1
        sums = Sums(found.for_weights[part], found.for_factors[part], found.for_factors[part, :0])
        for b in stages.share(progress, part, rows, True):
            turn = Turn(p.weights, p.factors, p.state_dropout[b], found.state[b])
            for start in range((length - 1) // CHUNK * CHUNK, -1, -CHUNK):
                stop = start + CHUNK
                source = _source(p, b, start)
                before = states[b, start - 1] if start else p.initial[b]
                upstream = Upstream(before, states[b, start:stop], found.states[b, start:stop], found.to_values)
                kernels.backward(source, turn, upstream, found.x[b, start:stop], sums, p.scratch[part])
        if stages.finish(progress, step):
            stages.open_next(progress, step)


class _Pass:
    """One batch through one layer, in NumPy arrays."""

    def __init__(self, batch: Sequences, weights: single.Weights, memory: float) -> None:
        self.features, self.units = weights.kernel.shape
        # The kernels check nothing, and tracing may not have known the shapes.
        check_shapes(batch, self.features, self.units)
        self.rows, self.length, _ = batch.x.shape
        self.batch, self.parts = batch, kernels.thread_count(self.rows, self.length, weights.kernel)
        # The bias is the kernel's row for an input of 1.
        bias = np.zeros(self.units, "float32") if weights.bias is None else weights.bias
        kernel = np.vstack([weights.kernel, bias])
        self.block = tables.Block(kernel, read_only(weights.shifts), read_only(weights.origin), float(memory))

    def _problem(self, transposed: bool) -> _Problem:
        shape = self.block.kernel.shape
        factors, weights = padded(4, self.units), padded(*shape[:: -1 if transposed else 1])
        tables.fill_block(self.block, factors, weights, transposed)
        factors[kernels.BIAS, : self.units] = self.block.kernel[-1] * factors[kernels.GAIN, : self.units]
        reading = padded(6, self.features)
        reading[kernels.SCALE] = reading[kernels.SLOPE] = 1

        def or_absent(array: np.ndarray | None, dtype: str = "float32") -> np.ndarray:
            return np.empty((self.rows, 0), dtype) if array is None else array

        x, initial, mask, dropout = self.batch
        scratch = padded(self.parts, 3, CHUNK, max(shape))
        given = x, or_absent(mask, "bool"), or_absent(initial), or_absent(dropout)
        return _Problem._make([*map(read_only, given), reading, weights, factors, scratch])

    def forward(self, keep_states: bool) -> tuple[np.ndarray, np.ndarray]:
        """The final state and, if they are kept, all states."""
        final, states = empty(self.rows, self.units), recycled(self.rows, self.length * keep_states, self.units)
        final[:] = 0 if self.batch.initial_state is None else self.batch.initial_state
        stages.run(_forward, self.parts, self._problem(False), states, final)
        return final, states

    def backward(self, states: np.ndarray, for_final: np.ndarray, for_states: np.ndarray) -> list[np.ndarray]:
        """The gradients for the input, the initial state, the kernel, the bias and the shifts."""
        found = _Gradients(
            states=read_only(for_states),
            to_values=padded(3, self.units),
            state=for_final.copy(),
            x=recycled(*self.batch.x.shape),
            for_weights=padded(self.parts, *self.block.kernel.shape),
            for_factors=np.zeros((self.parts, 3, self.units)),
        )
        found.to_values[kernels.FROM_GRADIENT] = 1
        stages.run(_backward, self.parts, self._problem(True), read_only(states), found)
        found.for_weights[:, -1, : self.units] = found.for_factors[:, kernels.BIAS]
        for_kernel, for_shifts = empty(*self.block.kernel.shape), empty(*self.block.shifts.shape)
        tables.block_gradients(self.block, found.for_weights, found.for_factors, for_kernel, for_shifts)
        return [found.x, found.state, for_kernel[:-1], for_kernel[-1], for_shifts]


def scan(batch: Sequences, weights: single.Weights, memory: float, return_sequences: bool, training: bool) -> Outputs:
    """What `single.portable` returns. Outside training no states are stored; a gradient then computes them again."""
    inputs = [batch.x, batch.initial_state, weights.kernel, weights.bias, weights.shifts]
    constants = [weights.origin, batch.mask, batch.state_dropout_mask]
    count, n = len(inputs) + len(constants), weights.kernel.shape[1]

    def unpack(values: Sequence[Tensor]) -> tuple[Sequences, single.Weights]:
        x, initial_state, *stored, mask, state_dropout_mask = values
        return Sequences(x, initial_state, mask, state_dropout_mask), single.Weights(*stored)

    def forward(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _Pass(*unpack(arrays), memory).forward(return_sequences or training)

    def backward(*arrays: np.ndarray) -> list[np.ndarray]:
        call = _Pass(*unpack(arrays[:count]), memory)
        _, states, for_final, *for_states = arrays[count:]
        if not states.shape[1]:
            _, states = call.forward(True)
        return call.backward(states, for_final, for_states[0] if for_states else empty(len(states), 0, n))

    def portable(*tensors: Tensor) -> list[Tensor]:
        states, final = single.portable(*unpack(tensors), memory)
        return [final, states] if return_sequences else [final]

    shapes = [(batch.x.shape[0], n), (*batch.x.shape[:2], n)][: 1 + return_sequences]
    final, *states = bridge.apply(forward, backward, portable, inputs, constants, shapes, saved=2 - len(shapes))
    return Outputs(states[0] if states else final, final)
