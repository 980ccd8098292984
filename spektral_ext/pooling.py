"""Pooling by soft clusters, and its inverse."""

from typing import Any

import keras
import spektral
import tensorflow as tf
from spektral.layers import ops

from spektral_ext.graphs import identity_like, node_weights, normalize_adjacency


def _norm(x: Any, axis: Any) -> Any:
    """With a finite gradient at zero."""
    return tf.sqrt(tf.reduce_sum(tf.square(x), axis, keepdims=True) + 1e-20)


def _degrees(a: Any) -> Any:
    return tf.expand_dims(ops.degrees(a), -1)


class _SoftPool(keras.Layer):
    """Spektral's select, reduce and connect in the order that Keras 3 needs, with padding left out."""

    def build(self, input_shape: Any) -> None:
        super().build(input_shape)
        self.mlp.build((None, input_shape[0][-1]))

    def call(self, inputs: Any, mask: Any = None) -> Any:
        x, a, *index = inputs
        weights = node_weights(mask, x)
        s = x
        for layer in self.mlp.layers:
            s = layer(s)
        if weights is not None:
            s *= weights
        if not isinstance(a, tf.SparseTensor):
            a = tf.cast(a, s.dtype)
            if weights is not None:
                a *= weights * tf.linalg.matrix_transpose(weights)
        pooled = ops.matmul_at_b_a(s, a)
        for loss in self.cluster_losses(a, s, pooled):
            self.add_loss(tf.reduce_mean(loss))
        graphs = self.reduce_index(tf.reshape(index[0], [-1]), s) if index else None
        return self.get_outputs(self.reduce(x, s), self.finish(pooled), graphs, s)

    def finish(self, pooled: Any) -> Any:
        """The adjacency that is returned, from SᵀAS."""
        return pooled

    def compute_output_shape(self, input_shape: Any) -> list[tuple[Any, ...]]:
        *batch, nodes, features = input_shape[0]
        index = (None,) if len(input_shape) == 3 else None
        return self.get_outputs((*batch, self.k, features), (*batch, self.k, self.k), index, (*batch, nodes, self.k))

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """Every cluster is real. The selection has a row for each node."""
        return [None] * len(inputs) + [keras.tree.flatten(mask)[0]] * self.return_selection


@keras.saving.register_keras_serializable(package="spektral_ext")
class MinCutPool(_SoftPool, spektral.layers.MinCutPool):
    """Spektral's `MinCutPool`, with the same arguments. It adds the cut loss, then the orthogonality loss.

    Call arguments:
        inputs: `[x, a]`, with `a` from `normalize_adjacency`.
        mask: Which nodes are real. Padding changes neither outputs nor losses.

    Returns:
        SᵀX; SᵀAS without its diagonal, normalised; and with `return_selection`, S.

    Example:

    ```python
    x_pool, a_pool, s = MinCutPool(8, return_selection=True)([x, a])  # (b, 8, f), (b, 8, 8), (b, nodes, 8)
    ```
    """

    def cluster_losses(self, a: Any, s: Any, pooled: Any) -> list[Any]:
        volume = tf.reduce_sum(_degrees(a) * s * s, (-2, -1))
        gram = tf.matmul(s, s, transpose_a=True)
        apart = gram / _norm(gram, (-2, -1)) - identity_like(gram) / self.k**0.5
        return [-tf.linalg.trace(pooled) / (volume + 1e-12), _norm(apart, (-2, -1))]

    def finish(self, pooled: Any) -> Any:
        return normalize_adjacency(pooled * (1 - identity_like(pooled)))


@keras.saving.register_keras_serializable(package="spektral_ext")
class DMoNPool(_SoftPool, spektral.layers.DMoNPool):
    """Spektral's `DMoNPool`, with the same arguments. It adds Spektral's modularity loss, then the collapse loss.

    It is called like `MinCutPool`, with the plain adjacency, and returns SᵀAS as it is.
    """

    def cluster_losses(self, a: Any, s: Any, pooled: Any) -> list[Any]:
        edges = tf.size(a.values) if isinstance(a, tf.SparseTensor) else tf.math.count_nonzero(a, (-2, -1))
        twice = 2 * tf.maximum(tf.cast(edges, s.dtype), 1)
        expected = tf.reduce_sum(tf.square(tf.reduce_sum(_degrees(a) * s, -2)), -1) / twice
        sizes = tf.reduce_sum(s, -2)
        collapse = _norm(sizes, -1) * self.k**0.5 / tf.maximum(tf.reduce_sum(sizes, -1, keepdims=True), 1) - 1
        return [(expected - tf.linalg.trace(pooled)) / twice, self.collapse_regularization * collapse]


@keras.saving.register_keras_serializable(package="spektral_ext")
class Unpool(keras.Layer):
    """From clusters back to nodes: S X and S A Sᵀ.

    Call arguments:
        inputs: `[x_pool, a_pool, s]`, as a pooling layer returns them with `return_selection`; or
            `[x_pool, s]`, for S X alone.
    """

    def call(self, inputs: Any) -> Any:
        x, *a, s = inputs
        x = tf.matmul(s, x)
        return [x, tf.matmul(tf.matmul(s, a[0]), s, transpose_b=True)] if a else x

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        nodes = keras.tree.flatten(mask)[-1]
        return [nodes, None] if len(inputs) == 3 else nodes
