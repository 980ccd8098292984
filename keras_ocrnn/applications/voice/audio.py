"""Reading recordings, and what makes one unfit to score."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import scipy.signal
import soundfile
import soxr

from keras_ocrnn.files import PathLike

SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff")
MIN_SECONDS, MAX_SECONDS, MIN_RATE, MAX_BYTES = 0.1, 600, 8000, 2**30
_SILENT = 1e-4  # Of full scale: three steps of a 16-bit file.


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[soundfile.SoundFile]:
    try:
        if Path(path).stat().st_size > MAX_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes.")
        with Path(path).open("rb") as stream, soundfile.SoundFile(stream) as file:
            yield file
    except (OSError, soundfile.SoundFileError) as error:
        cause = getattr(error, "error_string", None) or getattr(error, "strerror", error)
        raise ValueError(f"{path} cannot be read as audio: {cause}") from error


def sample_rate_of(path: PathLike) -> int:
    with _opened(path) as file:
        return file.samplerate


def read_audio(path: PathLike, sample_rate: int) -> np.ndarray:
    """The loudest channel of a file, as float32 at `sample_rate`.

    Raises:
        ValueError: If it is silent, too short or too long, or was sampled at a lower rate.
    """
    with _opened(path) as file:
        rate = file.samplerate
        if rate < sample_rate:
            raise ValueError(
                f"{path} is sampled at {rate} Hz, and lacks bandwidth: {sample_rate} Hz or more is needed."
            )
        if file.frames > MAX_SECONDS * rate:
            raise ValueError(f"{path} is longer than the limit of {MAX_SECONDS} s.")
        channels = file.read(dtype="float32", always_2d=True)
    if not np.isfinite(channels).all():
        raise ValueError(f"{path} holds samples that are NaN or infinite.")
    # A mean of the channels would cancel those of opposite polarity, and comb-filter the rest.
    x = channels[:, channels.var(0).argmax() if len(channels) else 0]
    if len(x) and np.ptp(x) < 2 * _SILENT:
        raise ValueError(f"{path} is silent.")
    x = np.trim_zeros(x)
    if len(x) < MIN_SECONDS * rate:
        raise ValueError(f"{path} is too short: it has {len(x) / rate:.3f} s of sound, and {MIN_SECONDS} s are needed.")
    return soxr.resample(x - x.mean(), rate, sample_rate)


def edge_levels(x: np.ndarray, sample_rate: int) -> dict[str, float]:
    """Decibels that fall when a recording lacks bandwidth.

    They are the share of the power at each end of the spectrum, and the steepest fall in its upper
    part. That still shows a filter when the noise of a quiet file fills the band that it emptied.
    """
    length = sample_rate * 64 // 1000
    hertz, power = scipy.signal.welch(x.astype(float), sample_rate, "blackmanharris", length, detrend=False)
    power = power / power.sum() + 1e-20
    bands = power[:-1].reshape(32, -1).mean(1)[:28]
    beyond = np.maximum.accumulate(bands[::-1])[::-1]
    shares = {
        "bass": power[hertz < 100].sum(),
        "treble": power[(hertz > 0.35 * sample_rate) & (hertz < 0.425 * sample_rate)].sum(),
        "sound past its steepest cut-off": np.min(beyond[14:] / bands[12:-2]),
    }
    return {name: float(10 * np.log10(share)) for name, share in shares.items()}
