"""Whole tasks built on the layers: `cracks`, `sleep` and `voice`. Each loads on first use, and has its own extra."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Answers a failed import with the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f'This needs the package `{error.name}`. In a clone, run: pip install ".[{extra}]"', name=error.name
        ) from error


def __getattr__(name: str) -> Any:
    if name not in ("cracks", "sleep", "voice"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
