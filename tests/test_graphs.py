"""`spektral_ext`: the layers against NumPy, superpixels against scikit-image, and the autoencoder."""

import keras
import numpy as np
import pytest
import scipy.sparse
import scipy.special
import skimage
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from helpers import array, assert_close
from hypothesis import given
from hypothesis import strategies as st

import keras_ocrnn as ko
import spektral_ext as se
from spektral_ext import slic

POOLS = [se.MinCutPool, se.DMoNPool]


def graph(nodes, seed=0):
    rng = np.random.default_rng([nodes, seed])
    a = np.triu(rng.random((nodes, nodes)) < 0.4, 1)
    return rng.normal(size=(nodes, 3)).astype("float32"), (a + a.T).astype("float32")


def selection(pool, x):
    kernel, bias = pool.get_weights()
    return scipy.special.softmax(x @ kernel + bias, -1)


@pytest.mark.parametrize("mode", ["batch", "single", "sparse"])
def test_convolution_and_mincut_follow_the_equations(mode):
    x, a = graph(9)
    inputs = [x[None], a[None]] if mode == "batch" else [x, a]
    inputs = [tf.constant(inputs[0]), (tf.sparse.from_dense if mode == "sparse" else tf.constant)(inputs[1])]
    convolution, pool = se.GCNConv(4, "tanh", bias_initializer="ones"), se.MinCutPool(3, return_selection=True)
    assert_close(np.squeeze(convolution(inputs)), np.tanh(a @ x @ convolution.get_weights()[0] + 1))
    outputs = pool(inputs)
    s = selection(pool, x)
    pooled = s.T @ a @ s * (1 - np.eye(3))
    pooled /= np.sqrt(np.outer(pooled.sum(0), pooled.sum(0)))
    assert_close([np.squeeze(t) for t in outputs], [s.T @ x, pooled, s])
    cut = -np.trace(s.T @ a @ s) / np.trace(s.T @ np.diag(a.sum(0)) @ s)
    assert_close(pool.losses, [cut, np.linalg.norm(s.T @ s / np.linalg.norm(s.T @ s) - np.eye(3) / 3**0.5)])
    assert_close([np.squeeze(t) for t in se.Unpool()(outputs)], [s @ s.T @ x, s @ pooled @ s.T])


def test_dmon_losses_equal_spektrals_own():
    x, a = (tf.constant(t) for t in se.pad_graphs([graph(9), graph(9, 1)]))
    pool = se.DMoNPool(3, mlp_hidden=[4], return_selection=True)
    _, pooled, s = pool([x, a])
    expected = pool.modularity_loss(a, s, pooled), 0.1 * pool.collapse_loss(a, s)
    assert_close(pool.losses, [np.mean(loss) for loss in expected])


def test_the_filter_equals_spektrals_own():
    assert_close(se.normalize_adjacency(graph(9)[1], self_loops=True), se.GCNConv.preprocess(graph(9)[1]))


def network(pool):
    x, a = keras.Input((None, 3), name="x"), keras.Input((None, None), name="a")
    h = se.GCNConv(5, "sigmoid", bias_initializer="ones")([keras.layers.Masking(9.0)(x), a])
    h, back = se.Unpool()(pool(3, mlp_hidden=[4], return_selection=True)([h, a]))
    return keras.Model([x, a], keras.layers.GlobalAveragePooling1D()(se.GCNConv(2)([h, back])))


def padded(nodes, extra):
    """Padding that holds features and edges, which only the mask can hide."""
    x, a = graph(nodes)
    return [np.pad(x, [(0, extra), (0, 0)], constant_values=9)[None], np.pad(a, (0, extra), constant_values=1)[None]]


@pytest.mark.parametrize("pool", POOLS)
def test_padding_changes_neither_outputs_nor_losses(pool):
    model = network(pool)
    expected = model(padded(6, 0)), model.losses
    assert len(expected[1]) == 2
    assert_close((model(padded(6, 5)), model.losses), expected)


@pytest.mark.parametrize("pool", POOLS)
def test_fit_reload_and_tflite(pool, tmp_path):
    model, inputs = network(pool), padded(6, 2)
    model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(inputs, np.ones((1, 2)), epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    model.save(tmp_path / "m.keras")
    report = ko.export.to_tflite(keras.saving.load_model(tmp_path / "m.keras"), tmp_path / "m.tflite")
    x, a = padded(7, 4)
    assert_close(
        Interpreter(model_path=str(report.path)).get_signature_runner()(x=x, a=a)["output"], model([x, a]), 1e-4
    )


@pytest.mark.parametrize("pool", POOLS)
def test_a_graph_without_edges_has_finite_gradients(pool):
    layer = pool(3)
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(layer([tf.ones((1, 4, 2)), tf.zeros((1, 4, 4))])[1]) + sum(layer.losses)
    assert all(np.isfinite(g).all() for g in tape.gradient(loss, layer.trainable_weights))


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 40), st.sampled_from([2, 256, 65536]))
def test_superpixel_graphs_equal_scikit_image_and_numpy(height, width, segments, levels):
    image = (np.random.default_rng(levels).integers(levels, size=(height, width, 3)) / levels).astype("float32")
    x, a, labels = se.superpixel_graph(image, segments)
    assert len(x) == labels.max() + 1 == skimage.measure.label(labels + 1, connectivity=1).max() <= segments
    statistics = np.mean, np.std, np.max, np.min, np.median
    assert_close(x, np.array([[f(image[labels == k], 0) for f in statistics] for k in range(len(x))]).reshape(-1, 15))
    edges = skimage.graph.RAG(labels, connectivity=2).edges
    assert {tuple(pair) for pair in np.argwhere(a)} == {*edges, *(pair[::-1] for pair in edges)}


def test_superpixels_fit_a_photograph_as_well_as_scikit_images():
    image = skimage.data.astronaut()[::2, ::2]
    assert (
        np.abs(slic.to_lab(image / np.float32(255), 1.0).transpose(1, 2, 0) - skimage.color.rgb2lab(image)).max() < 0.3
    )

    def spread(labels):
        return np.sqrt(np.mean((skimage.color.label2rgb(labels + 1, image / 255, kind="avg") - image / 255) ** 2))

    labels = se.superpixel_graph(image).labels
    assert spread(labels) < 1.05 * spread(skimage.segmentation.slic(image, 256))
    assert np.mean(se.superpixel_graph(image / 510).labels == labels) > 0.99


def test_image_types_agree(rng):
    grey = rng.integers(256, size=(20, 30), dtype="uint8")
    for image in grey.astype("uint16") * 257, np.dstack([grey] * 4), grey[..., None]:
        assert_close(se.superpixel_graph(image, 6), se.superpixel_graph(grey, 6))
    with pytest.raises(ValueError, match="NaN"):
        se.superpixel_graph(grey * np.nan)


def rings(count, seed):
    """Rings of 8 to 12 nodes, whose features turn once around a circle."""
    graphs = []
    for n, phase in zip(8 + np.arange(count) % 5, np.random.default_rng(seed).random(count), strict=True):
        angles, ring = 2 * np.pi * (np.arange(n) / n + phase), np.roll(np.eye(n), 1, 0)
        graphs.append((np.c_[np.cos(angles), np.sin(angles)], scipy.sparse.csr_array(ring + ring.T)))
    return graphs


@pytest.mark.parametrize(("decoder", "clusters"), [("features", (6, 4)), ("inner_product", ())])
def test_the_autoencoder_learns_what_is_normal(decoder, clusters, tmp_path, rng):
    vgae = se.VGAE(clusters, 16, 4, decoder)
    vgae.compile(keras.optimizers.Adam(0.01), steps_per_execution=8)
    logs = vgae.fit(se.pad_graphs(rings(64, 0)), batch_size=8, epochs=15, verbose=0).history
    parts = [logs[name] for name in ("reconstruction", "kl", "cut", "orthogonality")]
    assert_close(np.sum(parts, 0), np.array(logs["loss"]), 1e-4)
    normal, odd = rings(10, 1), [(rng.permutation(x) * (1 + (decoder == "features")), a) for x, a in rings(10, 1)]
    scores = vgae.score(se.pad_graphs(normal))
    assert scores.max() < vgae.score(se.pad_graphs(odd)).min()
    vgae.save(tmp_path / "m.keras")
    loaded, wide = keras.saving.load_model(tmp_path / "m.keras"), se.pad_graphs(normal, 20)
    assert_close(loaded.score(wide, batch_size=3), scores)
    assert not array(loaded(wide))[:, 12:].any()
    assert ko.export.to_tflite(loaded, tmp_path / "m.tflite", representative_data=wide).error < 1e-4
