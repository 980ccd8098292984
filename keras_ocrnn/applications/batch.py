"""Working through many files: finding them, using every core, and showing progress."""

import collections
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tqdm import tqdm

from keras_ocrnn.files import PathLike

Paths = PathLike | Iterable[PathLike]


def find_files(paths: Paths, suffixes: Collection[str]) -> list[Path]:
    """Each path that is no folder, and from each folder the visible files with one of `suffixes`, at any depth."""
    found = []
    for path in map(Path, paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]):
        if not path.exists() and path.suffix.lower() not in suffixes:
            raise FileNotFoundError(f"{path} does not exist.")
        inside = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in suffixes
            and not file.is_dir()
            and not any(part.startswith(".") for part in file.relative_to(path).parts)
        ]
        if path.is_dir() and not inside:
            raise ValueError(f"{path} holds no file that ends in {', '.join(suffixes)}.")
        found += inside or [path]
    return list(dict.fromkeys(found))


def in_parallel[T](work: Callable[[Any], T], items: Iterable[Any], ahead: int = 2) -> Iterator[T]:
    """`map(work, items)` on every core, at most `ahead` items a core in front of the reader."""
    threads = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with ThreadPoolExecutor(threads) as pool:
        running: collections.deque[Future[T]] = collections.deque()
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > ahead * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def progress(items: Any, label: str, verbose: bool, total: int | None = None) -> Any:
    """`items`, with a bar on standard error once they have taken a second."""
    interval = 0.2 if sys.stderr.isatty() else 5
    return tqdm(items, label, total, leave=False, mininterval=interval, disable=not verbose, delay=1)
