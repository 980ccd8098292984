"""Finds layers and cells inside a model."""

import keras

from keras_ocrnn.rnn.base_cell import BaseCell
from keras_ocrnn.rnn.rotation.stack import RotationStack


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    """`layer` and every layer inside it, outer ones first."""
    # Keras has no public walk that enters layers which are not models; the export tests guard this one.
    return list(layer._flatten_layers())


def find_cells(model: keras.Layer) -> list[BaseCell]:
    """Every built cell of ours in a model or layer, at any depth."""
    return [layer for layer in all_layers(model) if isinstance(layer, BaseCell) and layer.built]


def find_stacks(model: keras.Layer) -> list[RotationStack]:
    """Every built `RotationStack`. Its blocks share their weights, and are not cells."""
    return [layer for layer in all_layers(model) if isinstance(layer, RotationStack) and layer.built]
