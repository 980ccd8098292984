"""The supervised HOPE layers and their penalty."""

import keras
import numpy as np
import pytest
from helpers import array, assert_close, finite_differences, gradients
from hypothesis import given
from hypothesis import strategies as st

import keras_ocrnn as ko


def cosines(u):
    u = u.reshape(-1, u.shape[-1])
    u = u / np.linalg.norm(u, axis=0)
    return np.abs(u.T @ u)[np.triu_indices(u.shape[1], 1)]


@given(st.sampled_from([(5, 1), (7, 3), (2, 2, 3, 4)]), st.integers(0, 99))
def test_penalty_is_the_sum_of_cosines_at_any_length(shape, seed):
    rng = np.random.default_rng(seed)
    u = rng.normal(size=shape) * 10 ** rng.uniform(-2, 2, shape[-1])
    assert_close(ko.OrthogonalPenalty(0.5)(u.astype("float32")), 0.5 * cosines(u).sum())


def test_penalty_gradient_matches_finite_differences(rng):
    u, holder = rng.normal(size=(6, 4)), keras.layers.Identity()
    holder.build(None)
    (found,) = gradients(holder, lambda _, u: 3 * ko.OrthogonalPenalty(1)(u), u.astype("float32"))
    assert_close(found, finite_differences(lambda u: 3 * cosines(u).sum(), u))


@pytest.mark.parametrize("shape", [(5, 12), (5, 3, 12)])
@pytest.mark.parametrize("use_bias", [True, False])
def test_dense_equals_numpy_and_its_merged_form(shape, use_bias, rng):
    x = rng.normal(size=shape).astype("float32")
    layer = ko.HOPEDense(9, 4, use_bias=use_bias, bias_initializer="random_normal")
    y = layer(x)
    assert_close(
        y,
        np.maximum(
            x @ array(layer.projection) @ array(layer.kernel) + use_bias * array(layer.bias if use_bias else 0.0), 0
        ),
    )
    assert type(layer.to_dense()) is keras.layers.Dense
    assert_close(layer.to_dense()(x), y)


@pytest.mark.parametrize("options", [{}, {"strides": 2, "padding": "same"}, {"dilation_rate": 2}])
def test_convolution_equals_its_merged_stock_layer(options, rng):
    x = rng.normal(size=(2, 9, 8, 3)).astype("float32")
    layer = ko.HOPEConv2D(7, (3, 2), 5, bias_initializer="random_normal", **options)
    assert_close(layer(x), layer.to_conv2d()(x))
    assert layer(keras.Input(x.shape[1:])).shape[1:] == tuple(layer(x).shape[1:])
    assert cosines(array(layer.projection)).max() < 1e-5


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
@pytest.mark.parametrize(("size", "rank"), [(20, 4), (200, 64)])
@pytest.mark.once
def test_the_default_weight_holds_the_projection_together(optimizer, size, rank, rng):
    x = rng.normal(size=(512, size)).astype("float32")
    y, found = (x[:, 0] + x[:, 1] ** 2 > 1).astype(int), []
    for options in {}, {"projection_regularizer": None}:
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((size,)), ko.HOPEDense(64, rank, **options), keras.layers.Dense(2)])
        model.compile(
            keras.optimizers.SGD(0.02, 0.9) if optimizer == "sgd" else keras.optimizers.Adam(3e-3),
            keras.losses.SparseCategoricalCrossentropy(True),
            steps_per_execution=16,
        )
        assert model.fit(x, y, epochs=20, verbose=0).history["loss"][-1] < 0.6
        u = array(model.layers[0].projection)
        assert_close(np.linalg.norm(u, axis=0), np.ones(rank))
        found.append(cosines(u).mean())
    assert found[0] < min(0.1, found[1] * 0.7)


def test_a_very_wide_input_trains(rng):
    model = keras.Sequential([keras.Input((30_000,)), ko.HOPEDense(8, 16), keras.layers.Dense(1)])
    model.compile("adam", "mse")
    assert np.isfinite(model.train_on_batch(rng.normal(size=(4, 30_000)), np.ones(4)))
    assert cosines(array(model.layers[0].projection)).max() < 0.2


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_reload_keeps_outputs_and_losses(dtype, tmp_path, rng):
    x = rng.normal(size=(3, 6, 6, 2)).astype("float32")
    model = keras.Sequential(
        [
            keras.Input(x.shape[1:]),
            ko.HOPEConv2D(6, 3, 4, 2, "same", projection_initializer="random_normal", dtype=dtype),
            keras.layers.Flatten(),
            ko.HOPEDense(5, 3, None, projection_regularizer=None, kernel_regularizer="l2", dtype=dtype),
        ]
    )
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert_close([loaded(x), loaded.losses], [model(x), model.losses])
    assert len(loaded.losses) == 2


def test_masks_pass_through(rng):
    x = rng.normal(size=(2, 5, 4)).astype("float32")
    x[:, 3:] = 0
    layers = [
        keras.layers.Masking(),
        ko.HOPEDense(6, 3, bias_initializer="ones"),
        keras.layers.GlobalAveragePooling1D(),
    ]
    model = keras.Sequential(layers)
    assert_close(model(x), model(x[:, :3]))


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ko.HOPEDense(0, 2), "`units`"),
        (lambda: ko.HOPEDense(4, 2.5), "`projection_dim`"),
        (lambda: ko.HOPEDense(4, 9)(np.ones((1, 3))), "at least `projection_dim`=9"),
        (lambda: ko.HOPEDense(4, 2).to_dense(), "no weights to merge"),
        (lambda: ko.OrthogonalPenalty(-1), "`weight`"),
    ],
)
def test_mistakes_are_named(action, message):
    with pytest.raises(ValueError, match=message):
        action()
