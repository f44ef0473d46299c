"""Listing the buckets that a config names, once for each look.

The last good listing is kept. While a store is down, a look goes by that, and so finds no change.
"""

import glob
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate, takewhile

from ckpteval.config.project import Project
from ckpteval.config.sources import Reference, Source
from ckpteval.core import paths
from ckpteval.core.buckets import Bucket, Listing
from ckpteval.core.cache import Cache
from ckpteval.core.errors import UserError, some_of
from ckpteval.core.s3 import SCHEME, Object, is_remote
from ckpteval.core.store import Store

_BUCKET = re.compile(r"[\w.-]{3,255}")
_OTHER_SCHEME = re.compile(r"(\w+)://")


class Listings:
    def __init__(self, store: Store) -> None:
        self.cache = Cache(store.cache_file("s3"))
        """The listings, and what was learnt from the small files in the runs' folders."""
        self._buckets: list[Bucket] = []

    def refresh(self, project: Project) -> None:
        """Raises `Unreachable` for a prefix that cannot be listed, and never has been."""
        prefixes = defaultdict[str, set[str]](set)
        for place, source in project.config.placed_sources():
            try:
                if found := _bucket_and_prefix(source):
                    prefixes[found[0]].add(found[1])
            except UserError as error:
                raise UserError(f"{project.source.locate(place)}: {error}") from None
        if not all(is_remote(source.path) for source in project.config.sources()):
            _refuse_namesakes(prefixes)
        self._buckets = [Bucket(name, each, self._remember) for name, each in prefixes.items()]
        paths.listed = {bucket.name: bucket for bucket in self._buckets}

    def outages(self) -> list[str]:
        note = "until it can, its checkpoints are taken to be as they were when last listed"
        return [f"{bucket.outage}\n  {note}" for bucket in self._buckets if bucket.outage]

    def warnings(self) -> list[str]:
        return [
            f"{SCHEME}{bucket.name}: {some_of(map(repr, sorted(bucket.left_out)), 3)} cannot be "
            'read, as a part of the name is empty, "." or ".."\n'
            "  copy the objects to names that have no such part, and no double slash"
            for bucket in self._buckets
            if bucket.left_out
        ]

    def _remember(self, name: str, listing: Listing | None) -> Listing | None:
        stored = self.cache.get(name)
        last = None if stored is None else {key: Object(*each) for key, each in stored.items()}
        if listing is None:
            return last
        if (listing := _with_folder_times(listing, last or {})) != last:
            self.cache.put(name, {key: list(each) for key, each in listing.items()})
        return listing


def _with_folder_times(listing: Listing, last: Listing) -> Listing:
    """A bucket's folders have no times. As on a disk, a deletion gives them the present one."""
    times = {key: each for key, each in last.items() if key.endswith("/") and not each.etag}
    deleted = (key for key in last.keys() - listing.keys() if not key.endswith("/"))
    times |= dict.fromkeys(_folders_of(deleted), Object(0, time.time_ns(), ""))
    remaining = times.keys() & _folders_of(listing) if times else ()
    return {**listing, **{key: times[key] for key in remaining}}


def _folders_of(keys: Iterable[str]) -> set[str]:
    parents = {key.rpartition("/")[0] for key in keys} - {""}
    return {above for each in parents for above in accumulate(f"{p}/" for p in each.split("/"))}


def _refuse_namesakes(buckets: Iterable[str]) -> None:
    """A search on the disk could not tell such a folder from the bucket."""
    for name in buckets:
        if os.path.isdir(folder := f"s3:/{name}"):
            raise UserError(
                f"the folder ./{folder} cannot be told from the bucket {SCHEME}{name}",
                "rename the folder `s3:`; a program that cannot write to S3 may have made it",
            )


def _bucket_and_prefix(source: Source) -> tuple[str, str] | None:
    """The prefix is the folder above the pattern's first wildcard."""
    if not is_remote(source.path):
        if other := _OTHER_SCHEME.match(source.path):
            raise UserError(
                f"{other[0]} paths cannot be read",
                f"if the store speaks S3's protocol, write {SCHEME} and set AWS_ENDPOINT_URL",
            )
        return None
    if isinstance(source, Reference):
        return None  # `local_folder` refuses it
    bucket, *parts = source.path.removeprefix(SCHEME).split("/")
    if not _BUCKET.fullmatch(bucket) or ".." in parts:
        raise UserError(  # not the path itself, which may have a key in it
            f"the path must look like {SCHEME}bucket/prefix, with no wildcard in the bucket's name",
            "credentials and the store's address go in the AWS settings, not in the path",
        )
    if source.results_in_run:
        raise UserError(
            "results_in_run: nothing is written to a bucket",
            "leave it out: the same files are under `output`",
        )
    fixed = takewhile(lambda part: not glob.has_magic(part), parts)
    return bucket, "/".join(part for part in fixed if part not in ("", "."))
