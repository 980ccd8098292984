"""Training a stager on nights, and using it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import scipy.stats
import tensorflow as tf

from keras_ocrnn.applications import batch, scoped, splits
from keras_ocrnn.applications.evaluation import Evaluation
from keras_ocrnn.applications.sleep.hypnograms import STAGES
from keras_ocrnn.applications.sleep.model import build_model
from keras_ocrnn.applications.sleep.nights import Night, read_night
from keras_ocrnn.applications.sleep.recordings import GOOD, SAMPLES
from keras_ocrnn.applications.sleep.staging import Staging
from keras_ocrnn.applications.store import Stored
from keras_ocrnn.files import PathLike

_EPOCHS_AT_ONCE = 96  # In the encoder, when scoring.
_WINDOW = 128
_BALANCE = 0.25  # A stage's weight is its frequency to the minus this.
_FEATURE_NOISE, _FEATURE_SHIFT = 0.1, 0.8  # In standard deviations: for each epoch, and for a whole window.


def _scaled(features: np.ndarray, scaling: dict[str, list[float]]) -> np.ndarray:
    floors = np.array(scaling["floor"])
    logs = np.log(np.maximum(features, np.where(floors > 0, floors, 1)))
    return (np.where(floors > 0, logs, features) - scaling["mean"]) / scaling["deviation"]


def _scaling_for(nights: Sequence[Night]) -> dict[str, list[float]]:
    """Positive, skewed features, such as energies and ratios, are taken as logarithms above a floor."""
    x = np.concatenate([night.x[night.quality == GOOD] for night in nights]).astype(float)
    skewed = np.array([column.min() > 0 and np.ptp(column) > 0 and scipy.stats.skew(column) > 1 for column in x.T])
    floors = (x.min(0) * skewed).tolist()
    x = _scaled(x, {"floor": floors, "mean": [0], "deviation": [1]})
    return {"floor": floors, "mean": x.mean(0).tolist(), "deviation": np.where(np.ptp(x, 0), x.std(0), 1).tolist()}


def _windows(inputs: list[np.ndarray], targets: list[np.ndarray], length: int, count: int, rng: Any) -> Any:
    """Random runs of epochs, in which those near a night's ends come as often as the rest."""
    sizes = np.array([len(y) for y in targets])
    x, y = np.zeros((count, length, inputs[0].shape[1]), "float32"), np.full((count, length), -1)
    for row, i in enumerate(rng.choice(len(sizes), count, p=sizes / sizes.sum())):
        start = np.clip(rng.integers(sizes[i]) - length // 2, 0, max(sizes[i] - length, 0))
        x[row, : sizes[i]], y[row, : sizes[i]] = inputs[i][start : start + length], targets[i][start : start + length]
    return x, y


@dataclasses.dataclass
class Stager(Stored):
    """A trained sleep stager. `Stager.load(folder)` reads one.

    Attributes:
        model: The network of `build_model`.
        causal: Whether it uses earlier epochs only.
        channel: The label of the channel it was trained on, if all nights had the same.
        scaling: For a model of features, how each is standardised.
    """

    application = "sleep"
    causal: bool
    channel: str | None
    scaling: dict[str, list[float]] | None

    def inputs(self, night: Night) -> np.ndarray:
        """What the network takes. Features come twice: on the training scale, and against the night's own."""
        expected = len(self.scaling["mean"]) if self.scaling else SAMPLES
        if night.x.shape[1] != expected:
            kind = f"{expected} features" if self.scaling else "the signal"
            raise ValueError(f"This model takes {kind} of each epoch, and {night.name} has {night.x.shape[1]} numbers.")
        usable = (night.quality == GOOD)[:, None]
        if not self.scaling:
            return night.x if usable.all() else night.x * usable
        x = _scaled(night.x, self.scaling) * usable
        count, total, squares = (np.cumsum(a, 0) if self.causal else np.sum(a, 0) for a in (usable, x, x * x))
        mean = total / (count + 1)  # With one imagined average epoch, for the first minutes.
        relative = (x - mean) / np.sqrt((squares + 1) / (count + 1) - mean**2)
        return np.clip(np.c_[x, relative * usable], -5, 5).astype("float32")

    @functools.cached_property
    def _context(self) -> Any:
        context = self.model.get_layer("context")
        specs = [tf.TensorSpec(code.shape) for code in context.inputs]
        return tf.function(lambda *codes: context(list(codes)), specs, autograph=False)

    def score(self, night: Night | PathLike, channel: str | None = None) -> Staging:
        """Stages a night, or the file of one. The channel defaults to the one it was trained on."""
        night = night if isinstance(night, Night) else read_night(night, channel=channel or self.channel)
        x, encoder = self.inputs(night), self.model.get_layer("encoder")
        parts = [
            keras.tree.flatten(encoder(x[None, i : i + _EPOCHS_AT_ONCE])) for i in range(0, len(x), _EPOCHS_AT_ONCE)
        ]
        codes = [np.concatenate(pieces, 1)[0] for pieces in zip(*parts, strict=True)]
        # A bidirectional model of features is scored in overlapping windows: in format 1 its state does not fade.
        length = min(len(x), _WINDOW if self.scaling and not self.causal else len(x))
        starts = np.unique([*range(0, len(x) - length, _WINDOW // 4), len(x) - length])
        rows, found = starts[:, None] + np.arange(length), np.zeros((len(x), len(STAGES)))
        shares = np.asarray(self._context(*(code[rows] for code in codes)))
        np.add.at(found, rows, shares * np.hanning(length + 2)[1:-1, None])
        found = np.where((night.quality == GOOD)[:, None], found, 1)
        return Staging(night, found / found.sum(1, keepdims=True))

    def fit(self, nights: Sequence[Night], steps: int, seed: int = 0, verbose: bool = False) -> None:
        """Trains the model further on random windows of the nights."""
        inputs, targets = [self.inputs(night) for night in nights], [night.targets for night in nights]
        counts = np.bincount(np.concatenate(targets) + 1, minlength=len(STAGES) + 1)[1:]
        weights = np.append((np.maximum(counts / counts.mean(), 0.01)) ** -_BALANCE, 0).astype("float32")
        # Another model around the same layers, so that the optimiser's state stays out of the stored one.
        model, rng = keras.Model(self.model.input, self.model.output), np.random.default_rng(seed)
        optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.CosineDecay(4e-3, steps), 0.05, global_clipnorm=1)
        model.compile(optimizer, keras.losses.CategoricalCrossentropy(label_smoothing=0.05))
        for _ in batch.progress(range(steps), "training", verbose):
            if self.scaling:
                x, y = _windows(inputs, targets, 64, 32, rng)
                x += _FEATURE_NOISE * rng.standard_normal(x.shape, "float32")
                x += _FEATURE_SHIFT * rng.standard_normal(x[:, :1].shape, "float32")
            else:  # Either polarity, and a shift of up to 3 s.
                x, y = _windows(inputs, targets, 32, 8, rng)
                x = np.roll(x.reshape(len(x), -1), rng.integers(-300, 300), 1).reshape(x.shape)
                x *= rng.choice([-1, 1], (len(x), 1, 1))
            model.train_on_batch(x, np.eye(len(STAGES), dtype="float32")[y], weights[y])


def train(
    nights: Sequence[Night],
    cell: str = "orRNN",
    size: str = "small",
    causal: bool = False,
    steps: int | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> Stager:
    """A stager for the nights of `read_nights`. `cell`, `size` and `causal` are those of `build_model`.

    `steps` is the number of training batches. It defaults to 1,200 for features, and for signal to
    30 passes over the nights, within 300 to 20,000.
    """
    if not any((night.targets >= 0).any() for night in nights) or (steps is not None and steps < 1):
        raise ValueError("Training needs at least one labelled night and one step.")
    scaling = None if nights[0].x.shape[1] == SAMPLES else _scaling_for(nights)
    channels = {night.channel for night in nights}
    with scoped.seeded(seed):
        model = build_model(cell, size, causal, 2 * nights[0].x.shape[1] if scaling else None)
    stager = Stager(model, causal, channels.pop() if len(channels) == 1 else None, scaling)
    usual = 1200 if scaling else int(np.clip(30 * sum(len(night.x) for night in nights) / 256, 300, 20_000))
    stager.fit(nights, steps or usual, seed, verbose)
    return stager


def cross_validate(nights: Sequence[Night], folds: int = 5, verbose: bool = False, **options: Any) -> Evaluation:
    """Stages each night with a model trained on the other folds' subjects. `options` are those of `train`.

    Subjects are dealt to the folds in the order of their names. Epochs without a label or a usable signal are left out.
    """
    fold = splits.folds([night.subject for night in nights], folds)
    found: dict[int, np.ndarray] = {}
    for number in batch.progress(range(folds), "folds", verbose):
        stager = train([nights[i] for i in np.flatnonzero(fold != number).tolist()], verbose=verbose, **options)
        found |= {i: stager.score(nights[i]).probabilities for i in np.flatnonzero(fold == number).tolist()}
    scores, truth = np.concatenate([found[i] for i in range(len(nights))]), np.concatenate([n.targets for n in nights])
    subjects = np.repeat([night.subject for night in nights], [len(night.x) for night in nights])
    return Evaluation(STAGES, truth, scores.argmax(1), scores, subjects).subset(truth >= 0)
