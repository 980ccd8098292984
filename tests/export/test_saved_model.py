"""SavedModels, as TF Serving sees them."""

import json
import shutil
import socket
import subprocess
import time
import urllib.request

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_close, run_python
from keras import layers
from tensorflow_serving.apis import prediction_log_pb2
from zoo import WHOLE, by_name, floats, rnn, sequential

import keras_ocrnn as ko


def test_every_model_serves_in_a_process_without_this_package(tmp_path):
    expected = {}
    for name, (build, inputs) in WHOLE.items():
        model, x = build(), inputs(5, 17)
        report = ko.export.to_saved_model(model, tmp_path / name)
        assert not {"PyFunc", "SelfAdjointEigV2", "Qr", "ReadVariableOp", "AssignVariableOp"} & set(report.ops)
        np.savez(tmp_path / f"{name}.npz", **by_name(report, x))
        expected[name] = dict(zip(report.outputs, keras.tree.flatten(model(x)), strict=True))
    script = """
import json, sys
sys.modules["keras_ocrnn"] = None
import numpy, tensorflow as tf
results = {}
for name in sys.argv[1:]:
    loaded = tf.saved_model.load(f"{name}/1")
    outputs = loaded.signatures["serving_default"](**numpy.load(f"{name}.npz"))
    results[name] = {key: value.numpy().tolist() for key, value in outputs.items()}
print(json.dumps(results))
"""
    found = json.loads(run_python(script, *WHOLE, cwd=tmp_path))
    for name in WHOLE:
        assert_close({key: np.array(value) for key, value in found[name].items()}, expected[name], 1e-4)


def test_w_is_stored_once_and_nothing_of_training(tmp_path):
    model = sequential(rnn(units=300, memory="lossless"), layers.Dense(2))
    model.compile("adam", "mse")
    model.fit(floats(4, 5), np.zeros((4, 2)), verbose=0)
    assert 1 < ko.export.to_saved_model(model, tmp_path, streaming=True).size / (300 * 300 * 4) < 1.25


def test_versions_count_up_and_are_never_replaced(tmp_path):
    model = sequential(rnn())
    paths = [ko.export.to_saved_model(model, tmp_path, version=version).path.name for version in (None, 9, None)]
    assert paths == ["1", "9", "10"]
    for path, version in (tmp_path, 9), (tmp_path / "1", None):
        with pytest.raises(FileExistsError):
            ko.export.to_saved_model(model, path, version=version)
    assert {entry.name for entry in tmp_path.iterdir()} == set(paths)


def test_streaming_signature_and_warmup_requests(tmp_path):
    model, x = sequential(rnn(), layers.Dense(2)), floats(2, 40)
    path = ko.export.to_saved_model(model, tmp_path, streaming=True, representative_data=x).path
    loaded, outputs = tf.saved_model.load(path), {"next_state_0": tf.zeros((2, 6))}
    for t in range(40):
        outputs = loaded.signatures["streaming"](input=x[:, t], state_0=outputs["next_state_0"])
    assert_close(outputs["output"], model(x))

    records = tf.data.TFRecordDataset(str(path / "assets.extra" / "tf_serving_warmup_requests"))
    requests = [prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request for record in records]
    assert [request.model_spec.signature_name for request in requests] == ["serving_default", "streaming"]
    for request in requests:
        inputs = {name: tf.make_ndarray(tensor) for name, tensor in request.inputs.items()}
        assert not inputs["input"].any()
        assert loaded.signatures[request.model_spec.signature_name](**inputs)["output"].shape == (1, 2)


def test_a_text_model_keeps_its_vocabulary(tmp_path):
    words = layers.TextVectorization(vocabulary=["long", "memory"])
    model = sequential(words, layers.Embedding(4, 3, mask_zero=True), rnn(), shape=(), dtype="string")
    text = np.array(["long long memory", "memory lane"])
    loaded = tf.saved_model.load(ko.export.to_saved_model(model, tmp_path, representative_data=text).path)
    assert_close(loaded.signatures["serving_default"](input=tf.constant(text))["output"], model(tf.constant(text)))


@pytest.mark.skipif(not shutil.which("tensorflow_model_server"), reason="tensorflow_model_server is not on PATH.")
def test_the_real_server_answers_over_rest(tmp_path):
    model, x = sequential(rnn(), layers.Dense(2)), floats(2, 9)
    ko.export.to_saved_model(model, tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as rest, socket.create_server(("127.0.0.1", 0)) as grpc:
        port, other = rest.getsockname()[1], grpc.getsockname()[1]
    flags = f"--port={other}", f"--rest_api_port={port}", "--model_name=net", f"--model_base_path={tmp_path}"
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/models/net:predict", json.dumps({"instances": x.tolist()}).encode()
    )
    with subprocess.Popen(["tensorflow_model_server", *flags]) as server:
        try:
            for _ in range(60):
                try:
                    answer = json.load(urllib.request.urlopen(request, timeout=10))
                    break
                except OSError:
                    time.sleep(0.5)
            else:
                pytest.fail("The server did not answer within 30 seconds.")
        finally:
            server.kill()
    assert_close(np.array(answer["predictions"]), model(x), 1e-4)
