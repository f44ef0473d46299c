"""Images that rows of data name."""

import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, ClassVar

import xxhash

from ckpteval.core.errors import UserError
from ckpteval.core.text import read_bytes
from ckpteval.tasks.base import Example
from ckpteval.tasks.prompted import DataTask
from ckpteval.tasks.requests import Picture
from ckpteval.tasks.rows import Row
from ckpteval.tasks.templates import render_varying

_READERS = 8


class ImageTask(DataTask):
    NOT_IN_KEY: ClassVar = DataTask.NOT_IN_KEY | {"image"}

    def images(self, template: str, rows: list[Row]) -> list[Example]:
        paths = [_located(render_varying(template, row, "image"), row.file) for row in rows]
        places = dict(zip(reversed(paths), (row.place for row in reversed(rows)), strict=True))
        with ThreadPoolExecutor(_READERS) as pool:
            digests = dict(zip(places, pool.map(_checked, places, places.values()), strict=True))
        return [{"image": digests[path], "_path": os.path.abspath(path)} for path in paths]

    def files_named_in(self, examples: list[Example]) -> list[str]:
        return [example["_path"] for example in examples if "_path" in example]


def picture_of(example: Example) -> Picture:
    return Picture(example["_path"], example["image"])


def digest_of_image(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


@contextmanager
def opened_image(file: IO[bytes], path: str) -> Iterator[Any]:
    from PIL import Image, UnidentifiedImageError

    try:
        yield Image.open(file)
    except Exception as error:  # each decoder has errors of its own
        why = "it is of no known format" if isinstance(error, UnidentifiedImageError) else error
        raise UserError(
            f"the image {path} cannot be read: {why}", "replace it, or remove its row"
        ) from None


def _located(name: str, data_file: Path | None) -> str:
    """Look for an image in the working directory, and then in the data file's folder."""
    path = os.path.expanduser(name)
    other = os.path.join(os.path.dirname(data_file or ""), path)
    return other if not os.path.exists(path) and os.path.exists(other) else path


def _checked(path: str, place: str) -> str:
    try:
        content = read_bytes(Path(path))
        with opened_image(io.BytesIO(content), path):
            return digest_of_image(content)
    except UserError as error:
        raise UserError(f"{place}: {error}") from None
