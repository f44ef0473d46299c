"""A bucket as one look has listed it: a tree of folders, whose files can be read in ranges."""

import errno
import io
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ckpteval.core import s3
from ckpteval.core.s3 import Denied, Object, Unreachable

_PAGE = 4096
_KEPT_BYTES = 128 << 20
_MD5 = re.compile(r'"?(?!0{32})[0-9a-f]{32}(-\d+)?"?')

Listing = Mapping[str, Object]
Range = tuple[int, int]


@dataclass(slots=True)
class Folder:
    files: dict[str, Object] = field(default_factory=dict)
    subfolders: set[str] = field(default_factory=set)
    modified: int = 0
    """The time that the listing gives for the folder's own key, which ends in a slash."""


class Bucket:
    """Lists its `prefixes` in full, and one level of any other folder that is asked for.

    `remember` is given each listing, or None if it failed, and returns the one to go by.
    """

    def __init__(
        self,
        name: str,
        prefixes: Iterable[str],
        remember: Callable[[str, Listing | None], Listing | None],
    ) -> None:
        self.name, self._remember = name, remember
        self.outage: Unreachable | None = None
        """Once this is set, the look sends no further requests."""
        self.left_out: set[str] = set()
        """The keys that are no paths, and could lead a download out of its folder."""
        self._folders: dict[str, Folder] = {}
        self._deep: tuple[str, ...] = ()
        self._shallow: set[str] = set()
        for key in sorted(prefixes, key=_as_prefix):
            self.list_below(key, is_source=True)

    def list_below(self, key: str, *, is_source: bool = False) -> None:
        if not (prefix := _as_prefix(key)).startswith(self._deep):
            self._list(prefix, deep=True, is_source=is_source)
            self._deep += (prefix,)

    def folder(self, key: str) -> Folder | None:
        prefix = _as_prefix(key)
        if not (prefix.startswith(self._deep) or prefix in self._shallow):
            self._list(prefix, deep=False)
            self._shallow.add(prefix)
        return self._folders.get(key)

    def file(self, key: str) -> Object | None:
        if key in self._folders:
            return None
        parent, _, name = key.rpartition("/")
        folder = self.folder(parent)
        return folder.files.get(name) if folder and name not in folder.subfolders else None

    def open(self, key: str) -> io.RawIOBase:
        if (listed := self.file(key)) is None:
            path = f"{s3.SCHEME}{self.name}/{key}"
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return BucketFile(self, key, listed)

    def read(self, key: str, listed: Object, ranges: Sequence[Range]) -> list[bytes]:
        """Ranges are kept, as each look opens the files of an unfinished checkpoint again."""
        # An MD5 names the content, so a tokenizer that every checkpoint has is fetched once.
        is_md5 = _MD5.fullmatch(listed.etag)
        version = (listed.etag, listed.size) if is_md5 else (self.name, key, listed)
        pages = [(at - at % _PAGE, min(listed.size, end + -end % _PAGE)) for at, end in ranges]
        found = {each: kept for each in pages if (kept := _ranges.get((version, each)))}

        def fetch(page: Range) -> Any:
            return self._request(lambda: s3.read_object(self.name, key, listed, *page))

        if missing := list({*pages} - found.keys()):
            with ThreadPoolExecutor(s3.CONNECTIONS) as pool:
                found |= zip(missing, pool.map(fetch, missing), strict=True)
            for page in missing:
                _ranges.put((version, page), found[page])
        pairs = zip(ranges, pages, strict=True)
        return [found[page][at - page[0] : end - page[0]] for (at, end), page in pairs]

    def _request(self, send: Callable[[], Any]) -> Any:
        if self.outage:
            raise Unreachable(str(self.outage))
        try:
            return send()
        except Unreachable as error:
            if not isinstance(error, Denied):
                self.outage = error
            raise

    def _list(self, prefix: str, *, deep: bool, is_source: bool = False) -> None:
        name = f"{s3.SCHEME}{self.name}/{prefix}{'**' if deep else '*'}"
        try:
            found = self._request(lambda: s3.list_objects(self.name, prefix, deep=deep))
            listing = self._remember(name, found)
        except Unreachable as error:
            listing = self._remember(name, None)
            # The user's rights may end at the source's own prefix.
            if is_source or not isinstance(error, Denied):
                if listing is None:
                    raise
                self.outage = error
        for key, each in (listing or {}).items():
            *parents, file_name = key.split("/")
            if {"", ".", ".."} & {*parents} or file_name in (".", ".."):
                self.left_out |= {key} if file_name else set()
            elif file_name:
                self._made("/".join(parents)).files[file_name] = each
            else:
                folder = self._made("/".join(parents))
                folder.modified = max(folder.modified, each.modified)

    def _made(self, key: str) -> Folder:
        if key not in self._folders:
            self._folders[key] = Folder()
            if key:
                parent, _, name = key.rpartition("/")
                self._made(parent).subfolders.add(name)
        return self._folders[key]


def _as_prefix(folder: str) -> str:
    return folder and f"{folder}/"


class _Ranges:
    """The ranges that were read last, up to a total size."""

    def __init__(self) -> None:
        self._kept, self._size = OrderedDict[object, bytes](), 0

    def get(self, key: object) -> bytes | None:
        if key in self._kept:
            self._kept.move_to_end(key)
        return self._kept.get(key)

    def put(self, key: object, content: bytes) -> None:
        self._kept[key], self._size = content, self._size + len(content)
        while self._size > _KEPT_BYTES:
            self._size -= len(self._kept.popitem(last=False)[1])


_ranges = _Ranges()


class BucketFile(io.RawIOBase):
    def __init__(self, bucket: Bucket, key: str, listed: Object) -> None:
        self._bucket, self._key, self._listed, self._position = bucket, key, listed, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        if (position := (0, self._position, self._listed.size)[whence] + offset) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        start, whole = self._position, self._listed.size
        if (end := whole if size < 0 else min(whole, start + size)) <= start:
            return b""
        (content,) = self.read_ranges([(start, end)])
        self._position = end
        return content

    def read_ranges(self, ranges: Sequence[Range]) -> list[bytes]:
        return self._bucket.read(self._key, self._listed, ranges)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)
