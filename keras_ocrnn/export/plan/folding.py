"""Moves a `Dense` head in front of a mean over time, so that the window holds its few outputs and not its input.

The two are linear, and so can change places. The bias and the activation stay behind the mean.
"""

import collections

from keras import layers

from keras_ocrnn.export.copies import copy_of
from keras_ocrnn.export.plan.graph import Arguments, Call, StackMean, Wire
from keras_ocrnn.native.tensor import Tensor


def _is_mean(call: Call) -> bool:
    return type(call.layer) in (layers.GlobalAveragePooling1D, StackMean) and (
        getattr(call.layer, "data_format", None) != "channels_first"
    )


def _swapped(mean: Call, head: Call) -> list[Call]:
    dense, steps = head.layer, mean.inputs[0]

    def finish(z: Tensor) -> Tensor:
        return dense.activation(z + dense.bias if dense.use_bias else z)

    product = copy_of(dense, use_bias=False, bias=None, activation=None)
    narrow, pooled = (Wire((*wire.shape[:-1], dense.units), wire.dtype) for wire in (steps, mean.outputs[0]))
    finisher = layers.Lambda(finish, name=dense.name, dtype=dense.dtype_policy)
    finisher.build(pooled.shape)
    return [
        Call(product, Arguments((steps,), {}), [narrow]),
        Call(mean.layer, mean.arguments.filled([narrow, *mean.inputs[1:]]), [pooled]),
        Call(finisher, Arguments((pooled,), {}), head.outputs),
    ]


def with_heads_before_means(calls: list[Call], outputs: list[Wire]) -> list[Call]:
    """Calls that give the same `outputs`. Dropout between the two does nothing outside training."""
    readers = collections.Counter([*outputs, *(wire for call in calls for wire in call.inputs)])
    result: list[Call] = []
    leading_from_a_mean: dict[Wire, list[Call]] = {}
    for call in calls:
        chain = leading_from_a_mean.get(call.inputs[0], []) if len(call.inputs) == 1 else []
        if chain and type(call.layer) is layers.Dense and call.layer.units < (call.inputs[0].shape[-1] or 0):
            result = [other for other in result if not any(other is link for link in chain)] + _swapped(chain[0], call)
            continue
        result.append(call)
        if (_is_mean(call) or (chain and type(call.layer) is layers.Dropout)) and readers[call.outputs[0]] == 1:
            leading_from_a_mean[call.outputs[0]] = [call] if _is_mean(call) else [*chain, call]
    return result
