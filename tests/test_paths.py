"""The tuned path on each backend: that it is taken, and that it equals the portable one."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from helpers import (
    KINDS,
    MEMORIES,
    array,
    assert_close,
    gradients,
    lively,
    make,
    on_both_paths,
    run_python,
    small_model,
    stirred,
)
from hypothesis import given, reject, settings
from hypothesis import strategies as st
from keras import ops

import keras_ocrnn as ko
from keras_ocrnn.native import seam

BACKEND = keras.config.backend()


@pytest.fixture
def x(rng):
    return rng.normal(size=(8, 12, 3)).astype("float32")


def check_paths_agree(shape, units, kind, activation, masking, options, seed, training=True):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    x, initial = rng.normal(size=shape).astype("float32"), rng.normal(size=(shape[0], units)).astype("float32")
    mask = rng.random(shape[:2]) < masking if masking else None
    layer = make("layer", units, kind, activation=activation, return_state=True, seed=seed, **options, **lively(units))
    layer.build(shape)

    def on_a_flat():
        layer.cell.seed_generator.state.assign([seed, 0])
        return np.isin(array(layer(x, initial_state=initial, mask=mask, training=training)[0]), (0, 6))

    # Rounding may put a unit on different sides of the activation's corner, where the slope jumps.
    layer.return_sequences = True
    same_side = np.array_equal(*on_both_paths(on_a_flat))
    layer.return_sequences = options["return_sequences"]
    if not same_side:
        reject()

    def outputs_and_gradients():
        def outputs(f, x, initial):
            return f(x, initial_state=initial, mask=mask, training=training)

        layer.cell.seed_generator.state.assign([seed, 0])
        found = gradients(layer, lambda *args: sum(ops.sum(ops.sin(y / 4)) for y in outputs(*args)), x, initial)
        layer.cell.seed_generator.state.assign([seed, 0])
        return found, outputs(layer, x, initial)

    assert_close(*on_both_paths(outputs_and_gradients), 1e-4)


@settings(max_examples=4 if BACKEND == "jax" else 40)
@given(
    st.tuples(st.integers(1, 30), st.integers(1, 20), st.integers(1, 40)),
    st.integers(1, 90),
    st.sampled_from(KINDS),
    st.sampled_from(["auto", "modrelu", "tanh", "relu", "linear", ko.fading_relu]),
    st.sampled_from([None, 0.3, 0.9]),
    st.fixed_dictionaries(
        dict.fromkeys(["return_sequences", "go_backwards", "zero_output_for_mask", "use_bias"], st.booleans())
        | {"recurrent_dropout": st.sampled_from([0, 0.1]), "memory": st.sampled_from([*MEMORIES, 5])}
    ),
    st.integers(0, 999),
    st.booleans(),
)
def test_tuned_equals_portable(shape, units, kind, activation, masking, options, seed, training):
    check_paths_agree(shape, units, kind, activation, masking, options, seed, training)


@pytest.mark.parametrize(("shape", "units"), [((101, 9, 5), 300), ((53, 30, 70), 130), ((3, 200, 1), 170)])
@pytest.mark.parametrize("masking", [None, 0.6])
@pytest.mark.parametrize("memory", MEMORIES)
@pytest.mark.skipif(BACKEND == "jax", reason="test_on_jax.py has this, under `jit`.")
def test_tuned_equals_portable_on_several_threads(shape, units, masking, memory, monkeypatch):
    monkeypatch.setattr(seam.backend(), "threads", lambda: 3)
    check_paths_agree(shape, units, "or", "tanh", masking, {"return_sequences": True, "memory": memory}, 0)


def test_tanh_is_accurate_to_float32():
    x = np.concatenate([np.linspace(-12, 12, 20001), [-1e30, -1e-20, 1e-6, 1e30]]).astype("float32")
    found = ko.OrRNN(1, activation="tanh", kernel_initializer="ones", memory="lossless")(x[:, None, None])
    np.testing.assert_allclose(array(found)[:, 0], np.tanh(x.astype("float64")), rtol=5e-7)


@pytest.mark.parametrize("activation", ["auto", "modrelu", "relu", "tanh"])
def test_nan_input_stays_in_its_row(activation, x):
    x[2, 3, 1] = np.nan
    assert np.isnan(array(ko.OrRNN(20, activation=activation)(x))).any(axis=1).tolist() == [i == 2 for i in range(8)]


@pytest.mark.parametrize("layer", [ko.RotationRNN, ko.RotationStack])
def test_rotations_equal_their_portable_path(layer, x, rng):
    layer, mask = layer(6, return_sequences=True), rng.random(x.shape[:2]) < 0.7
    layer.build(x.shape)
    stirred(layer)
    assert_close(*on_both_paths(lambda: gradients(layer, lambda f, x: ops.sum(ops.sin(f(x, mask=mask))), x)), 1e-4)


@pytest.mark.parametrize(
    ("spelling", "options"),
    [("layer", {}), ("bare", {"run_eagerly": True}), ("bare", {"steps_per_execution": 2})]
    + [("layer", {"jit_compile": True})] * (BACKEND == "tensorflow"),
    ids=str,
)
def test_fit_evaluate_and_predict_take_the_tuned_path(spelling, options, x, kernels_used):
    model, forward = small_model(spelling, **options), {"RetractionForward", "ForgettingForward", "RecurrenceForward"}
    model.fit(x, np.zeros((8, 6)), batch_size=4, verbose=0)
    assert set(kernels_used) == forward | {name.replace("Forward", "Backward") for name in forward}
    for run in lambda: model.evaluate(x, np.zeros((8, 6)), verbose=0), lambda: model.predict(x, verbose=0):
        kernels_used.clear()
        run()
        assert set(kernels_used) == forward


def test_settings_may_be_numpy_numbers_or_none(rng):
    front = ko.MFCC(8000, 4, 16, 8, preemphasis=None, normalize=np.True_)
    model = keras.Sequential([keras.Input((None,)), front, ko.OrRNN(4, memory=np.float64(50), go_backwards=None)])
    x = rng.normal(size=(2, 50)).astype("float32")
    found = model.predict_on_batch(x)
    assert_close([found, found], on_both_paths(lambda: model(x)), 1e-4)


def test_use_path_holds_for_one_thread(x, kernels_used):
    layer = ko.OrRNN(6)
    with ko.use_path("portable"), ThreadPoolExecutor(1) as other_thread:
        expected = layer(x)
        assert not kernels_used
        assert_close(other_thread.submit(layer, x).result(), expected)
    assert "RecurrenceForward" in kernels_used


@pytest.mark.parametrize("kind", [ko.OrRNN, ko.RotationStack])
def test_a_deleted_model_is_freed(kind, path, x):
    def trained():
        model = keras.Sequential([keras.Input((None, 3)), kind(6)])
        model.compile("adam", "mse")
        model.train_on_batch(x, np.zeros((8, 6)))
        return weakref.ref(model.weights[0])

    weights = [trained() for _ in range(2)]
    keras.utils.clear_session()
    gc.collect()
    assert weights[0]() is None


@pytest.mark.skipif(BACKEND == "tensorflow", reason="Keras itself needs it there.")
def test_the_layers_train_without_the_other_frameworks():
    script = """
import importlib.machinery, sys
finder, find = importlib.machinery.PathFinder, importlib.machinery.PathFinder.find_spec
finder.find_spec = lambda name, *args: None if name in sys.argv[1:] else find(name, *args)
import keras, keras_ocrnn as ko, numpy as np
layers = [ko.MFCC(8000, 4, 16, 8), ko.RotationStack(4, return_sequences=True), ko.OrRNN(4), ko.HOPEDense(2, 2)]
model = keras.Sequential([keras.Input((None,)), *layers])
model.compile("adam", "mse")
losses = model.fit(np.sin(np.arange(400.0)).reshape(4, 100), np.ones((4, 2)), epochs=30, verbose=0).history["loss"]
print(losses[-1] < losses[0], *set(sys.argv[1:]) & set(sys.modules))
"""
    assert run_python(script, *{"tensorflow", "jax", "torch"} - {BACKEND}) == "True\n"


@pytest.mark.once
@pytest.mark.parametrize(("features", "lanes"), [("+avx,+avx2,+fma", 8), ("", 4)])
def test_kernels_for_narrower_registers(features, lanes, tmp_path, monkeypatch):
    from keras_ocrnn.native.simd import LANES

    if lanes >= LANES:
        pytest.skip("The other tests cover this processor's width, and it cannot run a wider one.")
    for name, value in {"CPU_NAME": "generic", "CPU_FEATURES": features, "CACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(f"NUMBA_{name}", str(value))
    script = """
from keras_ocrnn.native.simd import LANES
from test_paths import check_paths_agree
for units, activation, memory in (37, "modrelu", "lossless"), (16, "tanh", 9), (27, "auto", None):
    check_paths_agree((15, 9, 11), units, "or", activation, 0.7, {"return_sequences": True, "memory": memory}, 0)
print(LANES)
"""
    assert int(run_python(script, cwd=__file__.rpartition("/")[0])) == lanes
