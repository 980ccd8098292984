"""EDF, EDF+ and BDF files, handed to edfio a block of records at a time so that memory stays small."""

import contextlib
import datetime
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import edfio

from keras_ocrnn.applications import scoped

SUFFIXES = (".edf", ".bdf", ".rec")
DAY = 86_400
_BLOCK_BYTES = 2**21


def seconds_between(earlier: datetime.time, later: datetime.time) -> float:
    """The shorter way round the clock."""
    first, second = (datetime.datetime.combine(datetime.date.min, time) for time in (earlier, later))
    return ((second - first).total_seconds() + DAY / 2) % DAY - DAY / 2


class EdfFile:
    """An open file.

    Attributes:
        first: edfio's view of the first record, with the signals' headers and the start time.
        records: The number of data records.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file, self.reading():
            head = file.read(256)
            if head[:1] not in (b"0", b"\xff"):
                raise ValueError("it does not begin like one")
            count = int(head[252:256])
            self._header = head + file.read(256 * max(count, 0))
            self._read = edfio.read_bdf if head[0] == 255 else edfio.read_edf
            sizes = self._header[256 + 216 * count :]
            samples = sum(int(sizes[8 * i : 8 * i + 8]) for i in range(count))
            self._record_bytes = samples * (3 if head[0] == 255 else 2)
            self.records = (path.stat().st_size - len(self._header)) // self._record_bytes
            if self.records < max(int(head[236:244]), 1):
                raise ValueError(f"it is cut short, with {self.records} of {int(head[236:244])} data records")
            self.first = self._block(0, 1)
            self.start = self.first.starttime

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Names the file in whatever a damaged one makes edfio raise."""
        try:
            with scoped.ignoring(module="edfio"):  # Such as that a block has too few records.
                yield
        except (ValueError, ArithmeticError, LookupError, UnboundLocalError) as error:
            raise ValueError(f"{self.path} cannot be read as EDF or BDF: {error}") from error

    def _block(self, start: int, stop: int) -> Any:
        with self.path.open("rb") as file:
            file.seek(len(self._header) + start * self._record_bytes)
            return self._read(self._header + file.read((stop - start) * self._record_bytes), header_encoding="latin-1")

    def blocks(self) -> Iterator[tuple[float, Any]]:
        """Runs of records without a gap, each with its seconds since the first record. Use inside `reading`."""
        step, gaps = max(_BLOCK_BYTES // self._record_bytes, 1), self.first.reserved.endswith("+D")
        spans = [(start, min(start + step, self.records)) for start in range(0, self.records, step)][::-1]
        onset = 0.0
        while spans:
            start, stop = spans.pop()
            block = self._block(start, stop)
            if gaps and not block.is_continuous:
                spans += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
                continue
            if gaps:  # edfio adds the first record's time stamp to the start time.
                onset += (seconds_between(self.start, block.starttime) - onset + 1) % DAY - 1
            yield onset, block
            onset += block.duration

    def annotations(self) -> list[tuple[float, float | None, str]]:
        """Onset in seconds from `start`, duration and text."""
        found = []
        with self.reading():
            for onset, block in self.blocks():
                # edfio counts from the block's own first record. Without signals, records have no duration.
                shift = onset if self.first.signals else seconds_between(self.start, block.starttime)
                found += [(note.onset + shift, note.duration, note.text) for note in block.annotations]
        return found

    def date(self) -> datetime.date | None:
        with self.reading(), contextlib.suppress(ValueError):
            return self.first.startdate
        return None
