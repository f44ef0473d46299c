"""Remembering what was read from files, for as long as they are unchanged."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

from ckpteval.core.files import stamp

F = TypeVar("F", bound=Callable[..., Any])


def cached_by_stamp(maxsize: int) -> Callable[[F], F]:
    """Cache a function by its arguments and by the stamps of the files that it reads.

    The first argument names those files. It is a path, whose stamp is looked up at each call, or
    a dict of files and their stamps, if the caller has listed them already.
    """

    def decorate(read: F) -> F:
        @lru_cache(maxsize)
        def cached(files: Any, _stamp: object, *arguments: Any) -> Any:
            return read(files if isinstance(files, str) else dict(files), *arguments)

        @wraps(read)
        def lookup(files: Any, *arguments: Any) -> Any:
            if isinstance(files, str):
                return cached(files, stamp(files), *arguments)
            return cached(tuple(files.items()), None, *arguments)

        return cast(F, lookup)

    return decorate
