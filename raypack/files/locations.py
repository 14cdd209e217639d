"""How paths and URIs are spelt, and shown without their credentials."""

import os
import re
from urllib.parse import parse_qsl, urlencode

from raypack.errors import on_one_line

_URI = re.compile(r"^(\w+::)*[A-Za-z][A-Za-z0-9+.-]+://")  # fsspec chains filesystems with ::
# In a URI, `?` is a wildcard unless `name=` follows it. HTTP has no wildcards.
_QUERY, _WEB_QUERY = re.compile(r"\?(?=[\w.-]+=)"), re.compile(r"\?")
# What stands before a host's `@`. A password may hold `/`, `?` and `@`, so all but a port's number counts as one.
_LOGIN = re.compile(r"([^/:?@\[]*:(?!\d*(?:[/?]|$))[^@]*(?:@[^/?@]*)*|[^/?]*)@")
# A URI inside other text, and one that has lost a slash, as in a pathlib.Path.
_URI_IN_TEXT = re.compile(r"(\w+)(://[^\s'\"]+)|\b(s3|gs|gcs|https?|abfss?|s?ftp):(/[^\s'\"]+)")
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
    if not is_uri(location):
        return location, ""
    scheme, _, rest = split_credentials(location)
    query = _WEB_QUERY if scheme.endswith(("http", "https")) else _QUERY
    match = query.search(location, len(location) - len(rest))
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
    public = [(name, value) for name, value in parse_qsl(options[1:]) if _is_public(name, value)]
    kept = urlencode(public, safe=":/")
    return f"{scheme}://{rest}" + (f"?{kept}" if kept else "")


def _is_public(name: str, value: str) -> bool:
    return name in _PUBLIC_OPTIONS and "@" not in value


def with_placeholders(location: str, name: str) -> str:
    """A location for a job's file, in which environment variables stand for its credentials.

    >>> with_placeholders("s3://key:secret@bucket/a?session_token=abc&region=eu-west-1", "INPUT")
    's3://${INPUT_LOGIN}@bucket/a?region=eu-west-1&${INPUT_QUERY}'
    """
    if not is_uri(location):
        return location
    base, options = split_options(location)
    scheme, login, rest = split_credentials(base)
    if login not in ("", "anonymous"):
        login = f"${{{name}_LOGIN}}"
    given = [option for option in options[1:].split("&") if option]
    public = [option for option in given if _is_public(*option.partition("=")[::2])]
    if public != given:
        options = "?" + "&".join([*public, f"${{{name}_QUERY}}"])
    return f"{scheme}://{login}@{rest}{options}" if login else f"{scheme}://{rest}{options}"


def shown(location: str) -> str:
    """A location for a message: without credentials, and on one line."""
    return on_one_line(without_credentials(location, location))


def split_credentials(base: str) -> tuple[str, str, str]:
    """A URI's scheme, its user and password, and the rest."""
    scheme, rest = base.split("://", 1)
    match = _LOGIN.match(rest)
    if scheme.endswith(("s3", "s3a")):  # a bucket has no port, so a secret may start with digits and a slash
        match = match or re.match(r"([^/:?@]*:[^@]*)@", rest)
    if match is None or ("abfs" in scheme and ":" not in match[1]):  # Azure's is container@account
        return scheme, "", rest
    return scheme, match[1], rest[match.end() :]


def without_credentials(message: str, location: str = "") -> str:
    """Any text, such as a library's message, which may quote this location or others.

    >>> without_credentials("503, url='https://me:secret@host/a?signature=abc'")
    "503, url='https://host/a'"
    >>> without_credentials("/home/me/s3:/key:secret@bucket/a")
    '/home/me/s3:/bucket/a'
    """

    def cleaned(match: re.Match[str]) -> str:
        return redact(match[0]) if match[1] else redact(f"{match[3]}:/{match[4]}").replace("://", ":/", 1)

    return _URI_IN_TEXT.sub(cleaned, message.replace(location, redact(location)))
