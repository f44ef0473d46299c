"""Reading result folders repeatedly. A folder that has not changed costs a stat or two."""

import os
from pathlib import Path
from typing import NamedTuple

from ckpteval.core import files
from ckpteval.core.cache import Cache
from ckpteval.core.record_files import read_record
from ckpteval.core.result_files import RESULT, StoredResult


class Reading(NamedTuple):
    result: StoredResult | None
    damaged: list[str]
    stamps: dict[str, files.Stamp | None]
    """The folder is read again when one of these files changes."""


class ResultReader:
    """Checks each file's content once, and caches the answer by the file's path and stamp."""

    def __init__(self, output: Path, checked: Path) -> None:
        self._prefix, self._checked = len(str(output)) + 1, Cache(checked)
        self._readings: dict[str, Reading] = {}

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
            key = f"{path[self._prefix :]} {stamps[path]}"
            if self._checked.get(key):
                continue
            if result.accepts(name, files.read_if_present(path)):
                self._checked.put(key, True)
            else:
                damaged.append(path)
        return Reading(result, damaged, stamps or {main: files.stamp(main)})

    def has_read(self, result_file: str) -> bool:
        known = self._readings.get(os.path.dirname(result_file))
        return known is not None and known.result is not None

    def save(self) -> None:
        """Store which files were checked. Only the holder of the controller's lock may do so."""
        self._checked.save()
