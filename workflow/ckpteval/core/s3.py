"""The two requests that ckpteval sends to S3: a listing, and a read of a range. It never writes."""

import contextlib
import logging
from collections.abc import Collection, Iterable, Iterator
from datetime import datetime
from functools import cache
from typing import Any, NamedTuple

import xxhash

from ckpteval.core.errors import UserError

SCHEME = "s3://"
CONNECTIONS = 8

_READ_ATTEMPTS = 3
_MILLISECOND = 10**6
_GONE = ("NoSuchKey", "PreconditionFailed", "InvalidRange")
_CREDENTIALS = "check AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
_ADDRESS = "check the bucket's name, AWS_ENDPOINT_URL and AWS_DEFAULT_REGION"


class Unreachable(UserError):
    """The store gave no answer, or refused. It is no OSError, since it says nothing of the file."""

    @property
    def problem(self) -> str:
        return str(self).partition("\n")[0]


class Denied(Unreachable):
    """The store is up, and has refused this one request."""


class Object(NamedTuple):
    size: int
    modified: int
    """In nanoseconds. S3's times are coarse, so the last six digits come from the ETag."""
    etag: str


def is_remote(path: str) -> bool:
    return path.startswith(SCHEME)


def latest(folder: str, stamps: Iterable[tuple[int, int]]) -> int:
    """The newest of these files' times. An ETag's digits are left out, as they give no order."""
    newest = max((modified for _, modified in stamps), default=0)
    return newest - newest % _MILLISECOND if is_remote(folder) else newest


def list_objects(bucket: str, prefix: str, *, deep: bool) -> dict[str, Object]:
    """List all keys below a prefix, or one level of them. A folder's key ends in a slash."""
    found, options = dict[str, Object](), {} if deep else {"Delimiter": "/"}
    problem, is_whole = f"{SCHEME}{bucket}/{prefix} cannot be listed", False
    with _reporting(problem) as client:
        pages = client.get_paginator("list_objects_v2")
        for page in pages.paginate(Bucket=bucket, Prefix=prefix, **options):
            found |= {each["Key"]: _object(each) for each in page.get("Contents", ())}
            found |= {each["Prefix"]: Object(0, 0, "") for each in page.get("CommonPrefixes", ())}
            is_whole = page.get("IsTruncated") is False
    if not is_whole:  # botocore takes a proxy's page, or any other, for an empty listing
        raise Unreachable(f"{problem}: the answer is not a whole listing", _ADDRESS)
    return found


def read_object(bucket: str, key: str, listed: Object, start: int, end: int) -> bytes:
    """Read a range of the very version that was listed, or raise FileNotFoundError."""
    request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{end - 1}"}
    problem = f"{SCHEME}{bucket}/{key} cannot be read"
    with _reporting(problem, gone=_GONE) as client:
        from botocore.exceptions import BotoCoreError

        for _ in range(_READ_ATTEMPTS):  # botocore repeats a request, but not a broken answer
            answer = client.get_object(**request, IfMatch=listed.etag)
            with contextlib.closing(answer["Body"]) as body, contextlib.suppress(BotoCoreError):
                if answer["ETag"].strip('"') != listed.etag.strip('"'):  # some ignore If-Match
                    raise FileNotFoundError(f"{problem}: it has been replaced")
                if len(content := body.read(end - start + 1)) == end - start:
                    return bytes(content)
    raise Unreachable(f"{problem}: the answer was cut off")


def _object(entry: dict[str, Any]) -> Object:
    etag, milliseconds = entry["ETag"], round(entry["LastModified"].timestamp() * 1000)
    modified = milliseconds * _MILLISECOND + xxhash.xxh32_intdigest(etag.encode()) % _MILLISECOND
    return Object(entry["Size"], modified, etag)


@contextlib.contextmanager
def _reporting(problem: str, gone: Collection[str] = ()) -> Iterator[Any]:
    """Yield the client. An error gives only its kind, since its text may quote a key."""
    try:
        from botocore import exceptions, parsers
    except ImportError:
        raise Unreachable(f"{problem}: that needs botocore", "pip install 'ckpteval[s3]'") from None
    try:
        yield client()
    except exceptions.ClientError as error:
        code = error.response.get("Error", {}).get("Code", "an error")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        if code in gone:
            raise FileNotFoundError(f"{problem}: it has been deleted or replaced") from None
        if is_about_keys := status in (401, 403) or "Token" in code:
            client.cache_clear()  # the user may renew them while a watcher runs
        problem = f"{problem}: the store answers {code}"
        if code == "InvalidObjectState":
            raise Denied(problem, "restore it from the archive") from None
        if code == "AccessDenied":
            raise Denied(problem, f"{_CREDENTIALS}, and what they allow") from None
        raise Unreachable(problem, _CREDENTIALS if is_about_keys else _ADDRESS) from None
    except exceptions.ConnectionError as error:
        problem = f"{problem}: the store does not answer ({type(error).__name__})"
        raise Unreachable(problem, "check the network, and AWS_ENDPOINT_URL") from None
    except parsers.ResponseParserError:
        raise Unreachable(f"{problem}: the answer is not in S3's format", _ADDRESS) from None
    except (exceptions.BotoCoreError, ValueError, RuntimeError, KeyError) as error:
        client.cache_clear()
        raise Unreachable(f"{problem} ({type(error).__name__})", _CREDENTIALS, _ADDRESS) from None


@cache
def client() -> Any:
    """botocore finds the credentials, the region and the endpoint as the AWS CLI does."""
    import botocore.config
    import botocore.session

    logging.getLogger("botocore").setLevel(logging.WARNING)  # its debug lines show the key
    session = botocore.session.get_session()
    # The default parser would take most of a large listing's time.
    parsers = session.get_component("response_parser_factory")
    parsers.set_parser_defaults(timestamp_parser=_parse_time)
    config = botocore.config.Config(
        connect_timeout=5,
        read_timeout=20,
        retries={"mode": "standard"},
        max_pool_connections=2 * CONNECTIONS,
        # A public bucket needs no credentials.
        signature_version=None if session.get_credentials() else botocore.UNSIGNED,
    )
    return session.create_client("s3", config=config)


def _parse_time(text: str) -> Any:
    from botocore.utils import parse_timestamp

    try:
        return datetime.fromisoformat(text)
    except (ValueError, TypeError):
        return parse_timestamp(text)
