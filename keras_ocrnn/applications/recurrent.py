"""The recurrent layers that an application can be built on."""

import keras

from keras_ocrnn.rnn.layers import OrRNN, PdRNN, ScoRNN

_ORTHOGONAL = {"orRNN": OrRNN, "pdRNN": PdRNN, "scoRNN": ScoRNN}
CELLS = (*_ORTHOGONAL, "LSTM")


def cell_name(cell: str) -> str:
    """`cell` in its usual spelling."""
    for name in CELLS:
        if name.lower() == cell.lower():
            return name
    raise ValueError(f"Argument `cell` must be one of {', '.join(CELLS)}. Received: cell={cell!r}")


def recurrent_layer(cell: str, units: int, lstm_units: int) -> keras.Layer:
    """A layer that returns sequences."""
    if (name := cell_name(cell)) == "LSTM":
        return keras.layers.LSTM(lstm_units, return_sequences=True)
    return _ORTHOGONAL[name](units, return_sequences=True)
