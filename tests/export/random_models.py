"""Seeded random models, from all the layers that can stream."""

from typing import NamedTuple

import keras
import numpy as np
from helpers import stirred
from keras import layers, ops

import keras_ocrnn as ko


class Drawn(NamedTuple):
    """A model is `head(body(x))`, and `body` returns sequences."""

    body: keras.Model
    head: keras.Model
    ending: str
    model: keras.Model
    x: np.ndarray


class _Builder:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def convolution(self, x, keep_length=False):
        kind, size = self.pick(layers.Conv1D, layers.SeparableConv1D, layers.DepthwiseConv1D), self.pick(1, 2, 3, 4, 5)
        paddings = ["same", *["valid"] * (not keep_length), *["causal"] * (kind is layers.Conv1D)]
        options = self.pick(
            {"strides": 1 if keep_length else self.pick(1, 2, 3)}, {"dilation_rate": self.pick(1, 2, 3)}
        )
        filters = () if kind is layers.DepthwiseConv1D else (x.shape[-1] if keep_length else self.pick(2, 4, 6),)
        return kind(
            *filters, size, padding=self.pick(*paddings), activation=self.pick(None, "relu", "tanh"), **options
        )(x)

    def pooling(self, x):
        kind = self.pick(layers.MaxPooling1D, layers.AveragePooling1D)
        return kind(self.pick(2, 3, 4), self.pick(1, 2, 3), self.pick("valid", "same"))(x)

    def padding(self, x):
        return self.pick(layers.ZeroPadding1D, layers.Cropping1D)((self.pick(0, 1, 3), self.pick(0, 2)))(x)

    def reshape(self, x):
        """Halves or doubles the rate, and spells out the length if there is one."""
        length, width = x.shape[1:]
        if length and length % 2 == 0:
            return layers.Reshape((length // 2, 2 * width))(x)
        return layers.UpSampling1D(2)(x) if width % 2 else layers.Reshape((2 * length if length else -1, width // 2))(x)

    def per_step(self, x):
        return self.pick(
            layers.Dense(x.shape[-1], "elu"),
            layers.BatchNormalization(),
            layers.Dropout(0.5),
            layers.TimeDistributed(layers.Dense(x.shape[-1])),
            lambda x: x * ops.sigmoid(x),
        )(x)

    def recurrence(self, x, return_sequences=True):
        units = x.shape[-1] + x.shape[-1] % 2
        options = {"return_sequences": return_sequences}
        return self.pick(
            lambda: ko.OrRNN(units, **options),
            lambda: ko.ScoRNN(units, memory="lossless", **options),
            lambda: ko.PdRNNCell(units, memory=50, **options),
            lambda: ko.RotationRNN(units, **options),
            lambda: layers.GRU(units, **options),
            lambda: layers.LSTM(units, **options),
        )()(x)

    def stack(self, x):
        return ko.RotationStack(4, 2, return_sequences=True)(x)

    def skip(self, x):
        branch = self.pick(self.recurrence, lambda x: self.convolution(x, keep_length=True))(x)
        return (layers.Add() if branch.shape == x.shape else layers.Concatenate())([x, branch])

    def front(self, length):
        """The input, the first sequence of features, and data."""
        kind = self.pick("floats", "floats", "masked", "tokens", "waveform")
        if kind == "tokens":
            inputs = keras.Input((length,), dtype="int32")
            features = layers.Embedding(7, 4, mask_zero=self.pick(False, True))(inputs)
            return inputs, features, lambda *shape: self.rng.integers(7, size=shape).astype("int32")
        if kind == "waveform":
            inputs = keras.Input((length and 8 * length,))
            features = ko.MFCC(8000, 4, 32, 8, 6, normalize=False, causal=self.pick(False, True))(inputs)
            scaled = layers.Rescaling(0.1)(features)
            return inputs, scaled, lambda rows, steps: self.rng.normal(size=(rows, 8 * steps)).astype("float32")

        def floats(*shape):
            return (self.rng.normal(size=(*shape, 3)) * (self.rng.random((*shape, 1)) > 0.1)).astype("float32")

        inputs = keras.Input((length, 3))
        return inputs, layers.Masking()(inputs) if kind == "masked" else inputs, floats

    def head(self, shape):
        ending = self.pick("sequence", "last", "mean", "max", "flatten" if shape[0] else "mean")
        inputs = keras.Input(shape)
        summary = {
            "sequence": lambda x: x,
            "last": lambda x: self.recurrence(x, return_sequences=False),
            "mean": layers.GlobalAveragePooling1D(),
            "max": layers.GlobalMaxPooling1D(),
            "flatten": layers.Flatten(),
        }[ending](inputs)
        return keras.Model(inputs, layers.Dense(3, bias_initializer="ones")(summary)), ending


def draw(seed):
    keras.utils.set_random_seed(seed)
    builder = _Builder(seed)
    steps = builder.pick(60, 61, 72)
    inputs, x, data = builder.front(builder.pick(None, steps))
    kinds = [builder.convolution] * 2 + [builder.skip] * 2 + [builder.pooling, builder.padding, builder.reshape]
    kinds += [builder.per_step, builder.recurrence, builder.stack]
    batch = data(6, steps)
    for _ in range(builder.pick(2, 3, 4)):
        if keras.Model(inputs, x := builder.pick(*kinds)(x))(batch).shape[1] < 20:
            break
    body = stirred(keras.Model(inputs, x), 0.03)
    body(batch, training=True)  # Sets the statistics of the stacks.
    head, ending = builder.head(x.shape[1:])
    return Drawn(body, head, ending, keras.Model(inputs, head(x)), batch)
