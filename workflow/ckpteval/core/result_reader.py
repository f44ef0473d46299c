"""Reading results' folders again and again, at the cost of a stat or two for each."""

import os
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from ckpteval.core import files
from ckpteval.core.record_files import read_record
from ckpteval.core.result_files import RESULT, StoredResult


class Reading(NamedTuple):
    result: StoredResult | None
    """None if result.json is damaged."""
    damaged: list[str]
    """The paths of the files that are damaged or missing."""
    stamps: dict[str, files.Stamp | None]
    """The folder is read again when one of these files changes."""


class ResultReader:
    """A file's content is checked once. The file `checked` then lists it with its stamp."""

    def __init__(self, output: Path, checked: Path) -> None:
        self._prefix, self._file = len(str(output)) + 1, checked
        self._readings: dict[str, Reading] = {}
        self._checked: dict[str, str] = {}
        self._has_news = False

    @cached_property
    def _checked_before(self) -> set[str]:
        return set((files.read_if_present(self._file) or b"").decode(errors="replace").split("\n"))

    def read(self, folder: str) -> Reading:
        known = self._readings.get(folder)
        if known is None or known.damaged or files.changed_files(known.stamps):
            known = self._readings[folder] = self.read_afresh(folder)
        return known

    def read_afresh(self, folder: str) -> Reading:
        main = f"{folder}/{RESULT}"
        result = read_record(main, StoredResult)
        if result is None:
            return Reading(None, [main], {})
        stamps, damaged = {}, []
        for name in result.other_files():
            path = f"{folder}/{name}"
            stamps[path] = files.stamp(path)
            line = f"{path[self._prefix :]} {stamps[path]}"
            if line in self._checked_before or result.accepts(name, files.read_if_present(path)):
                self._checked[path] = line
                self._has_news |= line not in self._checked_before
            else:
                damaged.append(path)
        return Reading(result, damaged, stamps or {main: files.stamp(main)})

    def has_read(self, result_file: str) -> bool:
        known = self._readings.get(os.path.dirname(result_file))
        return known is not None and known.result is not None

    def save(self) -> None:
        """Only the holder of the controller's lock may call this."""
        if self._has_news:
            content = "\n".join(self._checked.values()).encode(errors="replace")
            files.write_atomically(self._file, content, durable=False)
            self._has_news = False
