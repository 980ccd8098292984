"""Scorers' stages, from EDF+ annotations or from a table."""

import datetime
import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from keras_ocrnn.applications import tables
from keras_ocrnn.applications.sleep import edf
from keras_ocrnn.applications.sleep.recordings import EPOCH_SECONDS, MAX_EPOCHS
from keras_ocrnn.files import PathLike

STAGES = ("W", "N1", "N2", "N3", "REM")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt")

_WORDS = {
    0: "w wake wakefulness awake s0",
    1: "n1 s1 nrem1",
    2: "n2 s2 nrem2",
    3: "n3 n4 s3 s4 nrem3 nrem4 sws",
    4: "r rem",
    -1: "? u uns unscored unknown mt m movement movementtime art artefact artifact",
}
_NAMED = {word: stage for stage, words in _WORDS.items() for word in words.split()}
_RECHTSCHAFFEN_KALES = {0: 0, 1: 1, 2: 2, 3: 3, 4: 3, 5: 4}
_COLUMNS = {
    "stage": ("stage", "sleepstage", "stages", "label", "description", "annotation", "event", "hypnogram"),
    "onset": ("onset", "start", "starttime", "time", "seconds"),
    "duration": ("duration", "length"),
    "epoch": ("epoch", "epochnumber"),
}


def _squeezed(text: str) -> str:
    return re.sub(r"[^a-z0-9?]", "", text.lower())


def _named_stage(text: str) -> int | None:
    """The stage that `text` names in words, if it does. "Stage 4" is N3."""
    prefix, rest = re.fullmatch(r"((?:sleep)?(?:stage)?)(.*)", _squeezed(text)).groups()  # type: ignore[union-attr]
    return _RECHTSCHAFFEN_KALES.get(int(rest), -1) if prefix and rest.isdecimal() else _NAMED.get(rest)


def _number(text: str) -> float | None:
    return float(text.replace(",", ".")) if re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d\d?)?", text) else None


def _to_epochs(spans: Iterable[tuple[float, float | None, int]], path: Path) -> np.ndarray:
    """Each epoch takes the stage at its middle. A stage without a duration lasts until the next."""
    spans = sorted(spans, key=lambda span: span[0])
    following = [span[0] for span in spans[1:]] + [spans[-1][0] + EPOCH_SECONDS]
    bounds = [
        (onset, onset + length if length else then) for (onset, length, _), then in zip(spans, following, strict=True)
    ]
    bounds = np.maximum(np.ceil(np.array(bounds) / EPOCH_SECONDS - 0.5), 0)
    if bounds.max() > MAX_EPOCHS:
        raise ValueError(f"The stages in {path} last longer than the limit of 14 days. Times must be in seconds.")
    stages = np.full(int(bounds.max()), -1)
    for (start, stop), (*_, stage) in zip(bounds.astype(int), spans, strict=True):
        stages[start:stop] = stage
    return stages


def _stages_of(cells: list[tuple[int, str]], path: Path) -> list[int]:
    """Bare numbers are 0 to 4 for W to REM. A 5, or REM written out, shows that 4 is Rechtschaffen and Kales's."""
    numbers = [_number(text) for _, text in cells]
    named = [_named_stage(text) if text else -1 for _, text in cells]
    codes = _RECHTSCHAFFEN_KALES if 5 in numbers or 4 in named else dict(enumerate(range(5)))
    stages = []
    for (line, text), number, stage in zip(cells, numbers, named, strict=True):
        if number is not None and number in (*codes, -2, -1, 6, 7, 8, 9):
            stage = codes.get(int(number), -1)
        if stage is None:
            raise ValueError(
                f"{path}, line {line}: {text[:40]!r} is no sleep stage. Expected {', '.join(STAGES)} or ?."
            )
        stages.append(stage)
    return stages


def _columns_of(row: list[str]) -> dict[str, int]:
    names = [_squeezed(re.sub(r"[(\[].*|_s(ec\w*)?$", "", cell)) for cell in row]
    found = {role: [names.index(name) for name in known if name in names] for role, known in _COLUMNS.items()}
    return {role: places[0] for role, places in found.items() if places}


def _read_table(path: Path) -> np.ndarray:
    """A line that begins with # is a comment, unless that is a spreadsheet's error such as #N/A."""
    rows = [
        (line, row) for line, row in tables.read_rows(path) if any(row) and not re.match(r"#(?![A-Z/0]+[!?]?$)", row[0])
    ]
    headers = [i for i, (_, row) in enumerate(rows[:20]) if "stage" in _columns_of(row)]
    if headers:
        columns, rows = _columns_of(rows[headers[-1]][1]), rows[headers[-1] + 1 :]
    elif any(sum(map(bool, row)) > 1 for _, row in rows):
        raise ValueError(
            f"{path} has several columns and none is headed `stage`. Add a header, or keep that column alone."
        )
    else:
        columns, rows = {"stage": 0}, [(line, list(filter(None, row))) for line, row in rows]

    def column(role: str) -> list[tuple[int, str]]:
        return [(line, "".join(row[columns[role] :][:1])) for line, row in rows]

    def numbers(role: str) -> np.ndarray:
        whole = any(re.fullmatch(r"[1-9]\d*", text) for _, text in column(role))
        for line, text in column(role):
            if _number(text) is None:
                raise ValueError(
                    f"{path}, line {line}: the {role} {text[:40]!r} is no plain number. Times are seconds."
                )
            if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text) and whole:
                raise ValueError(
                    f"{path}, line {line}: {text!r} may be thousands or decimals. Write it without grouping."
                )
        return np.array([_number(text) for _, text in column(role)], float)

    stages, lengths = _stages_of(column("stage"), path), np.full(len(rows), float(EPOCH_SECONDS))
    if not any(text for _, text in column("stage")):
        raise ValueError(f"{path} holds no sleep stages.")
    if "onset" in columns:
        onsets = numbers("onset")
        lengths = numbers("duration") if "duration" in columns else lengths * 0
    elif "epoch" in columns:  # Numbered from 1, unless there is an epoch 0.
        onsets = (numbers("epoch") - min(numbers("epoch").min(), 1)) * EPOCH_SECONDS
    else:
        lengths = numbers("duration") if "duration" in columns else lengths
        onsets = np.cumsum(lengths) - lengths
    return _to_epochs(zip(onsets, lengths, stages, strict=True), path)


def _shift(file: edf.EdfFile, recording: edf.EdfFile, first: float, last: float, seconds: float) -> float:
    """The seconds from the recording's start to the file's, whose stages run from `first` to `last`.

    Dates are often blanked or a day out. Where theirs would leave no overlap, the day with the most is taken.
    """

    def overlap(shift: float) -> float:
        return min(last + shift, seconds) - max(first + shift, 0)

    clock, dates = edf.seconds_between(recording.start, file.start), (recording.date(), file.date())
    if dates[0] and dates[1]:
        began = datetime.datetime.combine(dates[0], recording.start)
        dated = (datetime.datetime.combine(dates[1], file.start) - began).total_seconds()
        if overlap(dated) > 0:
            return dated
    return max((clock + day * edf.DAY for day in (0, 1, -1)), key=overlap)


def read_stages(path: Path, recording: edf.EdfFile | None = None, epochs: int = 0) -> np.ndarray:
    """`read_hypnogram`, counting from the start of a `recording` of that many `epochs` if there is one."""
    if path.suffix.lower() not in edf.SUFFIXES:
        return _read_table(path)
    file = edf.EdfFile(path)
    spans = [
        (onset, length, stage)
        for onset, length, text in file.annotations()
        # Among other events, a short "Movement" or "Artefact" is no stage.
        if (stage := _named_stage(text)) is not None and (stage >= 0 or "stage" in text.lower() or (length or 0) >= 15)
    ]
    if not spans:
        raise ValueError(f"{path} has no annotations that name sleep stages.")
    first, last = min(span[0] for span in spans), max(onset + (length or EPOCH_SECONDS) for onset, length, _ in spans)
    shift = _shift(file, recording, first, last, epochs * EPOCH_SECONDS) if recording else 0
    return _to_epochs(((onset + shift, length, stage) for onset, length, stage in spans), path)


def read_hypnogram(path: PathLike) -> np.ndarray:
    """One label per 30 s from the file's start: 0 to 4 for W, N1, N2, N3 and REM, and -1 for unscored or movement.

    Args:
        path: An EDF+ or BDF+ file with stage annotations, or a CSV or text file.
    """
    return read_stages(Path(path))
