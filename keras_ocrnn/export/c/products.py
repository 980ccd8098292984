"""Products with a constant matrix: how the weights are laid out, and the kernels that read them.

A kernel works on a block of rows at once, so that each input is loaded once for all of them. The weights of a block
lie in the order in which it reads them.
"""

from collections.abc import Callable

import numpy as np

from keras_ocrnn.export.c.builder import Builder, pointer
from keras_ocrnn.export.c.loops import indented
from keras_ocrnn.export.c.program import FLOAT, INT8, INT32, View

# As many sums as a Cortex-M4 has registers for.
_FLOAT_ROWS, _INTEGER_ROWS = 16, 4
_QUADS_PER_ROUND = 4
_SPARSE = 0.25  # A matrix whose rows have their weights within this share of the columns skips the rest.


def _for_each_row(rows: int, line: str) -> list[str]:
    return [line.replace("#", str(row)) for row in range(rows)]


def _kernel(heading: str, signature: str, rows: int, sum_type: str, adding: list[str]) -> str:
    block = [*_for_each_row(rows, f"{sum_type} y# = 0;"), *adding, *_for_each_row(rows, "y[#] = y#;")]
    loop = [f"for (; blocks > 0; blocks--, y += {rows}) {{", *indented(block), "}"]
    return "\n".join([f"/* {heading} */", f"static void {signature} {{", *indented(loop), "}"])


def float_kernel(rows: int, columns: int) -> str:
    column = ["const float value = *next;", *_for_each_row(rows, "y# = multiply_add(w[#], value, y#);")]
    adding = [f"for (const float *next = x; next != x + {columns}; next++, w += {rows}) {{", *indented(column), "}"]
    signature = f"product_{rows}x{columns}(const float *w, int blocks, const float *x, float *y)"
    return _kernel(f"y = w x, for blocks of {rows} rows.", signature, rows, "float", adding)


def integer_kernel(rows: int, columns: int) -> str:
    def quads(count: int, inputs: str, start: int) -> list[str]:
        return [
            f"y{row} = add_quad(y{row}, {pointer('w', 4 * (quad * rows + row))}, {pointer(inputs, start + 4 * quad)});"
            for quad in range(count)
            for row in range(rows)
        ]

    rest, adding = columns % (4 * _QUADS_PER_ROUND), []
    if looped := columns - rest:
        steps = f"next += {4 * _QUADS_PER_ROUND}, w += {4 * _QUADS_PER_ROUND * rows}"
        adding = [
            f"for (const int16_t *next = x; next != x + {looped}; {steps}) {{",
            *indented(quads(_QUADS_PER_ROUND, "next", 0)),
            "}",
        ]
    adding += quads(rest // 4, "x", looped)
    for column in range(rest & ~3, rest):
        adding += [f"y{row} += (int32_t)w[{column * rows + row}] * x[{looped + column}];" for row in range(rows)]
    adding += [f"w += {rest * rows};"] * (rest > 0)
    signature = f"product_int_{rows}x{columns}(const int8_t *w, int blocks, const int16_t *x, int32_t *y)"
    return _kernel(f"y = w x, for blocks of {rows} rows. No sum can overflow.", signature, rows, "int32_t", adding)


def _by_quads(block: np.ndarray) -> np.ndarray:
    """Four columns of each row in turn, in the order of `add_quad`. The columns left over follow one by one."""
    split = block.shape[1] & ~3
    quads = block[:, :split].reshape(len(block), -1, 4)[..., [0, 2, 1, 3]]
    return np.concatenate([quads.transpose(1, 0, 2).ravel(), block[:, split:].T.ravel()])


def _in_blocks(builder: Builder, x: View, matrix: np.ndarray, lay_out: Callable[[np.ndarray], np.ndarray]) -> View:
    kernel, height, dtype = (
        ("product_int", _INTEGER_ROWS, INT32) if matrix.dtype == INT8 else ("product", _FLOAT_ROWS, FLOAT)
    )
    (rows, columns), (blocks, rest) = matrix.shape, divmod(len(matrix), height)
    weights = builder.constant(np.concatenate([lay_out(matrix[i : i + height]) for i in range(0, rows, height)]))

    def calls(row: str, result: str) -> list[str]:
        done = rows - rest
        whole = f"{kernel}_{height}x{columns}({{0}}, {blocks}, {row}, {result});"
        last = f"{kernel}_{rest}x{columns}({pointer('{0}', done * columns)}, 1, {row}, {pointer(result, done)});"
        return [whole] * (blocks > 0) + [last] * (rest > 0)

    return builder.over_rows(calls, [weights], x, dtype, rows)


def in_integers(builder: Builder, x: View, levels: np.ndarray) -> View:
    """`x @ levels.T` of 16 by 8 bits, in 32."""
    return _in_blocks(builder, x, levels.astype(INT8), _by_quads)


def in_floats(builder: Builder, x: View, matrix: np.ndarray) -> View:
    """`x @ matrix.T`. A bank of mel filters is the usual sparse matrix."""
    used = matrix != 0
    starts, stops = used.argmax(1), (matrix.shape[1] - used[:, ::-1].argmax(1)) * used.any(1)
    if not 0 < np.sum(stops - starts) < _SPARSE * matrix.size:
        return _in_blocks(builder, x, matrix, lambda block: block.T.ravel())
    weights = np.concatenate([row[start:stop] for row, start, stop in zip(matrix, starts, stops, strict=True)])
    tables = [builder.constant(weights), builder.constant(np.stack([starts, stops], 1), INT32)]
    rows = len(matrix)
    return builder.over_rows(
        lambda row, result: [f"banded_product({{0}}, {{1}}, {rows}, {row}, {result});"], tables, x, FLOAT, rows
    )
