"""Nights with their labels, from the files in a folder."""

import dataclasses
import datetime
import re
from pathlib import Path

import numpy as np

from keras_ocrnn.applications import batch, splits
from keras_ocrnn.applications.sleep import edf, recordings
from keras_ocrnn.applications.sleep.hypnograms import TABLE_SUFFIXES, read_stages
from keras_ocrnn.applications.sleep.recordings import EPOCH_SECONDS, GOOD, MAX_EPOCHS, MISSING, SAMPLES
from keras_ocrnn.files import PathLike, read_arrays

SUFFIXES = (*edf.SUFFIXES, ".npz")
_WAKE_EPOCHS = 60
_HYPNOGRAM = re.compile(r"hypno(gram)?|stages|staging|scoring|labels|annotations?", re.IGNORECASE)
_SLEEP_EDF = re.compile(r"((?:sc4|st7)\d\d)\d", re.IGNORECASE)


@dataclasses.dataclass
class Night:
    """One recording, a row per epoch of 30 s.

    Attributes:
        name: The file's name.
        subject: Nights of one subject stay in one fold.
        x: (epochs, 3000) of signal at 100 Hz, or (epochs, features).
        quality: `"ok"`, `"flat"`, `"clipped"` or `"missing"` for each epoch.
        stages: The scorer's labels, -1 where there is none.
        channel: The label of the signal, if it came from an EDF file.
        start: The time of day of the first epoch, if known.
        date: Its date, if known.
    """

    name: str
    subject: str
    x: np.ndarray
    quality: np.ndarray
    stages: np.ndarray
    channel: str | None = None
    start: datetime.time | None = None
    date: datetime.date | None = None

    @property
    def targets(self) -> np.ndarray:
        """The labels that can be learned from: -1 also where the signal is unusable."""
        return np.where(self.quality == GOOD, self.stages, -1)

    def trimmed(self) -> Night:
        """With at most 30 minutes before the first sleep and after the last."""
        asleep = np.flatnonzero(self.stages > 0)
        if not len(asleep):
            return self
        keep = slice(max(asleep[0] - _WAKE_EPOCHS, 0), asleep[-1] + _WAKE_EPOCHS + 1)
        parts = {name: getattr(self, name)[keep].copy() for name in ("x", "quality", "stages")}
        return dataclasses.replace(self, start=None, **parts)


def _subject(path: Path) -> str:
    match = _SLEEP_EDF.match(path.name)
    return match[1].upper() if match else splits.person_of(path)


def _read_npz(path: Path) -> Night:
    arrays = read_arrays(path, named=True)
    x = arrays.get("features", arrays.get("x", np.zeros(0)))
    x = x[..., 0] if x.shape[2:] == (1,) else x
    stages, rows = arrays.get("y", np.full(x.shape[:1], -1)), arrays.get("row", np.arange(len(np.atleast_1d(x))))
    if x.ndim != 2 or not x.size or x.dtype.kind not in "fiu" or not stages.shape == rows.shape == x.shape[:1]:
        shapes = {name: array.shape for name, array in arrays.items()}
        raise ValueError(f"{path} needs `x` or `features` with a row per epoch, and as many `y`. It has {shapes}.")
    if not np.isin(stages, range(-1, 7)).all():
        raise ValueError(f"In {path}, `y` must be 0 to 4 for W to REM, or -1, 5 or 6 for no stage.")
    if (
        rows.dtype.kind not in "iu"
        or (np.diff(rows.astype(int)) < 1).any()
        or int(rows[-1]) - int(rows[0]) >= MAX_EPOCHS
    ):
        raise ValueError(f"In {path}, `row` must be rising whole numbers, and the night at most 14 days.")
    finite = np.isfinite(x).all(1)
    x = np.where(finite[:, None], x, 0).astype("float32")
    quality = np.full(len(x), GOOD)
    if "features" not in arrays:
        rate = float(arrays.get("fs", np.array(x.shape[1] / EPOCH_SECONDS)).item())
        if abs(rate * EPOCH_SECONDS - x.shape[1]) > 0.5 or rate < 20:
            raise ValueError(
                f"In {path}, `x` has {x.shape[1]} samples a row, not 30 s of EEG. Name features `features`."
            )
        x = recordings.Resampler(x.shape[1] / EPOCH_SECONDS, x[0])(x.ravel(), last=True).reshape(-1, SAMPLES)
        quality = recordings.quality_of(x)
    # Epochs that the file leaves out keep their place in time.
    rows, count = rows[finite] - rows[0], int(rows[-1] - rows[0]) + 1
    night = Night(
        path.name, _subject(path), np.zeros((count, x.shape[1]), "float32"), np.full(count, MISSING), np.full(count, -1)
    )
    night.x[rows], night.quality[rows], night.stages[rows] = (
        x[finite],
        quality[finite],
        np.where(stages < 5, stages, -1)[finite],
    )
    return night


def read_night(path: PathLike, hypnogram: PathLike | None = None, channel: str | None = None) -> Night:
    """A whole night from an EDF, BDF or `.npz` file, with the labels of `hypnogram` lined up by start time."""
    path = Path(path)
    if path.suffix.lower() == ".npz":
        return _read_npz(path)
    file = edf.EdfFile(path)
    x, quality, label = recordings.read_channel(file, channel)
    stages = np.full(len(x), -1)
    if hypnogram is not None:
        found = read_stages(Path(hypnogram), file, len(x))[: len(x)]
        if not (found >= 0).any():
            raise ValueError(f"{hypnogram} has no stage within the time of {path}. Check their start times.")
        stages[: len(found)] = found
    return Night(path.name, _subject(path), x, quality, stages, label, file.start, file.date())


def _key(path: Path) -> str:
    """What a recording's name and its hypnogram's have in common."""
    match = _SLEEP_EDF.match(path.name)
    return match[0].lower() if match else re.sub(r"psg|eeg|[\W_]", "", _HYPNOGRAM.sub("", path.stem).lower())


def _pairs(files: list[Path]) -> list[tuple[Path, Path]]:
    """Each recording with its hypnogram. One without is taken to hold its own labels."""
    labels = [
        file
        for file in files
        if file.suffix.lower() in TABLE_SUFFIXES or (file.suffix.lower() != ".npz" and _HYPNOGRAM.search(file.stem))
    ]
    pairs = []
    for file in (file for file in files if file not in labels):
        matches = [other for other in labels if _key(other) == _key(file)]
        matches = [other for other in matches if other.parent == file.parent] or matches
        if len(matches) > 1:
            raise ValueError(f"{file} has several hypnograms: {', '.join(map(str, matches))}. Keep one.")
        pairs.append((file, matches[0] if matches else file))
    return pairs


def read_nights(
    paths: batch.Paths, channel: str | None = None, subjects: str | None = None, verbose: bool = False
) -> list[Night]:
    """The labelled nights in files or folders, with wake trimmed to 30 minutes on each side.

    Args:
        paths: Recordings beside their hypnograms, or `.npz` files.
        channel: As for `read_recording`.
        subjects: A regular expression whose match in a file's path, or its first group, names the subject.
        verbose: Whether to show progress.
    """
    nights = []
    for file, labels in batch.progress(_pairs(batch.find_files(paths, SUFFIXES + TABLE_SUFFIXES)), "reading", verbose):
        night = read_night(file, labels, channel).trimmed()
        if not (night.targets >= 0).any():
            raise ValueError(f"{file} has no epoch with both a stage and a usable signal.")
        if subjects:
            night.subject = splits.person_of(file, subjects)
        nights.append(night)
    if len({night.x.shape[1] for night in nights}) != 1:
        raise ValueError(
            f"Expected nights of one kind in {paths}: all signal, or all the same features. Found {len(nights)}."
        )
    return nights
