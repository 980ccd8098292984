"""A float32 vector type for Numba, as wide as the processor's registers.

The operations are LLVM's portable ones, so one source serves AVX-512, AVX2, SSE and NEON.
Nothing here checks bounds, and a pointer does not keep its array alive: kernels get every
buffer, scratch included, from their caller.
"""

import functools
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
from numba.core.ccallback import CFunc
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_jitable, register_model, type_callable

_features = numba.config.CPU_FEATURES
if _features is None:
    _features = binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _features else 8 if "+avx," in _features + "," else 4
REGISTERS = 32 if LANES == 16 or platform.machine().lower() in ("arm64", "aarch64") else 16

VECTOR_IR = ir.VectorType(ir.FloatType(), LANES)
_INT32 = ir.IntType(32)
_INDICES_IR = ir.VectorType(_INT32, LANES)
POINTER = types.CPointer(types.float32)
TINY = 1e-30  # Smaller numbers become zero, because subnormal ones are very slow on some processors.
CACHE_LINE = 64  # In bytes.
Emitter = Callable[[BaseContext, ir.IRBuilder, Signature, list[ir.Value]], ir.Value]


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, VECTOR_IR)


_VECTOR = _Vector()


def kernel(*arguments: Any) -> Callable[[Callable[..., None]], Any]:
    """Compiles a function for these argument types, cached on disk, to run without the GIL."""
    return numba.njit(types.void(*arguments), cache=True, nogil=True, error_model="numpy")


inline = numba.njit(inline="always", error_model="numpy")
# A `job` is a kernel that compiles when it is first called, and a `routine` is a function that only kernels call.
# Neither can allocate. Both need `_nrt=False`, which Numba does not publish: counting the references to each
# chunk's views would take a fifth of the time. Numba rejects an option that it does not know.
job = numba.njit(_nrt=False, cache=True, nogil=True, error_model="numpy")
routine = numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@functools.cache
def c_function(function: Callable[..., int]) -> CFunc:
    """Compiles a function like a `job`, for callers in C, and keeps it. Its arguments and its result are int64."""
    signature = types.int64(*[types.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, _nrt=False, cache=True, error_model="numpy")(function)


def reads(ndim: int, dtype: Any = types.float32) -> Any:
    """The type of a C-ordered array that a kernel only reads."""
    return types.Array(dtype, ndim, "C", readonly=True)


def writes(ndim: int, dtype: Any = types.float32) -> Any:
    """The type of a C-ordered array that a kernel writes."""
    return types.Array(dtype, ndim, "C")


def empty(*shape: int) -> np.ndarray:
    """A float32 array that starts on a cache line, which TensorFlow adopts without a copy."""
    raw = np.empty(math.prod(shape) + 16, np.float32)
    return np.ndarray(shape, np.float32, raw, -raw.__array_interface__["data"][0] % CACHE_LINE)


@register_jitable
def padded_width(width: int) -> int:
    return (-(-width // 16) | 1) * 16


def padded(*shape: int) -> np.ndarray:
    """Zeros whose rows are widened to an odd number of cache lines.

    Whole vectors can then be read and written past a row's end, and a column does not fall
    into a single cache set.
    """
    array = empty(*shape[:-1], padded_width(shape[-1]))
    array.fill(0)
    return array


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    """Emits a call of the LLVM intrinsic `name`, specialised to our vector type."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    name = f"llvm.{name}.v{LANES}f32" + (".p0" if name.startswith("masked") else "")
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def broadcast(builder: Any, scalar: Any) -> Any:
    """Emits a vector with `scalar` in every lane."""
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    first = builder.insert_element(undefined, scalar, _INT32(0))
    return builder.shuffle_vector(first, undefined, ir.Constant(_INDICES_IR, None))


def _first_lanes(builder: Any, count: Any) -> Any:
    limit = broadcast(builder, builder.trunc(count, _INT32))
    return builder.icmp_signed("<", ir.Constant(_INDICES_IR, list(range(LANES))), limit)


def _skips_the_mask(builder: ir.IRBuilder, count: ir.Value) -> ir.Value:
    """With AVX-512 a mask costs less than a branch around it. Elsewhere masked loads and stores are slow."""
    return cgutils.false_bit if LANES == 16 else builder.icmp_signed(">=", count, count.type(LANES))


def _as_vectors(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [
        arg if kind == _VECTOR else broadcast(builder, context.cast(builder, arg, kind, types.float32))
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

    type_callable(function)(lambda context: lambda a, b: _VECTOR if _VECTOR in (a, b) else None)
    for operands in (_Vector, _Vector), (_Vector, types.Number), (types.Number, _Vector):
        lower_builtin(function, *operands)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")
