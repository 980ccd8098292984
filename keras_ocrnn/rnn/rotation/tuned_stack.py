"""The stack's kernels as one differentiable TensorFlow operation."""

from keras_ocrnn.native import bridge, threads
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.rotation import network, stack_kernels
from keras_ocrnn.rnn.rotation.network import Batch, Network, Weights
from keras_ocrnn.rnn.rotation.stack_arrays import Gradients, Saved


def run(
    batch: Batch, weights: Weights, memory: float, return_sequences: bool, training: bool, updating: bool
) -> network.Result:
    """What `network.portable` returns. Outside training no states are stored; a gradient then computes them again."""
    # Together, these three are a `stack_arrays.Problem`.
    inputs = [batch.x, weights.kernel, weights.shifts]
    constants = [weights.origin, weights.statistics, batch.mask, batch.dropout_masks]
    settings = memory, return_sequences, updating, threads.allowed()
    count = len(inputs) + len(constants)

    def forward(*tensors: Tensor, keep_states: bool = training) -> list[Tensor]:
        operation = stack_kernels.FORWARD if keep_states else stack_kernels.PREDICT
        mean, sequences, *statistics_and_saved = bridge.run(operation, *tensors, *settings)
        return [sequences if return_sequences else mean, *statistics_and_saved]

    def backward(*tensors: Tensor) -> list[Tensor]:
        given, results, for_output = tensors[:count], tensors[count : -len(shapes)], tensors[-len(shapes)]
        problem, saved = (*given, *settings), Saved(*(results if training else forward(*given, keep_states=True))[2:])
        upstream = (None, for_output) if return_sequences else (for_output, None)
        found = Gradients(*bridge.run(stack_kernels.BACKWARD, *problem, *saved, *upstream))
        (for_x,) = bridge.run(stack_kernels.INPUT_BACKWARD, *problem, saved.readings, found.inputs)
        return [for_x, found.kernel, found.shifts]

    def portable(*tensors: Tensor) -> list[Tensor]:
        x, *stored, mask, dropout_masks = tensors
        parts = Network(Weights(*stored), memory)
        output, statistics = network.portable(parts, Batch(x, mask, dropout_masks), return_sequences, updating)
        return [output, parts.weights.statistics if statistics is None else statistics][: len(shapes)]

    output_shape = (*batch.x.shape[: 1 + return_sequences], weights.kernel.shape[1])
    shapes = [output_shape, weights.statistics.shape] if training else [output_shape]
    output, *statistics = bridge.differentiable(forward, backward, portable, inputs, constants, shapes)
    return network.Result(output, statistics[0] if updating else None)
