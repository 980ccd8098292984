"""Random models in every mode, held to Keras. `EXPORT_SEEDS=0-200 pytest ...` draws more of them."""

import os
from importlib.util import find_spec

import numpy as np
import pytest
import tensorflow as tf
from firmware import needs_compiler, on_host
from helpers import assert_close
from random_models import draw
from zoo import older_interpreter, run_tflite

import keras_ocrnn as ko
import ocrnn_runner

MODES = {None: 1e-4, "float16": 5e-3, "dynamic": 0.05, "int8": 0.1}
SEEDS = range(*map(int, os.environ.get("EXPORT_SEEDS", "4").split("-")))


def assert_streams_as_keras(drawn, report, tolerance, found):
    """Works out from the report alone which of Keras's steps must have come."""
    x = drawn.x
    taken = x.shape[1] - (x.shape[1] + report.lead) % report.steps_per_call
    if report.warm_up > taken:
        assert (report.delay > 0, drawn.ending) == (True, "flatten")
        assert found.shape[1] == 0
    elif drawn.ending == "sequence":
        expected = drawn.model(x[:, :taken])
        assert (found.shape[1] < expected.shape[1]) == (report.delay > 0)
        assert_close(found, expected[:, : found.shape[1]], tolerance)
    elif report.delay == 0:
        assert_close(found[:, -1], drawn.model(x[:, :taken]), tolerance)
    else:
        # The summary is that of a beginning of the body's output, which is shorter by the delay.
        steps, ends = drawn.body(x[:, :taken]), []
        for missing in range(1, min(steps.shape[1], 16 * report.delay + 1)):
            part = steps[:, :-missing]
            if hasattr(steps, "_keras_mask"):
                part._keras_mask = steps._keras_mask[:, :-missing]
            ends.append(np.asarray(drawn.head.call(part)))
        assert_close(found[:, -1], min(ends, key=lambda end: np.abs(end - found[:, -1]).max()), tolerance)


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("seed", SEEDS)
def test_every_mode_equals_keras(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(ocrnn_runner, "Interpreter", older_interpreter)  # The export itself tries the newest.
    drawn, file = draw(seed), tmp_path / "model.tflite"
    model, x = drawn.model, drawn.x
    hop = None
    for number, (quantize, tolerance) in enumerate(MODES.items()):
        steps_per_call = hop and hop * (1 + (seed + number) % 3)
        options = {"steps_per_call": steps_per_call, "integer_io": quantize == "int8" and seed % 4 == 1}
        report = ko.export.to_tflite(model, file, True, quantize, x, overwrite=True, **options)
        runner = ko.export.StreamingRunner(report.path)
        found = np.concatenate([runner.run(piece) for piece in np.split(x, [1, 2, 9, 9, 30], axis=1)], 1)
        assert_streams_as_keras(drawn, report, tolerance, found)
        hop = report.hop
        # Micro runs no MFCC of whole clips, nor the mask that `Concatenate` makes up for an input without one.
        if (
            quantize == (None, "int8")[seed % 2]
            and find_spec("tflite_micro")
            and not {"RFFT2D", "FILL"} & set(report.ops)
        ):
            assert ko.export.to_c_header(file, tmp_path / "model.h").error < 0.02

    quantize = list(MODES)[seed % len(MODES)]
    report = ko.export.to_tflite(model, file, False, quantize, x, overwrite=True)
    assert_close(run_tflite(report, x), model(x), MODES[quantize])
    served = tf.saved_model.load(ko.export.to_saved_model(model, tmp_path / "served", True, x).path)
    assert_close(served.signatures["serving_default"](input=x)["output"], model(x), 1e-4)


@needs_compiler
@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("seed", SEEDS)
def test_c_equals_keras(seed, tmp_path):
    drawn, file = draw(seed), tmp_path / "model.c"
    for quantize in None, "int8":
        integer_io = bool(quantize and seed % 2)
        report = ko.export.to_c(drawn.model, file, quantize, drawn.x, integer_io=integer_io, overwrite=True)
        assert_streams_as_keras(drawn, report, MODES[quantize], on_host(file, drawn.x))
