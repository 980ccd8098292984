import gc
import os

# The tests compile thousands of small programs and run each a few times, so optimising their machine code does not pay.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1")
# Two test processes share two cores, on which torch's idle threads would spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import keras
import numpy as np
import pytest
from hypothesis import settings

import keras_ocrnn as ko
from keras_ocrnn.native import seam

BACKEND = keras.config.backend()
ON_TENSORFLOW = BACKEND == "tensorflow"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if ON_TENSORFLOW:
    import tensorflow as tf

    # A second device for the tests of `tf.distribute`.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


_ONLY_ON = {
    "tensorflow": ["export", "applications", "test_distributed.py", "test_graphs.py", "test_on_tensorflow.py"],
    "jax": ["test_on_jax.py"],
    "torch": ["test_on_torch.py"],
}
collect_ignore = [name for backend, names in _ONLY_ON.items() if backend != BACKEND for name in names]


def pytest_collection_modifyitems(config, items):
    def is_for_tensorflow(item):
        return item.get_closest_marker("tensorflow") or item.get_closest_marker("once")

    if not ON_TENSORFLOW:
        config.hook.pytest_deselected(items=[item for item in items if is_for_tensorflow(item)])
        items[:] = [item for item in items if not is_for_tensorflow(item)]


def pytest_collection_finish():
    """Tracing makes so many objects that the collector would keep walking through all of TensorFlow's."""
    gc.freeze()
    gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _seed():
    keras.utils.set_random_seed(0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def two_devices():
    """One for all tests: each new strategy numbers its collective operations from the start, and they collide."""
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])


@pytest.fixture
def kernels_used(monkeypatch):
    """The name of each CPU kernel, whenever it is run or put into a graph."""
    backend, names = seam.backend(), []
    run = backend.run
    monkeypatch.setattr(
        backend, "run", lambda operation, *given: names.append(operation.name) or run(operation, *given)
    )
    return names


@pytest.fixture(params=["auto"] if BACKEND == "jax" else ["auto", "portable"])
def path(request):
    """JAX compiles each of the portable path's operations, so there test_paths.py alone holds the two equal."""
    with ko.use_path(request.param):
        yield request.param
