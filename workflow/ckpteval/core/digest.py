"""Content digests. Stored results are found by them, so these functions must never change."""

import json
from collections.abc import Iterable
from pathlib import Path

import xxhash

from ckpteval.core.paths import open_file

_BLOCK = 1 << 22


def digest(value: object) -> str:
    """The digest of anything that JSON can hold, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())


def digest_files(paths: Iterable[str | Path]) -> str:
    """The digest of the files' bytes, in the order given. Names and times play no part."""
    whole = xxhash.xxh3_128()
    for path in paths:
        part = xxhash.xxh3_128()
        with open_file(path) as file:
            while block := file.read(_BLOCK):
                part.update(block)
        whole.update(part.digest())
    return whole.hexdigest()
