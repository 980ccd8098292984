"""The network: an encoder of single epochs, then a recurrence across the night."""

from typing import Any

import keras
from keras import layers

from keras_ocrnn.applications.recurrent import recurrent_layer
from keras_ocrnn.applications.sleep.hypnograms import STAGES
from keras_ocrnn.applications.sleep.recordings import SAMPLES
from keras_ocrnn.signals.amplitude import RelativeLevel, SplitAmplitude

# The first and later convolutions' channels, the code of an epoch, and the units of an orthogonal layer and an LSTM.
SIZES = {"small": (16, 24, 48, 48, 28), "thesis": (64, 128, 36, 80, 48)}
# The first convolution's stride (it is 8 strides long), its pooling, the later ones' length, and the last pooling.
_BRANCHES = (6, 8, 8, 4), (50, 4, 6, 2)
_DROPOUT = 0.15


def _branch(x: Any, size: str, stride: int, pool: int, later: int, last_pool: int) -> Any:
    """Two-dimensional layers of height 1 treat every epoch of the night in one call."""

    def convolve(x: Any, channels: int, length: int, pool: int = 1) -> Any:
        x = layers.Conv2D(channels, (1, length), padding="same", use_bias=False)(x)
        x = layers.MaxPooling2D((1, pool))(x) if pool > 1 else x
        return layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))

    # Samples folded into channels make the strided convolution a plain one, whose gradient is 80 times as fast.
    x = convolve(layers.Reshape((-1, SAMPLES // stride, stride))(x), SIZES[size][0], 8, pool)
    x = convolve(convolve(x, SIZES[size][1], later), SIZES[size][1], later)
    # The small model averages over the epoch, where the thesis keeps every position.
    x = (layers.MaxPooling2D((1, last_pool)) if size == "thesis" else layers.AveragePooling2D((1, x.shape[2])))(x)
    return layers.Reshape((-1, x.shape[2] * x.shape[3]))(x)


def build_model(
    cell: str = "orRNN", size: str = "small", causal: bool = False, features: int | None = None
) -> keras.Model:
    """An untrained model from (nights, epochs, 3000) to the probabilities (nights, epochs, 5).

    Args:
        cell: `"orRNN"`, `"pdRNN"`, `"scoRNN"` or `"LSTM"`.
        size: `"small"`, under 60,000 parameters, or `"thesis"`, about 530,000.
        causal: Whether an epoch's stage depends on earlier epochs only, so that the model can stream.
        features: The width of the input if it is features, for a dense encoder in place of the convolutions.
    """
    if size not in SIZES:
        raise ValueError(f"Argument `size` must be one of {', '.join(SIZES)}. Received: size={size!r}")
    _, _, width, units, lstm_units = SIZES[size]
    inputs = keras.Input((None, features or SAMPLES))
    if features:
        code, level = layers.Dense(96, "gelu")(inputs), []
    else:
        shape, *level = SplitAmplitude()(inputs)
        code = layers.Concatenate()([_branch(shape, size, *branch) for branch in _BRANCHES])
        code = layers.Dense(width, "relu")(layers.Dropout(_DROPOUT)(code))
    encoder = keras.Model(inputs, [code, *level], name="encoder")

    codes = [keras.Input(part.shape[1:]) for part in encoder.outputs]
    x = layers.Dropout(_DROPOUT)(codes[0])
    if level:
        x = layers.Concatenate()([x, layers.RNN(RelativeLevel(), return_sequences=True)(codes[1])])
    x = layers.Conv1D(48, 5, padding="causal" if causal else "same", activation="gelu")(x)
    x, recurrence = layers.Dropout(_DROPOUT)(x), recurrent_layer(cell, units, lstm_units)
    x = layers.Concatenate()([(recurrence if causal else layers.Bidirectional(recurrence))(x), x])
    x = layers.Dense(len(STAGES), "softmax")(layers.Dense(48, "gelu")(layers.Dropout(_DROPOUT)(x)))
    context = keras.Model(codes, x, name="context")

    night = keras.Input(inputs.shape[1:])
    return keras.Model(night, context(keras.tree.flatten(encoder(night))), name="sleep")
