"""The one on-disk cache, for values that are slow to compute and can be computed again."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from ckpteval.core.files import read_json_object, write_atomically


class Cache:
    """A file of JSON values by key.

    A key must name every input of its value, such as a file's path and stamp, or a digest of some
    settings. An entry is then never out of date, and nothing has to be invalidated.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._used: dict[str, Any] = {}
        self._has_changed = False

    @cached_property
    def _stored(self) -> dict[str, Any]:
        return read_json_object(self._file)

    def get(self, key: str) -> Any:
        if key in self._stored:
            self._used[key] = self._stored[key]
        return self._used.get(key)

    def put(self, key: str, value: Any) -> None:
        self._used[key] = self._stored[key] = value
        self._has_changed = True

    def save(self) -> None:
        """Write the file if there are new entries. Unused ones are dropped, to keep it small."""
        if self._has_changed:
            content = json.dumps(self._used, separators=(",", ":")).encode()
            write_atomically(self._file, content, durable=False)
            self._has_changed = False
