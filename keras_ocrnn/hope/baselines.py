"""The encoders that the slides compare HOPE with.

Each function takes patches from `sample_patches` and returns a built layer for `PatchFeatures`, with
the share `active` of its features above zero. Blank patches are left out of the fit.
"""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ocrnn.hope.bessel import log_vmf_normalizer
from keras_ocrnn.hope.generative import threshold_for
from keras_ocrnn.hope.mixtures import concentration_for

_ROWS = 4096  # Taken at once, and for the start and the threshold.


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class Nearness(keras.layers.Dense):
    """`activation(bias − |x − μ_k|)`, where the μ_k are the kernel's columns."""

    def call(self, inputs: Any) -> Any:
        lengths = ops.sum(inputs * inputs, -1, keepdims=True) + ops.sum(ops.square(self.kernel), 0)
        return self.activation(self.bias - ops.sqrt(ops.maximum(lengths - 2 * ops.matmul(inputs, self.kernel), 1e-12)))


def _unit(x: np.ndarray) -> np.ndarray:
    return x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12)


def _shuffled(patches: Any) -> np.ndarray:
    patches = np.asarray(patches, "float32")
    return np.random.default_rng(0).permutation(patches[patches.any(1)])


def _layer(kind: Any, kernel: np.ndarray, bias: np.ndarray, x: np.ndarray, active: float) -> Any:
    linear, layer = kind(len(bias), dtype="float32"), kind(len(bias), activation="relu", dtype="float32")
    for one in linear, layer:
        one.build((None, len(kernel)))
    linear.set_weights([kernel, bias])
    layer.set_weights([kernel, bias - threshold_for(linear(x[:_ROWS]), active)])
    return layer


def _expectation_maximization(x: np.ndarray, components: int, passes: int, hard: bool) -> tuple[Any, Any]:
    """The kernel and bias that score unit vectors under a movMF or, if `hard`, spherical k-means."""
    from sklearn.cluster import kmeans_plusplus

    directions = kmeans_plusplus(x[: max(_ROWS, 8 * components)], components, random_state=0)[0]
    kernel, bias = directions.T, np.zeros(components, "float32")
    for number in range(passes):
        sums, counts = directions * 1e-3, np.full(components, 2e-3, "float32")  # So that no component is empty.
        for rows in np.array_split(x, len(x) // _ROWS + 1):
            scores = rows @ kernel + bias
            scores -= scores.max(1, keepdims=True)
            shares = (scores == 0).astype("float32") if hard or not number else np.exp(np.maximum(scores, -60))
            shares /= shares.sum(1, keepdims=True)
            sums, counts = sums + shares.T @ rows, counts + shares.sum(0)
        directions = _unit(sums)
        kernel = directions.T
        if not hard:
            kappa = concentration_for(np.linalg.norm(sums, axis=1) / counts, x.shape[1])
            kernel = kernel * kappa
            bias = np.log(counts / counts.sum()) + ops.convert_to_numpy(log_vmf_normalizer(kappa, x.shape[1]))
    return kernel, bias


def kmeans(patches: Any, components: int, passes: int = 10, active: float = 0.1) -> Nearness:
    """max(0, ε − |x − μ_k|), with scikit-learn's k-means."""
    from sklearn.cluster import KMeans, kmeans_plusplus

    x = _shuffled(patches)
    start = kmeans_plusplus(x[: max(_ROWS, 8 * components)], components, random_state=0)[0]
    centres = KMeans(components, init=start, max_iter=passes).fit(x).cluster_centers_
    return _layer(Nearness, centres.T, np.zeros(components), x, active)


def spherical_kmeans(patches: Any, components: int, passes: int = 10, active: float = 0.1) -> keras.layers.Dense:
    """max(0, x·μ_k − ε), with centres of length 1."""
    x = _unit(_shuffled(patches))
    return _layer(keras.layers.Dense, *_expectation_maximization(x, components, passes, True), x, active)


def movmf(
    patches: Any, components: int, passes: int = 10, active: float = 0.1, projection_dim: int | None = None
) -> keras.layers.Dense:
    """max(0, log π_k + log C(|μ_k|) + z·μ_k − ε) by EM; with `projection_dim`, after scikit-learn's PCA."""
    from sklearn.decomposition import PCA

    x = _unit(_shuffled(patches))
    basis = PCA(projection_dim).fit(x).components_.T if projection_dim else np.eye(x.shape[1], dtype="float32")
    z = x @ basis
    kernel, bias = _expectation_maximization(_unit(z), components, passes, False)
    return _layer(keras.layers.Dense, basis @ kernel / np.sqrt(np.mean(np.sum(z**2, 1))), bias, x, active)
