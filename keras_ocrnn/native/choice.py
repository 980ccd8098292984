"""Which implementation the user has asked for."""

import contextlib
import contextvars
import typing
from collections.abc import Iterator
from typing import Literal

Path = Literal["auto", "portable", "tuned"]
_requested: contextvars.ContextVar[Path] = contextvars.ContextVar("keras_ocrnn_path", default="auto")
requested = _requested.get


@contextlib.contextmanager
def use_path(path: Path) -> Iterator[None]:
    """Chooses the implementation for everything that this thread or task calls or traces inside the block.

    Args:
        path: `"auto"`, the default, uses the tuned kernels wherever they are safe. On TensorFlow that is in
            eager mode and in `fit`, `evaluate` and `predict`. `"tuned"` also uses them in your own `tf.function`,
            which then cannot be exported. `"portable"` never uses them.

    Example:

    ```python
    with ko.use_path("tuned"):
        for x, y in dataset:
            my_train_step(x, y)
    ```
    """
    if path not in typing.get_args(Path):
        raise ValueError(f"Argument `path` must be one of {typing.get_args(Path)}. Received: path={path!r}")
    token = _requested.set(path)
    try:
        yield
    finally:
        _requested.reset(token)
