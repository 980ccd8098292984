import gc
import os

# The tests compile thousands of small programs and run each a few times, so optimising their machine code does not pay.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1")

import keras
import numpy as np
import pytest
from hypothesis import settings

import keras_ocrnn as ko

ON_TENSORFLOW = keras.config.backend() == "tensorflow"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

if ON_TENSORFLOW:
    import tensorflow as tf

    # A second device for the tests of `tf.distribute`.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )


collect_ignore = [] if ON_TENSORFLOW else ["export", "applications", "test_distributed.py", "test_graphs.py"]


def pytest_collection_modifyitems(config, items):
    if not ON_TENSORFLOW:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("tensorflow")])
        items[:] = [item for item in items if not item.get_closest_marker("tensorflow")]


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


@pytest.fixture(params=["auto", "portable"])
def path(request):
    with ko.use_path(request.param):
        yield request.param
