"""One channel of a recording, as epochs of 30 s at 100 Hz."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import soxr

from keras_ocrnn.applications.sleep.edf import DAY, EdfFile
from keras_ocrnn.files import PathLike

RATE, EPOCH_SECONDS = 100, 30
SAMPLES = RATE * EPOCH_SECONDS
MAX_EPOCHS = 14 * DAY // EPOCH_SECONDS
QUALITIES = GOOD, FLAT, CLIPPED, MISSING = "ok", "flat", "clipped", "missing"

_MICROVOLTS = {"v": 1e6, "mv": 1e3, "uv": 1.0, "nv": 1e-3, "volt": 1e6, "millivolt": 1e3, "microvolt": 1.0}
_NOT_EEG = re.compile(r"e[ocmk]g|resp|temp|event|sao2|spo2|status", re.IGNORECASE)
_MOST_CLIPPED, _MOST_FLAT, _MOST_MISSING = 0.05, 0.5, 0.5  # Shares of an epoch.


def _words(label: str) -> list[str]:
    """A label's electrodes, with M1 for A1 and M2 for A2, which name the same places."""
    words = re.findall(r"[a-z]+\d*|\d+", label.lower().removeprefix("eeg"))
    return [re.sub(r"^a(?=[12]$)", "m", word) for word in words if word != "eeg"]


def _microvolts(signal: Any) -> float | None:
    return _MICROVOLTS.get(re.sub(r"[^\x00-\x7f]+", "u", signal.physical_dimension).strip().lower().removesuffix("s"))


def choose_channel(file: EdfFile, channel: str | None) -> int:
    """The signal named `channel`, in any case and punctuation. By default Fpz-Cz, or else the only EEG."""
    signals, wanted = file.first.signals, _words(channel or "Fpz-Cz")
    tests = [
        lambda s: s.label == channel,
        lambda s: "".join(_words(s.label)) == "".join(wanted),
        lambda s: bool(wanted) and _words(s.label)[: len(wanted)] == wanted,
    ]
    if channel is None:
        tests += [
            lambda s: "eeg" in s.label.lower(),
            lambda s: bool(_microvolts(s) or len(signals) == 1) and not _NOT_EEG.search(s.label),
        ]
    found = next(filter(None, ([i for i, s in enumerate(signals) if test(s)] for test in tests)), [])
    if len(found) != 1:
        labels = ", ".join(repr(signal.label) for signal in signals) or "none"
        problem = f"{'several channels match' if found else 'no channel matches'} {channel or 'the default EEG'!r}"
        raise ValueError(f"In {file.path}, {problem}. Name one as the channel. The file has: {labels}.")
    return found[0]


class Resampler:
    """Brings an unbroken signal to 100 Hz without aliasing, a piece at a time."""

    def __init__(self, rate: float, first: np.ndarray) -> None:
        self._stream = None if rate == RATE else soxr.ResampleStream(rate, RATE, 1)
        self._offset = np.float32(first.mean())  # The filter starts from zero, and some amplifiers are far from it.

    def __call__(self, x: np.ndarray, last: bool = False) -> np.ndarray:
        return self._stream.resample_chunk(x - self._offset, last) + self._offset if self._stream else x


def quality_of(epochs: np.ndarray, clipped: Any = None, missing: Any = 0) -> np.ndarray:
    """One of `QUALITIES` for each epoch, given the shares of it that are at the amplifier's limit or absent."""
    flat = np.mean(np.ptp(epochs.reshape(len(epochs), EPOCH_SECONDS, RATE), axis=2) < 0.01 * _typical(epochs), 1)
    # An amplifier may saturate inside the range that the header gives.
    at_peak = np.mean((epochs == epochs.max(1, keepdims=True)) | (epochs == epochs.min(1, keepdims=True)), 1)
    clipped = at_peak if clipped is None else np.maximum(clipped, at_peak)
    problems = [np.broadcast_to(missing, len(epochs)) > _MOST_MISSING, flat > _MOST_FLAT, clipped > _MOST_CLIPPED]
    return np.select(problems, [MISSING, FLAT, CLIPPED], GOOD)


def _typical(epochs: np.ndarray) -> float:
    """The range of a lively epoch, and never so small that an unplugged electrode passes for signal."""
    return max(float(np.quantile(np.ptp(epochs, axis=1), 0.75)), 1e-12)


def read_channel(file: EdfFile, channel: str | None) -> tuple[np.ndarray, np.ndarray, str]:
    """The epochs in microvolts, the quality of each, and the channel's label."""
    index = choose_channel(file, channel)
    header = file.first.signals[index]
    scale, rate = _microvolts(header), header.sampling_frequency
    if scale is None:
        raise ValueError(
            f"In {file.path}, channel {header.label!r} is in {header.physical_dimension!r}. Expected V, mV or µV."
        )
    x = np.zeros(MAX_EPOCHS * SAMPLES + RATE, "float32")  # Takes memory only where it is written.
    clipped, present = np.zeros(MAX_EPOCHS), np.zeros(MAX_EPOCHS)
    resampler, end, place = None, 0.0, 0

    def append(piece: np.ndarray, last: bool = False) -> int:
        piece = resampler(piece, last) if resampler else piece
        x[place : place + len(piece)] = piece
        return place + len(piece)

    with file.reading():
        if header.physical_min == header.physical_max or header.digital_min == header.digital_max or rate <= 0:
            raise ValueError(f"channel {header.label!r} has no range or no sampling rate")
        for onset, block in file.blocks():
            if onset + block.duration > MAX_EPOCHS * EPOCH_SECONDS:
                raise ValueError("it is longer than the limit of 14 days")
            signal = block.signals[index]
            piece = (signal.data * scale).astype("float32")
            if not resampler or abs(onset - end) > 0.5 / rate:
                append(piece[:0], last=True)
                resampler, place = Resampler(rate, piece), round(onset * RATE)
            place, end = append(piece), onset + block.duration
            epoch = ((onset + (np.arange(len(piece)) + 0.5) / rate) / EPOCH_SECONDS).astype(int)
            limited = (signal.digital <= header.digital_min) | (signal.digital >= header.digital_max)
            present += np.bincount(epoch, minlength=MAX_EPOCHS) / (rate * EPOCH_SECONDS)
            clipped += np.bincount(epoch[limited], minlength=MAX_EPOCHS) / (rate * EPOCH_SECONDS)
        append(piece[:0], last=True)
    count = int(end + 1e-3) // EPOCH_SECONDS
    if not count:
        raise ValueError(f"{file.path} lasts {end:g} s, less than one epoch of {EPOCH_SECONDS} s.")
    x.resize(count * SAMPLES, refcheck=False)
    epochs = x.reshape(count, SAMPLES)
    return epochs, quality_of(epochs, clipped[:count], 1 - present[:count]), header.label


def read_recording(path: PathLike, channel: str | None = None) -> np.ndarray:
    """A float32 array (epochs, 3000) of microvolts at 100 Hz, from an EDF, EDF+ or BDF file.

    Row i begins 30 i seconds after the file's start. Gaps in a discontinuous file are zeros, and a
    remainder of less than 30 s is no epoch.

    Args:
        path: The file.
        channel: Its label as people type it: `"fpz cz"` finds `EEG Fpz-Cz`. Defaults to Fpz-Cz or,
            without one, the only EEG channel.
    """
    return read_channel(EdfFile(Path(path)), channel)[0]
