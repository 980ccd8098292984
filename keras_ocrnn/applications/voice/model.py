"""The network, and its training on frames of features."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import soxr
import tensorflow as tf
from keras import layers

from keras_ocrnn.applications import batch, scoped
from keras_ocrnn.applications.recurrent import recurrent_layer
from keras_ocrnn.signals.voice import VoiceFeatures

SPEEDS = (1.0, 0.94, 1.06)  # Training also hears each clip a little slower and faster.
_BATCH, _FRAMES = 64, 64
# In standard deviations: noise on each frame, on a clip's summary, and a shift of all its frames alike.
_FRAME_NOISE, _SUMMARY_NOISE, _SHIFT = 0.3, 0.6, 0.7
_DROPOUT = 0.2


def front_end(sample_rate: int, periodicity: bool, fmin: float) -> VoiceFeatures:
    """Frames of 32 ms every 16 ms, up to the frequency where resamplers begin to differ."""
    length = sample_rate * 32 // 1000
    return VoiceFeatures(
        sample_rate,
        20,
        length,
        length // 2,
        fmin=fmin,
        fmax=0.45 * sample_rate,
        periodicity=periodicity,
        name="features",
    )


def frames_of(front: VoiceFeatures, waveforms: Sequence[np.ndarray], verbose: bool) -> list[list[np.ndarray]]:
    """For each clip, the frames that are not silent, at each of `SPEEDS`."""
    run = tf.function(lambda x: front(x[None])[0], autograph=False).get_concrete_function(tf.TensorSpec([None]))

    def work(x: np.ndarray) -> list[np.ndarray]:
        versions = [run(tf.constant(x if speed == 1 else soxr.resample(x, speed, 1))).numpy() for speed in SPEEDS]
        return [frames[frames.any(1)] for frames in versions]

    return list(batch.progress(batch.in_parallel(work, waveforms), "features", verbose, len(waveforms)))


def padded(sequences: Sequence[np.ndarray]) -> np.ndarray:
    return keras.utils.pad_sequences(sequences, dtype="float32", padding="post")


def _head(cell: str, mean: np.ndarray, variance: np.ndarray, classes: int) -> keras.Model:
    """Returns the probabilities, then those of each branch, which is trained by itself.

    One branch is the recurrence over frames; the LSTM has as many trained parameters as the others. The
    second sees only each feature's mean and spread, and steadies the result when there are few clips.
    """
    frames = keras.Input((None, len(mean)))
    x = layers.Normalization(mean=mean.tolist(), variance=variance.tolist())(layers.Masking()(frames))

    h = layers.Dropout(_DROPOUT)(layers.Dense(48, "relu")(layers.GaussianNoise(_FRAME_NOISE)(x)))
    # Keras's LSTM obeys a mask but says that it does not, and so warns and does not pass it on.
    mask, recurrence = keras.ops.any(keras.ops.not_equal(frames, 0), -1), recurrent_layer(cell, 56, 16)
    recurrence.supports_masking = True
    h = layers.GlobalAveragePooling1D()(recurrence(h, mask=mask), mask=mask)

    first, second = (layers.GlobalAveragePooling1D()(power) for power in (x, layers.Multiply()([x, x])))
    spread = keras.ops.log(keras.ops.relu(second - first * first) + 0.01)
    summary = layers.BatchNormalization(momentum=0.9, center=False, scale=False)(layers.Concatenate()([first, spread]))
    summary = layers.Dense(48, "gelu")(layers.GaussianNoise(_SUMMARY_NOISE)(summary))

    logits = [layers.Dense(classes)(layers.Dropout(_DROPOUT)(branch)) for branch in (h, summary)]
    return keras.Model(frames, [layers.Softmax()(z) for z in (layers.Average()(logits), *logits)])


def fit_head(
    frames: Sequence[list[np.ndarray]], labels: np.ndarray, cell: str, steps: int | None, seed: int, verbose: bool
) -> keras.Model:
    """A model from padded frames to probabilities. Each class is drawn as often as the others."""
    rng, counts = np.random.default_rng(seed), np.bincount(labels)
    if steps is not None and steps < 1:
        raise ValueError(f"Training needs at least one step. Received: {steps=}")
    steps = steps or int(np.clip(40 * len(labels) * np.log2(len(counts)) / _BATCH, 200, 20_000))
    every = np.concatenate([versions[0] for versions in frames])
    deviation = every.std(0) + 1e-3
    with scoped.seeded(seed):
        whole = _head(cell, every.mean(0), deviation**2, len(counts))
    model = keras.Model(whole.input, whole.outputs[1:])
    rate = keras.optimizers.schedules.CosineDecay(5e-3, steps)
    loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
    model.compile(keras.optimizers.AdamW(rate, 0.1, global_clipnorm=1), [loss, loss])

    def crop(clip: int) -> Any:
        version = frames[clip][rng.integers(len(SPEEDS))]
        return version[rng.integers(max(len(version) - _FRAMES, 0) + 1) :][:_FRAMES]

    chances = 1 / counts[labels] / np.count_nonzero(counts)
    for _ in batch.progress(range(steps), "training", verbose):
        chosen = rng.choice(len(labels), _BATCH, p=chances)
        x = keras.utils.pad_sequences([crop(clip) for clip in chosen], _FRAMES, "float32", "post")
        x += _SHIFT * rng.standard_normal(x[:, :1].shape, "float32") * deviation * x.any(-1, keepdims=True)
        model.train_on_batch(x, [np.eye(len(counts), dtype="float32")[labels[chosen]]] * 2)
    return keras.Model(whole.input, whole.outputs[0], name="head")
