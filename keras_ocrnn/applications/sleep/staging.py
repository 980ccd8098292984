"""A scored night, and the forms it is written in."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import edfio
import numpy as np

from keras_ocrnn.applications.sleep.hypnograms import STAGES
from keras_ocrnn.applications.sleep.nights import Night
from keras_ocrnn.applications.sleep.recordings import EPOCH_SECONDS, GOOD
from keras_ocrnn.diagnostics.plots import new_figure
from keras_ocrnn.files import PathLike, new_output

COLUMNS = ("epoch", "onset", "stage", *(f"p_{stage}" for stage in STAGES), "quality")
_MINUTES = EPOCH_SECONDS / 60


@dataclasses.dataclass
class Staging:
    """A night with the probabilities (epochs, 5) of W, N1, N2, N3 and REM, all equal where its signal is unusable."""

    night: Night
    probabilities: np.ndarray

    @property
    def stages(self) -> np.ndarray:
        """The likeliest stage of each epoch, or -1 where its signal is unusable."""
        return np.where(self.night.quality == GOOD, self.probabilities.argmax(1), -1)

    def rows(self) -> Iterator[tuple[Any, ...]]:
        """One for each epoch, under `COLUMNS`."""
        for i, (stage, shares, quality) in enumerate(
            zip(self.stages, self.probabilities, self.night.quality, strict=True)
        ):
            yield i, i * EPOCH_SECONDS, (*STAGES, "?")[stage], *shares.tolist(), str(quality)

    def statistics(self) -> dict[str, float | None]:
        """Minutes, and the share of scored time asleep. The recording counts as time in bed.

        REM latency counts from the first sleep. What did not occur is `None`.
        """
        stages = self.stages
        asleep, rem, scored = np.flatnonzero(stages > 0), np.flatnonzero(stages == 4), int(np.sum(stages >= 0))
        found = {
            "total_sleep_time": len(asleep) * _MINUTES,
            "sleep_efficiency": len(asleep) / scored if scored else None,
            "sleep_latency": float(asleep[0] * _MINUTES) if len(asleep) else None,
            "rem_latency": float((rem[0] - asleep[0]) * _MINUTES) if len(rem) else None,
            "wake_after_sleep_onset": np.sum(stages[asleep[0] : asleep[-1]] == 0) * _MINUTES if len(asleep) else None,
        }
        return found | {name: float(np.sum(stages == k) * _MINUTES) for k, name in enumerate(("unscored", *STAGES), -1)}

    def plot(self) -> Any:
        """A figure of the hypnogram above the probabilities."""
        figure, order = new_figure(11, 5), [3, 2, 1, 4, 0]
        top, bottom = figure.subplots(2, sharex=True, height_ratios=[2, 1])
        hours, stages = np.arange(len(self.stages) + 1) * EPOCH_SECONDS / 3600, self.stages
        heights = np.where(stages < 0, np.nan, np.argsort(order)[stages])
        top.stairs(heights, hours, baseline=None, color="k", linewidth=0.9)
        top.stairs(np.where(stages == 4, heights, np.nan), hours, baseline=None, color="C4", linewidth=4)
        top.stairs((stages < 0) * 5 - 0.5, hours, baseline=-0.5, fill=True, color="0.85", label="unusable signal")
        top.set(yticks=range(5), yticklabels=[STAGES[k] for k in order], ylim=(-0.5, 4.5), xlim=(0, hours[-1]))
        shares = np.concatenate([self.probabilities, self.probabilities[-1:]]).T
        bottom.stackplot(hours, shares, labels=STAGES, step="post")
        bottom.set(xlabel="hours from the start", ylabel="probability", ylim=(0, 1))
        figure.legend(loc="outside right center")
        return figure

    def write_annotations(self, path: PathLike, overwrite: bool = False) -> None:
        """An EDF+ file of stage annotations, with the recording's start time and nothing about the sleeper."""
        notes, onset = [], 0
        for stage, run in itertools.groupby(self.stages):
            length = len(list(run)) * EPOCH_SECONDS
            notes.append(edfio.EdfAnnotation(onset, length, f"Sleep stage {('W', 'N1', 'N2', 'N3', 'R', '?')[stage]}"))
            onset += length
        recording = edfio.Recording(startdate=self.night.date)
        with new_output(path, overwrite) as draft:
            edfio.Edf([], recording=recording, starttime=self.night.start, annotations=notes).write(draft)
