"""The rotation kernels as TensorFlow operations: one for a lone layer, and one for a whole stack."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from keras_ocrnn.native import bridge
from keras_ocrnn.native.simd import empty
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import fused, network, single
from keras_ocrnn.rnn.rotation.blocks import ABSENT_2D, ABSENT_3D, NO_MASK, Workers, table
from keras_ocrnn.rnn.rotation.kernels import Source, Turn
from keras_ocrnn.rnn.rotation.planes import shift_gradient
from keras_ocrnn.rnn.sequences import Outputs, Sequences, check_shapes


class _Layer(NamedTuple):
    """A lone layer's call, as the kernels take it."""

    workers: Workers
    source: Source
    turn: Turn
    kernel: np.ndarray

    @classmethod
    def of(cls, batch: Sequences, weights: single.Weights, memory: float) -> "_Layer":
        features, n = weights.kernel.shape
        # The kernels check nothing, and tracing may not have known the shapes.
        check_shapes(batch, features, n)
        step = weights.prepared(memory)
        unchanged = table(features, 0, 1, 0, 1)
        source = Source(batch.x, NO_MASK if batch.mask is None else batch.mask, ABSENT_2D, unchanged)
        turn = Turn(
            ABSENT_2D if batch.initial_state is None else batch.initial_state,
            ABSENT_2D if batch.state_dropout_mask is None else batch.state_dropout_mask,
            table(n, step.matrix.own, step.matrix.partner, 0 if step.bias is None else step.bias),
        )
        return cls(Workers(*batch.x.shape, n), source, turn, step.kernel)

    def forward(self, keep_states: bool) -> tuple[np.ndarray, np.ndarray]:
        """The final state and, if they are kept, all states."""
        (rows, length, _), n = self.source.values.shape, self.kernel.shape[1]
        final, states = empty(rows, n), empty(rows if keep_states else 0, length, n)
        self.workers.forward(self.source, self.turn, self.kernel, states, final)
        return final, states


def scan(batch: Sequences, weights: single.Weights, memory: float, return_sequences: bool, training: bool) -> Outputs:
    """What `single.portable` returns. Outside training no states are stored; a gradient then computes them again."""
    inputs = [batch.x, batch.initial_state, weights.kernel, weights.bias, weights.shifts]
    constants = [weights.origin, batch.mask, batch.state_dropout_mask]
    count, n = len(inputs) + len(constants), weights.kernel.shape[1]

    def unpack(values: Sequence[Tensor]) -> tuple[Sequences, single.Weights]:
        x, initial_state, *stored, mask, state_dropout_mask = values
        return Sequences(x, initial_state, mask, state_dropout_mask), single.Weights(*stored)

    def forward(*arrays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return _Layer.of(*unpack(arrays), memory).forward(return_sequences or training)

    def backward(*arrays: np.ndarray) -> list[np.ndarray]:
        given, stored = unpack(arrays[:count])
        _, states, for_final, *for_states = arrays[count:]
        layer, for_x, for_state = _Layer.of(given, stored, memory), empty(*given.x.shape), for_final.copy()
        found = layer.workers.backward(
            layer.source,
            layer.turn,
            layer.kernel,
            states=states if len(states) else layer.forward(True)[1],
            upstream=for_states[0] if for_states else ABSENT_3D,
            to_states=table(n, 1, 0, 0),
            for_state=for_state,
            for_z=for_x,
        )
        planes = stored.planes(memory)
        for_gains = (found.kernel * stored.kernel).sum(0) + (0 if stored.bias is None else found.bias * stored.bias)
        for_shifts = shift_gradient(stored.origin, planes, memory, found.matrix, for_gains)
        return [for_x, for_state, found.kernel * planes.gains(), found.bias * planes.gains(), for_shifts]

    def portable(*tensors: Tensor) -> list[Tensor]:
        states, final = single.portable(*unpack(tensors), memory)
        return [final, states] if return_sequences else [final]

    shapes = [(batch.x.shape[0], n), (*batch.x.shape[:2], n)][: 1 + return_sequences]
    final, *states = bridge.apply(forward, backward, portable, inputs, constants, shapes, saved=2 - len(shapes))
    return Outputs(states[0] if states else final, final)


def run_stack(
    batch: network.Batch,
    weights: network.Weights,
    memory: float,
    return_sequences: bool,
    training: bool,
    updating: bool,
) -> network.Result:
    """What `network.portable` returns. Outside training no states are stored, as in `scan`."""
    inputs = [batch.x, weights.kernel, weights.shifts]
    constants = [weights.origin, weights.statistics, batch.mask, batch.dropout_masks]
    count = len(inputs) + len(constants)

    def unpack(values: Sequence[Tensor]) -> tuple[network.Network, network.Batch]:
        x, *stored, mask, dropout_masks = values
        return network.Network(network.Weights(*stored), memory), network.Batch(x, mask, dropout_masks)

    def start(arrays: Sequence[np.ndarray]) -> fused.Pass:
        blocks, given = unpack(arrays)
        check_shapes(Sequences(given.x, mask=given.mask), blocks.features, blocks.units)
        return fused.Pass(blocks, given, return_sequences)

    def forward(*arrays: np.ndarray) -> list[np.ndarray]:
        if not training:
            return [start(arrays).predict()]
        output, statistics, saved = start(arrays).forward(updating)
        return [output, statistics, *saved]

    def backward(*arrays: np.ndarray) -> fused.Gradients:
        run = start(arrays[:count])
        if training:
            _, _, states, normalizers, upstream, _ = arrays[count:]
            return run.backward(fused.Saved(states, normalizers), upstream)
        return run.backward(run.forward(False)[-1], arrays[-1])

    def portable(*tensors: Tensor) -> list[Tensor]:
        output, statistics = network.portable(*unpack(tensors), return_sequences, updating)
        return [output, weights.statistics if statistics is None else statistics][: len(shapes)]

    output_shape = (*batch.x.shape[: 1 + return_sequences], weights.kernel.shape[1])
    shapes = [output_shape, weights.statistics.shape] if training else [output_shape]
    output, *statistics = bridge.apply(forward, backward, portable, inputs, constants, shapes, saved=2 * training)
    return network.Result(output, statistics[0] if updating else None)
