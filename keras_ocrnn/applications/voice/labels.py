"""Labelled recordings, from a CSV file or from one folder per class."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from keras_ocrnn.applications import batch, splits, tables
from keras_ocrnn.applications.voice.audio import SUFFIXES
from keras_ocrnn.files import PathLike

_NEGATIVE = ("healthy", "normal", "control", "negative", "no", "false")


class Clip(NamedTuple):
    """A recording, its class and its speaker, if that is known."""

    file: Path
    label: str
    speaker: str | None = None


def classes_of(clips: Sequence[Clip]) -> list[str]:
    """In natural order, but with a name such as "healthy" first, so that of two the second is the positive one."""
    classes = sorted({clip.label for clip in clips}, key=lambda c: (c not in _NEGATIVE, c.isdecimal() and len(c), c))
    if len(classes) < 2:
        raise ValueError(f"Expected recordings of two classes or more. Found: {classes}")
    return classes


def _plain(text: str) -> str:
    """Spreadsheets change the case of words, and write 1 as 1.0."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(unicodedata.normalize("NFKC", text).casefold().split()))


def _from_folders(folder: Path, pattern: str | None) -> list[Clip]:
    clips = []
    for file in batch.find_files(folder, SUFFIXES):
        label, *inner = file.relative_to(folder).parts
        if not inner:
            raise ValueError(f"{file} has no class. Put each recording in a folder that is named for its class.")
        speaker = inner[0] if len(inner) > 1 and not pattern else splits.person_of(file, pattern)
        clips.append(Clip(file, _plain(label), _plain(speaker)))
    return clips


def read_labels(
    path: PathLike,
    file_column: str = "file",
    label_column: str = "label",
    speaker_column: str = "speaker",
    speakers: str | None = None,
) -> list[Clip]:
    """The recordings that a CSV file lists, or that a folder holds.

    Args:
        path: A CSV file, whose paths are relative to it; or a folder of one folder per class.
        file_column: The heading over the paths.
        label_column: The heading over the classes.
        speaker_column: The heading over the speakers. Only cross-validation needs it.
        speakers: A regular expression whose match in a recording's path, or its first group, names
            the speaker. In a class's folder the default is the subfolder, or without one the file's
            name up to the first underscore.
    """
    path = Path(path)
    if path.is_dir():
        return _from_folders(path, speakers)
    rows = [(line, row) for line, row in tables.read_rows(path) if any(row)]
    wanted = [_plain(name) for name in (file_column, label_column, speaker_column)]
    headings = [[_plain(cell) for cell in row] for _, row in rows[:20]] or [[]]
    header = max(headings, key=lambda names: sum(name in names for name in wanted))
    if wrong := [name for name in wanted if header.count(name) > 1 or (name in wanted[:2] and name not in header)]:
        raise ValueError(f"{path} needs one column headed {wrong[0]!r}. Its columns are: {', '.join(header)[:300]}.")
    clips: dict[Path, Clip] = {}
    for line, row in rows[headings.index(header) + 1 :]:
        if any(row[len(header) :]):
            raise ValueError(f"{path}, line {line}: it has more cells than the header. Quote cells that hold commas.")
        cells = dict(zip(header, row + [""] * len(header), strict=False))
        if empty := [name for name in wanted if cells.get(name) == ""]:
            raise ValueError(f"{path}, line {line}: the cell under {empty[0]!r} is empty.")
        file, speaker = path.parent / cells[wanted[0]].replace("\\", "/"), cells.get(wanted[2])
        if not file.is_file():
            raise ValueError(f"{path}, line {line}: {file} does not exist.")
        speaker = splits.person_of(file, speakers) if speakers else speaker
        clip = Clip(file, _plain(cells[wanted[1]]), speaker and _plain(speaker))
        if clips.setdefault(file.resolve(), clip)[1:] != clip[1:]:
            raise ValueError(f"{path}, line {line}: {file} is listed before, with another label or speaker.")
    return list(clips.values())
