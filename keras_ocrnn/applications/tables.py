"""CSV files as people save them, in and out."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TextIO

MAX_BYTES = 2**26
_SEPARATORS = ",;\t|"


def read_rows(path: Path) -> list[tuple[int, list[str]]]:
    """The line number and the trimmed cells of every row, empty ones included.

    The separator is the one that splits the most lines.
    """
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is larger than the {MAX_BYTES:,} bytes that a table may take.")
    try:
        text = path.read_text(encoding="utf-8-sig")
        lines = text.splitlines()[:200]
        separator = max(_SEPARATORS[::-1], key=lambda mark: sum(mark in line for line in lines))
        reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except (UnicodeError, csv.Error) as error:
        raise ValueError(f"{path} is not a table in UTF-8 ({error}). Save it as CSV UTF-8.") from error


def write_rows(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def cell(value: Any) -> Any:
        if isinstance(value, float):
            return f"{value:.6g}"
        return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(cell, header))
    writer.writerows(map(cell, row) for row in rows)
