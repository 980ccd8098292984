"""The step of a layer that has no rule, as far as its operations show one."""

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.export.plan import neighbours, summaries, time_axis
from keras_ocrnn.export.plan.graph import Signal
from keras_ocrnn.export.plan.rules import Request
from keras_ocrnn.export.plan.steps import PerStep, Step
from keras_ocrnn.native.tensor import Tensor
from keras_ocrnn.rnn.traversal import all_layers

_COPYING = frozenset({"Identity", "IdentityN"})


def _tensors(signal: Signal) -> list[Tensor]:
    return [signal.values] if signal.mask is None else [signal.values, signal.mask]


def _examined(request: Request, length: int) -> time_axis.Findings | None:
    """`None` if the layer does not take sequences of this length."""
    call, layer = request.call, request.layer
    specs, timed = [], []
    for sample, is_timed in zip(request.samples, request.timed, strict=True):
        for tensor in _tensors(sample):
            specs.append(
                tf.TensorSpec((1, length, *tensor.shape[2:]) if is_timed else (1, *tensor.shape[1:]), tensor.dtype)
            )
            timed.append(is_timed)

    def run(*tensors: Tensor) -> list[Tensor]:
        unused = iter(tensors)
        outputs = call.invoke(layer, [sample.map(lambda _: next(unused)) for sample in request.samples])
        return [tensor for signal in outputs for tensor in _tensors(signal)]

    try:
        with request.source.constants():
            return time_axis.examine(run, specs, timed)
    except ValueError, TypeError, tf.errors.OpError:
        return None


def _summary(op: tf.Operation) -> Step | None:
    """For a layer that is this one operation."""
    if op.type in ("Mean", "Max"):
        axes = np.ravel(tf.get_static_value(op.inputs[1])) % op.inputs[0].shape.rank
        return (
            {"Mean": summaries.Mean(heeds_mask=False), "Max": summaries.Max()}[op.type]
            if axes.tolist() == [1]
            else None
        )
    if op.type == "StridedSlice" and op.get_attr("shrink_axis_mask") == 0b10 and not op.get_attr("new_axis_mask"):
        begin, strides = tf.get_static_value(op.inputs[1]), tf.get_static_value(op.inputs[3])
        rest_is_whole = op.outputs[0].shape[1:] == op.inputs[0].shape[2:] and np.all(strides == 1)
        return summaries.Last() if rest_is_whole and begin is not None and begin[1] == -1 else None
    return None


def _only_reshapes(request: Request) -> bool:
    """Whether the layer gives each row another shape, at the model's own length."""
    call = request.call
    if len(call.inputs) != 1 or len(call.outputs) != 1:
        return False
    findings = _examined(request, call.inputs[0].shape[1] or time_axis.LENGTH)
    if not findings:
        return False
    last = [op for op in findings.operations if op.type in time_axis.RESHAPING][-1:]
    keeps_rows = all(op.outputs[0].shape[:1] == [1] for op in last) and len(call.outputs[0].shape) > 1
    return keeps_rows and {op.type for op in findings.operations} <= time_axis.RESHAPING | _COPYING


def step_of(request: Request) -> Step:
    """Raises unless the layer treats each step by itself, only reshapes, or is a mean, a maximum or the last step."""
    findings = _examined(request, time_axis.LENGTH)
    if findings and findings.keeps_time_axis:
        return PerStep()
    working = [op for op in findings.operations if op.type not in _COPYING] if findings else []
    if len(working) == len(request.call.inputs) == 1 and (step := _summary(working[0])):
        return step
    if _only_reshapes(request) and (step := neighbours.reshape(request)):
        return step

    if not findings:
        reason = "it takes sequences of one length only"
    elif findings.mixing:
        reason = f"its operation {findings.mixing.type} is not known to treat each time step by itself"
    else:
        reason = "its output does not have time as its second axis"
    is_container = isinstance(request.layer, keras.Layer) and len(all_layers(request.layer)) > 1
    if not type(request.layer).__module__.startswith("keras."):
        opening = "Write its `call` with layers and `keras.ops` alone, or tell" if is_container else "Tell"
        reason += f". {opening} the export how it streams, with `ko.export.register_rule`"
    raise request.call.refusal(reason)
