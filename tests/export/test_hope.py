"""HOPE's parts in the exports."""

import keras
import numpy as np
import pytest
from helpers import assert_close
from zoo import floats, rnn, run_tflite, sequential

import keras_ocrnn as ko


@pytest.mark.parametrize(("rank", "numbers"), [(10, 10 * 200), (90, 100 * 100)])
@pytest.mark.parametrize("shape", [(100,), (6, 6, 4)])
def test_the_cheaper_form_is_stored(rank, numbers, shape, tmp_path, rng):
    model = sequential(ko.HOPEDense(100, rank) if len(shape) == 1 else ko.HOPEConv2D(100, 5, rank), shape=shape)
    report, x = ko.export.to_tflite(model, tmp_path / "m.tflite"), rng.normal(size=(3, *shape)).astype("float32")
    assert 0 < report.size - 4 * numbers < 3000
    assert_close(run_tflite(report, x), model(x))


def test_streaming_in_integers_and_serving(tmp_path):
    model = sequential(ko.HOPEDense(4, 3), rnn(return_sequences=True), ko.HOPEDense(20, 2, None))
    x = floats(8, 9)
    report = ko.export.to_tflite(model, tmp_path / "m.tflite", True, "int8", x)
    assert_close(ko.export.StreamingRunner(report.path).run(x), model(x), 0.05)
    assert ko.export.to_saved_model(model, tmp_path / "serving").error < 1e-5


@pytest.mark.parametrize("mixture", ["vmf", "gaussian"])
def test_patch_features_reload_and_export(mixture, tmp_path, rng):
    images, hope = rng.random((8, 9, 9)).astype("float32"), ko.HOPE(6, 4, mixture)
    hope.fit(ko.hope.sample_patches(images, 200, seed=0), verbose=0)
    model = sequential(ko.PatchFeatures(hope), shape=(9, 9))
    model.save(tmp_path / "m.keras")
    report = ko.export.to_tflite(keras.saving.load_model(tmp_path / "m.keras"), tmp_path / "m.tflite")
    assert np.any(model(images))
    assert_close(run_tflite(report, images), model(images), 1e-4)
