"""The MFCC layer against librosa, and the periodicity features."""

import keras
import librosa
import numpy as np
import pytest
import scipy.signal
from helpers import array, assert_close, gradients

import keras_ocrnn as ko


@pytest.mark.parametrize(
    ("rate", "count", "length", "hop", "mels", "band"),
    [(16000, 20, 512, 256, 40, (0, None)), (8000, 13, 256, 80, 23, (100, 3500))],
)
@pytest.mark.parametrize("prepared", [True, False])
def test_mfcc_equals_librosa_on_each_clip_of_a_padded_batch(rate, count, length, hop, mels, band, prepared, path, rng):
    clips = [rng.normal(0.1, 0.2, 4000), np.r_[np.zeros(900), np.sin(np.arange(1660) / 3.0) + 0.1]]
    layer = ko.MFCC(rate, count, length, hop, mels, *band, preemphasis=0.97 * prepared, normalize=prepared)
    x = keras.utils.pad_sequences(clips, dtype="float32", padding="post")
    for clip, found, mask in zip(clips, array(layer(x)), array(layer.compute_mask(x)), strict=True):
        y = scipy.signal.lfilter([1, -0.97], 1, librosa.util.normalize(clip - clip.mean())) if prepared else clip
        options = {"n_fft": length, "hop_length": hop, "n_mels": mels, "fmin": band[0], "fmax": band[1]}
        expected = librosa.feature.mfcc(y=y, sr=rate, n_mfcc=count, window="hamming", htk=True, **options).T
        assert_close(found[mask > 0], expected, 1e-4)


def test_a_causal_frame_equals_librosa_s_on_its_own_samples(path, rng):
    x = (rng.normal(size=1050) * np.repeat([1e-5, 0, 1], 350)).astype("float32")
    layer = ko.MFCC(8000, 13, 256, 80, 23, causal=True)
    y = np.r_[np.zeros(256 - 80), scipy.signal.lfilter([1, -0.97], 1, x)]
    options = {"sr": 8000, "n_mfcc": 13, "n_fft": 256, "n_mels": 23, "window": "hamming", "htk": True, "center": False}
    expected = [librosa.feature.mfcc(y=y[start : start + 256], **options)[:, 0] for start in range(0, 13 * 80, 80)]
    assert_close(layer(x[None])[0], np.array(expected), 1e-4)
    assert np.flatnonzero(array(layer.compute_mask(x[None]))[0] == 0).tolist() == [7]
    assert ko.MFCC.from_config(layer.get_config()).causal


@pytest.mark.parametrize(
    ("kind", "options"), [(ko.MFCC, {"normalize": True}), (ko.MFCC, {"hop": 999}), (ko.VoiceFeatures, {})]
)
def test_what_cannot_be_causal_is_refused(kind, options):
    with pytest.raises(ValueError, match="causal"):
        kind(8000, causal=True, **options)


@pytest.mark.parametrize("kind", [ko.MFCC, ko.VoiceFeatures])
def test_padding_silence_and_reload(kind, path, tmp_path, rng):
    masking = [keras.layers.Masking()] * (kind is ko.VoiceFeatures)
    model = keras.Sequential([keras.Input((None,)), kind(8000, 8, 256, 100), *masking, ko.OrRNN(4)])
    x = rng.normal(size=(2, 1234)).astype("float32")
    model.save(tmp_path / "m.keras")
    assert_close(keras.saving.load_model(tmp_path / "m.keras")(np.pad(x * 1e-3, [(0, 0), (0, 700)])), model(x), 1e-4)
    assert np.isfinite(array(model(x * 0))).all()


def test_a_layer_before_the_mfcc_is_trained(rng):
    x, slopes = rng.normal(size=(2, 40)).astype("float32"), []
    model = keras.Sequential([keras.Input((40,)), keras.layers.Dense(40), ko.MFCC(8000, 4, 16, 8, 4)])
    start = model.get_weights()
    for path in "auto", "portable":
        model.set_weights(start)
        model.compile(keras.optimizers.SGD(1e-3), "mae")
        with ko.use_path(path):
            model.train_on_batch(x, np.zeros((2, 6, 4)))
        slopes.append((model.get_weights()[0] - start[0]) / 1e-3)
    assert np.abs(slopes[1]).max() > 0.1
    assert_close(*slopes, 2e-3)


def test_noise_fills_the_valleys_and_lowers_the_cepstral_peak(rng):
    pulses = np.arange(8000) % 100 == 0
    x = (pulses + np.array([[0.001], [0.01], [0.1]]) * rng.normal(size=8000)).astype("float32")
    features = array(ko.VoiceFeatures(16000)(x))[:, 3:-3].mean(1)
    assert (np.diff(features[:, 22:37], axis=0) < 0).all()


def test_phases_are_the_planted_ones_at_either_polarity():
    harmonics, phases = np.arange(1, 31), np.r_[0, 0.5, 0.3, 1, np.zeros(26)]
    x = np.cos(2 * np.pi * 160 * np.outer(np.arange(8000) / 16000, harmonics) + phases).sum(1).astype("float32")
    found = array(ko.VoiceFeatures(16000, preemphasis=0)(np.stack([x, -x])))[:, 10, -6:]
    angles = np.diff(phases[:4])
    assert_close(found, np.tile(np.c_[np.cos(angles), np.sin(angles)].ravel(), (2, 1)), 0.01)


@pytest.mark.parametrize("samples", [100] if keras.config.backend() == "jax" else [1, 100, 30_001])
def test_both_paths_give_the_same_frames_masks_and_gradients(samples, rng):
    x = (rng.normal(size=(8, samples)) * (np.arange(samples) < np.linspace(0, samples, 8)[:, None])).astype("float32")
    layer, found = ko.MFCC(8000, 10, 64, 24, 20), []
    for path in "auto", "portable":
        with ko.use_path(path):
            model = keras.Sequential([keras.Input((None,)), layer])
            slopes = gradients(layer, lambda f, x: keras.ops.sum(f(x)[..., 1]), x[-1:])[: samples > 1]
            found.append([layer(x), model.predict_on_batch(x), array(layer.compute_mask(x)), slopes])
    assert_close(*found, 2e-3)
