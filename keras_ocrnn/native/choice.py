"""Decides, each time a layer is called or traced, whether it may use the tuned kernels."""

import contextlib
from collections.abc import Iterator

import keras

_PATHS = ("auto", "portable", "tuned")
_requested = ["auto"]

# The functions that Keras traces for `fit`, `evaluate` and `predict`. Their names are not public:
# were they to change, the layers would stay correct but slow, and tests/test_paths.py would fail.
_KERAS_STEPS = ("one_step_on_data", "one_step_on_data_distributed", "multi_step_on_data")


@contextlib.contextmanager
def use_path(path: str) -> Iterator[None]:
    """Chooses the implementation for everything that is called or traced inside the block.

    Args:
        path: `"auto"`, the default, uses the tuned CPU kernels in eager mode and in `fit`,
            `evaluate` and `predict`. `"tuned"` also uses them in your own `tf.function`, which
            then cannot be exported. `"portable"` never uses them.

    Example:

    ```python
    with ko.use_path("tuned"):
        for x, y in dataset:
            my_train_step(x, y)
    ```
    """
    if path not in _PATHS:
        raise ValueError(f"Argument `path` must be one of {_PATHS}. Received: path={path!r}")
    previous, _requested[0] = _requested[0], path
    try:
        yield
    finally:
        _requested[0] = previous


def tuned_here() -> bool:
    """Whether the operation being built is sure to run on this process's CPU, outside XLA.

    A kernel in a graph exists only in this process. Any `tf.function` of the user's may be exported
    later from its cached trace, so only graphs known to stay in this process get one.
    """
    if _requested[0] == "portable" or keras.config.backend() != "tensorflow":
        return False
    import tensorflow as tf

    if any(device.device_type != "CPU" for device in tf.config.get_visible_devices()):
        return False
    in_process = (
        tf.distribute.MirroredStrategy,
        tf.distribute.MultiWorkerMirroredStrategy,
        tf.distribute.OneDeviceStrategy,
    )
    if tf.distribute.has_strategy() and not isinstance(tf.distribute.get_strategy(), in_process):
        return False
    if tf.executing_eagerly():
        return True
    # TensorFlow has no public way to ask this; tests/test_paths.py guards the call.
    if tf.__internal__.get_enclosing_xla_context() is not None:
        return False
    return _requested[0] == "tuned" or getattr(tf.compat.v1.get_default_graph(), "name", "") in _KERAS_STEPS
