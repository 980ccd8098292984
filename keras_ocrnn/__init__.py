"""Orthogonal recurrent layers for Keras 3."""

from keras_ocrnn import applications, diagnostics, export, hope, pickling, tasks
from keras_ocrnn.hope.generative import HOPE
from keras_ocrnn.hope.layers import HOPEConv2D, HOPEDense
from keras_ocrnn.hope.patches import PatchFeatures
from keras_ocrnn.hope.penalty import OrthogonalPenalty
from keras_ocrnn.native.choice import use_path
from keras_ocrnn.orthogonal.initializers import BlockDiagonal
from keras_ocrnn.rnn.activations import NonPositive, fading_relu, modrelu
from keras_ocrnn.rnn.cell import OrthogonalCell
from keras_ocrnn.rnn.cells import OrRNNCell, PdRNNCell, ScoRNNCell
from keras_ocrnn.rnn.layers import OrRNN, OrthogonalRNN, PdRNN, ScoRNN
from keras_ocrnn.rnn.rotation.cell import RotationRNNCell
from keras_ocrnn.rnn.rotation.layer import RotationRNN
from keras_ocrnn.rnn.rotation.planes import LogSpaced
from keras_ocrnn.rnn.rotation.stack import RotationStack
from keras_ocrnn.rnn.step import StepWeights
from keras_ocrnn.rnn.traversal import find_cells
from keras_ocrnn.signals import amplitude  # noqa: F401 (registers the layers of stored sleep models)
from keras_ocrnn.signals.mfcc import MFCC
from keras_ocrnn.signals.voice import VoiceFeatures
from keras_ocrnn.training.model import OCRNNModel

pickling.register()

__all__ = [
    "HOPE",
    "MFCC",
    "BlockDiagonal",
    "HOPEConv2D",
    "HOPEDense",
    "LogSpaced",
    "NonPositive",
    "OCRNNModel",
    "OrRNN",
    "OrRNNCell",
    "OrthogonalCell",
    "OrthogonalPenalty",
    "OrthogonalRNN",
    "PatchFeatures",
    "PdRNN",
    "PdRNNCell",
    "RotationRNN",
    "RotationRNNCell",
    "RotationStack",
    "ScoRNN",
    "ScoRNNCell",
    "StepWeights",
    "VoiceFeatures",
    "applications",
    "diagnostics",
    "export",
    "fading_relu",
    "find_cells",
    "hope",
    "modrelu",
    "tasks",
    "use_path",
]
