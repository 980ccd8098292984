"""Spektral layers that work on Keras 3, superpixel graphs, and a variational graph autoencoder."""

try:
    import spektral  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f'`spektral_ext` needs {error.name}. In a clone, run: pip install ".[cracks]"', name=error.name
    ) from error

from spektral_ext.convolution import GCNConv
from spektral_ext.graphs import normalize_adjacency, pad_graphs
from spektral_ext.pooling import DMoNPool, MinCutPool, Unpool
from spektral_ext.superpixels import SuperpixelGraph, superpixel_graph
from spektral_ext.vgae import VGAE

__all__ = [
    "VGAE",
    "DMoNPool",
    "GCNConv",
    "MinCutPool",
    "SuperpixelGraph",
    "Unpool",
    "normalize_adjacency",
    "pad_graphs",
    "superpixel_graph",
]
