"""Data that is already tokenised. A plan names each file once, and a job cuts it into windows."""

import os
from collections.abc import Iterator

import numpy as np

from ckpteval.core import notes
from ckpteval.core.errors import UserError, count
from ckpteval.core.files import stamp
from ckpteval.core.limits import MOST_ROWS
from ckpteval.formats.token_files import TokenFile, ends_in_zeros, masked_among, open_tokens, survey
from ckpteval.tasks.base import Example
from ckpteval.tasks.data import TokenData
from ckpteval.tasks.requests import Window
from ckpteval.tasks.rows import Row


def used_files(
    data: TokenData, rows: list[Row], length: int, limit: int | None
) -> Iterator[tuple[Row, Example]]:
    """Describe the part of each file that the first `limit` windows cover. A row is a file."""
    windows = 0
    for row in rows:
        assert row.file
        before, file = stamp(row.file), open_tokens(row.file, data.dtype)
        if file.length < 2:
            continue  # datatrove leaves an empty file for a worker that got no document
        used = file.length if limit is None else min(file.length, (limit - windows) * length + 1)
        ids, highest = survey(file, used)
        if masked := masked_among(row.file, used):
            notes.warn(f"{row.file}.loss is not applied, so its {masked:,} masked ids are scored")
        if ends_in_zeros(file, used):
            notes.warn(f"{row.file} has a long run of zeros, which is scored; is it unfinished?")
        example = {
            "ids": ids,
            "start": 0,
            "end": used,
            "highest": highest,
            "_file": [os.path.abspath(file.path), *file[1:]],
            "_stamp": list(before or ()),
        }
        yield row, example
        if (windows := windows + len(starts_in(example, length))) == limit:
            break
    if not windows:
        raise UserError(f"{rows[0].file} has fewer than two ids, so there is nothing to predict")
    if windows > MOST_ROWS:
        notes.warn(f"a job needs about 1 kB for each of {windows:,} windows; `limit` takes fewer")


def starts_in(example: Example, length: int) -> range:
    """Windows overlap by one id, so that every id but the file's first is predicted once."""
    return range(example["start"], example["end"] - 1, length)


def windows_of(files: list[Example], length: int) -> list[Example]:
    return [
        each | {"start": start, "end": min(start + length + 1, each["end"])}
        for each in files
        for start in starts_in(each, length)
    ]


def preview(files: list[Example]) -> dict[str, str]:
    first, scored = request_for(files[0]), sum(each["end"] - 1 for each in files)
    ids = " ".join(map(str, first.file.read(0, min(first.end, 16))))
    return {
        "tokens": f"{scored:,} to score, in {count(len(files), 'file')}",
        "first ids": f"{ids} ... ({np.dtype(first.file.dtype).name})",
    }


def request_for(example: Example) -> Window:
    file, (size, modified) = TokenFile(*example["_file"]), example["_stamp"]
    return Window(file, example["start"], example["end"], (size, modified), example["highest"])
