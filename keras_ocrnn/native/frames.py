"""Hands a record of arrays to compiled code as one table of addresses and shapes, a frame.

A record is a `NamedTuple` whose fields are numbers, other records, or arrays annotated with their `Axes`. Its
frame has one row for each number and array, in the order of the fields. A frame keeps nothing alive.
"""

import functools
import typing
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from keras_ocrnn.native.simd import Emitter

MAX_RANK = 4
# The columns of a frame.
ADDRESS, RANK, SHAPE = range(3)
COLUMNS = SHAPE + MAX_RANK
_WORD = ir.IntType(64)
_pinned: list[object] = []


class Axes(NamedTuple):
    """What a record says of one of its arrays, which is in C order."""

    sizes: str  # For each axis a number, or the name of a size.
    dtype: str = "float32"
    optional: bool = False  # Whether it may be absent. Every axis then has size 0.
    zeroed: bool = True  # Whether an array that is made for a kernel starts as zeros.

    @property
    def rank(self) -> int:
        return len(self.sizes.split())


def _fields(record: type) -> list[type | Axes]:
    """For each field, its axes or the record that it holds."""
    numbers = {int: Axes("", "int64"), float: Axes("", "float64"), bool: Axes("", "bool")}
    hints = typing.get_type_hints(record, include_extras=True).values()
    return [typing.get_args(hint)[1] if typing.get_origin(hint) else numbers.get(hint, hint) for hint in hints]


@functools.cache
def rows_of(record: type) -> tuple[Axes, ...]:
    return tuple(row for field in _fields(record) for row in ([field] if isinstance(field, Axes) else rows_of(field)))


def describe(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """The frame of these arrays."""
    rows = [[array.ctypes.data, array.ndim, *array.shape, *[0] * MAX_RANK][:COLUMNS] for array in arrays]
    return np.array(rows, np.int64)


def pinned(fields: Sequence[np.ndarray | int]) -> int:
    """The address of the frame of int64 fields, which stay until the process ends."""
    arrays = [np.asarray(field, np.int64) for field in fields]
    frame = describe(arrays)
    _pinned.append((frame, arrays))
    return frame.ctypes.data


def shape_in(row: np.ndarray) -> list[int]:
    return row[SHAPE : SHAPE + row[RANK]].tolist()


def _type_of(field: type | Axes) -> types.Type:
    if not isinstance(field, Axes):
        return types.BaseTuple.from_types([_type_of(inner) for inner in _fields(field)], field)
    number = numba.from_dtype(np.dtype(field.dtype))
    return types.Array(number, field.rank, "C") if field.rank else number


def _emit_array(
    context: BaseContext, builder: ir.IRBuilder, kind: types.Array, address: ir.Value, shape: list[ir.Value]
) -> ir.Value:
    item = context.get_data_type(kind.dtype)
    strides = [_WORD(context.get_abi_sizeof(item))]
    for size in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], size))
    array, data = context.make_array(kind)(context, builder), builder.inttoptr(address, item.as_pointer())
    context.populate_array(array, data=data, shape=shape, strides=strides, itemsize=strides[-1], meminfo=None)
    return array._getvalue()


def _emit_value(context: BaseContext, builder: ir.IRBuilder, kind: types.Type, rows: Iterator[ir.Value]) -> ir.Value:
    if isinstance(kind, types.BaseTuple):
        return context.make_tuple(builder, kind, [_emit_value(context, builder, inner, rows) for inner in kind])
    row = next(rows)
    address, _, *shape = (builder.load(builder.gep(row, [_WORD(column)])) for column in range(COLUMNS))
    if isinstance(kind, types.Array):
        return _emit_array(context, builder, kind, address, shape[: kind.ndim])
    return context.unpack_value(builder, kind, builder.inttoptr(address, context.get_data_type(kind).as_pointer()))


@intrinsic
def unpack(_: Context, frame: types.Integer, record: types.NamedTupleClass) -> tuple[Signature, Emitter]:
    """The record whose frame is at this address."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        first, count = builder.inttoptr(args[0], _WORD.as_pointer()), len(rows_of(record.instance_class))
        rows = (builder.gep(first, [_WORD(row * COLUMNS)]) for row in range(count))
        return _emit_value(context, builder, signature.return_type, rows)

    return _type_of(record.instance_class)(types.int64, record), emit


@intrinsic
def vector_at(
    _: Context, address: types.Integer, count: types.Integer, dtype: types.NumberClass
) -> tuple[Signature, Emitter]:
    """The memory at an address. `numba.carray` would need the reference counts that kernels do without."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return _emit_array(context, builder, signature.return_type, args[0], [args[1]])

    return types.Array(dtype.dtype, 1, "C")(types.int64, types.int64, dtype), emit


@intrinsic
def address_of(_: Context, array: types.Array) -> tuple[Signature, Emitter]:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.ptrtoint(context.make_array(array)(context, builder, args[0]).data, _WORD)

    return types.int64(array), emit


@intrinsic
def call(_: Context, function: types.Integer, arguments: types.UniTuple) -> tuple[Signature, Emitter]:
    """Calls the C function at an address. Its arguments and its result are int64."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        kind = ir.FunctionType(_WORD, [_WORD] * len(arguments))
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), cgutils.unpack_tuple(builder, args[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), emit
