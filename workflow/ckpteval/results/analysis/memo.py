"""Remembering, from one command to the next, what was worked out from a run's results."""

import contextlib
import json
from typing import Any

from ckpteval.core.digest import digest
from ckpteval.core.files import read_if_present, write_atomically
from ckpteval.core.store import Store


class Memo:
    """Its keys name all that their values depend on, so no entry is ever out of date."""

    def __init__(self, store: Store, topic: str, run: str) -> None:
        self._file = store.cache_file(f"{topic}/{digest(run)}.json")
        self.known: dict[str, Any] = {}
        with contextlib.suppress(ValueError, TypeError):  # a damaged file is made again
            self.known = dict(json.loads(read_if_present(self._file) or b"{}"))

    def replace(self, entries: dict[str, Any]) -> None:
        """Keep only these, so that the file does not grow with its history."""
        if entries != self.known:
            content = json.dumps(entries, separators=(",", ":")).encode()
            write_atomically(self._file, content, durable=False)
