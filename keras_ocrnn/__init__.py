"""Orthogonal recurrent layers for Keras 3."""

from keras_ocrnn import diagnostics, export, tasks
from keras_ocrnn.native.choice import use_path
from keras_ocrnn.orthogonal.initializers import BlockDiagonal
from keras_ocrnn.rnn.activations import NonPositive, modrelu
from keras_ocrnn.rnn.cell import OrthogonalCell, find_cells
from keras_ocrnn.rnn.cells import OrRNNCell, PdRNNCell, ScoRNNCell
from keras_ocrnn.rnn.layers import OrRNN, OrthogonalRNN, PdRNN, ScoRNN
from keras_ocrnn.training.model import OCRNNModel

__all__ = [
    "BlockDiagonal",
    "NonPositive",
    "OCRNNModel",
    "OrRNN",
    "OrRNNCell",
    "OrthogonalCell",
    "OrthogonalRNN",
    "PdRNN",
    "PdRNNCell",
    "ScoRNN",
    "ScoRNNCell",
    "diagnostics",
    "export",
    "find_cells",
    "modrelu",
    "tasks",
    "use_path",
]
