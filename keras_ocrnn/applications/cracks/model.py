"""The network that scores a tile's graph: what the autoencoder cannot rebuild, against what it usually cannot."""

from typing import Any

import keras
import numpy as np
from keras import ops

from keras_ocrnn.applications.cracks.images import NODES
from spektral_ext import VGAE

_WORST_NODES = 12  # Of a whole tile. A pit or a pebble fills fewer superpixels, and a crack more.
_RIDGE = 0.3  # Keeps faint directions, such as JPEG's colour noise, from counting as much as the main ones.


@keras.saving.register_keras_serializable(package="keras_ocrnn")
class TileScorer(keras.Layer):
    """`[x, a]` to a score for the tile and one for each node."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.vgae = VGAE(name="vgae")

    def build(self, input_shape: Any) -> None:
        self.vgae.build(input_shape)
        self.mean = self.add_weight((15,), "zeros", trainable=False, name="mean")
        self.deviation = self.add_weight((15,), "ones", trainable=False, name="deviation")
        self.whitening = self.add_weight((15, 15), "identity", trainable=False, name="whitening")

    def features(self, x: Any, a: Any) -> Any:
        """Each statistic relative to the tile's own colour, so that exposure and white balance drop out."""
        present = ops.max(a, -1, keepdims=True)  # Every superpixel has a neighbour, and padding has none.
        colour = ops.sum(x[..., 12:], 1, keepdims=True) / ops.maximum(ops.sum(present, 1, keepdims=True), 1)
        ratios = x / (ops.concatenate([colour] * 5, -1) + 1e-6)
        logs = ops.log(ratios + 0.1)
        features = ops.concatenate([logs[..., :3], ratios[..., 3:6], logs[..., 6:]], -1)
        return (features - self.mean) / self.deviation * present

    def standardize(self, features: np.ndarray) -> None:
        """Takes the scale of each feature from real nodes, as `features` gave them before."""
        self.mean.assign(features.mean(0, dtype="float64"))
        self.deviation.assign(features.std(0, dtype="float64") + 1e-3)

    def whiten(self, residuals: np.ndarray) -> None:
        """Takes the usual size and shape of the autoencoder's errors from real nodes."""
        variances, axes = np.linalg.eigh(residuals.T.astype("float64") @ residuals / len(residuals))
        self.whitening.assign(axes / np.sqrt(variances + _RIDGE * variances.mean() + 1e-6))

    def residuals(self, x: Any, a: Any) -> Any:
        features = self.features(x, a)
        return features - self.vgae([features, a])

    def rate(self, residuals: Any, a: Any) -> tuple[Any, Any]:
        """A node scores by how far its error exceeds the tile's mean, so that a rough surface is no defect."""
        present = ops.max(a, -1)
        count = ops.maximum(ops.sum(present, -1, keepdims=True), 1)
        errors = ops.sqrt(ops.sum(ops.square(ops.matmul(residuals, self.whitening)), -1))
        nodes = ops.relu(errors - ops.sum(errors, -1, keepdims=True) / count)
        weights = ops.clip(
            ops.maximum(count * (_WORST_NODES / NODES), 3) - np.arange(_WORST_NODES, dtype="float32"), 0, 1
        )
        return ops.sum(ops.top_k(nodes, _WORST_NODES)[0] * weights, -1) / ops.sum(weights, -1), nodes

    def call(self, inputs: Any) -> Any:
        return self.rate(self.residuals(*inputs), inputs[1])

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[0][:1], input_shape[0][:2]


def as_model(scorer: TileScorer) -> keras.Model:
    inputs = {"x": keras.Input((NODES, 15), name="x"), "a": keras.Input((NODES, NODES), name="a")}
    score, nodes = scorer([inputs["x"], inputs["a"]])
    return keras.Model(inputs, {"score": score, "nodes": nodes}, name="cracks")
