"""The hierarchical variational graph autoencoder of the thesis's section 5.3.2."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from spektral_ext.convolution import GCNConv
from spektral_ext.graphs import identity_like, normalize_adjacency, real_nodes
from spektral_ext.pooling import MinCutPool, Unpool

_DECODERS = ("features", "inner_product")
_LOSSES = ("reconstruction", "kl", "cut", "orthogonality")


def _node_mean(values: Any, weights: Any) -> Any:
    return tf.reduce_sum(values * weights, -1) / tf.maximum(tf.reduce_sum(weights, -1), 1)


@keras.saving.register_keras_serializable(package="spektral_ext")
class VGAE(keras.Model):
    """Convolves and pools a graph down to a few Gaussian codes, and unpools those to rebuild it.

    It takes padded batches `[x, a]` with the plain adjacency, as `pad_graphs` makes them. A node with
    no feature and no edge is padding. `fit([x, a])` needs no targets, and no `compile` for Adam. It
    logs the four losses. Codes are sampled in training only, so that outputs and scores repeat.

    Args:
        clusters: The number of nodes after each pooling. With `()`, each node has its own code.
        channels: The width of the convolutions.
        latent_dim: The size of a code.
        decoder: `"features"` returns x rebuilt, and learns by squared error. `"inner_product"` is
            Kipf's: it returns the probability of each edge, and learns by balanced cross-entropy.
        kl_weight: The weight of the codes' mean KL divergence from the standard normal.

    Example:

    ```python
    vgae = VGAE()
    vgae.fit([x, a], epochs=20)  # (graphs, nodes, features), (graphs, nodes, nodes)
    scores = vgae.score([x, a])  # (graphs,)
    ```
    """

    def __init__(
        self,
        clusters: Sequence[int] = (32, 8),
        channels: int = 32,
        latent_dim: int = 8,
        decoder: str = "features",
        kl_weight: float = 0.01,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if decoder not in _DECODERS:
            raise ValueError(f"Argument `decoder` must be one of {_DECODERS}. Received: decoder={decoder!r}")
        if min(*clusters, channels, latent_dim) < 1:
            raise ValueError(f"Sizes must be positive. Received: {clusters=}, {channels=}, {latent_dim=}")
        self.clusters, self.channels, self.latent_dim = tuple(clusters), channels, latent_dim
        self.decoder, self.kl_weight = decoder, kl_weight
        levels = range(len(clusters) + 1)
        # A convolution blurs a node with its neighbours, so each has a skip connection beside it.
        self.encoders = [GCNConv(channels) for _ in levels]
        self.skips = [keras.layers.Dense(channels, use_bias=False) for _ in levels]
        self.pools = [MinCutPool(k, return_selection=True) for k in clusters]
        self.code, self.unpool = keras.layers.Dense(2 * latent_dim), Unpool()
        self.decoders = [keras.layers.Dense(channels, "elu") for _ in levels]
        self.seeds = keras.random.SeedGenerator()
        self.trackers = [keras.metrics.Mean(name=name) for name in _LOSSES]

    def build(self, input_shape: Any) -> None:
        shapes = [tuple(shape) for shape in input_shape if isinstance(shape, Sequence | tf.TensorShape)]
        if [len(shape) for shape in shapes] != [3, 3]:
            raise ValueError(
                "VGAE takes `[x, a]` of shapes (graphs, nodes, features) and (graphs, nodes, nodes), as "
                f"`pad_graphs` makes them. Received shapes: {input_shape}"
            )
        features = shapes[0][-1]
        self.head = keras.layers.Dense(features if self.decoder == "features" else self.latent_dim)
        with tf.init_scope():
            self._rebuild([tf.ones((1, 2, features)), tf.ones((1, 2, 2))], False)

    def _rebuild(self, inputs: Any, training: bool) -> tuple[Any, Any, Any]:
        """The decoder's output (for edges, logits), the node weights, and each graph's KL divergence."""
        h, a = (tf.cast(t, self.compute_dtype) for t in inputs)
        mask = real_nodes(h, a)
        weights = present = tf.cast(mask, h.dtype)
        selections = []
        for level, (encoder, skip) in enumerate(zip(self.encoders, self.skips, strict=True)):
            h = tf.nn.elu(encoder([h, normalize_adjacency(a, self_loops=True)], mask=mask) + skip(h))
            if level < len(self.pools):
                h, a, s = self.pools[level]([h, normalize_adjacency(a)], mask=mask)
                h /= tf.expand_dims(tf.reduce_sum(s, 1), -1) + 1e-3  # Means, so that a graph's size does not matter.
                selections.append(s)
                mask, present = None, tf.ones_like(h[..., 0])
        z, log_variance = tf.split(self.code(h), 2, -1)
        kl = _node_mean(tf.reduce_sum(tf.exp(log_variance) + z * z - 1 - log_variance, -1) / 2, present)
        if training:
            z += tf.exp(log_variance / 2) * keras.random.normal(tf.shape(z), dtype=z.dtype, seed=self.seeds)
        for decoder in self.decoders:
            z = decoder(z)
            if selections:
                z = self.unpool([z, selections.pop()])
        output = self.head(z)
        return output if self.decoder == "features" else tf.matmul(output, output, transpose_b=True), weights, kl

    def _errors(self, inputs: Any, output: Any, weights: Any) -> Any:
        x, a = (tf.cast(t, output.dtype) for t in inputs)
        if self.decoder == "features":
            return tf.reduce_mean(tf.square(x - output), -1) * weights
        pairs, edges = tf.expand_dims(weights, 1) * (1 - identity_like(a)), tf.cast(a > 0, a.dtype)
        missed, invented = tf.nn.softplus(-output), tf.nn.softplus(output)
        return (_node_mean(missed, pairs * edges) + _node_mean(invented, pairs * (1 - edges))) / 2 * weights

    def call(self, inputs: Any, training: bool = False) -> Any:
        output, weights, kl = self._rebuild(inputs, training)
        self.add_loss(tf.reduce_mean(_node_mean(self._errors(inputs, output, weights), weights)))
        self.add_loss(self.kl_weight * tf.reduce_mean(kl))
        if self.decoder == "inner_product":
            output = tf.sigmoid(output) * tf.expand_dims(weights, 1)
        return output * tf.expand_dims(weights, -1)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return input_shape[self.decoder != "features"]

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> Any:
        parts = [*self.losses[:2], *(sum(pool.losses[i] for pool in self.pools) for i in range(2))]
        for tracker, part in zip(self.trackers, parts, strict=True):
            tracker.update_state(part)
        return super().compute_loss(x, y, y_pred, sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return self.get_metrics_result()

    def fit(self, *args: Any, **kwargs: Any) -> Any:
        if not self.compiled:
            self.compile("adam")
        return super().fit(*args, **kwargs)

    fit.__doc__ = keras.Model.fit.__doc__

    def node_errors(self, inputs: Any, batch_size: int = 32) -> np.ndarray:
        """(graphs, nodes): each node's share of the reconstruction loss, and zero for padding."""
        if not self.built:
            raise ValueError("This VGAE has no weights yet. Call `fit` first.")
        batches = ([array[i : i + batch_size] for array in inputs] for i in range(0, len(inputs[0]), batch_size))
        return np.concatenate([self._errors(batch, *self._rebuild(batch, False)[:2]) for batch in batches])

    def score(self, inputs: Any, batch_size: int = 32) -> np.ndarray:
        """(graphs,): the root of each graph's mean node error, the thesis's anomaly score."""
        errors = self.node_errors(inputs, batch_size)
        return np.sqrt(_node_mean(errors, tf.cast(real_nodes(*inputs), errors.dtype)))

    def get_config(self) -> dict[str, Any]:
        names = "clusters", "channels", "latent_dim", "decoder", "kl_weight"
        return keras.Layer.get_config(self) | {name: getattr(self, name) for name in names}
