"""Reading files without running any code from them, and writing outputs whole or not at all."""

import contextlib
import os
import signal
import tempfile
import threading
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

PathLike = str | os.PathLike[str]
MAX_UNPACKED_BYTES = 2**31


def check_free(path: Path, overwrite: bool = False) -> None:
    """Raises `FileExistsError` if writing to `path` would lose something unasked."""
    if path.is_dir():
        raise FileExistsError(f"{path} is an existing folder. Choose another path.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another path, or ask to overwrite it.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise PermissionError(f"{path} cannot be written, because {folder} is no folder that you can write to.")


class _Terminated(BaseException):
    """Carries a SIGTERM up the stack."""


@contextlib.contextmanager
def unwinding_on_sigterm() -> Iterator[None]:
    """Lets the `with` and `finally` blocks inside clean up before SIGTERM ends the process, as they do on Ctrl-C.

    A program that handles the signal itself keeps its handler. Only the main thread can set one.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received = []

    def unwind(*details: object) -> None:
        received.append(details)
        raise _Terminated

    signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:  # Also where a library has swallowed the exception, or wrapped it in another.
            signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def _folder_for(path: Path) -> Iterator[None]:
    """Makes the missing folders above `path`, and takes away those that are still empty after the block."""
    missing = [parent for parent in path.absolute().parents if not parent.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        with contextlib.suppress(OSError):
            for folder in missing:
                folder.rmdir()


@contextlib.contextmanager
def new_output(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yields a place to write a file or folder, which moves to `path` if the block succeeds."""
    path = Path(path)
    check_free(path, overwrite)
    with (
        unwinding_on_sigterm(),
        _folder_for(path),
        tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder,
    ):
        draft = Path(folder, path.name)
        yield draft
        check_free(path, overwrite)
        draft.replace(path)


def _check_unpacked_size(path: Path) -> None:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if sum(entry.file_size for entry in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise ValueError(f"{path} unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes.")


def read_model(path: Path) -> keras.Model:
    """A model from a `.keras` file."""
    with path.open("rb") as file:
        if path.suffix != ".keras" or not zipfile.is_zipfile(file):
            raise ValueError(f'{path} is not a whole `.keras` file. Write one with `model.save("model.keras")`.')
    _check_unpacked_size(path)
    try:
        return keras.saving.load_model(path.resolve(), compile=False, safe_mode=True)
    except (KeyError, TypeError, zipfile.BadZipFile) as error:
        raise ValueError(
            f"Keras cannot load {path}. If the model has classes of your own, use it from Python. "
            f"Keras says: {str(error)[:300]}"
        ) from error


def read_arrays(path: Path, named: bool = False) -> Any:
    """The array in a `.npy` file, or a dict of those in a `.npz` file that has several or is read `named`."""
    _check_unpacked_size(path)
    try:
        content = np.load(path, mmap_mode="r", allow_pickle=False)
        arrays = {"": content} if isinstance(content, np.ndarray) else dict(content)
    except (EOFError, MemoryError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(
            f"{path} is not a whole `.npy` or `.npz` file of numbers. Write one with `numpy.save`."
        ) from error
    return arrays.popitem()[1] if len(arrays) == 1 and not named else arrays
