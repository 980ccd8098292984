"""Reads from a layer's operations what it does along time.

The layer is traced, and not run, at a length that is a large prime. The time axis of any tensor is then the one
whose size is a multiple of that prime. Most operations that act on an axis change its size, and so show themselves.
Those that need not are asked for their axis. An operation that is in no table here counts as mixing steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_ocrnn.native.tensor import Tensor

LENGTH = 2003

_ELEMENTWISE = frozenset(
    """Abs Acos Acosh Add AddN AddV2 Asin Asinh Atan Atan2 Atanh BiasAdd Cast Ceil ClipByValue Complex ComplexAbs Cos
    Cosh DivNoNan Elu EnsureShape Equal Erf Erfc Exp Expm1 FakeQuantWithMinMaxArgs Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Imag IsFinite IsInf IsNan LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mul MulNoNan Neg NotEqual OnesLike Pow Real RealDiv Reciprocal Relu Relu6 Rint Round Rsqrt SelectV2
    Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Square SquaredDifference StopGradient Sub Tan Tanh Xlogy
    ZerosLike""".split()  # noqa: SIM905 (one name to a line would take a page)
)
RESHAPING = frozenset({"Reshape", "Squeeze", "ExpandDims"})
# These change the size of any axis that they act on.
_RESIZING = frozenset(
    """All Any ArgMax ArgMin BatchMatMulV2 BatchMatMulV3 BroadcastTo ConcatV2 MatMul Max Mean Min MirrorPad OneHot Pack
    Pad PadV2 Prod Slice Split SplitV Sum Tile Unpack""".split()  # noqa: SIM905
)
_ON_THE_LAST_AXIS = frozenset({"Softmax", "LogSoftmax", "RFFT", "FFT", "TopKV2"})
_AXIS_IN_SECOND_INPUT = frozenset({"Cumsum", "Cumprod", "ReverseV2"})
_FILTERING = frozenset({"Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool"})


class _Place(NamedTuple):
    """Where time is in a tensor. An axis that has been folded with others holds `run` entries in a row per step."""

    axis: int
    size: int
    run: int


class Findings(NamedTuple):
    """Of the operations that depend on a sequence: all of them, and the first that may mix its steps."""

    operations: list[tf.Operation]
    mixing: tf.Operation | None
    keeps_time_axis: bool


def _time_axis(tensor: Tensor) -> int | None:
    if not tensor.shape.is_fully_defined():
        return None
    axes = [axis for axis, size in enumerate(tensor.shape) if size and size % LENGTH == 0]
    return axes[0] if len(axes) == 1 else None


def _is_uniform(tensor: Tensor, reader: tf.Operation) -> bool:
    """Whether a tensor that depends on no sequence is the same at every step, and cannot sum over them."""
    shape = tensor.shape
    if shape.is_fully_defined() and all(size % LENGTH for size in shape):
        return True
    if "MatMul" in reader.type or reader.type in ("Einsum", "GatherV2"):
        return False
    if tensor.op.type in ("BroadcastTo", "Tile", "Identity", "Cast"):
        return _is_uniform(tensor.op.inputs[0], reader)
    value = tf.get_static_value(tensor)
    return tensor.op.type == "Fill" or (value is not None and len(np.unique(value)) == 1)


def _slice_takes_every_step(op: tf.Operation, axis: int) -> bool:
    """A slice that happens to be whole at this length, such as `x[:, -5000:]`, does not."""
    begin, end, strides = (tf.get_static_value(tensor) for tensor in op.inputs[1:])
    if begin is None or end is None or strides is None:
        return False
    flagged = {kind: op.get_attr(f"{kind}_mask") for kind in ("begin", "end", "ellipsis", "new_axis")}
    entries = [i for i in range(len(begin)) if not flagged["new_axis"] >> i & 1]
    skipped = op.inputs[0].shape.rank - len(entries) + 1
    by_axis = [entry for i in entries for entry in ([None] * skipped if flagged["ellipsis"] >> i & 1 else [i])]
    if (i := by_axis[axis] if axis < len(by_axis) else None) is None:
        return True
    starts, ends = flagged["begin"] >> i & 1 or begin[i] == 0, flagged["end"] >> i & 1 or end[i] == LENGTH
    return bool(starts and ends and strides[i] == 1)


def _leaves_alone(op: tf.Operation, places: dict[int, _Place]) -> bool:
    """Whether the operation acts on other axes than time. `places` are those of its timed inputs, by position."""
    first, place = next(iter(places.items()))
    rank = op.inputs[first].shape.rank
    if op.type in _ELEMENTWISE | RESHAPING | _RESIZING | {"Transpose"}:
        return True
    if op.type == "Einsum":
        operands = op.get_attr("equation").decode().partition("->")[0].split(",")
        # Behind an ellipsis, letters count from the end.
        letters = {
            operands[i].replace("...", "." * (op.inputs[i].shape.rank - len(operands[i]) + 3))[p.axis]
            for i, p in places.items()
        }
        return len(letters) == 1
    if op.type == "GatherV2":
        return first == 1 or (len(places) == 1 and tf.get_static_value(op.inputs[2]) % rank != place.axis)
    if list(places) != [0]:
        return False
    if op.type == "StridedSlice":
        return _slice_takes_every_step(op, place.axis)
    if op.type in _AXIS_IN_SECOND_INPUT:
        return place.axis not in np.ravel(tf.get_static_value(op.inputs[1])) % rank
    if op.type in _FILTERING and op.get_attr("data_format") == b"NHWC":
        reach = op.get_attr("ksize") if "Pool" in op.type else [1, *op.inputs[1].shape[:2], 0]
        return reach[place.axis] == 1
    return op.type in _ON_THE_LAST_AXIS and place.axis != rank - 1


def _place_in(output: Tensor, op: tf.Operation, source: Tensor, place: _Place) -> _Place | None:
    if (axis := _time_axis(output)) is None:
        return None
    size = output.shape[axis]
    if op.type not in RESHAPING:
        return _Place(axis, size, place.run) if size == place.size else None
    # A reshape keeps the order of the entries, so each step is still the same number of them in a row.
    run, rest = divmod(place.run * math.prod(source.shape[place.axis + 1 :]), math.prod(output.shape[axis + 1 :]))
    return _Place(axis, size, run) if run and not rest and size % (run * LENGTH) == 0 else None


def examine(function: Callable[..., list[Tensor]], specs: Sequence[tf.TensorSpec], timed: Sequence[bool]) -> Findings:
    """Traces `function` for these arguments, of which those marked `timed` have time as their second axis."""
    traced = tf.function(function, autograph=False).get_concrete_function(*specs)
    # `None` is for a tensor that depends on a sequence in some way that may mix its steps.
    places: dict[str, _Place | None] = {
        tensor.name: _Place(1, LENGTH, 1) for tensor, is_timed in zip(traced.inputs, timed, strict=False) if is_timed
    }
    operations, mixing = [], None
    for op in traced.graph.get_operations():
        found = {i: places[tensor.name] for i, tensor in enumerate(op.inputs) if tensor.name in places}
        if not found or op.type in ("Shape", "Size", "Rank"):
            continue
        operations.append(op)
        if op.type == "IdentityN":
            places |= {op.outputs[i].name: place for i, place in found.items()}
            continue
        known = {i: place for i, place in found.items() if place}
        results: list[_Place | None] = [None] * len(op.outputs)
        aligned = len(known) == len(found) and len({(place.size, place.run) for place in known.values()}) == 1
        uniform = all(_is_uniform(tensor, op) for i, tensor in enumerate(op.inputs) if i not in found)
        if aligned and uniform and _leaves_alone(op, known):
            first, place = next(iter(known.items()))
            results = [_place_in(output, op, op.inputs[first], place) for output in op.outputs]
        places |= {output.name: place for output, place in zip(op.outputs, results, strict=True)}
        if None in results and mixing is None:
            mixing = op
    kept = all(places.get(tensor.name) == _Place(1, LENGTH, 1) for tensor in traced.outputs)
    return Findings(operations, None if kept else mixing, kept)
