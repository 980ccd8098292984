"""Training a classifier on labelled recordings, and scoring others with it."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from keras_ocrnn.applications import batch, splits
from keras_ocrnn.applications.evaluation import Evaluation
from keras_ocrnn.applications.recurrent import cell_name
from keras_ocrnn.applications.store import Stored
from keras_ocrnn.applications.voice import audio, model
from keras_ocrnn.applications.voice.labels import Clip, classes_of

_MARGIN_DB = 6


class Verdict(NamedTuple):
    """One recording's result.

    Attributes:
        file: Its path.
        label: The likeliest class, or `None` if it was refused.
        probabilities: Of each of the classifier's `classes`, were they all equally common.
        error: Why it was refused, or `None`.
    """

    file: Path
    label: str | None
    probabilities: np.ndarray | None
    error: str | None = None


@dataclasses.dataclass
class Classifier(Stored):
    """A trained classifier. `Classifier.load(folder)` reads one.

    Attributes:
        model: From waveforms (batch, samples), padded with zeros, to probabilities.
        classes: The names of its outputs.
        sample_rate: That of the waveforms.
        lowest_levels: The lowest `audio.edge_levels` of any training clip.
    """

    application = "voice"
    classes: list[str]
    sample_rate: int
    lowest_levels: dict[str, float]

    @functools.cached_property
    def _run(self) -> Any:
        return tf.function(lambda x: self.model(x[None])[0], autograph=False).get_concrete_function(
            tf.TensorSpec([None])
        )

    def _verdict(self, file: Path) -> Verdict:
        try:
            x = audio.read_audio(file, self.sample_rate)
        except ValueError as error:
            return Verdict(file, None, None, str(error))
        for name, level in audio.edge_levels(x, self.sample_rate).items():
            if (missing := self.lowest_levels[name] - level) > _MARGIN_DB:
                cause = f"{file} lacks bandwidth: it has {missing:.0f} dB less {name} than any training recording."
                return Verdict(file, None, None, cause)
        probabilities = self._run(tf.constant(x)).numpy()
        return Verdict(file, self.classes[probabilities.argmax()], probabilities)

    def score(self, paths: batch.Paths, verbose: bool = False) -> Iterator[Verdict]:
        """A `Verdict` for each recording in `paths`, files or folders."""
        files, _ = batch.find_files(paths, audio.SUFFIXES), self._run  # Traced before the threads start.
        return iter(batch.progress(batch.in_parallel(self._verdict, files), "scoring", verbose, len(files)))


class _Corpus:
    """Clips that have been read, at 16 kHz if they all reach it and else at 8 kHz."""

    def __init__(self, clips: Sequence[Clip], periodicity: bool, fmin: float, verbose: bool) -> None:
        self.classes = classes_of(clips)
        self.labels = np.array([self.classes.index(clip.label) for clip in clips])
        rate = 16_000 if min(audio.sample_rate_of(clip.file) for clip in clips) >= 16_000 else audio.MIN_RATE
        reading = batch.in_parallel(lambda clip: audio.read_audio(clip.file, rate), clips)
        self.waveforms = list(batch.progress(reading, "reading", verbose, len(clips)))
        self.front = model.front_end(rate, periodicity, fmin)
        self.frames = model.frames_of(self.front, self.waveforms, verbose)


def train(
    clips: Sequence[Clip],
    cell: str = "orRNN",
    periodicity: bool = True,
    fmin: float = 0.0,
    steps: int | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> Classifier:
    """A classifier for the clips of `read_labels`.

    Args:
        clips: Of two classes or more.
        cell: `"orRNN"`, `"pdRNN"`, `"scoRNN"` or `"LSTM"`.
        periodicity: `False` leaves the thesis's plain MFCCs as the only features.
        fmin: The lowest frequency that the features take in.
        steps: The number of training batches. The default grows with the clips and classes.
        seed: For the weights and the batches.
        verbose: Whether to show progress.
    """
    cell, corpus = cell_name(cell), _Corpus(clips, periodicity, fmin, verbose)
    head = model.fit_head(corpus.frames, corpus.labels, cell, steps, seed, verbose)
    levels = [audio.edge_levels(x, corpus.front.sample_rate) for x in corpus.waveforms]
    lowest = {name: min(found[name] for found in levels) for name in levels[0]}
    network = keras.Sequential([keras.Input((None,)), corpus.front, head], name="voice")
    return Classifier(network, corpus.classes, corpus.front.sample_rate, lowest)


def cross_validate(
    clips: Sequence[Clip],
    folds: int = 5,
    cell: str = "orRNN",
    periodicity: bool = True,
    fmin: float = 0.0,
    steps: int | None = None,
    seed: int = 0,
    verbose: bool = False,
) -> Evaluation:
    """Scores each clip with a model trained on the other folds' speakers. The other arguments are those of `train`."""
    speakers = np.array([clip.speaker or "" for clip in clips])
    if not all(speakers):
        raise ValueError("Cross-validation needs each clip's speaker, to keep a voice out of its own training set.")
    fold = splits.folds(speakers, folds, [clip.label for clip in clips], seed)
    for name in classes_of(clips):
        if len({k for k, clip in zip(fold, clips, strict=True) if clip.label == name}) < 2:
            found = sorted({str(clip.speaker) for clip in clips if clip.label == name})
            raise ValueError(f"Class {name!r} has too few speakers to both train and test on: {', '.join(found)}.")
    cell, corpus = cell_name(cell), _Corpus(clips, periodicity, fmin, verbose)
    scores = np.zeros((len(clips), len(corpus.classes)))
    for number in batch.progress(np.unique(fold), "folds", verbose):
        known = np.flatnonzero(fold != number)
        head = model.fit_head([corpus.frames[i] for i in known], corpus.labels[known], cell, steps, seed, verbose)
        held = sorted(np.flatnonzero(fold == number), key=lambda i: len(corpus.frames[i][0]))
        for rows in np.array_split(held, len(held) // 32 + 1):
            scores[rows] = head(model.padded([corpus.frames[i][0] for i in rows]))
    return Evaluation(corpus.classes, corpus.labels, scores.argmax(1), scores, speakers)
