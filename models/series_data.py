"""The real signals of `series.py`, each split into a part to train on and a part to score.

With `validate`, the scored part is held out of the training set, by person where there are people,
and the test set is not used.
"""

from typing import NamedTuple

import numpy as np

MOTION_WINDOW = 128
HISTORY, HORIZON = 336, 96  # Hours.
_ETT_TRAINING, _ETT_PART = 8640, 2880  # Rows to train on, and rows each to validate and to test.


class Examples(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Stream(NamedTuple):
    """Recordings joined end to end, and the last step and label of each window in them."""

    x: np.ndarray
    window_ends: np.ndarray
    y: np.ndarray


class Task(NamedTuple):
    train: Examples
    scored: Examples
    stream: Stream | None = None


def _standardised(train, scored, stream=None):
    """A task whose inputs are scaled by each channel's mean and deviation in the training set."""
    mean, deviation = train.x.mean((0, 1), dtype=float), train.x.std((0, 1), dtype=float)

    def scaled(part):
        return part and part._replace(x=((part.x - mean) / deviation).astype("float32"))

    return Task(scaled(train), scaled(scored), scaled(stream))


def _part(data, name, rows=slice(None)):
    return Examples(data[f"x_{name}"][rows], data[f"y_{name}"][rows])


def _split(data, validate, held_out):
    if validate:
        return _standardised(_part(data, "train", ~held_out), _part(data, "train", held_out))
    return _standardised(_part(data, "train"), _part(data, "test"))


def har(folder, validate):
    with np.load(folder / "har.npz") as data:
        people = data["subject_train"]
        return _split(data, validate, np.isin(people, np.unique(people)[1::4]))


def ford_a(folder, validate):
    with np.load(folder / "ford_a.npz") as data:
        return _split(data, validate, np.arange(len(data["y_train"])) % 5 == 0)


def keywords(folder, validate):
    with np.load(folder / "keywords.npz") as data:
        return _standardised(_part(data, "train"), _part(data, "val" if validate else "test"))


def motion_sense(folder, validate):
    return _standardised(*raw_motion_sense(folder, validate))


def raw_motion_sense(folder, validate):
    """Windows without overlap, of people 1 to 18 against the rest. The stream has the scored people's recordings."""
    with np.load(folder / "motion_sense.npz") as data:
        recordings = np.split(data["x"], np.cumsum(data["length"])[:-1])
        labels, people = data["y"], data["subject"]

    def joined(chosen):
        lengths = np.array([len(recordings[i]) for i in chosen])
        starts = np.cumsum(lengths) - lengths
        ends = [
            start + np.arange(MOTION_WINDOW - 1, length, MOTION_WINDOW)
            for start, length in zip(starts, lengths, strict=True)
        ]
        x = np.concatenate([recordings[i] for i in chosen])
        return Stream(x, np.concatenate(ends), np.repeat(labels[chosen], lengths // MOTION_WINDOW))

    def windows(stream):
        return Examples(stream.x[stream.window_ends[:, None] + np.arange(1 - MOTION_WINDOW, 1)], stream.y)

    known = people <= 18
    scored = known & (people % 4 == 2) if validate else ~known
    stream = joined(np.random.default_rng(0).permutation(np.flatnonzero(scored)))
    return Task(windows(joined(np.flatnonzero(known & ~scored))), windows(stream), stream)


def etth1(folder, validate):
    """All seven channels, standardised. A target is the next `HORIZON` hours, flattened."""
    rows = np.loadtxt(folder / "ETTh1.csv", "float32", delimiter=",", skiprows=1, usecols=range(1, 8))
    rows = (rows - rows[:_ETT_TRAINING].mean(0)) / rows[:_ETT_TRAINING].std(0)

    def forecasts(start, stop):
        now = np.arange(start, stop - HORIZON + 1)[:, None]
        return Examples(rows[now + np.arange(-HISTORY, 0)], rows[now + np.arange(HORIZON)].reshape(len(now), -1))

    start = _ETT_TRAINING if validate else _ETT_TRAINING + _ETT_PART
    return Task(forecasts(HISTORY, _ETT_TRAINING), forecasts(start, start + _ETT_PART))
