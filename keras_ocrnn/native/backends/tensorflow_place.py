"""Where the TensorFlow operation that is being built will run."""

import traceback

import keras
import tensorflow as tf

from keras_ocrnn.native import choice

# Public methods of `keras.Model`.
_STEPS = {"train_step", "test_step", "predict_step"}
_LOOPS = {"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"}
_STRATEGIES_IN_PROCESS = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


def under_xla() -> bool:
    # TensorFlow has no public way to ask this; tests/test_on_tensorflow.py guards the call.
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def on_cpu() -> bool:
    """Whether no other device is visible."""
    return all(device.device_type == "CPU" for device in tf.config.get_visible_devices())


def xla_was_asked_for() -> bool:
    """Whether Keras is checking a value for `jit_compile`, and not choosing one."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(frame.f_code is keras.Model.jit_compile.fset.__code__ for frame in frames)


def _in_a_step() -> bool:
    """Whether this thread is inside a model's step, and no `tf.function` inside that step."""
    for frame, _ in traceback.walk_stack(None):
        owner = frame.f_locals.get("self")
        if isinstance(owner, tf.types.experimental.PolymorphicFunction):
            return False
        if isinstance(owner, keras.Model) and frame.f_code.co_name in _STEPS:
            return True
    return False


def _in_a_loop() -> bool:
    """Whether this thread is inside `fit` or its like."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name in _LOOPS)
    return any(isinstance(frame.f_locals.get("self"), keras.Model) for frame in frames)


def may_hold_kernels() -> bool:
    """A kernel exists only in this process, so only a graph that will stay here gets one.

    A user's `tf.function` may be exported later from its cached trace. The graphs of `fit` and its like cannot be.
    """
    eager = tf.executing_eagerly()
    in_step = not eager and _in_a_step()

    def decide(strategy: tf.distribute.Strategy | None = None) -> bool:
        path = choice.requested()
        return path == "tuned" or (path == "auto" and (eager or (in_step and _in_a_loop())))

    if not tf.distribute.has_strategy():
        return decide()
    if not isinstance(tf.distribute.get_strategy(), _STRATEGIES_IN_PROCESS):
        return False
    replica = tf.distribute.get_replica_context()
    if replica is None or choice.requested() != "auto":
        return decide()
    # Each replica has a thread of its own. The caller's thread has the `use_path` block and `fit` around it.
    try:
        return replica.merge_call(decide)
    except RuntimeError:  # Replicas cannot meet inside a branch, a loop or another function.
        return False
