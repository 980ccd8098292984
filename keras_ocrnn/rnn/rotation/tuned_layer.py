"""A lone layer's kernels as one differentiable TensorFlow operation."""

from keras_ocrnn.native import bridge, threads
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import layer_kernels, single
from keras_ocrnn.rnn.sequences import Outputs, Sequences


def scan(batch: Sequences, weights: single.Weights, memory: float, return_sequences: bool, training: bool) -> Outputs:
    """What `single.portable` returns. Outside training no states are stored; a gradient then computes them again."""
    # The kernels take them in this order, and then whether to keep the states.
    inputs = [batch.x, batch.initial_state, weights.kernel, weights.bias, weights.shifts]
    constants = [weights.origin, batch.mask, batch.state_dropout_mask]
    settings = memory, threads.allowed()
    count, keep_states = len(inputs) + len(constants), return_sequences or training

    def forward(*tensors: Tensor) -> list[Tensor]:
        return bridge.run(layer_kernels.FORWARD, *tensors, *settings, keep_states)

    def backward(*tensors: Tensor) -> list[Tensor]:
        problem, (_, states, for_final, *for_states) = (*tensors[:count], *settings, True), tensors[count:]
        if not keep_states:
            _, states = bridge.run(layer_kernels.FORWARD, *problem)
        return bridge.run(layer_kernels.BACKWARD, *problem, states, for_final, for_states[0] if for_states else None)

    def portable(*tensors: Tensor) -> list[Tensor]:
        x, initial_state, *stored, mask, state_dropout_mask = tensors
        given = Sequences(x, initial_state, mask, state_dropout_mask)
        states, final = single.portable(given, single.Weights(*stored), memory)
        return [final, states] if return_sequences else [final]

    n = weights.kernel.shape[1]
    shapes = [(batch.x.shape[0], n), (*batch.x.shape[:2], n)][: 1 + return_sequences]
    final, *states = bridge.differentiable(forward, backward, portable, inputs, constants, shapes)
    return Outputs(states[0] if states else final, final)
