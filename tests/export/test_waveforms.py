"""Models that begin with `MFCC`."""

from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import assert_close
from keras import layers
from zoo import rnn, run_tflite, sequential

import keras_ocrnn as ko
from keras_ocrnn.export import ExportError, StreamingRunner


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.tflite"


@pytest.fixture
def clips(rng):
    """Tones in noise, as long as 1,000 to 2,000 samples, and padded with zeros."""
    time = np.arange(2000)
    x = np.sin(time * rng.uniform(0.1, 1, (12, 1))) * rng.uniform(0.05, 0.5, (12, 1)) + rng.normal(0, 0.01, (12, 2000))
    return (x * (time < rng.integers(1000, 2000, (12, 1)))).astype("float32")


def listener(length=None, **options):
    front = ko.MFCC(8000, 8, 128, 50, 16, **options)
    return sequential(front, layers.Normalization(mean=-20, variance=400), rnn(return_sequences=True), shape=(length,))


@pytest.mark.parametrize(("quantize", "tolerance"), [(None, 1e-4), ("int8", 0.03)])
def test_causal_frames_stream_without_delay_also_in_tflite_micro(quantize, tolerance, clips, file):
    model = listener(causal=True)
    clips[0, :700] = 0
    report = ko.export.to_tflite(model, file, True, quantize, clips)
    assert (report.hop, report.delay, report.window) == (50, 0, None)
    assert_close(StreamingRunner(file).run(clips), model(clips), tolerance)
    pytest.importorskip("tflite_micro")
    assert ko.export.to_c_header(file, file.with_suffix(".h")).error < tolerance


def test_centred_frames_come_half_a_frame_late(clips, file):
    model, x = listener(normalize=False), clips[:, :1000]
    x[:, 500:] *= 1e-3  # These frames meet the floor that the loud ones have set.
    assert ko.export.to_tflite(model, file, streaming=True).delay == 100
    assert_close(StreamingRunner(file).run(x), model(x)[:, :-2], 1e-4)


@pytest.mark.parametrize("normalize", [True, False])
def test_a_layer_that_needs_its_clip_gets_the_last_window(normalize, clips, file):
    model = keras.Sequential([listener(normalize=normalize), layers.GlobalAveragePooling1D()])
    model.build((None, None))
    report = ko.export.to_tflite(model, file, streaming=True, representative_data=clips)
    assert (report.hop, report.window, report.warm_up, report.delay) == (250, 2000, 2000, 0)
    stream = np.concatenate([clips, clips[::-1, :250]], 1)
    assert_close(StreamingRunner(file).run(stream), np.stack([model(clips), model(stream[:, 250:])], 1), 1e-4)
    with pytest.raises(ExportError, match="causal=True"):
        ko.export.to_c_header(file, file.with_suffix(".h"))


@pytest.mark.parametrize("quantize", ["float16", "int8"])
def test_the_voice_model_keeps_its_front_end_exact_on_padded_clips(quantize, clips, file):
    model = keras.saving.load_model(Path(__file__).parents[2] / "saved_models" / "spoken_digits" / "model.keras")
    report = ko.export.to_tflite(model, file, quantize=quantize, representative_data=clips)
    assert_close(run_tflite(report, clips), model(clips), 0.03)
