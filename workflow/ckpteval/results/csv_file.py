"""Writing a CSV file that is safe to open in a spreadsheet."""

import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ckpteval.core.files import write_if_changed

FORMULA = re.compile(r"'*(?:[\t\r\n]|[\s\0]*[=+\-@])")
"""A text that starts like a formula gets a leading apostrophe, even if it already has one."""


def write_csv(file: Path, columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    lines: list[str] = []
    # The writer quotes a cell with "\r" only if that is a part of its line end.
    writer = csv.writer(SimpleNamespace(write=lines.append), lineterminator="\r\n")
    writer.writerows(map(_cells, (columns, *rows)))
    text = "".join(f"{line[:-2]}\n" for line in lines)
    write_if_changed(file, text.encode(errors="backslashreplace"))


def _cells(values: Sequence[Any]) -> list[Any]:
    """Escape texts that a spreadsheet would run as formulas, and make NaN an empty cell."""
    return [
        f"'{v}" if isinstance(v, str) and FORMULA.match(v) else v if v == v else None
        for v in values
    ]
