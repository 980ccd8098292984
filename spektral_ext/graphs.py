"""Padded batches of graphs, and their masks."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import scipy.sparse
import tensorflow as tf


def pad_graphs(graphs: Sequence[Any], nodes: int | None = None) -> list[np.ndarray]:
    """`[x, a]` of shapes (graphs, nodes, features) and (graphs, nodes, nodes), filled up with zeros.

    Args:
        graphs: Tuples that begin with a graph's node features and its dense or sparse adjacency.
        nodes: The size to pad to. Defaults to that of the largest graph.
    """
    largest = max((len(graph[0]) for graph in graphs), default=0)
    nodes = nodes or largest
    if not 0 < largest <= nodes:
        raise ValueError(f"Expected graphs of 1 to {nodes or 'any number of'} nodes. The largest has {largest}.")
    x = np.zeros((len(graphs), nodes, np.shape(graphs[0][0])[1]), "float32")
    a = np.zeros((len(graphs), nodes, nodes), "float32")
    for i, (features, adjacency, *_) in enumerate(graphs):
        n = len(features)
        x[i, :n], a[i, :n, :n] = features, adjacency.toarray() if scipy.sparse.issparse(adjacency) else adjacency
    return [x, a]


def node_weights(mask: Any, x: Any) -> Any:
    """1 for a node and 0 for padding, shaped to multiply `x`; or `None`. Takes Keras's masks and Spektral's."""
    mask = keras.tree.flatten(mask)[0]
    if mask is None:
        return None
    mask = tf.cast(mask, x.dtype)
    return mask if mask.shape.rank == x.shape.rank else tf.expand_dims(mask, -1)


def real_nodes(x: Any, a: Any) -> Any:
    """Booleans (..., nodes): a node with no feature and no edge is padding."""
    return tf.reduce_max(tf.abs(x), -1) + tf.cast(tf.reduce_max(a, -1), x.dtype) > 0


def normalize_adjacency(a: Any, self_loops: bool = False) -> Any:
    """D^-1/2 A D^-1/2 of dense adjacencies. With `self_loops`, of A + I, which is what `GCNConv` takes."""
    a = tf.convert_to_tensor(a)
    a = a if a.dtype.is_floating else tf.cast(a, tf.float32)
    if self_loops:
        a += identity_like(a)
    scale = tf.math.rsqrt(tf.reduce_sum(a, -1, keepdims=True) + 1e-12)
    return a * scale * tf.linalg.matrix_transpose(scale)


def identity_like(a: Any) -> Any:
    """The identity matrix, from operators that TFLite has for a size that is not known yet."""
    index = tf.range(a.shape[-1] or tf.shape(a)[-1])
    return tf.cast(tf.equal(tf.expand_dims(index, 1), index), a.dtype)
