"""`OCRNNModel` on two devices, and on two workers over loopback."""

import json
import os
import socket
import subprocess
import sys

import distributed_worker
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close

pytestmark = pytest.mark.tensorflow


@pytest.fixture(scope="module")
def alone():
    return distributed_worker.train(tf.distribute.get_strategy())[0]


def run_two_workers(folder, *arguments):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{one.getsockname()[1]}" for one in (a, b)]}
    workers = []
    try:
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, distributed_worker.__file__, folder / str(index), *arguments]
            workers.append(subprocess.Popen(command, env=os.environ | {"TF_CONFIG": config}))
        return [worker.wait(180) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()


def test_two_devices_equal_one(alone, two_devices):
    assert_close(distributed_worker.train(two_devices)[0], alone, 1e-4)


def test_two_workers_that_are_killed_and_restarted_equal_one(alone, tmp_path):
    assert 0 not in run_two_workers(tmp_path, "2")
    assert all((tmp_path / worker / "backup" / "latest.weights.h5").exists() for worker in "01")
    assert run_two_workers(tmp_path) == [0, 0]
    for worker in "01":
        *results, epochs = np.load(tmp_path / worker / "results.npz").values()
        assert epochs.tolist() == [2, 3]
        assert_close(results, [np.array(value) for value in alone], 1e-4)
