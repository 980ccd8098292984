"""The generative HOPE model, patch features and their baselines."""

import keras
import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from helpers import array, assert_close, gradients

import keras_ocrnn as ko


@pytest.mark.parametrize("dimension", [2, 3, 7, 20, 25, 26, 100, 1000])
def test_normalizer_and_gradient_match_mpmath(dimension):
    kappa, order = np.logspace(-3, 5, 17).astype("float32"), dimension / 2 - 1
    low, high = ([mpmath.besseli(order + i, float(k), maxterms=10**6) for k in kappa] for i in (0, 1))
    expected = order * np.log(kappa.astype(float)) - dimension / 2 * np.log(2 * np.pi)
    expected -= [float(mpmath.log(value)) for value in low]
    np.testing.assert_allclose(
        array(ko.hope.log_vmf_normalizer(kappa, dimension)), expected, 2e-6, 1e-6 * dimension + 1e-5
    )
    holder = keras.layers.Identity()
    holder.build(None)
    (slope,) = gradients(holder, lambda _, k: keras.ops.sum(ko.hope.log_vmf_normalizer(k, dimension)), kappa)
    np.testing.assert_allclose(array(slope), [-float(b / a) for a, b in zip(low, high, strict=True)], 2e-5)


@pytest.fixture(scope="module")
def planted():
    """Three clusters on a sphere in 4 of 12 dimensions, with noise in the other 8, and some blank rows."""
    rng = np.random.default_rng(0)
    basis, shares, kappas = scipy.stats.ortho_group.rvs(12, random_state=rng), [0.5, 0.3, 0.2], [30, 100, 300]
    z = np.concatenate(
        [
            scipy.stats.vonmises_fisher(np.eye(4)[k], kappas[k]).rvs(int(3000 * shares[k]), random_state=rng)
            for k in range(3)
        ]
    )
    x = np.concatenate([z, rng.normal(0, 0.03, (3000, 8))], 1) @ basis
    return rng.permutation(np.concatenate([x, np.zeros((300, 12))])).astype("float32"), basis[:4].T, shares, kappas


@pytest.fixture(scope="module")
def fitted(planted):
    keras.utils.set_random_seed(0)
    models = {"vmf": ko.HOPE(3, 4, active=0.3), "gaussian": ko.HOPE(4, 4, "gaussian", active=0.3)}
    for model in models.values():
        model.fit(planted[0], batch_size=100, epochs=20, verbose=0)
    return models


def test_it_recovers_a_planted_subspace_and_mixture(planted, fitted):
    (_, basis, shares, kappas), hope = planted, fitted["vmf"]
    u, mu = array(hope.projection), array(hope.mixture.affine()[0])
    order = np.argsort(np.linalg.norm(mu, axis=0))
    assert scipy.linalg.subspace_angles(u, basis).max() < 0.06
    assert np.abs(u.T @ u - np.eye(4)).max() < 0.02
    np.testing.assert_allclose(np.linalg.norm(mu, axis=0)[order], kappas, 0.15)
    np.testing.assert_allclose(scipy.special.softmax(array(hope.mixture.logits))[order], shares, atol=0.03)
    assert np.diag(basis.T @ u @ (mu / np.linalg.norm(mu, axis=0))[:, order]).min() > 0.998
    assert array(hope.noise_variance) == pytest.approx(0.03**2, 0.1)


def test_gradient_ascent_finds_the_subspace_from_a_poor_start(planted, rng):
    x, basis = planted[:2]
    hope = ko.HOPE(3, 4)
    hope.fit(x, verbose=0)
    hope.projection.assign(np.linalg.qr(basis + rng.normal(0, 0.2, (12, 4)))[0])
    assert scipy.linalg.subspace_angles(array(hope.projection), basis).max() > 0.5
    hope.fit(x, batch_size=100, epochs=15, verbose=0)
    assert scipy.linalg.subspace_angles(array(hope.projection), basis).max() < 0.15


@pytest.mark.parametrize("kind", ["vmf", "gaussian"])
def test_log_likelihood_equals_scipy(kind, planted, fitted):
    x, hope = planted[0][planted[0].any(1)][:50], fitted[kind]
    u, length = array(hope.projection), array(hope.length)
    if kind == "vmf":
        z = x @ u / np.linalg.norm(x @ u, axis=1, keepdims=True)
        parts = [
            scipy.stats.vonmises_fisher(mu / np.linalg.norm(mu), np.linalg.norm(mu)).logpdf(z)
            for mu in array(hope.mixture.affine()[0]).T
        ]
    else:
        deviations = np.exp(-np.minimum(array(hope.mixture.log_precisions), np.log(1e5)) / 2)
        parts = [
            scipy.stats.norm(mean * length, deviation * length).logpdf(x @ u).sum(1)
            for mean, deviation in zip(array(hope.mixture.means).T, deviations.T, strict=True)
        ]
    inside = scipy.special.logsumexp(np.transpose(parts) + scipy.special.log_softmax(array(hope.mixture.logits)), 1)
    noise = scipy.stats.norm(0, array(hope.noise_variance) ** 0.5).logpdf(x @ scipy.linalg.null_space(u.T)).sum(1)
    np.testing.assert_allclose(hope.log_likelihood(x, 16), inside + noise, atol=0.1)


@pytest.mark.parametrize("kind", ["vmf", "gaussian"])
def test_features_blank_rows_and_reload(kind, planted, fitted, tmp_path):
    x, hope = planted[0], fitted[kind]
    features = hope.predict(x, 1000, verbose=0)
    assert np.isfinite([features.sum(), hope.log_likelihood(x).sum()]).all()
    assert np.mean(features[x.any(1)] > 0) == pytest.approx(0.3, abs=0.01)
    hope.save(tmp_path / "hope.keras")
    loaded = keras.saving.load_model(tmp_path / "hope.keras")
    assert_close([loaded(x), loaded.log_likelihood(x)], [features, hope.log_likelihood(x)], 1e-4)


@pytest.mark.tensorflow
def test_a_dataset_and_the_users_own_optimiser(planted):
    import tensorflow as tf

    hope, data = ko.HOPE(3, 4), tf.data.Dataset.from_tensor_slices(planted[0] * 255).batch(300)
    hope.compile(keras.optimizers.SGD(1e-4))
    logs = hope.fit(data, validation_data=data, shuffle=False, verbose=0).history
    expected = -hope.log_likelihood(planted[0][planted[0].any(1)] * 255).mean()
    assert logs["val_loss"] == pytest.approx([expected], abs=0.2)
    assert type(hope.optimizer) is keras.optimizers.SGD


def test_the_dense_layer_is_equal_at_any_scale(planted, fitted):
    x = planted[0][:20] * np.linspace(0, 3, 20, dtype="float32")[:, None]
    assert_close(fitted["vmf"].to_dense()(x), fitted["vmf"](x), 1e-4)
    with pytest.raises(ValueError, match="quadratic"):
        fitted["gaussian"].to_dense()


def test_a_stack_separates_the_clusters_and_reloads(planted, tmp_path):
    x = planted[0][planted[0].any(1)]
    network = ko.hope.stack([ko.HOPE(8, 4, active=0.5), ko.HOPE(6, 4, active=0.5)], x, epochs=2, verbose=0)
    found, truth = network.predict(x, 1000, verbose=0).argmax(1), (x @ planted[1]).argmax(1)
    assert sum(np.bincount(truth[found == k], minlength=1).max() for k in range(6)) > 0.95 * len(x)
    network.save(tmp_path / "stack.keras")
    assert_close(keras.saving.load_model(tmp_path / "stack.keras")(x), network(x))


@pytest.mark.parametrize(
    ("x", "message"),
    [(np.zeros((99, 5)), "not all zero"), (np.full((99, 5), np.nan), "finite"), (np.ones((99, 2, 5)), "shape")],
)
def test_unusable_data_is_named(x, message):
    with pytest.raises(ValueError, match=message):
        ko.HOPE(3, 2).fit(x)


def test_patch_features_equal_a_loop_in_numpy(rng, monkeypatch):
    images = rng.random((5, 7, 9, 2)).astype("float32")
    images[0] = 0.3
    layer = ko.PatchFeatures(keras.layers.Dense(3, "relu", bias_initializer="ones"), 4)
    found, expected = layer(images), np.zeros((5, 2, 2, 3))
    for row, column in np.ndindex(4, 6):
        patches = images[:, row : row + 4, column : column + 4].reshape(5, -1).astype(float)
        patches -= patches.mean(1, keepdims=True)
        patches /= np.maximum(np.linalg.norm(patches, axis=1, keepdims=True), 1e-3)
        expected[:, row // 2, column // 3] += array(layer.encoder(patches)) / 6
    assert_close(found, expected.reshape(5, -1))
    monkeypatch.setattr("keras_ocrnn.hope.patches._NUMBERS_AT_ONCE", 150)
    assert_close(layer(images), found)


def test_sampled_patches_are_those_that_the_layer_sees(rng):
    image = rng.random((1, 3, 3, 2)).astype("float32")
    assert_close(ko.hope.sample_patches(image, 1, 3), ko.PatchFeatures(keras.layers.Identity(), 3, 1)(image))


@pytest.mark.parametrize(
    ("name", "options"), [("kmeans", {}), ("spherical_kmeans", {}), ("movmf", {}), ("movmf", {"projection_dim": 4})]
)
def test_baselines_find_the_planted_clusters(name, options, planted):
    x, basis = planted[:2]
    layer = getattr(ko.hope.baselines, name)(x, 3, active=1 / 3, **options)
    features, truth = array(layer(x[x.any(1)])), (x[x.any(1)] @ basis).argmax(1)
    assert np.mean(features > 0) == pytest.approx(1 / 3, abs=0.01)
    assert sum(np.bincount(truth[features.argmax(1) == k]).max() for k in range(3)) > 0.97 * len(truth)
