"""Keeps Numba's machine code on disk, for `keras_ocrnn` and `spektral_ext`.

Numba's own cache watches only the file that defines a function, although the code of other files is compiled into
it. It also raises if its files are damaged or cannot be written. This one has the same folders and neither fault.

Numba has no public way to replace a function's cache. tests/test_kernel_cache.py guards what is used here.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numba
from numba.core import caching, serialize
from numba.core.base import BaseContext
from numba.core.ccallback import CFunc
from numba.core.compiler import CompileResult
from numba.core.dispatcher import Dispatcher
from numba.core.typing import Signature

_DIGEST_BYTES = 32


def fingerprint(sources: Iterable[Path]) -> bytes:
    """Changes with any of these files, and with the compiler."""
    parts = [numba.__version__.encode(), *(path.read_bytes() for path in sorted(sources))]
    return hashlib.sha256(b"\0".join(parts)).digest()


class Cache(caching.NullCache):
    """One function's files. Each begins with a digest of its contents and of the sources' `fingerprint`."""

    def __init__(self, function: Callable[..., object], sources: bytes) -> None:
        self._function = function
        self._sources = sources

    @functools.cached_property
    def _folder(self) -> Path | None:
        """The first of Numba's usual places that can be written to."""
        try:
            return Path(caching.CompileResultCacheImpl(self._function).locator.get_cache_path())
        except RuntimeError:
            return None

    def _name(self, signature: Signature, context: BaseContext) -> str:
        target = repr((signature, context.codegen().magic_tuple(), sys.implementation.cache_tag))
        short = hashlib.sha256(target.encode()).hexdigest()[:16]
        return f"{self._function.__module__}.{self._function.__qualname__}.{short}.nbc"

    def _digest(self, code: bytes) -> bytes:
        return hashlib.sha256(self._sources + code).digest()

    def load_overload(self, signature: Signature, context: BaseContext) -> CompileResult | None:
        """`None` makes Numba compile the function."""
        if self._folder is None:
            return None
        try:
            contents = (self._folder / self._name(signature, context)).read_bytes()
        except OSError:
            return None
        digest, code = contents[:_DIGEST_BYTES], contents[_DIGEST_BYTES:]
        if digest != self._digest(code):
            return None
        context.refresh()
        return CompileResult._rebuild(context, *pickle.loads(code))

    def save_overload(self, signature: Signature, result: CompileResult) -> None:
        """If the file cannot be written, the next process compiles the function again."""
        if self._folder is None or result.library.has_dynamic_globals:
            return
        code = serialize.dumps(result._reduce())
        with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=self._folder) as staging:
            staged = Path(staging, "code")
            staged.write_bytes(self._digest(code) + code)
            os.replace(staged, self._folder / self._name(signature, result.target_context))


def njit(sources: bytes, **options: object) -> Callable[[Callable[..., object]], Dispatcher]:
    """As `numba.njit(cache=True, **options)`, for functions that are made of these sources."""

    def decorate(function: Callable[..., object]) -> Dispatcher:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = Cache(function, sources)
        return dispatcher

    return decorate


def cfunc(sources: bytes, function: Callable[..., object], signature: Signature, **options: object) -> CFunc:
    """As `numba.cfunc(signature, cache=True, **options)(function)`."""
    compiled = CFunc(function, (signature.args, signature.return_type), {}, options)
    compiled._cache = Cache(function, sources)
    compiled.compile()
    return compiled
