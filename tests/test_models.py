"""The layers inside models: `fit`, XLA, cloning, freezing and saving."""

import json
import pickle

import joblib
import keras
import numpy as np
import pytest
from helpers import KINDS, SPELLINGS, assert_close, base_of, cell_of, lively, make, reference, run_python

import keras_ocrnn as ko

every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)


class Subclassed(keras.Model):
    def __init__(self, layer):
        super().__init__()
        self.layer, self.head = layer, keras.layers.Dense(1)

    def call(self, x):
        return self.head(self.layer(x))


def functional(layer):
    inputs = keras.Input((None, 2))
    return keras.Model(inputs, keras.layers.Dense(1)(layer(inputs)))


def sequential(layer):
    return keras.Sequential([layer, keras.layers.Dense(1)])


@pytest.fixture
def data(rng):
    x = rng.normal(size=(50, 9, 2)).astype("float32")
    return x, x[:, 0, :1]


@every_spelling
@pytest.mark.parametrize(
    ("kind", "build", "optimizer"),
    list(zip(KINDS, [sequential, functional, Subclassed], ["Adam", "RMSprop", "Lion"], strict=True)),
)
def test_fit_learns_to_recall_the_first_input(spelling, kind, build, optimizer, rng):
    if keras.config.backend() != "tensorflow" and SPELLINGS.index(spelling) != KINDS.index(kind):
        pytest.skip("Elsewhere each kind takes one spelling.")
    x = rng.normal(size=(1500, 6, 2)).astype("float32")
    model = build(make(spelling, 24, kind))
    model.compile(getattr(keras.optimizers, optimizer)(0.005), "mse")
    model.fit(x[:1200], x[:1200, 0, :1], epochs=8, verbose=0)
    assert model.evaluate(x[1200:], x[1200:, 0, :1], verbose=0) < 0.1  # Predicting zero gives 1.


@pytest.mark.parametrize(("kind", "spelling"), list(zip(KINDS, SPELLINGS, strict=True)))
def test_every_spelling_and_mode_trains_to_the_same_weights(kind, spelling, data):
    """Each kind takes every spelling, and every mode with one of them."""
    start, results = functional(make("layer", 7, kind, **lively(7))).get_weights(), []
    modes = [{"jit_compile": False}, {"jit_compile": True}, {"run_eagerly": True}, {"steps_per_execution": 3}]
    if keras.config.backend() == "torch":  # Its compiler is slow, and has one test in test_on_torch.py.
        del modes[1]
    for spelt, mode in [*((other, modes[0]) for other in SPELLINGS), *((spelling, mode) for mode in modes[1:])]:
        model = functional(make(spelt, 7, kind))
        model.set_weights(start)
        model.compile(keras.optimizers.SGD(0.02), "mse", **mode)
        model.fit(*data, batch_size=16, shuffle=False, verbose=0)
        results.append([*model.get_weights(), model.predict(data[0], verbose=0)])
    assert np.abs(results[0][1] - start[1]).max() > 1e-3
    for result in results[1:]:
        assert_close(result, results[0])


@every_spelling
@pytest.mark.parametrize("jit", {"tensorflow": [False, True], "jax": [True], "torch": [False]}[keras.config.backend()])
def test_lengths_and_batch_sizes_may_vary(spelling, jit, rng):
    layer = make(spelling, 5, return_sequences=True, **lively(5))
    model = keras.Sequential([keras.Input((None, 2)), layer])
    model.compile("sgd", "mse", jit_compile=jit)
    for batch, length in (3, 4), (1, 1), (5, 11):
        x = rng.normal(size=(batch, length, 2)).astype("float32")
        expected = reference(cell_of(layer), x)[0]
        assert_close(model.predict_on_batch(x), expected)
        model.reset_metrics()
        assert model.train_on_batch(x, 0 * expected) == pytest.approx(np.mean(expected**2), 1e-4)


@every_spelling
def test_a_frozen_layer_stays_put_and_passes_gradients_on(spelling, data):
    layer = make(spelling, 5, **lively(5))
    model = keras.Sequential([keras.Input((9, 2)), keras.layers.Dense(3), layer, keras.layers.Dense(1)])
    layer.trainable = False
    before = model.get_weights()
    model.compile("adamw", "mse")
    model.fit(*data, verbose=0)
    moved = [not np.array_equal(a, b) for a, b in zip(before, model.get_weights(), strict=True)]
    assert moved == [True] * 2 + [False] * 5 + [True] * 2


@every_spelling
def test_clone_model_keeps_every_setting(spelling, data):
    settings = {
        "negative_ones": 1,
        "dropout": 0.2,
        "go_backwards": True,
        "bias_constraint": None,
        "kernel_regularizer": "l1",
    }
    model = functional(make(spelling, 5, "pd", **settings, **lively(5)))
    clone = keras.models.clone_model(model)
    assert clone.layers[1].get_config() == model.layers[1].get_config()
    assert cell_of(clone.layers[1]).bias.constraint is None
    assert not np.allclose(clone.get_weights()[0], model.get_weights()[0])
    clone.set_weights(model.get_weights())
    assert_close(clone(data[0]), model(data[0]), 0)


@every_spelling
def test_a_weights_file_carries_d(spelling, data, tmp_path):
    model, other = functional(make(spelling, 5, negative_ones=3)), functional(make(spelling, 5, negative_ones=0))
    model.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    assert base_of(cell_of(other.layers[1])).diagonal().tolist() == [-1, -1, -1, 1, 1]
    assert_close(other(data[0]), model(data[0]), 0)


def test_a_fresh_process_resumes_as_if_never_stopped(data, tmp_path):
    options = {"return_sequences": True, "dropout": 0.2, "recurrent_dropout": 0.1, "negative_ones": 1}
    # Without a seed, Keras leaves dropout on torch to a generator that no file holds.
    seed = 1 if keras.config.backend() == "torch" else None
    layers = [make(spelling, 5, kind, seed=seed, **options) for spelling, kind in zip(SPELLINGS, KINDS, strict=True)]
    layers += [
        keras.layers.Bidirectional(ko.OrRNN(1, activation="tanh", dropout=0.1, seed=seed)),
        keras.layers.Dense(1),
    ]
    model = keras.Sequential([keras.Input((None, 2)), *layers])
    model.compile("adam", "mse")
    model.fit(*data, shuffle=False, verbose=0)
    model.save(tmp_path / "model.keras")
    np.savez(tmp_path / "data.npz", *data)
    model.fit(*data, shuffle=False, verbose=0)
    script = """
import json, keras, keras_ocrnn, numpy
model = keras.saving.load_model("model.keras")
model.fit(*numpy.load("data.npz").values(), shuffle=False, verbose=0)
print(json.dumps([w.tolist() for w in model.get_weights()]))
"""
    assert_close([np.array(w) for w in json.loads(run_python(script, cwd=tmp_path))], model.get_weights(), 1e-6)


@pytest.mark.once
def test_the_core_import_is_light():
    # Keras itself loads Matplotlib where it is installed, so the test is that we do without them.
    heavy = ["librosa", "spektral", "skimage", "matplotlib", "numba", "ai_edge_litert"]
    script = """
import sys
sys.modules.update(dict.fromkeys(sys.argv[1:]))
import keras_ocrnn as ko
print(ko.OrRNN(3).units)
"""
    assert run_python(script, *heavy) == "3\n"


@pytest.mark.once
def test_pickled_models_load_in_workers_that_have_not_imported_the_package(data):
    only_a_function = sequential(keras.layers.Dense(2, ko.fading_relu))
    models = [sequential(ko.OrRNNCell(4)), functional(ko.PdRNN(4)), keras.layers.Bidirectional(ko.ScoRNN(4))]
    models += [make("wrapped", 4), only_a_function]
    expected = [model(data[0]) for model in models]
    for model in models:
        assert b"keras_ocrnn.pickling" in pickle.dumps(model)
    found = joblib.Parallel(2)([joblib.delayed(lambda models, x: [np.array(m(x)) for m in models])(models, data[0])])
    assert_close(found[0], expected)


def test_a_pickle_of_a_model_with_nothing_of_ours_does_not_need_the_package():
    assert b"keras_ocrnn" not in pickle.dumps(functional(keras.layers.GRU(2)))
