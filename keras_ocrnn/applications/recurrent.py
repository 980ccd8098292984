"""The recurrent layers that an application can be built on."""

import keras

from keras_ocrnn.orthogonal.initializers import BlockDiagonal
from keras_ocrnn.rnn.layers import OrRNN, PdRNN, ScoRNN

_ORTHOGONAL = {"orRNN": (OrRNN, "orthographic"), "pdRNN": (PdRNN, "polar"), "scoRNN": (ScoRNN, "cayley")}
CELLS = (*_ORTHOGONAL, "LSTM")


def cell_name(cell: str) -> str:
    """`cell` in its usual spelling."""
    for name in CELLS:
        if name.lower() == cell.lower():
            return name
    raise ValueError(f"Argument `cell` must be one of {', '.join(CELLS)}. Received: cell={cell!r}")


def recurrent_layer(cell: str, units: int, lstm_units: int) -> keras.Layer:
    """A layer that returns sequences. These signals are smooth and soon outdated: W starts slow, and ReLU forgets."""
    if (name := cell_name(cell)) == "LSTM":
        return keras.layers.LSTM(lstm_units, return_sequences=True)
    kind, retraction = _ORTHOGONAL[name]
    slow = BlockDiagonal(retraction, 0.5)
    return kind(units, "relu", return_sequences=True, negative_ones=0, recurrent_initializer=slow)
