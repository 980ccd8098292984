"""Everything `SimpleRNN` does, in every spelling, against NumPy and stock Keras."""

import itertools

import keras
import numpy as np
import pytest
from helpers import (
    KINDS,
    MEMORIES,
    SPELLINGS,
    array,
    assert_close,
    base_of,
    cell_of,
    finite_differences,
    gradients,
    lively,
    make,
    modrelu,
    reference,
    rotation,
)
from keras import ops

import keras_ocrnn as ko

every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)
every_memory = pytest.mark.parametrize("memory", MEMORIES)


@pytest.fixture
def x(rng):
    return rng.normal(size=(4, 7, 3)).astype("float32")


@pytest.fixture
def mask():
    return np.array([[1, 1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 0, 1, 1], [1] * 7, [0] * 7], bool)


def copy_into_stock(layer, stock):
    cell = cell_of(layer)
    stock.set_weights([array(cell.kernel), array(cell.recurrent_matrix()), array(cell.bias)])


@every_spelling
@every_memory
@pytest.mark.parametrize(("sequences", "backwards", "zero"), list(itertools.product([False, True], repeat=3)))
def test_options_in_combination_match_numpy(spelling, memory, sequences, backwards, zero, path, x, mask, rng):
    options = {"go_backwards": backwards, "zero_output_for_mask": zero}
    kind = KINDS[(sequences + backwards + zero) % 3]
    layer = make(
        spelling, 9, kind, return_sequences=sequences, return_state=True, memory=memory, **options, **lively(9)
    )
    for initial, live in itertools.product([None, rng.normal(size=(4, 9)).astype("float32")], [None, mask]):
        found = layer(x, initial_state=initial, mask=live)
        outputs, state = reference(cell_of(layer), x, initial, live, **options)
        assert_close(found, (outputs if sequences else outputs[:, -1], state))


@every_spelling
@pytest.mark.parametrize("activation", ["tanh", "relu", "linear", "gelu", "softmax", ko.fading_relu])
def test_keras_activations_match_simple_rnn(spelling, activation, path, x, mask):
    options = {"activation": activation, "return_sequences": True, "go_backwards": True}
    layer, stock = make(spelling, 6, memory="lossless", **options, **lively(6)), keras.layers.SimpleRNN(6, **options)
    layer(x), stock(x)
    copy_into_stock(layer, stock)
    assert_close(layer(x, mask=mask), stock(x, mask=mask))
    ours, theirs = (gradients(one, lambda f, x: ops.sum(f(x, mask=mask) ** 2), x) for one in (layer, stock))
    assert_close([ours[i] for i in (0, 1, 3)], [theirs[i] for i in (0, 1, 3)])


@every_spelling
def test_dropout_matches_simple_rnn_with_the_same_seed(spelling, path, x):
    options = {"activation": "tanh", "return_sequences": True, "dropout": 0.3, "recurrent_dropout": 0.4, "seed": 5}
    layer, stock = make(spelling, 6, memory="lossless", **options), keras.layers.SimpleRNN(6, **options)
    layer.build(x.shape), stock.build(x.shape)
    copy_into_stock(layer, stock)
    for _ in range(2):
        assert_close(layer(x, training=True), stock(x, training=True))
    assert_close(layer(x), stock(x))


@every_spelling
@pytest.mark.parametrize("sequences", [False, True])
def test_bidirectional_matches_simple_rnn(spelling, sequences, path, x, mask, rng):
    options = {"activation": "tanh", "return_sequences": sequences, "return_state": True}
    ours = keras.layers.Bidirectional(make(spelling, 5, memory="lossless", **options, **lively(5)))
    stock = keras.layers.Bidirectional(keras.layers.SimpleRNN(5, **options))
    ours(x), stock(x)
    copy_into_stock(ours.forward_layer, stock.forward_layer)
    copy_into_stock(ours.backward_layer, stock.backward_layer)
    assert not np.allclose(*(array(cell_of(one).skew_matrix()) for one in (ours.forward_layer, ours.backward_layer)))
    initial = list(rng.normal(size=(2, 4, 5)).astype("float32"))
    assert_close(ours(x, mask=mask, initial_state=initial), stock(x, mask=mask, initial_state=initial))


@every_spelling
@pytest.mark.parametrize("kind", KINDS)
def test_gradients_match_finite_differences(spelling, kind, path, x, mask, rng):
    layer = make(spelling, 5, kind, return_sequences=True, return_state=True, memory="lossless", **lively(5))
    layer.build(x.shape)
    cell, weights = cell_of(layer), rng.normal(size=(4, 7, 5)).astype("float32")
    mask[:, 0] = True

    def loss(x, h, kernel, stored, bias):
        upper = np.zeros((5, 5))
        upper[np.triu_indices(5, 1)] = stored * cell.parametrization.scale
        w, total = rotation(kind, upper - upper.T) @ base_of(cell), 0
        for t in range(7):
            h = np.where(mask[:, t, None], modrelu(x[:, t] @ kernel + h @ w, bias), h)
            total += np.sum(h * weights[:, t])
        return total + np.sum(h**2)

    def keras_loss(f, x, h):
        outputs, state = f(x, initial_state=h, mask=mask)
        return ops.sum(ops.multiply(outputs, weights)) + ops.sum(state**2)

    initial = rng.normal(size=(4, 5)).astype("float32")
    point = [array(value) for value in (x, initial, *cell.trainable_weights)]
    for i, found in enumerate(gradients(layer, keras_loss, x, initial)):
        assert_close(found, finite_differences(lambda v, i=i: loss(*point[:i], v, *point[i + 1 :]), point[i]), 1e-4)


@every_spelling
@pytest.mark.parametrize(("bias", "slope"), [(-0.1, 0), (0.0, 1), (0.1, 1)])
def test_zero_input_has_zero_output_and_a_finite_gradient(spelling, bias, slope, path):
    constant = keras.initializers.Constant
    layer = make(
        spelling,
        3,
        kernel_initializer="ones",
        recurrent_initializer="zeros",
        bias_initializer=constant(bias),
        negative_ones=0,
        memory="lossless",
    )
    zeros = np.zeros((2, 50, 1), "float32")
    assert not array(layer(zeros)).any()
    found = gradients(layer, lambda f, x: ops.sum(f(x)), zeros)
    assert_close(found[0], zeros + 3 * slope)
    assert not any(array(g).any() for g in found[1:])


@every_spelling
@every_memory
@pytest.mark.parametrize("units", [1, 2, 3, 17])
def test_positive_biases_and_odd_sizes(spelling, memory, units, path, x):
    layer = make(spelling, units, memory=memory, bias_initializer=keras.initializers.RandomUniform(-0.5, 0.5))
    assert_close(layer(x), reference(cell_of(layer), x)[1])


def test_modrelu_is_equation_2_25(rng):
    z, bias = rng.normal(size=(50, 9)).astype("float32"), np.linspace(-1, 1, 9)
    assert_close(ko.modrelu(z, bias), modrelu(z, bias), 1e-6)


@every_spelling
def test_without_bias_the_recurrence_is_linear(spelling, path, x):
    layer = make(spelling, 5, use_bias=False, memory="lossless")
    found, cell = layer(x), cell_of(layer)
    w = array(cell.recurrent_matrix())
    assert_close(found, sum(x[:, t] @ array(cell.kernel) @ np.linalg.matrix_power(w, 6 - t) for t in range(7)))
    assert len(layer.trainable_weights) == 2


@every_spelling
@every_memory
def test_stateful_continues_and_resets(spelling, memory, path, x):
    if spelling == "wrapped" and keras.config.backend() == "jax":
        pytest.skip("On JAX, `keras.layers.RNN` loses its state between the batches of `predict`.")
    layer = make(spelling, 5, stateful=True, return_sequences=True, memory=memory, **lively(5))
    model = keras.Sequential([keras.Input(batch_shape=(4, None, 3)), layer])
    expected = reference(cell_of(layer), x)[0]
    for call in model, lambda part: model.predict(part, batch_size=4, verbose=0):
        assert_close(ops.concatenate([call(x[:, :3]), call(x[:, 3:])], 1), expected)
        layer.reset_state()


@every_spelling
def test_unroll(spelling, path, x, mask):
    layer = make(spelling, 5, unroll=True, return_sequences=True, **lively(5))
    assert_close(layer(x, mask=mask), reference(cell_of(layer), x, mask=mask)[0])


@pytest.mark.parametrize("spelling", ["layer", "bare"])
def test_a_mask_passes_through_a_stack_and_beside_an_initial_state(spelling, path, x, mask, rng):
    first, second = make(spelling, 5, return_sequences=True, **lively(5)), make(spelling, 4, **lively(4))
    inputs, state = keras.Input((None, 3)), keras.Input((5,))
    model = keras.Model([inputs, state], second(first(keras.layers.Masking()(inputs), initial_state=state)))
    initial = rng.normal(size=(4, 5)).astype("float32")
    expected = reference(cell_of(second), reference(cell_of(first), x, initial, mask)[0], mask=mask)[1]
    assert_close(model.predict([x * mask[..., None], initial], verbose=0), expected)


def test_stacked_cells(path, x):
    cells = [ko.OrRNNCell(5, **lively(5)), ko.ScoRNNCell(4, **lively(4))]
    assert_close(keras.layers.RNN(cells)(x), reference(cells[1], reference(cells[0], x)[0])[1])


def test_a_cell_stepped_by_hand_sees_new_weights(path, x):
    cell = ko.PdRNNCell(5, **lively(5))
    keras.layers.RNN(cell)(x)
    cell.recurrent_kernel.assign(cell.recurrent_kernel * 2)
    states = cell.get_initial_state(4)
    for t in range(7):
        output, states = cell(x[:, t], states)
    assert_close(output, reference(cell, x)[1])


@every_spelling
@pytest.mark.parametrize(("policy", "tolerance"), [("mixed_float16", 5e-3), ("mixed_bfloat16", 4e-2)])
@every_memory
def test_mixed_precision(spelling, memory, policy, tolerance, path, x):
    layer = make(spelling, 5, dtype=policy, return_sequences=True, memory=memory, **lively(5))
    model = keras.Sequential([keras.Input((None, 3)), layer])
    found = model(x)
    assert keras.backend.standardize_dtype(found.dtype) == policy.removeprefix("mixed_")
    assert_close(ops.cast(found, "float32"), reference(cell_of(layer), x)[0], tolerance)
    model.compile("adam", "mse")
    losses = model.fit(x, np.zeros((4, 7, 5)), epochs=20, verbose=0).history["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.tensorflow
@every_spelling
@pytest.mark.parametrize("kind", KINDS)
@every_memory
def test_float64(spelling, kind, memory, x):
    layer = make(spelling, 5, kind, dtype="float64", memory=memory, **lively(5))
    found, cell = layer(x.astype("float64")), cell_of(layer)
    assert_close(cell.recurrent_matrix(), rotation(kind, array(cell.skew_matrix())) @ base_of(cell), 1e-12)
    assert_close(found, reference(cell, x.astype("float64"))[1], 1e-12)


@every_spelling
def test_regularizers_and_constraints(spelling, x):
    l2 = keras.regularizers.L2(0.1)
    options = {f"{name}_regularizer": l2 for name in ("kernel", "recurrent", "bias", "activity")}
    options |= {"kernel_constraint": "non_neg", "recurrent_constraint": "unit_norm"}
    layer = make(spelling, 5, memory="lossless", **options, **lively(5))
    model = keras.Sequential([keras.Input((7, 3)), layer])
    output, cell = array(model(x)), cell_of(layer)
    assert_close(
        sum(model.losses), 0.1 * (sum(np.sum(array(w) ** 2) for w in cell.trainable_weights) + np.sum(output**2) / 4)
    )
    model.compile(keras.optimizers.Adam(1.0), "mse")
    model.train_on_batch(x, output * 100)
    assert array(cell.kernel).min() == 0
    assert array(cell.bias).max() == 0
    assert np.linalg.norm(array(cell.recurrent_kernel)) == pytest.approx(1, 1e-5)


@pytest.mark.parametrize("spelling", ["layer", "bare"])
@pytest.mark.parametrize(
    "arguments",
    [{"units": 0}, {"units": 2.5}, {"units": "4"}, {"units": 10**6}, {"negative_ones": 5}, {"negative_ones": -1},
     {"negative_ones": 0.5}, {"dropout": 1.5}, {"recurrent_dropout": -0.1},
     {"memory": 0}, {"memory": 100_001}, {"memory": "long"}, {"memory": True}, {"memory": float("nan")},
     {"memory": 50, "update": "coordinate"}],
    ids=str,
)  # fmt: skip
def test_bad_arguments_are_named(spelling, arguments):
    with pytest.raises(ValueError, match=f"Argument `{next(iter(arguments))}` must be .* Received"):
        make(spelling, **{"units": 4} | arguments)


@pytest.mark.parametrize("spelling", ["layer", "bare"])
def test_bad_shapes_are_named(spelling, path, x):
    layer = make(spelling, 5)
    layer(x)
    for arguments, message in [
        ({"sequences": x[..., :2]}, r"`sequences` to have shape \(None, None, 3\)"),
        ({"sequences": x[:, :0]}, "at least one time step"),
        ({"sequences": x[:, 0]}, "expected ndim=3|one step together with `states`"),
        ({"sequences": x[None]}, "expected ndim=3|`sequences` to have shape"),
        ({"sequences": x, "initial_state": np.zeros((4, 6), "f")}, r"`initial_state` to have shape \(4, 5\)"),
        ({"sequences": x, "initial_state": [np.zeros((4, 5), "f")] * 2}, "has one state"),
        ({"sequences": x, "mask": np.ones((4, 6), bool)}, r"`mask` to have shape \(4, 7\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer(**arguments)


def test_misplaced_settings_are_named(x):
    with pytest.raises(ValueError, match=r"Pass them to `keras\.layers\.RNN`"):
        keras.layers.RNN(ko.OrRNNCell(4, return_sequences=True))(x)
    with pytest.raises(ValueError, match="fixed batch size"):
        ko.OrRNNCell(4, stateful=True)(keras.Input((7, 3)))
    with pytest.raises(ValueError, match="one step together with `states`"):
        keras.Sequential([keras.Input((7,)), ko.OrRNNCell(4)])
    with pytest.raises(ValueError, match="no weights yet"):
        ko.OrRNNCell(4).recurrent_matrix()


def test_under_fading_relu_a_long_stream_ends_like_a_short_one(path, rng):
    x = (1 + rng.normal(0, 0.1, (2, 3000, 3))).astype("float32")
    layer = ko.OrRNN(8, ko.fading_relu, negative_ones=0, recurrent_initializer="zeros", memory="lossless")
    assert_close(layer(x), layer(x[:, -100:]), 1e-4)
    assert ko.OrRNN.from_config(layer.get_config()).activation is ko.fading_relu


@every_spelling
@pytest.mark.parametrize("name", ["modrelu", "fading_relu"])
def test_our_activations_are_known_by_name(spelling, name):
    layer = make(spelling, 4, activation=name)
    assert cell_of(layer).activation is getattr(ko, name)
    assert cell_of(type(layer).from_config(layer.get_config())).activation is getattr(ko, name)


@pytest.mark.parametrize("spelling", ["layer", "bare"])
@every_memory
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16", "bfloat16"])
def test_a_carried_state_is_not_rounded_between_calls(spelling, memory, policy, rng):
    x = rng.normal(size=(2, 60, 3)).astype("float32")
    layer = make(spelling, 16, stateful=True, dtype=policy, memory=memory)
    layer(x)
    at_once = array(layer.states[0])
    layer.reset_state()
    for part in np.split(x, 12, 1):
        layer(part)
    assert_close(layer.states[0], at_once)


@every_memory
def test_in_keras_s_loop_the_state_is_not_rounded_between_steps(memory, rng):
    x = rng.normal(size=(2, 200, 3)).astype("float32")
    layer = make("wrapped", 16, dtype="mixed_bfloat16", memory=memory)
    found = ops.cast(layer(x), "float32")
    assert_close(found, reference(layer.cell, array(ops.cast(ops.cast(x, "bfloat16"), "float32")))[1], 2**-8)
