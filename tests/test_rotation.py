"""`RotationRNN` and its cell, against complex arithmetic in NumPy and SciPy."""

import itertools

import keras
import numpy as np
import pytest
import scipy.signal
from helpers import (
    SPELLINGS,
    array,
    assert_close,
    cell_of,
    finite_differences,
    gradients,
    make,
    reference,
    rotation_step,
    stirred,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import keras_ocrnn as ko

every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)


@pytest.fixture
def x(rng):
    return rng.normal(size=(4, 19, 3)).astype("float32")


@pytest.fixture
def mask(rng):
    mask = rng.random((4, 19)) < 0.6
    mask[0, 11:], mask[1, :3], mask[2], mask[3] = False, False, True, False
    return mask


def built(spelling, units, shape=(4, None, 3), **options):
    layer = make(spelling, units, "rotation", **options)
    layer.build(shape)
    return stirred(layer)


@every_spelling
@pytest.mark.parametrize(("sequences", "backwards", "zero"), list(itertools.product([False, True], repeat=3)))
def test_options_in_combination_match_numpy(spelling, sequences, backwards, zero, path, x, mask, rng):
    options = {"go_backwards": backwards, "zero_output_for_mask": zero}
    layer = built(spelling, 6, return_sequences=sequences, return_state=True, **options)
    for initial, live in itertools.product([None, rng.normal(size=(4, 6)).astype("float32")], [None, mask]):
        outputs, state = reference(cell_of(layer), x, initial, live, **options)
        assert_close(layer(x, initial_state=initial, mask=live), (outputs if sequences else outputs[:, -1], state))


@pytest.mark.parametrize("sequences", [False, True])
def test_gradients_match_finite_differences(sequences, path, x, mask, rng):
    layer = built("layer", 4, return_sequences=sequences, return_state=True, memory=50)
    weights, initial = rng.normal(size=(4, 19, 4)).astype("float32"), rng.normal(size=(4, 4)).astype("float32")
    first_logits, first_angles = array(layer.cell.origin)
    mask[:, 0] = True

    def loss(x, h, kernel, bias, shifts):
        time_constants = 1 / (np.logaddexp(0, -first_logits - 5 * shifts[0]) + 1 / 50)
        step = rotation_step(kernel, bias, time_constants.repeat(2), first_angles + 3 * shifts[1])
        outputs, state = reference(layer.cell, x, h, mask, step=step)
        return np.sum(outputs * weights) * sequences + np.sum(state**2)

    def keras_loss(f, x, h):
        outputs, state = f(x, initial_state=h, mask=mask)
        return (ops.sum(ops.multiply(outputs, weights)) if sequences else 0) + ops.sum(state**2)

    point = [np.asarray(array(value)) for value in (x, initial, *layer.trainable_weights)]
    for i, found in enumerate(gradients(layer, keras_loss, x, initial)):
        assert_close(found, finite_differences(lambda v, i=i: loss(*point[:i], v, *point[i + 1 :]), point[i]), 1e-4)


@pytest.mark.tensorflow
@settings(max_examples=25)
@given(
    st.tuples(st.integers(1, 5), st.integers(1, 300), st.integers(1, 20), st.integers(1, 20)),
    st.fixed_dictionaries(dict.fromkeys(["return_sequences", "go_backwards", "use_bias"], st.booleans())),
    st.booleans(),
    st.booleans(),
)
def test_the_two_paths_agree_with_dropout(sizes, options, masked, training):
    rng, (rows, length, features, planes) = np.random.default_rng(0), sizes
    x, initial = (rng.normal(size=s).astype("float32") for s in [(rows, length, features), (rows, 2 * planes)])
    mask = rng.random((rows, length)) < np.linspace(1.2, -0.5, length) if masked else None

    def results(path):
        keras.utils.set_random_seed(0)
        layer = built("layer", 2 * planes, x.shape, dropout=0.2, recurrent_dropout=0.3, **options)
        with ko.use_path(path):
            call = {"mask": mask, "training": training}
            return [
                layer(x, initial_state=initial, **call),
                *gradients(layer, lambda f, x, h: ops.sum(ops.sin(f(x, initial_state=h, **call))), x, initial),
            ]

    assert_close(results("auto"), results("portable"), 2e-4)


def test_dropout_is_the_same_in_keras_s_loop(path, x, mask):
    options = {"return_sequences": True, "dropout": 0.3, "recurrent_dropout": 0.4, "seed": 5}
    layer, wrapped = built("layer", 8, **options), built("wrapped", 8, **options)
    wrapped.set_weights(layer.get_weights())
    found = layer(x, mask=mask, training=True)
    assert_close(found, wrapped(x, mask=mask, training=True))
    assert not np.allclose(array(found), array(layer(x, mask=mask)))


@pytest.mark.parametrize(("time_constant", "tolerance"), [(None, 1e-5), (2000, 5e-4), (100_000, 1e-2)])
def test_100_000_steps_stay_accurate(time_constant, tolerance, path, rng):
    slow = {"memory": time_constant, "time_constant_initializer": keras.initializers.Constant(1e7)}
    layer = ko.RotationRNN(8, return_sequences=True, **slow if time_constant else {})
    x = rng.normal(size=(1, 100_000, 2)).astype("float32")
    found, cell = keras.Sequential([keras.Input((None, 2)), layer]).predict(x, verbose=0), layer.cell
    retention, inputs = np.exp(-1 / array(cell.time_constants())[::2]), (x[0] @ array(cell.kernel)).view(complex)
    poles = retention * np.exp(1j * array(cell.angles()))
    expected = [
        scipy.signal.lfilter([(1 - abs(pole) ** 2) ** 0.5], [1, -pole], u)
        for pole, u in zip(poles, inputs.T, strict=True)
    ]
    assert_close(found[0], np.stack(expected, 1).view(float), tolerance)


@pytest.mark.tensorflow
@pytest.mark.parametrize("layer", [ko.RotationRNN, ko.RotationStack])
def test_the_portable_path_has_no_loop_and_takes_any_length(layer, x, mask):
    import tensorflow as tf

    layer = layer(6)
    expected = layer(x, mask=mask)
    specs = tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, None), tf.bool)
    for xla in False, True:
        function = tf.function(lambda x, mask: layer(x, mask=mask), specs, jit_compile=xla)
        assert not [op for op in function.get_concrete_function().graph.get_operations() if "While" in op.type]
        assert_close(function(x, mask), expected)


def test_what_a_masked_step_holds_is_never_read(path, x, mask):
    layer, spoiled = built("layer", 6, return_sequences=True), np.where(mask[..., None], x, np.nan)
    assert_close(layer(spoiled, mask=mask), layer(x, mask=mask), 0)
    assert_close(*(gradients(layer, lambda f, x: ops.sum(f(x, mask=mask) ** 2), one) for one in (spoiled, x)), 0)


@pytest.mark.parametrize("spelling", ["layer", "bare"])
def test_stateful_continues_and_resets(spelling, path, x):
    layer = make(spelling, 6, "rotation", stateful=True, return_sequences=True)
    model = stirred(keras.Sequential([keras.Input(batch_shape=(4, None, 3)), layer]))
    for call in model, lambda part: model.predict(part, batch_size=4, verbose=0):
        assert_close(ops.concatenate([call(x[:, :3]), call(x[:, 3:])], 1), reference(cell_of(layer), x)[0])
        layer.reset_state()


def test_bidirectional(path, x, mask):
    layer = keras.layers.Bidirectional(ko.RotationRNN(6, return_sequences=True))
    layer.build(x.shape)
    stirred(layer)
    forwards = reference(layer.forward_layer.cell, x, None, mask, False, True)[0]
    backwards = reference(layer.backward_layer.cell, x, None, mask, True, True)[0]
    assert_close(layer(x, mask=mask), np.concatenate([forwards, backwards[:, ::-1]], 2))


@every_spelling
@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 5e-3), ("mixed_bfloat16", 4e-2)])
def test_mixed_precision(spelling, policy, tolerance, path, x):
    layer = make(spelling, 6, "rotation", dtype=policy, return_sequences=True)
    found = keras.Sequential([keras.Input((None, 3)), layer])(x)
    assert keras.backend.standardize_dtype(found.dtype) == policy.removeprefix("mixed_")
    assert_close(ops.cast(found, "float32"), reference(cell_of(layer), x)[0], tolerance)


@pytest.mark.tensorflow
def test_float64(x, mask):
    layer, x = built("layer", 6, dtype="float64"), x.astype("float64")
    assert_close(layer(x, mask=mask), reference(layer.cell, x, mask=mask)[1], 1e-12)


@pytest.mark.parametrize("model_class", [keras.Sequential, pytest.param(ko.OCRNNModel, marks=pytest.mark.tensorflow)])
def test_fit_finds_a_resonance(model_class, rng):
    x = rng.normal(size=(64, 60, 1)).astype("float32")
    y = scipy.signal.lfilter([0.5], [1, -0.9 * np.exp(0.6j)], x, axis=1).copy().view(float)
    layer = ko.RotationRNN(2, return_sequences=True, kernel_initializer="ones")
    model = model_class([keras.Input((60, 1)), layer])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(np.tile(x, (40, 1, 1)), np.tile(y, (40, 1, 1)), batch_size=8, verbose=0)
    assert_close(layer.cell.angles(), np.array([0.6]), 0.01)
    assert_close(layer.cell.time_constants(), np.full(2, -1 / np.log(0.9)), 0.02)


@every_spelling
def test_saving_keeps_the_arguments_and_the_outputs(spelling, x, tmp_path):
    options = {"angle_initializer": "random_uniform", "time_constant_initializer": ko.LogSpaced(5, 9), "memory": 70}
    model = stirred(keras.Sequential([keras.Input((None, 3)), make(spelling, 6, "rotation", **options)]))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close(loaded(x), model(x), 0)
    assert cell_of(loaded.layers[0]).get_config() == cell_of(model.layers[0]).get_config()
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ValueError, match="Pass `memory=70`"):
        keras.Sequential([keras.Input((None, 3)), make(spelling, 6, "rotation")]).load_weights(
            tmp_path / "model.weights.h5"
        )


def test_the_recurrent_matrix_is_the_rotation_and_no_weight_outlasts_memory():
    cell = built("bare", 6, memory=40)
    assert ko.find_cells(cell) == [cell]
    assert cell.orthogonality_error() < 1e-6
    angles = array(cell.angles())
    assert_close(
        np.sort(np.angle(ko.diagnostics.spectrum(cell))), np.sort(np.angle(np.exp(1j * np.r_[angles, -angles])))
    )
    cell.shifts.assign(np.full((2, 3), 1e4))
    assert_close(cell.time_constants(), np.full(6, 40))


def test_a_subclass_s_step_is_what_runs(path, x):
    class Clipped(ko.RotationRNNCell):
        def step(self, weights, projected, state):
            return ops.tanh(super().step(weights, projected, state))

    found = (cell := Clipped(6))(x)
    linear = rotation_step(*map(array, (cell.kernel, cell.bias, cell.time_constants(), cell.angles())))
    assert_close(found, reference(cell, x, step=lambda x, h: np.tanh(linear(x, h)))[1])


@pytest.mark.parametrize("layer", [ko.RotationRNN, ko.RotationRNNCell, ko.RotationStack])
@pytest.mark.parametrize(
    "arguments", [{"units": 5}, {"units": 0}, {"units": 2.5}, {"memory": "lossless"}, {"dropout": 2}], ids=str
)
def test_bad_arguments_are_named(layer, arguments):
    with pytest.raises(ValueError, match=f"Argument `{next(iter(arguments))}` must be .* Received"):
        layer(**{"units": 4} | arguments)
