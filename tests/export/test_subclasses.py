"""Exports of a user's own cells."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import SPELLINGS, assert_close, cell_of, reference
from subclasses import SUBCLASSES, subclassed_layer
from zoo import floats, run_tflite, sequential

import keras_ocrnn as ko


@pytest.mark.parametrize(("overridden", "spelling"), list(zip(SUBCLASSES, SPELLINGS * 2, strict=False)))
def test_every_export_computes_the_subclass_s_step(overridden, spelling, tmp_path):
    layer, x = subclassed_layer(overridden, spelling), floats(3, 12)
    model, cell = sequential(layer), cell_of(layer)
    expected = reference(cell, x, step=cell.in_numpy())[0]

    assert_close(run_tflite(ko.export.to_tflite(model, tmp_path / "whole.tflite"), x), expected, 1e-4)
    for quantize, tolerance in (None, 1e-4), ("int8", 0.05):
        report = ko.export.to_tflite(model, tmp_path / f"{quantize}.tflite", True, quantize, x)
        assert_close(ko.export.StreamingRunner(report.path).run(x), expected, tolerance)
    served = tf.saved_model.load(ko.export.to_saved_model(model, tmp_path / "served").path)
    assert_close(served.signatures["serving_default"](input=x), expected, 1e-4)


def test_a_changed_call_is_exported_as_keras_s_loop_runs_it(tmp_path):
    class Negated(ko.OrRNNCell):
        def call(self, sequences, states=None, training=False):
            output, states = super().call(sequences, states, training=training)
            return -output, states

    model, x = sequential(keras.layers.RNN(Negated(6))), floats(3, 12)
    found = run_tflite(ko.export.to_tflite(model, tmp_path / "model.tflite"), x)
    assert_close(np.negative(found[0]), reference(model.layers[0].cell, x)[1], 1e-4)
