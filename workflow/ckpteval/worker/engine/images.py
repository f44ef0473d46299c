"""Decodes and preprocesses images, and caches them for the job in a share of its memory."""

import io
import os
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from ckpteval.core.errors import InputsChanged
from ckpteval.core.text import read_bytes
from ckpteval.tasks.images import digest_of_image, opened_image
from ckpteval.tasks.requests import Picture

_SHARE_OF_MEMORY = 0.25


class ImageCache:
    def __init__(self, mem_mb: int) -> None:
        self._room = mem_mb * 1e6 * _SHARE_OF_MEMORY
        # Nothing is evicted: each checkpoint reads all images in order, so an LRU would never hit.
        self._kept: dict[tuple[Hashable, str], torch.Tensor] = {}
        self._pool = ThreadPoolExecutor(int(os.environ.get("OMP_NUM_THREADS", "1")))

    def pixels(
        self, pictures: Sequence[Picture], preprocess: Callable[[Any], torch.Tensor], kind: Hashable
    ) -> torch.Tensor:
        """Return (images, channels, height, width). `kind` is the cache key of `preprocess`."""

        def load(picture: Picture) -> torch.Tensor:
            kept = self._kept.get((kind, picture.digest))
            return _decoded(picture, preprocess) if kept is None else kept

        loaded = list(self._pool.map(load, pictures))
        for picture, pixels in zip(pictures, loaded, strict=True):
            if (kind, picture.digest) not in self._kept and pixels.nbytes <= self._room:
                self._kept[kind, picture.digest] = pixels
                self._room -= pixels.nbytes
        return torch.stack(loaded)


def _decoded(picture: Picture, preprocess: Callable[[Any], torch.Tensor]) -> torch.Tensor:
    content = read_bytes(Path(picture.path))
    if digest_of_image(content) != picture.digest:
        raise InputsChanged(f"{picture.path} changed after the job was planned")
    with opened_image(io.BytesIO(content), picture.path) as image:
        image.load()
    return preprocess(image)
