"""Products with a constant matrix: how the weights are laid out, and the kernels that read them.

A kernel works on a block of rows at once, so that each input is loaded once for all of them. The weights of a block
lie in the order in which it reads them.
"""

from collections.abc import Callable

import numpy as np

from keras_ocrnn.export.c.builder import Builder, pointer
from keras_ocrnn.export.c.program import FLOAT, INT8, INT32, View

# As many sums as a Cortex-M4 has registers for.
FLOAT_ROWS, INTEGER_ROWS = 16, 4
_SPARSE = 0.25  # A matrix whose rows have their weights within this share of the columns skips the rest.


def _for_each_row(rows: int, line: str, indent: int) -> str:
    return "\n".join(" " * indent + line.replace("#", str(row)).replace("@", str(4 * row)) for row in range(rows))


def float_kernel(rows: int) -> str:
    return f"""
/* y = w x, for blocks of {rows} rows. */
static void product_{rows}(const float *w, int blocks, int columns, const float *x, float *y) {{
  const float *const end = x + columns;
  for (; blocks > 0; blocks--, y += {rows}) {{
    const float *next = x;
{_for_each_row(rows, "float y# = 0;", 4)}
    do {{
      const float value = *next++;
{_for_each_row(rows, "y# = multiply_add(w[#], value, y#);", 6)}
      w += {rows};
    }} while (next != end);
{_for_each_row(rows, "y[#] = y#;", 4)}
  }}
}}"""


def integer_kernel(rows: int) -> str:
    return f"""
/* y = w x, for blocks of {rows} rows. The weights are small enough that no sum can overflow. */
static void product_int_{rows}(const int8_t *w, int blocks, int columns, const int16_t *x, int32_t *y) {{
  const int16_t *const quads_end = x + (columns & ~3);
  for (; blocks > 0; blocks--, y += {rows}) {{
    const int16_t *next = x;
{_for_each_row(rows, "int32_t y# = 0;", 4)}
    for (; next != quads_end; next += 4, w += {4 * rows}) {{
{_for_each_row(rows, "y# = add_quad(y#, w + @, next);", 6)}
    }}
    for (int left = columns & 3; left > 0; left--, next++, w += {rows}) {{
{_for_each_row(rows, "y# += (int32_t)w[#] * *next;", 6)}
    }}
{_for_each_row(rows, "y[#] = y#;", 4)}
  }}
}}"""


def _by_quads(block: np.ndarray) -> np.ndarray:
    """Four columns of each row in turn, in the order of `add_quad`. The columns left over follow one by one."""
    split = block.shape[1] & ~3
    quads = block[:, :split].reshape(len(block), -1, 4)[..., [0, 2, 1, 3]]
    return np.concatenate([quads.transpose(1, 0, 2).ravel(), block[:, split:].T.ravel()])


def _in_blocks(builder: Builder, x: View, matrix: np.ndarray, lay_out: Callable[[np.ndarray], np.ndarray]) -> View:
    kernel, height, dtype = (
        ("product_int", INTEGER_ROWS, INT32) if matrix.dtype == INT8 else ("product", FLOAT_ROWS, FLOAT)
    )
    (rows, columns), (blocks, rest) = matrix.shape, divmod(len(matrix), height)
    weights = builder.constant(np.concatenate([lay_out(matrix[i : i + height]) for i in range(0, rows, height)]))

    def calls(row: str, result: str) -> list[str]:
        done = rows - rest
        whole = f"{kernel}_{height}({{0}}, {blocks}, {columns}, {row}, {result});"
        last = f"{kernel}_{rest}({pointer('{0}', done * columns)}, 1, {columns}, {row}, {pointer(result, done)});"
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
