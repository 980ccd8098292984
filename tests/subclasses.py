"""Cells as a user might subclass them, each with the step that it stands for in NumPy."""

import keras
import numpy as np
from helpers import array, forgetting_step, lively, modrelu, step_of, thesis_step
from keras import ops

import keras_ocrnn as ko


class Damped(ko.OrRNNCell):
    def recurrent_matrix(self):
        return 0.5 * ops.transpose(super().recurrent_matrix())

    def in_numpy(self):
        weights = 0.5 * array(ko.OrRNNCell.recurrent_matrix(self)).T, array(self.kernel), array(self.bias)
        if self.memory == "lossless":
            return thesis_step(*weights)
        return forgetting_step(*weights, array(self.time_constants()), array(self.forgetting.gains()))


class Saturating(ko.PdRNNCell):
    def activate(self, z, bias):
        return ops.tanh(super().activate(z, bias))

    def in_numpy(self):
        w, kernel, bias = array(self.recurrent_matrix()), array(self.kernel), array(self.bias)
        return lambda x, h: np.tanh(modrelu(x @ kernel + h @ w, bias))


class Smoothed(ko.ScoRNNCell):
    """Has a weight of its own, which starts at zero."""

    def build(self, input_shape):
        super().build(input_shape)
        self.share = self.add_weight(name="share", shape=(self.units,), initializer="zeros")

    def prepare(self):
        share = self.share + np.arange(self.units, dtype="float32") / 20
        return super().prepare()._replace(carry=share, inflow=1 - share)

    def in_numpy(self):
        step, share = step_of(self), array(self.share) + np.arange(self.units) / 20
        return lambda x, h: share * h + (1 - share) * step(x, h)


class Residual(ko.OrRNNCell):
    def step(self, weights, projected, state):
        return 0.5 * super().step(weights, projected, state) + 0.25 * state

    def in_numpy(self):
        step = step_of(self)
        return lambda x, h: 0.5 * step(x, h) + 0.25 * h


SUBCLASSES = {
    "recurrent_matrix": (Damped, None),
    "recurrent_matrix, lossless": (Damped, "lossless"),
    "activate": (Saturating, "lossless"),
    "prepare": (Smoothed, "lossless"),
    "step": (Residual, None),
}


def subclassed_layer(overridden, spelling):
    """A layer of 9 units that returns sequences."""
    cell_class, memory = SUBCLASSES[overridden]
    options = {"memory": memory, **lively(9)}
    if spelling == "wrapped":
        return keras.layers.RNN(cell_class(9, **options), return_sequences=True)
    kind = cell_class if spelling == "bare" else type("OwnLayer", (ko.OrthogonalRNN,), {"cell_class": cell_class})
    return kind(9, return_sequences=True, **options)
