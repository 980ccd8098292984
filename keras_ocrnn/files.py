"""Writing outputs whole or not at all."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def new_output(path: PathLike, overwrite: bool = False) -> Iterator[Path]:
    """Yields a place to write a file or folder, which moves to `path` if the block succeeds.

    Raises `FileExistsError` before any work is done if `path` is taken.
    """
    path = Path(path)

    def check() -> None:
        if path.is_dir():
            raise FileExistsError(f"{path} is an existing folder. Choose another path.")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists. Choose another path, or ask to overwrite it.")

    check()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        yield draft
        check()
        draft.replace(path)
