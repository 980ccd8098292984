"""Files that earlier releases wrote, in `stored/`. They and their recorded outputs are never made again."""

import functools
from pathlib import Path

import keras
import numpy as np
import pytest
import stored_models
from helpers import SPELLINGS, assert_close, cell_of, make

import keras_ocrnn as ko

FORMAT_1 = Path(__file__).parent / "stored" / "format_1"
FORMAT_2 = FORMAT_1.with_name("format_2")
X, Y = stored_models.data()
NAMES = [
    pytest.param(name, marks=[pytest.mark.tensorflow] * (name == "two_optimizers")) for name in stored_models.BUILDERS
]


def recorded(name, folder=FORMAT_1):
    with np.load(folder / "expected.npz") as outputs:
        return outputs[name]


def assert_lossless(model):
    assert {cell.memory for cell in ko.find_cells(model)} == {"lossless"}


@pytest.mark.filterwarnings("ignore:.*(is now lossless|Skipping variable loading)")
@pytest.mark.parametrize("name", NAMES)
def test_a_keras_file_opens_as_lossless_and_saves_again(name, path, tmp_path):
    model = keras.saving.load_model(FORMAT_1 / f"{name}.keras")
    assert_lossless(model)
    assert_close(model(X), recorded(name))
    model.save(tmp_path / "again.keras")
    assert_close(keras.saving.load_model(tmp_path / "again.keras")(X), recorded(name))


@pytest.mark.tensorflow
@pytest.mark.parametrize("name", ["spellings", "two_optimizers"])
def test_training_resumes_from_a_keras_file(name, tmp_path):
    keras.saving.load_model(FORMAT_1 / f"{name}.keras").save(tmp_path / "again.keras")
    model = keras.saving.load_model(tmp_path / "again.keras")
    model.fit(X, Y, shuffle=False, verbose=0)
    assert_close(model(X), recorded(f"{name}_trained"), 1e-4)


@pytest.mark.tensorflow
def test_a_subclassed_model_resumes_whole_once_its_code_says_lossless(monkeypatch):
    monkeypatch.setattr(ko, "OrRNN", functools.partial(ko.OrRNN, memory="lossless"))
    model = keras.saving.load_model(FORMAT_1 / "subclassed.keras")
    model.fit(X, Y, shuffle=False, verbose=0)
    assert_close(model(X), recorded("subclassed_trained"), 1e-4)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
@pytest.mark.parametrize("name", NAMES)
def test_a_weights_file_loads_into_lossless_layers(name):
    model = stored_models.BUILDERS[name](memory="lossless")
    model.load_weights(FORMAT_1 / f"{name}.weights.h5")
    assert_close(model(X), recorded(name))


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_weights_file_makes_unused_default_layers_lossless():
    model = stored_models.spellings()
    with pytest.warns(UserWarning, match='is now lossless.*memory="lossless"'):
        model.load_weights(FORMAT_1 / "spellings.weights.h5")
    assert_close(model(X), recorded("spellings"))
    assert model.count_params() == stored_models.spellings(memory="lossless").count_params()
    assert isinstance(model.layers[0].bias.constraint, ko.NonPositive)


@pytest.mark.filterwarnings("ignore:Skipping variable loading")
def test_a_layer_that_has_run_refuses_a_weights_file_of_format_1():
    model = stored_models.spellings()
    model.predict(X, verbose=0)
    with pytest.raises(ValueError, match="Pass `memory='lossless'`"):
        model.load_weights(FORMAT_1 / "spellings.weights.h5")


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("saved", "given"), [(None, "lossless"), ("lossless", 500), (30.5, None), (30.5, 30.5)])
def test_weights_load_only_under_the_memory_that_saved_them(spelling, saved, given, tmp_path):
    model, other = (keras.Sequential([keras.Input((None, 2)), make(spelling, 8, memory=m)]) for m in (saved, given))
    model.save_weights(tmp_path / "model.weights.h5")
    if saved == given:
        other.load_weights(tmp_path / "model.weights.h5")
        assert_close(other(X), model(X), 0)
    else:
        with pytest.raises(ValueError, match=f"Pass `memory={cell_of(model.layers[0]).memory!r}`"):
            other.load_weights(tmp_path / "model.weights.h5")


def test_cells_with_a_finite_memory_give_the_outputs_they_gave_and_resume(path):
    model = keras.saving.load_model(FORMAT_2 / "forgetting.keras")
    assert [cell.memory for cell in ko.find_cells(model)] == [2000, 30, 2000]
    assert_close(model(X), recorded("forgetting", FORMAT_2), 1e-4)
    model.fit(X, Y, shuffle=False, verbose=0)
    assert_close(model(X), recorded("forgetting_trained", FORMAT_2), 1e-2)


@pytest.mark.tensorflow
def test_rotations_give_the_outputs_they_gave_and_resume(path):
    model = keras.saving.load_model(FORMAT_2 / "rotations.keras")
    with np.load(FORMAT_2 / "rotations.npz") as outputs:
        assert_close(model(X), outputs["saved"], 1e-4)
        model.fit(X, Y, shuffle=False, verbose=0)
        assert_close(model(X), outputs["trained"], 1e-2)


def test_mfcc_layers_give_the_frames_they_gave(path):
    with np.load(FORMAT_1 / "mfcc.npz") as arrays:
        found = keras.saving.load_model(FORMAT_1 / "mfcc.keras")(arrays["input"])
        assert_close(found, [arrays["normalized"], arrays["raw"]], 1e-4)


@pytest.mark.tensorflow
def test_a_sleep_folder_gives_the_stages_it_gave():
    stager = ko.applications.sleep.Stager.load(FORMAT_1 / "sleep")
    assert_lossless(stager.model)
    assert_close(stager.score(stored_models.night()).probabilities, recorded("probabilities", FORMAT_1 / "sleep"))
