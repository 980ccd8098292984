"""Writing outputs whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


def check_free(path: Path, overwrite: bool = False) -> None:
    """Raises `FileExistsError` if writing to `path` would lose something unasked."""
    if path.is_dir():
        raise FileExistsError(f"{path} is an existing folder. Choose another path.")
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Choose another path, or ask to overwrite it.")


@contextlib.contextmanager
def new_output(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yields a place to write a file or folder, which moves to `path` if the block succeeds."""
    path = Path(path)
    check_free(path, overwrite)
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        check_free(path, overwrite)
        draft.replace(path)
