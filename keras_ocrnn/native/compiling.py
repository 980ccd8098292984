"""The ways in which kernels are compiled by Numba.

None of them can allocate. They need `_nrt=False`, which Numba does not publish: counting the references to
each view of an array would take a fifth of the time. Numba rejects an option that it does not know.
"""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import numba
from llvmlite import binding
from numba.core import types
from numba.core.ccallback import CFunc
from numba.core.typing import Signature

import ocrnn_kernel_cache

# Kernels take functions and constants from anywhere in these packages.
_PACKAGES = "native", "orthogonal", "rnn", "signals"
_SOURCES = ocrnn_kernel_cache.fingerprint(
    path for package in _PACKAGES for path in (Path(__file__).parents[1] / package).rglob("*.py")
)

# For functions that Python calls. Each compiles on its first call, and runs without the interpreter's lock.
job = ocrnn_kernel_cache.njit(_SOURCES, _nrt=False, nogil=True, error_model="numpy")
# For functions that only kernels call.
routine = numba.njit(_nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")
inline = numba.njit(inline="always", error_model="numpy")


@functools.cache
def c_function(function: Callable[..., object], signature: Signature | None = None) -> CFunc:
    """Compiles a function for callers in C, and keeps it. By default its arguments and its result are int64."""
    signature = signature or types.int64(*[types.int64] * function.__code__.co_argcount)
    return ocrnn_kernel_cache.cfunc(_SOURCES, function, signature, _nrt=False, error_model="numpy")


def address_of_function(function: Callable[..., object]) -> int:
    """Of a ctypes function."""
    return ctypes.c_int64.from_buffer(function).value  # type: ignore[arg-type]


def external(name: str, address: int, signature: Signature) -> types.ExternalFunction:
    """A C function for kernels to call. They know it by name, so their cached code holds no address."""
    binding.add_symbol(name, address)
    return types.ExternalFunction(name, signature)


def exported(signature: Signature) -> Callable[[Callable[..., object]], types.ExternalFunction]:
    """For a large function that many kernels call. It is compiled once, and not into each of them."""

    def decorate(function: Callable[..., object]) -> types.ExternalFunction:
        name = f"{function.__module__}.{function.__name__}"
        return external(name, c_function(function, signature).address, signature)

    return decorate
