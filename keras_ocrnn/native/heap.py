"""Memory that compiled code gets from the C library, or finds by name."""

import mmap

import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.base import BaseContext
from numba.core.types import ExternalFunction, int32, int64, void
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

from keras_ocrnn.native.compiling import inline, routine
from keras_ocrnn.native.frames import vector_at
from keras_ocrnn.native.simd import Emitter

_calloc = ExternalFunction("calloc", int64(int64, int64))
malloc = ExternalFunction("malloc", int64(int64))
free = ExternalFunction("free", void(int64))
_madvise = ExternalFunction("madvise", int32(int64, int64, int32))
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)  # Only Linux has it.
_HUGE_PAGE = 2**21


@inline
def new_words(count: int) -> np.ndarray:
    """Zeros, to `free`."""
    return vector_at(_calloc(count, 8), count, np.int64)


@routine
def ask_for_huge_pages(address: int, size: int) -> None:
    """For a large result, as NumPy does. Mapping it in small pages takes longer than a kernel needs to fill it."""
    if _HUGE_PAGES and size >= 2 * _HUGE_PAGE:
        skipped = -address % _HUGE_PAGE
        _madvise(address + skipped, (size - skipped) // _HUGE_PAGE * _HUGE_PAGE, _HUGE_PAGES)


@intrinsic(prefer_literal=True)
def symbol_address(_: Context, name: types.StringLiteral) -> tuple[Signature, Emitter]:
    """What `llvmlite.binding.add_symbol` was given for this name. It is looked up when cached code is loaded."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: list[ir.Value]) -> ir.Value:
        module, symbol = builder.module, name.literal_value
        variable = module.globals.get(symbol) or ir.Function(module, ir.FunctionType(ir.VoidType(), []), symbol)
        return builder.ptrtoint(variable, ir.IntType(64))

    return int64(name), emit
