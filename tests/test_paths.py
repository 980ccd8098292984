"""The tuned path: that it is taken, that it equals the portable one, and that it never leaks."""

import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import KINDS, MEMORIES, SPELLINGS, assert_close, cell_of, gradients, lively, make, reference, run_python
from hypothesis import given, reject
from hypothesis import strategies as st

import keras_ocrnn as ko

pytestmark = pytest.mark.tensorflow
every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)


@pytest.fixture
def x(rng):
    return rng.normal(size=(8, 12, 3)).astype("float32")


@pytest.fixture
def calls(monkeypatch):
    """The names of the tuned kernels, each time one runs."""
    from keras_ocrnn.orthogonal import schur
    from keras_ocrnn.rnn import kernels

    log = []
    for module, name in (kernels, "forward"), (kernels, "backward"), (schur, "factorize"), (schur, "gradient"):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, real=real, name=name: log.append(name) or real(*args))
    return log


def small_model(spelling, **compile_options):
    model = keras.Sequential([keras.Input((None, 3)), make(spelling, 6, **lively(6))])
    model.compile("sgd", "mse", **compile_options)
    return model


def on_both_paths(function):
    results = []
    for path in "auto", "portable":
        with ko.use_path(path):
            results.append(function())
    return results


def check_paths_agree(shape, units, kind, activation, masking, options, seed, training=True):
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    x, initial = rng.normal(size=shape).astype("float32"), rng.normal(size=(shape[0], units)).astype("float32")
    mask = rng.random(shape[:2]) < masking if masking else None
    layer = make("layer", units, kind, activation=activation, return_state=True, **options, **lively(units))
    layer.build(shape)

    def on_a_flat():
        layer.cell.seed_generator.state.assign([seed, 0])
        return np.isin(layer(x, initial_state=initial, mask=mask, training=training)[0], (0, 6))

    # Rounding may put a unit on different sides of the activation's corner, where the slope jumps.
    layer.return_sequences = True
    same_side = np.array_equal(*on_both_paths(on_a_flat))
    layer.return_sequences = options["return_sequences"]
    if not same_side:
        reject()

    def outputs_and_gradients():
        layer.cell.seed_generator.state.assign([seed, 0])
        outputs = []

        def loss(f, x, initial):
            outputs.extend(f(x, initial_state=initial, mask=mask, training=training))
            return sum(tf.reduce_sum(tf.sin(output / 4)) for output in outputs)

        return gradients(layer, loss, x, initial), outputs

    assert_close(*on_both_paths(outputs_and_gradients), 1e-4)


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
def test_tuned_equals_portable_on_several_threads(shape, units, masking, memory):
    check_paths_agree(shape, units, "or", "tanh", masking, {"return_sequences": True, "memory": memory}, 0)


def test_tanh_is_accurate_to_float32():
    x = np.concatenate([np.linspace(-12, 12, 20001), [-1e30, -1e-20, 1e-6, 1e30]]).astype("float32")
    found = ko.OrRNN(1, activation="tanh", kernel_initializer="ones", memory="lossless")(x[:, None, None])
    np.testing.assert_allclose(found[:, 0], np.tanh(x.astype("float64")), rtol=5e-7)


@pytest.mark.parametrize("activation", ["auto", "modrelu", "relu", "tanh"])
def test_nan_input_stays_in_its_row(activation, x):
    x[2, 3, 1] = np.nan
    assert np.isnan(ko.OrRNN(20, activation=activation)(x)).any(axis=1).tolist() == [i == 2 for i in range(8)]


@pytest.mark.parametrize("spelling", ["layer", "bare"])
@pytest.mark.parametrize("options", [{}, {"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
def test_fit_evaluate_and_predict_take_the_tuned_path(spelling, options, x, calls):
    model = small_model(spelling, **options)
    model.fit(x, np.zeros((8, 6)), batch_size=4, verbose=0)
    assert calls == ["factorize", "forward", "backward", "gradient"] * 2
    calls.clear()
    model.evaluate(x, np.zeros((8, 6)), batch_size=4, verbose=0)
    model.predict(x, batch_size=4, verbose=0)
    assert calls == ["factorize"] + ["forward"] * 4


@every_spelling
def test_your_own_function_is_portable_unless_you_ask(spelling, x, calls):
    model = small_model(spelling)
    expected = reference(cell_of(model.layers[0]), x)[1]
    cell_of(model.layers[0]).parametrization._tuned = None
    calls.clear()
    assert_close(tf.function(model)(x), expected)
    with ko.use_path("tuned"):
        assert_close(tf.function(model, jit_compile=True)(x), expected)
        assert not calls
        assert_close(tf.function(model)(x), expected)
    assert "factorize" in calls


def test_a_gpu_gets_the_portable_path(x, calls, monkeypatch):
    model = small_model("layer")
    monkeypatch.setattr(
        tf.config, "get_visible_devices", lambda: [tf.config.PhysicalDevice("/physical_device:GPU:0", "GPU")]
    )
    assert np.isfinite(model.train_on_batch(x, np.zeros((8, 6))))
    assert not calls


def test_a_shape_unknown_when_traced_is_still_checked(x):
    layer = make("layer", 6)
    layer.build(x.shape)
    with ko.use_path("tuned"):
        specs = [tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, 6))]
        function = tf.function(lambda x, h: layer(x, initial_state=h)).get_concrete_function(*specs)
    with pytest.raises(tf.errors.InvalidArgumentError, match="`initial_state` to have shape"):
        function(tf.constant(x), tf.zeros((2, 6)))


def test_stock_export_after_training_runs_without_this_package(x, tmp_path):
    layers = [
        make(spelling, 6, kind, return_sequences=True, **lively(6))
        for spelling, kind in zip(SPELLINGS, KINDS, strict=True)
    ]
    model = keras.Sequential([keras.Input((None, 3)), *layers])
    model.compile("adam", "mse")
    model.fit(x, np.zeros((8, 12, 6)), verbose=0)
    expected = model.predict(x, verbose=0)
    model.export(tmp_path / "model", verbose=False)
    np.save(tmp_path / "x.npy", x)
    script = """
import sys
sys.modules["keras_ocrnn"] = None
import numpy, tensorflow as tf
loaded = tf.saved_model.load("model")
print(loaded.serve(numpy.load("x.npy")).numpy().tolist())
"""
    assert_close(np.array(json.loads(run_python(script, cwd=tmp_path))), expected)
    assert b"PyFunc" not in (tmp_path / "model" / "saved_model.pb").read_bytes()


@every_spelling
def test_mirrored_strategy_trains_to_the_same_weights(spelling, x, calls, two_devices):
    single = small_model(spelling)
    with two_devices.scope():
        mirrored = small_model(spelling)
    mirrored.set_weights(single.get_weights())
    for model in single, mirrored:
        calls.clear()
        model.fit(x, np.zeros((8, 6)), batch_size=4, shuffle=False, verbose=0)
    assert "gradient" in calls
    assert_close(mirrored.get_weights(), single.get_weights())


@every_spelling
def test_second_derivatives_match_finite_differences(spelling, path, x, rng):
    layer = make(spelling, 4, activation="tanh", **lively(4))
    exact = make(spelling, 4, activation="tanh", dtype="float64")
    layer.build(x.shape), exact.build(x.shape)
    inputs = tf.constant(x[:, :4])

    def penalty(layer, inputs):
        first = gradients(layer, lambda f, x: tf.reduce_sum(f(x) ** 2), inputs)
        return sum(tf.reduce_sum(g**2) for g in first)

    with tf.GradientTape() as tape:
        value = penalty(layer, inputs)
    for i, found in enumerate(tape.gradient(value, layer.trainable_weights)):
        direction, values = rng.normal(size=found.shape), []
        for step in 1e-5, -1e-5:
            exact.set_weights([w + step * direction if k == i else w for k, w in enumerate(layer.get_weights())])
            values.append(float(penalty(exact, tf.cast(inputs, "float64"))))
        assert np.sum(tf.convert_to_tensor(found) * direction) == pytest.approx((values[0] - values[1]) / 2e-5, 2e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="Reads /proc.")
def test_training_stores_the_states_once():
    script = """
import re, keras, numpy as np, keras_ocrnn as ko
model = keras.Sequential([keras.Input((None, 1)), ko.OrRNN(64)])
model.compile("adam", "mse")
def peak(length):
    model.fit(np.zeros((128, length, 1), "float32"), np.zeros((128, 64)), batch_size=64, verbose=0)
    return int(re.search("VmHWM:(.*)kB", open("/proc/self/status").read())[1]) * 1024
peak(5), peak(6)
before = peak(7)
print((peak(20000) - before) / (64 * 20000 * 64 * 4))
"""
    assert 0.8 < float(run_python(script)) < 1.5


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


def test_a_second_process_loads_the_kernels_from_the_cache(x):
    make("layer", 6)(x)
    script = """
from keras_ocrnn.orthogonal import schur
from keras_ocrnn.rnn import kernels
everything = {**vars(schur), **vars(kernels)}.values()
stats = [f.stats for f in everything if hasattr(f, "stats")]
print(sum(len(s.cache_hits) for s in stats), sum(len(s.cache_misses) for s in stats))
"""
    assert run_python(script).split() == ["7", "0"]
