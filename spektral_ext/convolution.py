"""Kipf and Welling's graph convolution."""

from typing import Any

import keras
import spektral

from spektral_ext.graphs import node_weights


@keras.saving.register_keras_serializable(package="spektral_ext")
class GCNConv(spektral.layers.GCNConv):
    """Spektral's `GCNConv`, `activation(a @ x @ kernel + bias)`, with the same arguments.

    Call arguments:
        inputs: `[x, a]`, where `a` comes from `GCNConv.preprocess` or `normalize_adjacency(a, True)`.
        mask: Which nodes are real. Padding is ignored in `x`, and is zero in the output.

    Example:

    ```python
    x, a = keras.Input((None, 15)), keras.Input((None, None))
    h = GCNConv(32, "relu")([keras.layers.Masking()(x), a])  # (batch, nodes, 32)
    ```
    """

    def call(self, inputs: Any, mask: Any = None) -> Any:
        x, a = inputs
        weights = node_weights(mask, x)
        if weights is None:
            return super().call([x, a])
        return super().call([x * weights, a]) * weights

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return keras.tree.flatten(mask)[0]

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        return (*input_shape[0][:-1], self.channels)
