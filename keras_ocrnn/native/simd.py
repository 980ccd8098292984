"""A float32 vector type for Numba, as wide as the processor's registers.

The operations are LLVM's portable ones, so one source serves AVX-512, AVX2, SSE and NEON.
Nothing here checks bounds, and a pointer does not keep its array alive: kernels get every
buffer, scratch included, from their caller.
"""

import math
import operator
import platform
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import binding, ir
from numba.core import cgutils, types
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

from keras_ocrnn.native.compiling import inline, routine

_features = numba.config.CPU_FEATURES
if _features is None:
    _features = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _features else 8 if "+avx," in _features + "," else 4
REGISTERS = 32 if LANES == 16 or platform.machine().lower() in ("arm64", "aarch64") else 16
WIDE = 2 * LANES  # A wide vector fills two registers, so that two chains of arithmetic overlap.

type Lanes = Any  # A vector, which exists only in compiled code.
VECTOR_IR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)
_INDICES_IR = ir.VectorType(_INT32, LANES)
POINTER = types.CPointer(types.float32)
TINY = 1e-30  # Smaller numbers become zero, because subnormal ones are very slow on some processors.
CACHE_LINE = 64  # In bytes.
Emitter = Callable[[BaseContext, ir.IRBuilder, Signature, list[ir.Value]], ir.Value]


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(name=f"float32x{lanes}")
        self.lanes = lanes


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.VectorType(ir.FloatType(), numba_type.lanes))


_VECTOR = _Vector(LANES)
_WIDE_VECTOR = _Vector(WIDE)


def empty(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line, which every backend adopts without a copy."""
    raw = np.empty(math.prod(shape) + 16, np.float32)
    return np.ndarray(shape, np.float32, raw, -raw.ctypes.data % CACHE_LINE)


@register_jitable
def padded_width(width: int) -> int:
    """An odd number of cache lines.

    Whole vectors can then be read and written past a row's end, and a column does not fall into a single cache set.
    """
    return (-(-width // 16) | 1) * 16


@routine
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """Between vectors. Numba's own assignment of slices may allocate."""
    for j in range(len(source)):
        target[j] = source[j]


@routine
def transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Writes `source.T` into the corner of `target`, one cache line of each of its rows at a time."""
    rows, columns = source.shape
    for top in range(0, rows, 16):
        for j in range(columns):
            for i in range(top, min(top + 16, rows)):
                target[np.uintp(j), np.uintp(i)] = source[np.uintp(i), np.uintp(j)]


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emits a call of the LLVM intrinsic `name`, specialised to our vector type."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    name = f"llvm.{name}.v{LANES}f32" + (".p0" if name.startswith("masked") else "")
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def broadcast(builder: Any, scalar: Any, lanes: int = LANES) -> Any:
    """Emits a vector with `scalar` in every lane."""
    undefined = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(first, undefined, ir.Constant(ir.VectorType(_INT32, lanes), None))


def _first_lanes(builder: Any, count: Any) -> Any:
    limit = broadcast(builder, builder.trunc(count, _INT32))
    return builder.icmp_signed("<", ir.Constant(_INDICES_IR, list(range(LANES))), limit)


def _skips_the_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """With AVX-512 a mask costs less than a branch around it. Elsewhere masked loads and stores are slow."""
    return cgutils.false_bit if LANES == 16 else builder.icmp_signed(">=", count, count.type(LANES))


def _as_vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    vector = signature.return_type
    return [
        arg if kind == vector else broadcast(builder, context.cast(builder, arg, kind, types.float32), vector.lanes)
        for arg, kind in zip(args, signature.args, strict=True)
    ]


@intrinsic
def at(_: Any, array: Any, *indices: Any) -> Any:
    """The address of `array[indices]`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[1])
        where = [context.cast(builder, v, t, types.intp) for v, t in zip(values, indices, strict=True)]
        struct = context.make_array(array)(context, builder, args[0])
        return cgutils.get_item_pointer(context, builder, array, struct, where)

    return POINTER(array, types.StarArgTuple.from_types(indices)), emit


@intrinsic
def load(_: Any, pointer: Any, count: Any) -> Any:
    """Reads `min(count, LANES)` numbers; the other lanes are zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(args[0], VECTOR_IR.as_pointer())
        result = cgutils.alloca_once(builder, VECTOR_IR)
        with builder.if_else(_skips_the_mask(builder, args[1]), True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=4), result)
            with part:
                rest = _INT32(4), _first_lanes(builder, args[1]), VECTOR_IR(None)
                builder.store(call_llvm(builder, "masked.load", VECTOR_IR, address, *rest), result)
        return builder.load(result)

    return _VECTOR(POINTER, types.intp), emit


@intrinsic
def store(_: Any, pointer: Any, count: Any, value: Any) -> Any:
    """Writes the first `min(count, LANES)` lanes of `value`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(args[0], VECTOR_IR.as_pointer())
        with builder.if_else(_skips_the_mask(builder, args[1]), True) as (whole, part):
            with whole:
                builder.store(args[2], address, align=4)
            with part:
                lanes = _first_lanes(builder, args[1])
                call_llvm(builder, "masked.store", ir.VoidType(), args[2], address, _INT32(4), lanes)

    return types.void(POINTER, types.intp, _VECTOR), emit


@intrinsic
def load_wide(_: Context, pointer: types.CPointer) -> tuple[Signature, Emitter]:
    """Reads `WIDE` numbers."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return builder.load(builder.bitcast(args[0], context.get_value_type(_WIDE_VECTOR).as_pointer()), align=4)

    return _WIDE_VECTOR(POINTER), emit


@intrinsic
def store_wide(_: Context, pointer: types.CPointer, value: _Vector) -> tuple[Signature, Emitter]:
    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> None:
        builder.store(args[1], builder.bitcast(args[0], args[1].type.as_pointer()), align=4)

    return types.void(POINTER, _WIDE_VECTOR), emit


@intrinsic
def total(_: Context, value: _Vector) -> tuple[Signature, Emitter]:
    """The sum of the lanes."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        result = call_llvm(builder, "vector.reduce.fadd", ir.FloatType(), ir.FloatType()(0), args[0])
        result.fastmath.add("reassoc")
        return result

    return types.float32(_VECTOR), emit


@intrinsic
def largest(_: Context, value: _Vector) -> tuple[Signature, Emitter]:
    """The largest lane."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        return call_llvm(builder, "vector.reduce.fmax", ir.FloatType(), args[0])

    return types.float32(_VECTOR), emit


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Starts to bring an address into the cache. The address need not be valid."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [args[0].type, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [args[0], _INT32(0), _INT32(2), _INT32(1)])

    return types.void(POINTER), emit


@intrinsic
def if_less(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then if a < b else otherwise`, lane by lane; a NaN gives `otherwise`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left, right, *choices = _as_vectors(context, builder, signature, args)
        return builder.select(builder.fcmp_ordered("<", left, right), *choices)

    return _VECTOR(a, b, then, otherwise), emit


@intrinsic
def magnitude(_: Any, value: Any) -> Any:
    """The absolute value of each lane."""
    return _VECTOR(_VECTOR), lambda context, builder, signature, args: call_llvm(builder, "fabs", VECTOR_IR, *args)


@inline
def flushed(value: Any) -> Any:
    """Zero in the lanes that are below `TINY`."""
    return if_less(magnitude(value), TINY, 0.0, value)


@intrinsic
def swap_pairs(_: Any, value: Any) -> Any:
    """Lanes 0 and 1 change places, and so do 2 and 3, and the rest."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        partners = ir.Constant(_INDICES_IR, [lane ^ 1 for lane in range(LANES)])
        return builder.shuffle_vector(args[0], args[0], partners)

    return _VECTOR(_VECTOR), emit


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    """Makes `function` work between two vectors, and between a vector and a number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return getattr(builder, instruction)(*_as_vectors(context, builder, signature, args), flags=["contract"])

    type_callable(function)(lambda context: lambda a, b: next((v for v in (a, b) if type(v) is _Vector), None))
    for operands in (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector):
        lower_builtin(function, *operands)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
