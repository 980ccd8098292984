"""TFLite's operators, in the few operations of an arithmetic."""

import functools
import math
from collections.abc import Callable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from keras_ocrnn.export.c import floating, moving
from keras_ocrnn.export.c.floating import Floating
from keras_ocrnn.export.c.moving import Rule, Unsupported, Use, rearranged
from keras_ocrnn.export.c.program import BOOL, FLOAT, INT32, View
from keras_ocrnn.export.plan.steps import same_padding

_CLIPPING = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_FUSED = {getattr(schema.ActivationFunctionType, name): name for name in ("RELU", "RELU6", "RELU_N1_TO_1", "TANH")}


def _like(on: Floating, x: View, value: float) -> View:
    return on.builder.constant(value, FLOAT if x.is_real else x.node.dtype)


def _clipped(on: Floating, x: View, low: float, high: float | None) -> View:
    above = on.map("MAXIMUM", x, _like(on, x, low))
    return above if high is None else on.map("MINIMUM", above, _like(on, x, high))


def with_fused_activation(use: Use, x: View) -> View:
    name = _FUSED.get(getattr(use.options, "fusedActivationFunction", None))
    if name in _CLIPPING:
        return _clipped(use.arithmetic, x, *_CLIPPING[name])
    return use.arithmetic.map(name, x) if name else x


def _leaky(on: Floating, x: View, slopes: View) -> View:
    return on.map("SELECT", on.map("GREATER", x, on.number(0)), x, on.map("MUL", x, slopes))


def _elu(on: Floating, x: View) -> View:
    return on.map("SELECT", on.map("GREATER", x, on.number(0)), x, on.map("SUB", on.map("EXP", x), on.number(1)))


def _gelu(use: Use) -> View:
    on, x = use.arithmetic, use.inputs[0]
    if use.options and use.options.approximate:
        inner = on.map("ADD", x, on.map("MUL", on.map("MUL", _square(on, x), x), on.number(0.044715)))
        bend = on.map("TANH", on.map("MUL", inner, on.number(math.sqrt(2 / math.pi))))
    else:
        bend = on.map("ERF", on.map("MUL", x, on.number(math.sqrt(0.5))))
    return on.map("MUL", on.map("MUL", x, on.number(0.5)), on.map("ADD", bend, on.number(1)))


def _hard_swish(on: Floating, x: View) -> View:
    return on.map("MUL", x, on.map("MUL", _clipped(on, on.map("ADD", x, on.number(3)), 0, 6), on.number(1 / 6)))


def _square(on: Floating, x: View) -> View:
    return on.map("MUL", x, x)


def _sign(on: Floating, x: View) -> View:
    below = on.map("SELECT", on.map("LESS", x, _like(on, x, 0)), _like(on, x, -1), _like(on, x, 0))
    return on.map("SELECT", on.map("GREATER", x, _like(on, x, 0)), _like(on, x, 1), below)


def _select_rows(on: Floating, flags: View, a: View, b: View) -> View:
    """The flags have the first axes, where `SELECT_V2`'s have the last."""
    return on.map("SELECT", flags.reshape(*flags.shape, *[1] * (len(a.shape) - len(flags.shape))), a, b)


def _along_rows(on: Floating, name: str, x: View) -> View:
    """A reduction of the last axis that keeps it."""
    return on.reduce(name, x).moved(lambda places: places[..., None])


def _mean(on: Floating, x: View) -> View:
    total, count = on.reduce("ADD", x), x.shape[-1]
    return on.map("MUL", total, on.number(1 / count)) if x.is_real else on.map("DIV", total, _like(on, x, count))


def _reduction(function: Callable[[Floating, View], View]) -> Rule:
    """For a function that reduces the last axis."""

    def rule(use: Use) -> View:
        x = use.inputs[0]
        axes = np.unique(use.known(1) % len(x.shape))
        kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
        rows = x.moved(lambda places: np.moveaxis(places, axes, np.arange(-len(axes), 0)).reshape(*kept, -1))
        result = function(use.arithmetic, rows) if rows.shape[-1] > 1 else rows.reshape(*kept)
        result = use.arithmetic.cast(result, use.dtype)
        return result.moved(lambda places: np.expand_dims(places, tuple(axes))) if use.options.keepDims else result

    return rule


def _reduction_by(name: str) -> Rule:
    return _reduction(lambda on, x: on.reduce(name, x))


def _place_of(name: str) -> Rule:
    """That of the first entry which is the maximum or the minimum."""

    def rule(use: Use) -> View:
        on, x = use.arithmetic, use.inputs[0].moved(lambda places: np.moveaxis(places, use.known(1).item(), -1))
        is_extreme, count = on.map("EQUAL", x, _along_rows(on, name, x)), x.shape[-1]
        last = on.builder.constant(count - 1, INT32)
        return on.reduce("MINIMUM", on.map("SELECT", is_extreme, on.builder.positions(count), last))

    return rule


def _one_hot(use: Use) -> View:
    on, (ids, _, hot, cold) = use.arithmetic, use.inputs
    flags = on.map("EQUAL", ids.moved(lambda places: places[..., None]), on.builder.positions(use.known(1).item()))
    return on.map("SELECT", flags, hot, cold).moved(lambda places: np.moveaxis(places, -1, use.options.axis))


def _cumulative_sum(use: Use) -> View:
    on, axis, options = use.arithmetic, use.known(1).item(), use.options
    x = use.inputs[0].moved(lambda places: np.moveaxis(places, axis, -1)[..., None, :])
    places = on.builder.positions(x.shape[-1])
    comparison = ("GREATER" if options.reverse else "LESS") + ("" if options.exclusive else "_EQUAL")
    counted = on.map(comparison, places, places.reshape(-1, 1))
    return on.reduce("ADD", on.map("SELECT", counted, x, _like(on, x, 0))).moved(lambda i: np.moveaxis(i, -1, axis))


def _below_largest(on: Floating, x: View) -> View:
    return on.map("SUB", x, _along_rows(on, "MAXIMUM", x))


def _softmax(use: Use) -> View:
    on, x = use.arithmetic, use.inputs[0]
    below = _below_largest(on, x)
    weights = on.softmax_weights(below if use.options.beta == 1 else on.map("MUL", below, on.number(use.options.beta)))
    return on.map("DIV", weights, _along_rows(on, "ADD", weights)._replace(peak=x.shape[-1] / 2))


def _log_softmax(on: Floating, x: View) -> View:
    below = _below_largest(on, x)
    return on.map("SUB", below, on.map("LOG", _along_rows(on, "ADD", on.map("EXP", below))))


def _unit_length(on: Floating, x: View) -> View:
    length = on.map("SQRT", _along_rows(on, "ADD", _square(on, x)))
    return on.map("DIV", x, on.map("MAXIMUM", length, on.number(1e-6)))


def _with_bias(use: Use, x: View) -> View:
    has_bias = len(use.inputs) > 2 and (use.inputs[2].constant is None or use.known(2).any())
    return use.arithmetic.map("ADD", x, use.inputs[2]) if has_bias else x


def _times_transposed(on: Floating, x: View, matrix: View) -> View:
    if (weights := matrix.constant) is not None and weights.size == math.prod(weights.shape[-2:]):
        shape = np.broadcast_shapes(x.shape[:-2], matrix.shape[:-2]) + x.shape[-2:-1]
        return on.product(x, weights.reshape(weights.shape[-2:])).reshape(*shape, -1)
    rows, columns = x.moved(lambda places: places[..., None, :]), matrix.moved(lambda places: places[..., None, :, :])
    return on.reduce("ADD", on.map("MUL", rows, columns))


def _fully_connected(use: Use) -> View:
    x, matrix = use.inputs[:2]
    result = _times_transposed(use.arithmetic, x.reshape(-1, matrix.shape[1]), matrix)
    return _with_bias(use, result.reshape(*x.shape[:-1], -1) if use.options.keepNumDims else result)


def _batch_product(use: Use) -> View:
    x, y = (
        operand.moved(np.matrix_transpose) if swapped else operand
        for operand, swapped in zip(use.inputs, (use.options.adjX, not use.options.adjY), strict=True)
    )
    return _times_transposed(use.arithmetic, x, y)


def _patches(use: Use, x: View, size: tuple[int, ...], repeats_edge: bool = False) -> View:
    """`(batch, height, width, channels, *size)`, of an image that is padded as the options say."""
    options = use.options
    strides = options.strideH, options.strideW
    rates = getattr(options, "dilationHFactor", 1), getattr(options, "dilationWFactor", 1)
    spans = [(taps - 1) * rate + 1 for taps, rate in zip(size, rates, strict=True)]
    if options.padding == schema.Padding.SAME:
        padding = [(0, 0), *map(same_padding, x.shape[1:3], spans, strides, strict=True), (0, 0)]
        x = rearranged(use.arithmetic, lambda a: np.pad(a, padding, "edge" if repeats_edge else "constant"), [x])
    windows = np.lib.stride_tricks.sliding_window_view(x.places, tuple(spans), (1, 2))
    return x._replace(places=windows[:, :: strides[0], :: strides[1], :, :: rates[0], :: rates[1]])


def _convolution(use: Use) -> View:
    on, filters = use.arithmetic, use.known(1)
    patches, depth = _patches(use, use.inputs[0], filters.shape[1:3]), filters.shape[3]
    groups = []
    for number, group in enumerate(np.split(filters, patches.shape[3] // depth)):
        places = np.moveaxis(patches.places[:, :, :, number * depth : (number + 1) * depth], 3, -1)
        groups.append(
            on.product(patches._replace(places=places.reshape(*places.shape[:3], -1)), group.reshape(len(group), -1))
        )
    return _with_bias(use, rearranged(on, lambda *parts: np.concatenate(parts, -1), groups))


def _depthwise_convolution(use: Use) -> View:
    on, (x, filters) = use.arithmetic, use.inputs[:2]
    patches = _patches(use, x, filters.shape[1:3])
    taps = filters.moved(
        lambda places: places.reshape(-1, places.shape[3]).T.reshape(x.shape[3], -1, math.prod(places.shape[:3]))
    )
    sums = on.reduce("ADD", on.map("MUL", patches.reshape(*patches.shape[:4], 1, -1), on.builder.packed(taps)))
    return _with_bias(use, sums.reshape(*patches.shape[:3], -1))


def _max_pooling(use: Use) -> View:
    patches = _patches(use, use.inputs[0], (use.options.filterHeight, use.options.filterWidth), repeats_edge=True)
    return use.arithmetic.reduce("MAXIMUM", patches.reshape(*patches.shape[:4], -1))


def _average_pooling(use: Use) -> View:
    on, x, size = use.arithmetic, use.inputs[0], (use.options.filterHeight, use.options.filterWidth)
    patches = _patches(use, x, size)
    counts = np.sum(np.asarray(_patches(use, on.number(np.ones((1, *x.shape[1:3], 1))), size).constant), (4, 5))
    return on.map("MUL", on.reduce("ADD", patches.reshape(*patches.shape[:4], -1)), on.number(1 / counts))


def _fourier_transform(use: Use) -> View:
    """A view of complex numbers has the places of their real parts, each of which its imaginary part follows."""
    on, (height, size) = use.arithmetic, use.known(1)
    if height != 1 or size < 2 or size & (size - 1):
        raise Unsupported("it is not along one axis, or its length is no power of two")
    x = use.inputs[0].moved(lambda places: places[..., :size])
    x = rearranged(on, lambda a: np.pad(a, [(0, 0)] * (a.ndim - 1) + [(0, size - a.shape[-1])]), [on.plain(x)])
    turns = on.number(np.exp(-2j * np.pi * np.arange(size // 2) / size).view(float))
    spectra = on.builder.over_rows(
        lambda row, result: [f"real_fft({{0}}, {size}, {row}, {result});"], [turns], x, FLOAT, size + 2
    )
    return spectra.moved(lambda places: places[..., ::2])


def _imaginary_part(x: View) -> View:
    return x.moved(lambda places: places + 1)


def _of_inputs(function: Callable[..., View]) -> Rule:
    """For a function of the arithmetic and the inputs."""
    return lambda use: function(use.arithmetic, *use.inputs)


def _elementwise(name: str) -> Rule:
    return lambda use: use.arithmetic.map(name, *use.inputs)


def _clipping(low: float, high: float | None) -> Rule:
    return lambda use: _clipped(use.arithmetic, use.inputs[0], low, high)


def _truth(name: str) -> Rule:
    return _reduction(lambda on, x: on.cast(on.reduce(name, x), BOOL))


# These have a form in fixed point.
INTEGER_RULES: dict[str, Rule] = {
    **moving.RULES,
    **{name: _elementwise(name) for name in ("ADD", "SUB", "MUL", "DIV", "NEG", "ABS", "MAXIMUM", "MINIMUM")},
    **{name: _elementwise(name) for name in ("TANH", "LOGISTIC", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT")},
    **{name: _elementwise(name) for name in floating.COMPARISONS},
    **{name: _clipping(*limits) for name, limits in _CLIPPING.items()},
    "ADD_N": _of_inputs(lambda on, *terms: functools.reduce(functools.partial(on.map, "ADD"), terms)),
    "SELECT": _of_inputs(_select_rows),
    "SELECT_V2": _elementwise("SELECT"),
    "SIGN": _of_inputs(_sign),
    "CAST": lambda use: use.arithmetic.cast(use.inputs[0], use.dtype),
    "LEAKY_RELU": lambda use: _leaky(use.arithmetic, use.inputs[0], use.arithmetic.number(use.options.alpha)),
    "PRELU": _of_inputs(_leaky),
    "HARD_SWISH": _of_inputs(_hard_swish),
    "SOFTMAX": _softmax,
    "SUM": _reduction_by("ADD"),
    "MEAN": _reduction(_mean),
    "REDUCE_MAX": _reduction_by("MAXIMUM"),
    "REDUCE_MIN": _reduction_by("MINIMUM"),
    "REDUCE_ANY": _truth("MAXIMUM"),
    "REDUCE_ALL": _truth("MINIMUM"),
    "ARG_MAX": _place_of("MAXIMUM"),
    "ARG_MIN": _place_of("MINIMUM"),
    "ONE_HOT": _one_hot,
    "CUMSUM": _cumulative_sum,
    "FULLY_CONNECTED": _fully_connected,
    "BATCH_MATMUL": _batch_product,
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise_convolution,
    "MAX_POOL_2D": _max_pooling,
    "AVERAGE_POOL_2D": _average_pooling,
    "SHAPE": _of_inputs(lambda on, x: on.builder.constant(x.shape, INT32)),
    "ZEROS_LIKE": _of_inputs(lambda on, x: _like(on, x, 0).moved(lambda places: np.broadcast_to(places, x.shape))),
}
RULES: dict[str, Rule] = (
    {name: _elementwise(name) for name in floating.OPERATIONS}
    | INTEGER_RULES
    | {
        "SQUARE": _of_inputs(_square),
        "SQUARED_DIFFERENCE": _of_inputs(lambda on, a, b: _square(on, on.map("SUB", a, b))),
        "FLOOR_MOD": _of_inputs(lambda on, a, b: on.map("SUB", a, on.map("MUL", on.map("FLOOR_DIV", a, b), b))),
        "ELU": _of_inputs(_elu),
        "GELU": _gelu,
        "LOG_SOFTMAX": _of_inputs(_log_softmax),
        "L2_NORMALIZATION": _of_inputs(_unit_length),
        "REDUCE_PROD": _reduction_by("MUL"),
        "RANGE": lambda use: use.arithmetic.builder.constant(np.arange(*map(use.known, range(3))), use.dtype),
        "BROADCAST_ARGS": lambda use: use.arithmetic.builder.constant(
            np.broadcast_shapes(*map(use.known, range(2))), INT32
        ),
        "RFFT2D": _fourier_transform,
        "REAL": lambda use: use.inputs[0],
        "IMAG": lambda use: _imaginary_part(use.inputs[0]),
        "COMPLEX_ABS": _of_inputs(lambda on, x: on.builder.map("hypotf({0}, {1})", FLOAT, x, _imaginary_part(x))),
    }
)
