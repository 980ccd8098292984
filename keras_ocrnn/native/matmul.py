"""A single-threaded matrix product for the small operands of one time step.

BLAS packs its operands on every call and has one thread setting for the whole process. Here the
weights are laid out once per sequence, and each thread multiplies its own share of the batch.
"""

from typing import Any

import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from keras_ocrnn.native.compiling import exported, routine
from keras_ocrnn.native.simd import LANES, POINTER, REGISTERS, VECTOR_IR, at, broadcast, call_llvm

# A tile of the result stays in registers, beside one row of `b` and one number of `a`.
TILE_ROWS = 6
# The most vectors in a row of a tile, by its number of rows. A low tile must be wide to keep the processor busy.
_WIDEST = (0, 8, 8, 6, 4, 4, 4) if REGISTERS == 32 else (0, 8, 4, 4, 3, 2, 2)
_TILE_VECTORS = max(_WIDEST)
_INT = types.intp


def _emit_tile(builder: Any, rows: int, vectors: int, args: Any) -> None:
    _, _, depth, a, a_row, a_column, b, b_row, c, c_row, add = args
    index = depth.type

    def vector_at(base: Any, offset: Any, j: int) -> Any:
        address = builder.gep(base, [builder.add(offset, index(j * LANES))])
        return builder.bitcast(address, VECTOR_IR.as_pointer())

    cells = [(i, j) for i in range(rows) for j in range(vectors)]
    targets = {(i, j): vector_at(c, builder.mul(c_row, index(i)), j) for i, j in cells}
    sums = {cell: cgutils.alloca_once_value(builder, VECTOR_IR(None)) for cell in cells}
    with cgutils.for_range(builder, depth) as loop:
        row = [builder.load(vector_at(b, builder.mul(loop.index, b_row), j), align=4) for j in range(vectors)]
        column = builder.gep(a, [builder.mul(loop.index, a_column)])
        for i in range(rows):
            factor = broadcast(builder, builder.load(builder.gep(column, [builder.mul(a_row, index(i))])))
            for j in range(vectors):
                total = call_llvm(builder, "fmuladd", VECTOR_IR, factor, row[j], builder.load(sums[i, j]))
                builder.store(total, sums[i, j])
    with builder.if_then(add):
        for cell in cells:
            builder.store(builder.fadd(builder.load(sums[cell]), builder.load(targets[cell], align=4)), sums[cell])
    for cell in cells:
        builder.store(builder.load(sums[cell]), targets[cell], align=4)


@intrinsic
def _tile(
    _: Any,
    rows: Any,
    vectors: Any,
    depth: Any,
    a: Any,
    a_row: Any,
    a_column: Any,
    b: Any,
    b_row: Any,
    c: Any,
    c_row: Any,
    add: Any,
) -> Any:
    """Jumps to the unrolled code for a tile of this size."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        index = args[0].type
        done = builder.append_basic_block()
        switch = builder.switch(builder.add(builder.mul(args[0], index(_TILE_VECTORS)), args[1]), done)
        for height in range(1, TILE_ROWS + 1):
            for width in range(1, _WIDEST[height] + 1):
                case = builder.append_basic_block()
                switch.add_case(index(height * _TILE_VECTORS + width), case)
                builder.position_at_end(case)
                _emit_tile(builder, height, width, args)
                builder.branch(done)
        builder.position_at_end(done)

    return types.void(_INT, _INT, _INT, POINTER, _INT, _INT, POINTER, _INT, POINTER, _INT, types.boolean), emit


@intrinsic
def _shift(_: Any, pointer: Any, offset: Any) -> Any:
    return POINTER(POINTER, _INT), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@exported(types.void(_INT, _INT, _INT, POINTER, _INT, _INT, POINTER, _INT, POINTER, _INT, _INT))
def matmul(
    rows: int,
    columns: int,
    depth: int,
    a: Any,
    a_row: int,
    a_column: int,
    b: Any,
    b_row: int,
    c: Any,
    c_row: int,
    add: int,
) -> None:
    """`c = a @ b`, or `c += a @ b`, for pointers with strides counted in numbers.

    `columns` is rounded up to whole vectors, so `b` and `c` must have rows of a `padded_width`.
    """
    vectors = (columns + LANES - 1) // LANES
    widest = _WIDEST[rows if rows <= TILE_ROWS else min((rows + 1) // 2, TILE_ROWS)]
    j = 0
    while j < vectors:
        # Narrow tiles are slow, so the last two share what is left evenly.
        width = vectors - j
        if width > widest:
            width = min(widest, (width + 1) // 2)
        i = 0
        while i < rows:
            height = rows - i
            if height > TILE_ROWS:
                height = min(TILE_ROWS, (height + 1) // 2)
            corner = _shift(c, i * c_row + j * LANES)
            _tile(
                height,
                width,
                depth,
                _shift(a, i * a_row),
                a_row,
                a_column,
                _shift(b, j * LANES),
                b_row,
                corner,
                c_row,
                add != 0,
            )
            i += height
        j += width


@routine
def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray, add: int) -> None:
    """`matmul` for views of matrices. `c` gives the rows and columns, and `a`, which may be transposed, the depth."""
    a_row, a_column, b_row, c_row = a.strides[0] // 4, a.strides[1] // 4, b.strides[0] // 4, c.strides[0] // 4
    rows, columns = c.shape
    matmul(rows, columns, a.shape[1], at(a, 0, 0), a_row, a_column, at(b, 0, 0), b_row, at(c, 0, 0), c_row, add)
