"""Local paths and URIs behind one pyarrow interface, with retries and without credentials in messages."""

import contextlib
import errno
import os
import re
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, TypeVar
from urllib.parse import parse_qsl, quote, urlencode

import pyarrow as pa
import pyarrow.fs as pafs

from raypack.errors import ConfigError

T = TypeVar("T")

ATTEMPTS = 5
REQUESTS_AT_ONCE = 25  # as many as pyarrow keeps connections to S3
FIRST_WAIT_SECONDS = 0.2
TEMPORARY_PREFIX = ".raypack-"

_URI = re.compile(r"^(\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")  # fsspec chains filesystems with ::
# In a URI, `?` is a wildcard unless `name=` follows it.
_QUERY = re.compile(r"\?(?=[\w.-]+=)")
_NATIVE_SCHEMES = {"s3", "gs", "gcs", "hdfs", "viewfs", "abfs", "abfss"}
# An object in these stores exists only once its upload is complete, and a rename there is a copy.
_OBJECT_STORES = {"s3", "gcs", "abfs"}
_PUBLIC_OPTIONS = {"endpoint_override", "scheme", "region", "allow_bucket_creation"}
_LASTING_ERRNOS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}
_LASTING_ERRNOS |= {errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG}
_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EINTR}
_PASSING_WORDS = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|THROTTL|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT|InternalError"
    r"|HTTP status (429|5\d\d)|curlCode|timed out|[Cc]onnection (reset|aborted|closed)|Unavailable|Too Many Requests"
)


def is_uri(location: str) -> bool:
    return bool(_URI.match(location))


def is_local(location: str) -> bool:
    return not is_uri(location) or location.startswith("file://")


def absolute(location: str) -> str:
    """A location that means the same in a process with another working directory or home."""
    if not is_local(location):
        return location
    return os.path.abspath(os.path.expanduser(location.removeprefix("file://")))


def canonical(location: str) -> str:
    """One spelling for a file or folder, whatever links, credentials or options lead to it."""
    if is_local(location):
        return os.path.realpath(absolute(location or "/"))
    return split_options(redact(location))[0].rstrip("/")


def split_options(location: str) -> tuple[str, str]:
    """A location, and its `?name=value` options with their question mark."""
    match = _QUERY.search(location) if is_uri(location) else None
    return (location[: match.start()], location[match.start() :]) if match else (location, "")


def join(folder: str, name: str) -> str:
    """A file in a folder.

    >>> join("s3://bucket/out/?region=eu-west-1", "part-0.parquet")
    's3://bucket/out/part-0.parquet?region=eu-west-1'
    """
    base, options = split_options(folder)
    return f"{base.rstrip('/')}/{name}{options}"


def redact(location: str) -> str:
    """A location fit for a log or a manifest.

    >>> redact("s3://key:secret@bucket/out?region=eu-west-1&session_token=abc")
    's3://bucket/out?region=eu-west-1'
    >>> [redact(uri) for uri in ("https://token@host/a?X-Amz-Signature=abc", "cache::sftp://me:p@ss@host/a")]
    ['https://host/a', 'cache::sftp://host/a']
    >>> redact("hdfs://host:8020/user/me@work/a")
    'hdfs://host:8020/user/me@work/a'
    """
    if not is_uri(location):
        return location
    base, options = split_options(location)
    scheme, _, rest = _split_credentials(base)
    kept = urlencode([pair for pair in parse_qsl(options[1:]) if pair[0] in _PUBLIC_OPTIONS], safe=":/")
    return f"{scheme}://{rest}" + (f"?{kept}" if kept else "")


def _split_credentials(base: str) -> tuple[str, str, str]:
    scheme, rest = base.split("://", 1)
    if scheme.endswith(("s3", "s3a")):
        match = re.match(r"([^/:@]*:[^@]*)@", rest)  # an AWS secret may hold slashes
    else:
        match = re.match(r"([^/]*:[^/]*)@" if "abfs" in scheme else r"([^/]*)@", rest)  # Azure's is container@account
    return (scheme, match[1], rest[match.end() :]) if match else (scheme, "", rest)


def open_location(location: str) -> tuple[pafs.FileSystem, str]:
    """The filesystem that holds a location, and the path within it."""
    if is_local(location):
        return pafs.LocalFileSystem(), absolute(location)
    base, options = split_options(location)
    scheme, credentials, rest = _split_credentials(base)
    try:
        if scheme not in _NATIVE_SCHEMES:
            import fsspec

            filesystem, path = fsspec.core.url_to_fs(location)
            return pafs.PyFileSystem(pafs.FSSpecHandler(filesystem)), path
        host, _, path = rest.partition("/")
        user = f"{quote(credentials, safe=':%')}@" if credentials else ""
        filesystem, root = _native(f"{scheme}://{user}{host}{options}")
        return filesystem, f"{root.rstrip('/')}/{path}".rstrip("/")
    except (ImportError, ValueError, OSError) as error:
        reason = "check the URI" if credentials or options else str(error)  # pyarrow quotes the URI whole
        raise ConfigError(f"Cannot open {redact(location)}: {reason}") from None


@lru_cache(maxsize=32)
def _native(root: str) -> tuple[pafs.FileSystem, str]:
    return pafs.FileSystem.from_uri(root)


def is_passing(error: BaseException) -> bool:
    """Whether another try could succeed: a dropped connection or a busy server, not a missing or corrupt file."""
    if not isinstance(error, OSError) or error.errno in _LASTING_ERRNOS:
        return False
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or error.errno in _PASSING_ERRNOS
        or bool(_PASSING_WORDS.search(str(error)))
    )


def retrying(action: Callable[[], T]) -> T:
    """The result of a repeatable action, tried again after passing errors."""
    for attempt in range(ATTEMPTS - 1):
        try:
            return action()
        except OSError as error:
            if not is_passing(error):
                raise
            time.sleep(FIRST_WAIT_SECONDS * 2**attempt)
    return action()


def read_bytes(location: str, start: int = 0, size: int | None = None) -> pa.Buffer:
    """A file's bytes as they are stored, or a range of them."""
    filesystem, path = open_location(location)

    def read() -> pa.Buffer:
        with filesystem.open_input_file(path) as file:
            file.seek(start)
            return file.read_buffer(size)

    return retrying(read)


def is_object_store(filesystem: pafs.FileSystem) -> bool:
    return filesystem.type_name in _OBJECT_STORES


def side_by_side(location: str, read: Callable[[Any], T], items: Iterable[Any]) -> Iterator[T]:
    """As `map`. Behind a URI, where the cost is latency, all the reads start now, several at a time."""
    return map(read, items) if is_local(location) else _pool(os.getpid()).map(read, items)


@lru_cache(maxsize=1)
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, "raypack-read")


def write_whole(filesystem: pafs.FileSystem, path: str, data: bytes | pa.Buffer) -> None:
    """Write a file that appears whole or not at all."""
    if is_object_store(filesystem):
        with filesystem.open_output_stream(path, compression=None) as file:
            file.write(data)
        return
    parent = path.rpartition("/")[0]
    temporary = f"{parent}/{TEMPORARY_PREFIX}{uuid.uuid4().hex}"
    filesystem.create_dir(parent or "/")
    try:
        with filesystem.open_output_stream(temporary, compression=None) as file:
            file.write(data)
        filesystem.move(temporary, path)
    except BaseException:
        with contextlib.suppress(OSError):
            filesystem.delete_file(temporary)
        raise
