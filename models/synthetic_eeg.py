"""Synthetic EEG with each stage's typical rhythms, to exercise the raw path. It says nothing about real sleep."""

import edfio
import numpy as np

# Microvolts in the delta, theta, alpha, spindle and beta bands, for W, N1, N2, N3 and REM.
_BANDS = (0.5, 2), (4, 7), (8, 12), (12, 14), (16, 30)
_LEVELS = np.array([[8, 5, 14, 3, 8], [10, 11, 6, 3, 5], [18, 9, 4, 10, 3], [50, 11, 4, 4, 2], [10, 12, 4, 1.5, 6]])


def signal(stages, rate, seed):
    """Microvolts for one label per 30 s. Each epoch's bands stray from their stage's by about 25%."""
    rng, frequencies = np.random.default_rng(seed), np.fft.rfftfreq(30 * rate, 1 / rate)
    shapes = np.array([(frequencies >= low) & (frequencies < high) for low, high in _BANDS], float)
    shapes = np.vstack([shapes, (frequencies > 0.3) / np.sqrt(frequencies + 0.3)])
    shapes *= np.sqrt(len(frequencies)) / np.linalg.norm(shapes, axis=1, keepdims=True)
    levels = np.c_[_LEVELS[np.maximum(stages, 0)] * rng.lognormal(0, 0.25, (len(stages), 5)), np.full(len(stages), 6)]
    return np.fft.irfft(np.fft.rfft(rng.normal(size=(len(stages), 30 * rate))) * (levels @ shapes)).ravel()


def write_night(path, stages, seed, rate=100, gain=1.0, **header):
    data = np.clip(signal(stages, rate, seed), -499, 499) * gain
    channel = edfio.EdfSignal(
        data, rate, label="EEG Fpz-Cz", physical_dimension="uV", physical_range=(-500 * gain, 500 * gain)
    )
    edfio.Edf([channel], **header).write(path)
