"""The models in `stored/`, as users wrote them. `BUILDERS` are those of format 1.

Each was trained for three epochs on `data()` and saved. `expected.npz`, or a file of its own name, has its output then,
and after one more epoch.
"""

import keras
import numpy as np
from keras import layers

import keras_ocrnn as ko


def data():
    rng = np.random.default_rng(0)
    return rng.normal(size=(40, 9, 2)).astype("float32"), rng.normal(size=(40, 1)).astype("float32")


def night():
    """Noise in the shape of a night of features, on which the folder `sleep` was trained and scored."""
    rng = np.random.default_rng(0)
    features, stages = rng.normal(size=(300, 3)).astype("float32"), rng.integers(5, size=300)
    return ko.applications.sleep.Night("noise", "nobody", features, np.full(300, "ok"), stages)


@keras.saving.register_keras_serializable(package="tests")
class OwnModel(keras.Model):
    """Makes its recurrent layer itself, so that a saved file does not hold that layer's arguments."""

    def __init__(self, options=None, **kwargs):
        super().__init__(**kwargs)
        self.recurrent, self.head = ko.OrRNN(8, **options or {}), layers.Dense(1)

    def call(self, x):
        return self.head(self.recurrent(x))


@keras.saving.register_keras_serializable(package="tests")
class Oscillator(keras.Layer):
    """A user's layer whose weight has the name of ours."""

    def build(self, input_shape):
        self.omega = self.add_weight(name="omega", shape=input_shape[-1:], initializer="ones")

    def call(self, x):
        return keras.ops.sin(self.omega * x)


def spellings(**options):
    stack = [
        ko.OrRNNCell(5, return_sequences=True, dropout=0.1, **options),
        layers.RNN(ko.PdRNNCell(4, update="coordinate"), return_sequences=True),
        layers.RNN([ko.PdRNNCell(3, "tanh", **options), ko.ScoRNNCell(3, use_bias=False, **options)], True),
        layers.Bidirectional(ko.ScoRNN(4, ko.fading_relu, **options)),
    ]
    model = keras.Sequential([keras.Input((None, 2)), *stack, layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model


def two_optimizers(**options):
    model = ko.OCRNNModel([keras.Input((None, 2)), Oscillator(), ko.OrRNN(6, **options), layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse", recurrent_optimizer=keras.optimizers.Adam(0.1), rebase_every=4)
    return model


def subclassed(**options):
    model = OwnModel(options)
    model(data()[0])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model


def forgetting():
    """Of format 2. Its weights are stored relative to the numbers of each role, and it holds those fixed."""
    stack = [ko.OrRNN(17, return_sequences=True), ko.PdRNNCell(72, memory=30, return_sequences=True), ko.ScoRNN(8)]
    model = keras.Sequential([keras.Input((None, 2)), *stack, layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.01), "mse")
    return model


def rotations():
    """Of format 2. Its weights are stored relative to speeds and gains, and it holds those fixed."""
    slow = ko.LogSpaced(2, 400)
    stack = [
        ko.RotationRNN(6, return_sequences=True, time_constant_initializer=slow, memory=500),
        layers.RNN(ko.RotationRNNCell(4, use_bias=False), return_sequences=True),
        ko.RotationStack(8, dropout=0, time_constant_initializer=slow),
    ]
    model = keras.Sequential([keras.Input((None, 2)), *stack, layers.Dense(1)])
    model.compile(keras.optimizers.Adam(0.001), "mse")
    return model


BUILDERS = {"spellings": spellings, "two_optimizers": two_optimizers, "subclassed": subclassed}
