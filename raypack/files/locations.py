"""How paths and URIs are spelt, and shown without their credentials."""

import os
import re
from urllib.parse import parse_qsl, urlencode

from raypack.errors import on_one_line

_URI = re.compile(r"^(\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")  # fsspec chains filesystems with ::
# In a URI, `?` is a wildcard unless `name=` follows it.
_QUERY = re.compile(r"\?(?=[\w.-]+=)")
_PUBLIC_OPTIONS = {"endpoint_override", "scheme", "region", "allow_bucket_creation"}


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
    """A location fit to be stored.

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
    scheme, _, rest = split_credentials(base)
    kept = urlencode([pair for pair in parse_qsl(options[1:]) if pair[0] in _PUBLIC_OPTIONS], safe=":/")
    return f"{scheme}://{rest}" + (f"?{kept}" if kept else "")


def shown(location: str) -> str:
    """A location for a message: without credentials, and on one line."""
    return on_one_line(redact(location))


def split_credentials(base: str) -> tuple[str, str, str]:
    scheme, rest = base.split("://", 1)
    if scheme.endswith(("s3", "s3a")):
        match = re.match(r"([^/:@]*:[^@]*)@", rest)  # an AWS secret may hold slashes
    else:
        match = re.match(r"([^/]*:[^/]*)@" if "abfs" in scheme else r"([^/]*)@", rest)  # Azure's is container@account
    return (scheme, match[1], rest[match.end() :]) if match else (scheme, "", rest)


def without_credentials(message: str, location: str) -> str:
    """A library's message, which may quote this location or one that it was sent on to.

    >>> without_credentials("503, url='https://me:secret@host/a?signature=abc'", "")
    "503, url='https://host/a'"
    """
    return re.sub(r"\w+://[^\s'\"]+", lambda match: redact(match[0]), message.replace(location, shown(location)))
