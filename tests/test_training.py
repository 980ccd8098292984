"""`OCRNNModel` against stock `fit`."""

import keras
import numpy as np
import pytest
from helpers import SPELLINGS, array, assert_close, base_of, cell_of, gradients, lively, make, orthogonality_error
from keras import callbacks, optimizers
from stored_models import Oscillator

import keras_ocrnn as ko

pytestmark = pytest.mark.tensorflow


@pytest.fixture
def data(rng):
    return rng.normal(size=(48, 6, 2)).astype("float32"), rng.integers(3, size=48)


def stock(**options):
    keras.utils.set_random_seed(0)
    return keras.Sequential(
        [keras.Input((None, 2)), ko.OrRNN(6, **lively(6), **options), keras.layers.Dense(3, "softmax")]
    )


def train(model, data, optimizer, fit=None, **options):
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"], **options)
    return model.fit(*data, **{"batch_size": 16, "epochs": 3, "shuffle": False, "verbose": 0} | (fit or {})).history


CASES = {
    "plain": (optimizers.Adam, dict),
    "sample weights": (optimizers.Adam, lambda: {"sample_weight": np.arange(48.0), "validation_split": 0.25}),
    "class weights": (optimizers.RMSprop, lambda: {"class_weight": {0: 5, 1: 1, 2: 0}}),
    "clipnorm": (lambda: optimizers.SGD(0.5, clipnorm=0.01), dict),
    "global clipnorm": (lambda: optimizers.SGD(0.5, global_clipnorm=0.01), dict),
    "static loss scale": (lambda: optimizers.SGD(0.5, global_clipnorm=0.3, loss_scale_factor=64), dict),
    "accumulation": (lambda: optimizers.SGD(0.1, gradient_accumulation_steps=2), dict),
    "ema": (lambda: optimizers.Adam(0.01, use_ema=True, ema_momentum=0.5), dict),
    "scheduler": (
        optimizers.Adam,
        lambda: {"callbacks": callbacks.LearningRateScheduler([0.01, 0.0, 0.03].__getitem__)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_two_equal_optimizers_train_as_stock_fit_does(case, data):
    optimizer, fit = CASES[case]
    plain, ours = stock(), ko.OCRNNModel(stock())
    expected = train(plain, data, optimizer(), fit())
    found = train(ours, data, optimizer(), fit(), recurrent_optimizer=optimizer())
    assert_close(ours.get_weights(), plain.get_weights())
    assert found.pop("orthogonality_error")[-1] == pytest.approx(orthogonality_error(ours.layers[1].cell), abs=1e-5)
    for name in expected.keys() - {"learning_rate"}:
        assert_close(found[name], expected[name])


@pytest.mark.parametrize("wrap", [False, True], ids=["automatic", "explicit"])
def test_dynamic_loss_scaling(wrap, data):
    keras.config.set_dtype_policy("mixed_float16")
    try:
        plain, ours = stock(), ko.OCRNNModel(stock())
    finally:
        keras.config.set_dtype_policy("float32")
    for model, options in (plain, {}), (ours, {"recurrent_optimizer": optimizers.SGD(0.1)}):
        optimizer = optimizers.SGD(0.1)
        train(model, data, optimizers.LossScaleOptimizer(optimizer, 2.0**19) if wrap else optimizer, **options)
    assert float(ours.optimizer.dynamic_scale) == float(plain.optimizer.dynamic_scale)
    assert not np.allclose(ours.get_weights()[1], stock().get_weights()[1])
    assert_close(ours.get_weights(), plain.get_weights())


@pytest.mark.parametrize("update", ["exact", "coordinate"])
@pytest.mark.parametrize("frozen", ["main", "recurrent"])
def test_each_optimizer_moves_its_own_weights(update, frozen, data):
    front = keras.layers.LSTM(2, return_sequences=True)
    model = ko.OCRNNModel([keras.Input((None, 2)), front, make("wrapped", 3, update=update)])
    before = [array(w) for w in model.trainable_weights]
    rates = {"main": 0.1, "recurrent": 0.1, frozen: 0.0}
    train(model, data, optimizers.Adam(rates["main"]), recurrent_optimizer=optimizers.RMSprop(rates["recurrent"]))
    for weight, old in zip(model.trainable_weights, before, strict=True):
        if weight.constraint is None:
            assert np.array_equal(array(weight), old) == (weight.name.startswith("omega") == (frozen == "recurrent"))


@pytest.mark.parametrize(("spelling", "kind"), list(zip(SPELLINGS, ["or", "pd", "or"], strict=True)))
def test_moving_the_base_point_reaches_a_rotation_of_170_degrees(spelling, kind, rng):
    cos, sin = np.cos(np.radians(170)), np.sin(np.radians(170))
    target, h, errors = np.array([[cos, sin], [-sin, cos]]), rng.normal(size=(64, 2)), {}
    for rebase_every in 20, None:
        layer = make(
            spelling, 2, kind, use_bias=False, negative_ones=0, recurrent_initializer="zeros", memory="lossless"
        )
        x, state = keras.Input((1, 1)), keras.Input((2,))
        model = ko.OCRNNModel([x, state], layer(x, initial_state=state))
        model.compile("sgd", "mse", recurrent_optimizer=optimizers.SGD(2.0), rebase_every=rebase_every)
        for _ in range(200):
            model.train_on_batch([np.zeros((64, 1, 1)), h], h @ target)
        errors[rebase_every] = np.abs(array(cell_of(layer).recurrent_matrix()) - target).max()
    assert errors[20] < 0.01
    assert errors[None] > 0.9


@pytest.mark.parametrize("kind", ["or", "pd"])
def test_rebasing_keeps_w_and_its_orthogonality_and_both_paths_equal(kind, rng):
    cell, x = make("bare", 65, kind, activation="tanh"), rng.normal(size=(3, 5, 2)).astype("float32")
    cell.build(x.shape)
    for _ in range(200):
        before = cell.recurrent_matrix()
        cell.rebase()
        assert_close(cell.recurrent_matrix(), before)
        cell.recurrent_kernel.assign(rng.normal(size=cell.recurrent_kernel.shape) / 4)
    assert orthogonality_error(cell) < 2e-5
    tuned = gradients(cell, lambda f, x: keras.ops.sum(f(x)), x)
    with ko.use_path("portable"):
        assert_close(tuned, gradients(cell, lambda f, x: keras.ops.sum(f(x)), x))


def test_a_frozen_cell_and_a_cayley_cell_keep_their_base_point(data):
    model = ko.OCRNNModel([keras.Input((None, 2)), ko.PdRNN(4, trainable=False, return_sequences=True), ko.ScoRNN(3)])
    before = [base_of(cell) for cell in ko.find_cells(model)]
    train(model, data, "adam", rebase_every=1)
    assert_close([base_of(cell) for cell in ko.find_cells(model)], before, 0)


@pytest.mark.parametrize("by", ["keras file", "backup"])
@pytest.mark.parametrize("mode", [{}, {"steps_per_execution": 2}, {"jit_compile": True}], ids=str)
def test_resuming_equals_never_stopping(by, mode, data, tmp_path):
    def start(**fit):
        model = ko.OCRNNModel(stock(dropout=0.2))
        train(model, data, "adam", fit, recurrent_optimizer=optimizers.RMSprop(0.01), rebase_every=4, **mode)
        return model

    expected = start(epochs=4)
    if by == "backup":
        for epochs in 1, 4:
            resumed = start(epochs=epochs, callbacks=[callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)])
    else:
        start(epochs=1).save(tmp_path / "model.keras")
        resumed = keras.saving.load_model(tmp_path / "model.keras")
        resumed.fit(*data, batch_size=16, epochs=3, shuffle=False, verbose=0)
    assert np.count_nonzero(base_of(expected.layers[1].cell)) > 6
    assert_close(resumed.get_weights(), expected.get_weights(), 1e-6)


def test_setting_the_learning_rate_scales_both():
    model, recurrent = ko.OCRNNModel(stock()), optimizers.SGD(0.01)
    model.compile(optimizers.SGD(0.1), "mse", recurrent_optimizer=recurrent)
    model.optimizer.learning_rate = 0.05
    assert [float(o.learning_rate) for o in (model.optimizer, recurrent)] == pytest.approx([0.05, 0.005])


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match=r"must begin with a `keras\.Input`"):
        ko.OCRNNModel(keras.Sequential([ko.OrRNN(4)]))
    with pytest.raises(ValueError, match="`rebase_every` must be"):
        ko.OCRNNModel(stock()).compile("adam", rebase_every=0)


def test_a_ready_list_of_callbacks_is_used():
    model, seen = ko.OCRNNModel([keras.Input((3, 1)), ko.OrRNN(2)]), []
    model.compile("sgd", "mse")
    callback = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: seen.extend(logs))
    model.fit(np.ones((2, 3, 1)), np.ones((2, 2)), verbose=0, callbacks=keras.callbacks.CallbackList([callback]))
    assert seen == ["loss", "orthogonality_error"]


def test_a_user_s_weight_named_like_ours_stays_with_the_main_optimizer(data, tmp_path):
    model = ko.OCRNNModel([keras.Input((None, 2)), Oscillator(), ko.OrRNN(6), keras.layers.Dense(3, "softmax")])
    train(model, data, optimizers.SGD(0.0), recurrent_optimizer=optimizers.SGD(0.01))
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    loaded.fit(*data, verbose=0)
    assert array(loaded.layers[1].omega).tolist() == [1, 1]
    assert not np.array_equal(*(array(one.layers[2].cell.recurrent_kernel) for one in (model, loaded)))


def test_averaged_snapshots_give_an_orthogonal_matrix_near_their_mean(data, path):
    model, snapshots, matrices = ko.OCRNNModel(stock(memory="lossless")), [], []
    cell = model.layers[1].cell
    model.compile(
        optimizers.Adam(0.01),
        "sparse_categorical_crossentropy",
        rebase_every=2,
        recurrent_optimizer=optimizers.Adam(0.15),
    )
    for _ in range(4):
        model.fit(*data, batch_size=16, verbose=0)
        snapshots.append(model.get_weights())
        matrices.append(array(cell.recurrent_matrix()))
    model.set_weights([np.mean(values, 0) for values in zip(*snapshots, strict=True)])
    assert np.linalg.norm(base_of(cell).T @ base_of(cell) - np.eye(6)) > 0.01
    assert orthogonality_error(cell) < 1e-5
    assert_close(cell.recurrent_matrix(), np.mean(matrices, 0), 0.05)
