"""Arithmetic on real numbers in integers alone.

States and the inputs of products have 16 bits, and a range from calibration at which they saturate. Everything
between has 32. Each such value carries a bound that holds on any input, and gets an exponent under which that bound
fits, so nothing overflows and a chain of operations is rounded only once. Every scale is a power of two.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from keras_ocrnn.export.c import products
from keras_ocrnn.export.c.builder import Builder, Piece
from keras_ocrnn.export.c.floating import COMPARISONS, Floating
from keras_ocrnn.export.c.program import FLOAT, INT8, INT16, INT32, Fixed, View
from keras_ocrnn.export.lite import weights
from keras_ocrnn.export.lite.measuring import Moments, range_for

# How far a bound may pass the calibrated range before the value is clamped to that range, which frees the bits.
_SLACK, _SLACK_OF_A_FACTOR = 2**9, 2**3
_SPARE_BITS = 3  # A factor is shifted up only if it leaves more than these unused.
_LARGEST_ROW_SUM = 2**16 - 1  # Of the weights' magnitudes, under which a sum of 16-bit inputs fits 32 bits.
_TANH_INPUT, _TANH_OUTPUT = Fixed(-16, 8.0), Fixed(-27, 1.0)


def sixteen_bits(peak: float | None) -> Fixed:
    """The format for values that calibration saw reach `peak`."""
    assert peak is not None
    exponent = math.ceil(math.log2(range_for(peak) / 2**15))
    return Fixed(exponent, 2.0 ** (exponent + 15))


def _finest_exponent(bound: float) -> int:
    """The margin covers what truncation adds to a magnitude."""
    return math.ceil(math.log2(max(bound, 1e-30) * (1 + 1e-6))) - 31


def _bound(x: View) -> float:
    return x.fixed.bound if x.fixed else float(np.abs(np.asarray(x.constant)).max())


class FixedPoint(Floating):
    """What is not a real number, and an operation that it lacks, is left to floating point."""

    def __init__(self, builder: Builder, moments: Mapping[bytes, Moments]) -> None:
        super().__init__(builder)
        self._moments = moments

    def _integers(self, x: View, exponent: int) -> View:
        """Bare 32-bit integers, in which `x` fits at this exponent."""
        if x.fixed is None:
            levels = np.round(np.asarray(x.constant, float) / 2.0**exponent)
            return self.builder.constant(levels.clip(-(2**31), 2**31 - 1), INT32)
        bare, shift = self.cast(x._replace(fixed=None), INT32), exponent - x.fixed.exponent
        if shift == 0:
            return bare
        template = f"{{0}} >> {min(shift, 31)}" if shift > 0 else f"{{0}} * INT32_C({2 ** min(-shift, 30)})"
        return self.builder.map(template, INT32, bare)

    def _saturated(self, x: View, wanted: Fixed) -> View:
        """In 32 bits, rounded to the nearest. The bound must be a power of two."""
        assert x.fixed
        shift, bits = wanted.exponent - x.fixed.exponent, round(math.log2(wanted.bound)) - wanted.exponent + 1
        bare = self._integers(x, x.fixed.exponent)
        if shift > 0:
            bare = self.builder.map(f"round_shift({{0}}, {min(shift, 32)})", INT32, bare)
        if x.fixed.bound > 0.99 * wanted.bound:
            bare = self.builder.map(f"SATURATE({{0}}, {max(bits + min(shift, 0), 1)})", INT32, bare)
        if shift < 0:
            bare = self.builder.map(f"{{0}} * INT32_C({2 ** min(-shift, bits - 1)})", INT32, bare)
        return bare._replace(fixed=wanted, peak=x.peak)

    def narrowed(self, x: View, wanted: Fixed) -> View:
        """In 16 bits."""
        if x.node.dtype == INT16 and x.fixed and x.fixed.exponent == wanted.exponent:
            return x
        if x.fixed:
            narrow = self.builder.map("(int16_t){0}", INT16, self._saturated(x, wanted))
        elif x.constant is not None:
            levels = np.asarray(self._integers(x, wanted.exponent).constant)
            narrow = self.builder.constant(levels.clip(-(2**15), 2**15 - 1), INT16)
        else:
            narrow = self.builder.map("to_int16({0} * {1})", INT16, x, self.number(2.0**-wanted.exponent))
        return narrow._replace(fixed=wanted, peak=x.peak)

    def _in_sixteen_bits(self, x: View) -> View:
        """Each number is converted once, however often `x` repeats it."""
        if x.node.dtype == INT16:
            return x
        distinct, again = np.unique(x.places, return_inverse=True)
        narrow = self.narrowed(x._replace(places=distinct), sixteen_bits(x.peak))
        return narrow.moved(lambda places: places[again].reshape(x.shape))

    def _operand(self, x: View, slack: int = _SLACK) -> View:
        """In fixed point, unless it is a constant, which takes any format."""
        if x.fixed is None:
            return x if x.constant is not None else self._in_sixteen_bits(x)
        if x.peak is None or x.fixed.bound <= slack * (limit := sixteen_bits(x.peak).bound):
            return x
        return self._saturated(x, Fixed(min(x.fixed.exponent, sixteen_bits(x.peak).exponent), limit))

    def _aligned(self, operands: Sequence[View], bound: float) -> tuple[list[View], Fixed]:
        """Bare integers with one exponent, and that as the format of a result with this bound."""
        exponent = _finest_exponent(bound)
        if all(x.fixed or not _bound(x) for x in operands):
            exponent = max(exponent, min((x.fixed.exponent for x in operands if x.fixed), default=exponent))
        return [self._integers(x, exponent) for x in operands], Fixed(exponent, bound)

    def _factor(self, x: View) -> tuple[View, int]:
        """Bare integers that use nearly all of their bits, and their exponent."""
        exponent = _finest_exponent(_bound(x))
        if x.fixed and x.fixed.exponent <= exponent + _SPARE_BITS:
            exponent = x.fixed.exponent
        return self._integers(x, exponent), exponent

    def _times(self, a: View, b: View) -> View:
        slack = _SLACK if a.constant is not None or b.constant is not None else _SLACK_OF_A_FACTOR
        a, b = self._operand(a, slack), self._operand(b, slack)
        wide, other = (b, a) if a.node.dtype == INT16 else (a, b)
        first, exponent = self._factor(wide)
        if other.fixed and other.node.dtype == INT16:
            product, exponent = (
                self.builder.map("high_of_48({0}, {1})", INT32, first, other),
                exponent + other.fixed.exponent + 16,
            )
        else:
            second, other_exponent = self._factor(other)
            product, exponent = (
                self.builder.map("high_half({0}, {1})", INT32, first, second),
                exponent + other_exponent + 32,
            )
        return product._replace(fixed=Fixed(exponent, _bound(a) * _bound(b)))

    def _over(self, a: View, b: View) -> View:
        """The divisor has 16 bits, so it must not come near zero."""
        (dividend, exponent), b = self._factor(self._operand(a, _SLACK_OF_A_FACTOR)), self._in_sixteen_bits(b)
        assert b.fixed
        result = Fixed(exponent - b.fixed.exponent, 2.0 ** (exponent + 31 - b.fixed.exponent) * (1 - 1e-6))
        return super().map("DIV", dividend, self._integers(b, b.fixed.exponent))._replace(fixed=result)

    def _halved(self, x: View) -> View:
        assert x.fixed
        return x._replace(fixed=Fixed(x.fixed.exponent - 1, x.fixed.bound / 2), peak=None)

    def _tanh(self, x: View) -> View:
        return self.builder.map("tanh_int({0})", INT32, self._saturated(x, _TANH_INPUT))._replace(fixed=_TANH_OUTPUT)

    def map(self, name: str, *operands: View) -> View:
        flags, numbers = (operands[:1], operands[1:]) if name == "SELECT" else ((), operands)
        if not numbers[0].is_real or all(x.constant is not None for x in operands):
            return super().map(name, *operands)
        if name == "MUL":
            return self._times(*operands)
        if name == "DIV":
            return self._over(*operands)
        if name == "TANH":
            return self._tanh(self._operand(operands[0]))
        if name == "LOGISTIC":
            return self._halved(self.map("ADD", self._tanh(self._halved(self._operand(operands[0]))), self.number(1)))
        if name not in ("ADD", "SUB", "NEG", "ABS", "MAXIMUM", "MINIMUM", "SELECT", *COMPARISONS):
            return super().map(name, *operands)
        fixed = [self._operand(x) for x in numbers]
        bounds = list(map(_bound, fixed))
        integers, result = self._aligned(fixed, sum(bounds) if name in ("ADD", "SUB") else max(bounds))
        return super().map(name, *flags, *integers)._replace(fixed=None if name in COMPARISONS else result)

    def cast(self, x: View, dtype: np.dtype) -> View:
        if dtype != FLOAT or x.constant is not None:
            return super().cast(x, dtype)
        if x.is_real:
            return x
        if x.node.dtype == INT32:
            return self.builder.map("SATURATE({0}, 31)", INT32, x)._replace(fixed=Fixed(0, 2.0**30))
        return super().cast(x, INT32)._replace(fixed=Fixed(0, 1.0))

    def reduce(self, name: str, x: View) -> View:
        if not x.is_real or x.constant is not None or name == "MUL":
            return super().reduce(name, x)
        x = self._operand(x, _SLACK_OF_A_FACTOR)
        assert x.fixed
        bound = x.fixed.bound * (x.shape[-1] if name == "ADD" else 1)
        exponent = max(x.fixed.exponent, _finest_exponent(bound))
        bare = x._replace(fixed=None) if exponent == x.fixed.exponent else self._integers(x, exponent)
        return super().reduce(name, bare)._replace(fixed=Fixed(exponent, bound))

    def product(self, x: View, matrix: np.ndarray) -> View:
        """Each row of the matrix has 8 bits and a scale of its own. A long row is summed in parts."""
        x, steps = self._in_sixteen_bits(x), weights.steps_of(matrix, axis=0)
        assert x.fixed
        levels = weights.rounded(matrix / steps, self._moments.get(matrix.tobytes()))
        total, start = None, 0
        while start < levels.shape[1]:
            sums = np.abs(levels[:, start:]).cumsum(1).max(0)
            count = int(np.searchsorted(sums, _LARGEST_ROW_SUM, "right"))
            columns = slice(start, start + count)
            part = products.in_integers(self.builder, x._replace(places=x.places[..., columns]), levels[:, columns])
            part = part._replace(fixed=Fixed(x.fixed.exponent, x.fixed.bound * max(sums[count - 1], 1)))
            total, start = self.map("ADD", total, part) if total else part, start + count
        assert total
        return self.map("MUL", total, self.number(steps[:, 0]))

    def softmax_weights(self, x: View) -> View:
        """exp(x) = (1 + tanh(x / 2)) / (1 - tanh(x / 2))."""
        one, tanh = self.number(1), self._tanh(self._halved(self._operand(x)))
        above, below = self.map("ADD", one, tanh), self.map("SUB", one, tanh)
        return self._saturated(self._over(above, below._replace(peak=2.0)), Fixed(-16, 2.0))

    def joined(self, pieces: Sequence[Piece]) -> View:
        """What is joined to a state has 16 bits too."""
        parts = [piece.values for piece in pieces]
        if not parts[0].is_real:
            return super().joined(pieces)
        if any(x.node.dtype == INT16 for x in parts):
            formats = [
                x.fixed if x.fixed and x.node.dtype == INT16 else sixteen_bits(_bound(x) if x.peak is None else x.peak)
                for x in parts
            ]
            parts = [self.narrowed(x, max(formats)) for x in parts]
        else:
            parts = [self._operand(x) for x in parts]
            integers, common = self._aligned(parts, max(map(_bound, parts)))
            parts = [x._replace(fixed=common) for x in integers]
        return self.builder.joined([piece._replace(values=x) for piece, x in zip(pieces, parts, strict=True)])

    def look_up(self, table: View, rows: View) -> View:
        """A table of embeddings has 8 bits."""
        if (values := table.constant) is None or not table.is_real:
            return super().look_up(table, rows)
        step = weights.steps_of(values, axis=None)
        levels = super().look_up(self.builder.constant(np.round(values / step), INT8), rows)
        return self.map("MUL", levels._replace(fixed=Fixed(0, 127.0)), self.number(step.item()))
