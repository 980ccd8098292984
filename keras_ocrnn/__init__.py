"""Orthogonal recurrent layers for Keras 3."""

from keras_ocrnn import export
from keras_ocrnn.native.choice import use_path
from keras_ocrnn.orthogonal.initializers import BlockDiagonal
from keras_ocrnn.rnn.activations import NonPositive, modrelu
from keras_ocrnn.rnn.cells import OrRNNCell, OrthogonalCell, PdRNNCell, ScoRNNCell
from keras_ocrnn.rnn.layers import OrRNN, OrthogonalRNN, PdRNN, ScoRNN

__all__ = [
    "BlockDiagonal",
    "NonPositive",
    "OrRNN",
    "OrRNNCell",
    "OrthogonalCell",
    "OrthogonalRNN",
    "PdRNN",
    "PdRNNCell",
    "ScoRNN",
    "ScoRNNCell",
    "export",
    "modrelu",
    "use_path",
]
