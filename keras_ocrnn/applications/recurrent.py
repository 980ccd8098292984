"""The recurrent layers that an application can be built on."""

import keras

from keras_ocrnn.orthogonal.initializers import BlockDiagonal
from keras_ocrnn.rnn.activations import fading_relu
from keras_ocrnn.rnn.layers import OrRNN, PdRNN, ScoRNN

_ORTHOGONAL = {"orRNN": (OrRNN, "orthographic"), "pdRNN": (PdRNN, "polar"), "scoRNN": (ScoRNN, "cayley")}
CELLS = (*_ORTHOGONAL, "LSTM")


def cell_name(cell: str) -> str:
    """`cell` in its usual spelling."""
    for name in CELLS:
        if name.lower() == cell.lower():
            return name
    raise ValueError(f"Argument `cell` must be one of {', '.join(CELLS)}. Received: cell={cell!r}")


def recurrent_layer(cell: str, units: int, lstm_units: int, fading: bool = True) -> keras.Layer:
    """A layer that returns sequences.

    These signals are smooth, so W starts with slow rotations. Unless the caller scores in windows like
    those of training, the state has to be `fading`: under plain ReLU it drifts over a day of wake.
    """
    if (name := cell_name(cell)) == "LSTM":
        return keras.layers.LSTM(lstm_units, return_sequences=True)
    kind, retraction = _ORTHOGONAL[name]
    slow = BlockDiagonal(retraction, 0.5)
    activation = fading_relu if fading else "relu"
    return kind(
        units, activation, return_sequences=True, negative_ones=0, recurrent_initializer=slow, memory="lossless"
    )
