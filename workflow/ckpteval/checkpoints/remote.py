"""Listing the buckets that a config names, once for each look.

The last good listing is kept. While a store is down, a look goes by that, and so finds no change.
"""

import glob
import re
from collections import defaultdict
from itertools import takewhile

from ckpteval.config.project import Project
from ckpteval.config.sources import Reference, Source
from ckpteval.core import paths
from ckpteval.core.buckets import Bucket, Listing
from ckpteval.core.cache import Cache
from ckpteval.core.errors import UserError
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
        self._buckets = [Bucket(name, each, self._remember) for name, each in prefixes.items()]
        paths.listed = {bucket.name: bucket for bucket in self._buckets}

    def outages(self) -> list[str]:
        note = "until it can, its checkpoints are taken to be as they were when last listed"
        return [f"{bucket.outage}\n  {note}" for bucket in self._buckets if bucket.outage]

    def _remember(self, name: str, listing: Listing | None) -> Listing | None:
        last = self.cache.get(name)
        if listing is None:
            return None if last is None else {key: Object(*each) for key, each in last.items()}
        if (now := {key: list(each) for key, each in listing.items()}) != last:
            self.cache.put(name, now)
        return listing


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
