"""Arithmetic on floats, whole numbers and booleans. Operations have the names of TFLite's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from keras_ocrnn.export.c import products
from keras_ocrnn.export.c.builder import Builder, Piece
from keras_ocrnn.export.c.program import BOOL, C_TYPES, FLOAT, INT32, View


class Operation(NamedTuple):
    template: str
    on_constants: Callable[..., np.ndarray] | None = None  # For those that shapes are computed with.
    on_integers: str | None = None  # Where it differs.


COMPARISONS = {
    "EQUAL": Operation("{0} == {1}", np.equal),
    "NOT_EQUAL": Operation("{0} != {1}", np.not_equal),
    "GREATER": Operation("{0} > {1}", np.greater),
    "GREATER_EQUAL": Operation("{0} >= {1}", np.greater_equal),
    "LESS": Operation("{0} < {1}", np.less),
    "LESS_EQUAL": Operation("{0} <= {1}", np.less_equal),
}
_FROM_LIBM = "ceil", "cos", "erf", "exp", "floor", "log", "sin", "sqrt", "tanh"
OPERATIONS = COMPARISONS | {
    "ADD": Operation("{0} + {1}", np.add),
    "SUB": Operation("{0} - {1}", np.subtract),
    "MUL": Operation("{0} * {1}", np.multiply),
    "DIV": Operation("{0} / {1}", on_integers="quotient({0}, {1})"),
    "FLOOR_DIV": Operation("floorf({0} / {1})", np.floor_divide, "floor_quotient({0}, {1})"),
    "NEG": Operation("-{0}", np.negative),
    "ABS": Operation("fabsf({0})", np.abs, "magnitude({0})"),
    "MAXIMUM": Operation("larger({0}, {1})", np.maximum, "larger_int({0}, {1})"),
    "MINIMUM": Operation("smaller({0}, {1})", np.minimum, "smaller_int({0}, {1})"),
    "SELECT": Operation("{0} ? {1} : {2}", np.where),
    "LOGICAL_AND": Operation("{0} && {1}", np.logical_and),
    "LOGICAL_OR": Operation("{0} || {1}", np.logical_or),
    "LOGICAL_NOT": Operation("!{0}", np.logical_not),
    "LOGISTIC": Operation("1.0f / (1.0f + expf(-{0}))"),
    "RSQRT": Operation("1.0f / sqrtf({0})"),
    "ROUND": Operation("nearbyintf({0})"),
    "POW": Operation("powf({0}, {1})"),
    "ATAN2": Operation("atan2f({0}, {1})"),
    **{name.upper(): Operation(f"{name}f({{0}})") for name in _FROM_LIBM},
}
_NEUTRAL = {"ADD": 0, "MUL": 1, "MAXIMUM": -np.inf, "MINIMUM": np.inf}


class Floating:
    """It takes fixed-point operands too, and converts them."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def number(self, value: float | np.ndarray) -> View:
        return self.builder.constant(value, FLOAT)

    def plain(self, x: View) -> View:
        """Not in fixed point."""
        if x.fixed is None:
            return x
        unit = self.number(2.0**x.fixed.exponent)
        return self.builder.map("(float){0} * {1}", FLOAT, x, unit)._replace(peak=x.peak)

    def map(self, name: str, *operands: View) -> View:
        operation, operands = OPERATIONS[name], tuple(map(self.plain, operands))
        dtype, constants = BOOL if name in COMPARISONS else operands[-1].node.dtype, [x.constant for x in operands]
        if operation.on_constants and all(constant is not None for constant in constants):
            return self.builder.constant(operation.on_constants(*constants), dtype)
        template = operation.template if dtype == FLOAT else operation.on_integers or operation.template
        return self.builder.map(template, dtype, *operands)

    def cast(self, x: View, dtype: np.dtype) -> View:
        x = self.plain(x)
        if x.node.dtype == dtype:
            return x
        if (constant := x.constant) is not None:
            return self.builder.constant(constant.astype(dtype))
        if dtype == BOOL:
            return self.map("NOT_EQUAL", x, self.builder.constant(0, x.node.dtype))
        return self.builder.map("whole({0})" if x.is_real else f"({C_TYPES[dtype]}){{0}}", dtype, x)

    def reduce(self, name: str, x: View) -> View:
        """Combines the entries along the last axis by this operation."""
        x, operation, initial = self.plain(x), OPERATIONS[name], _NEUTRAL[name]
        if (constant := x.constant) is not None and isinstance(operation.on_constants, np.ufunc):
            return self.builder.constant(operation.on_constants.reduce(constant, -1), constant.dtype)
        if x.node.dtype == FLOAT:
            return self.builder.reduce(operation.template, FLOAT, initial, x)
        initial = np.clip(initial, -(2**31), 2**31 - 1)
        return self.builder.reduce(operation.on_integers or operation.template, INT32, initial, x)

    def product(self, x: View, matrix: np.ndarray) -> View:
        """`x @ matrix.T`."""
        return products.in_floats(self.builder, self.plain(x), matrix)

    def softmax_weights(self, x: View) -> View:
        """The exponential, of numbers that are at most zero."""
        return self.map("EXP", x)

    def joined(self, pieces: Sequence[Piece]) -> View:
        return self.builder.joined([piece._replace(values=self.plain(piece.values)) for piece in pieces])

    def look_up(self, table: View, rows: View) -> View:
        """`table[rows]`. A row outside the table reads the nearest one."""
        table, width = self.builder.packed(table), table.places[0].size
        last = self.builder.constant(table.shape[0] - 1, INT32)
        row = self.map("MINIMUM", self.map("MAXIMUM", rows, self.builder.constant(0, INT32)), last)
        start = self.map("MUL", row, self.builder.constant(width, INT32)).moved(lambda places: places[..., None])
        found = self.builder.map(
            "{2}[{0} + {1}]", table.node.dtype, start, self.builder.positions(width), arrays=[table.node]
        )
        return found.reshape(*rows.shape, *table.shape[1:])._replace(fixed=table.fixed, peak=table.peak)
