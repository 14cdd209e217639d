"""The filesystem behind a location, with time-outs and without retries of its own."""

import contextlib
import errno
import pickle
import re
from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import parse_qs, quote

import pyarrow as pa
import pyarrow.fs as pafs

from raypack.errors import ConfigError
from raypack.files import retries
from raypack.files.locations import absolute, is_local, shown, split_credentials, split_options, without_credentials

COPY_SECONDS = 900  # for how long S3 may send nothing while it copies an object
UNKNOWN_SIZE = (
    "has no size that its server tells, as when it is stored with Content-Encoding: gzip, so it cannot be read in "
    "parts. Download it first."
)

_NATIVE_SCHEMES = {"s3", "gs", "gcs", "hdfs", "viewfs", "abfs", "abfss"}
_VERSION_KEYS = ("ETag", "etag", "oid", "blob_id", "xet_hash", "Last-Modified")


class Status(NamedTuple):
    """A file's type, size and time, with its version where the store gives one."""

    info: pafs.FileInfo
    version: str = ""  # what changes with the content, where the store gives no time


def open_location(location: str) -> tuple[pafs.FileSystem, str]:
    """The filesystem that holds a location, and the path within it."""
    if is_local(location):
        return pafs.LocalFileSystem(), absolute(location)
    base, options = split_options(location)
    scheme, credentials, rest = split_credentials(base)
    try:
        if scheme not in _NATIVE_SCHEMES:
            import fsspec

            if scheme == "hf":
                filesystem, path = fsspec.core.url_to_fs(base)
                return pafs.PyFileSystem(_Hub(filesystem, parse_qs(options[1:]).get("commit", [""])[0])), path
            if scheme in ("http", "https"):
                filesystem, path = fsspec.core.url_to_fs(_quoted(location), **_web_options())
            else:
                filesystem, path = fsspec.core.url_to_fs(location)
            return pafs.PyFileSystem(_Fsspec(filesystem)), path
        host, _, path = rest.partition("/")
        user = f"{quote(credentials, safe=':%')}@" if credentials else ""
        filesystem, root = _native(f"{scheme}://{user}{host}{options}")
        path = f"{root.rstrip('/')}/{path}".rstrip("/")
        return filesystem, path.lstrip("/") if filesystem.type_name == "abfs" else path
    except (ImportError, ValueError, OSError) as error:
        reason = (
            "check the URI" if credentials or options else without_credentials(str(error))
        )  # pyarrow quotes the URI whole
        raise ConfigError(f"Cannot open {shown(location)}: {reason}") from None


@lru_cache(maxsize=32)
def _native(root: str) -> tuple[pafs.FileSystem, str]:
    """A URI cannot set these options, so the filesystem is built again from its pickled arguments."""
    filesystem, path = pafs.FileSystem.from_uri(root)
    changes: dict[str, Any] = {}
    if filesystem.type_name == "s3" and "tls_" not in split_options(root)[1]:  # which the arguments lack
        changes = dict.fromkeys(("connect_timeout", "request_timeout"), retries.SILENCE_SECONDS)
        changes["retry_strategy"] = pafs.AwsStandardS3RetryStrategy(max_attempts=1)
    elif filesystem.type_name == "gcs" and "retry_limit_seconds" not in root:
        changes = {"retry_time_limit": timedelta(seconds=1)}
    return type(filesystem)(**filesystem.__reduce__()[1][0] | changes) if changes else filesystem, path


def for_copying(filesystem: pafs.FileSystem) -> pafs.FileSystem:
    """A copy of the filesystem whose time-out allows for S3's silence while it copies an object."""
    arguments = filesystem.__reduce__()[1][0] if filesystem.type_name == "s3" else {}
    if arguments.get("request_timeout") != retries.SILENCE_SECONDS:
        return filesystem
    return _s3(pickle.dumps(arguments | {"request_timeout": COPY_SECONDS}))


@lru_cache(maxsize=32)
def _s3(pickled_arguments: bytes) -> pafs.FileSystem:
    return pafs.S3FileSystem(**pickle.loads(pickled_arguments))


def _quoted(url: str) -> str:
    """A URL with only those characters escaped that HTTP cannot carry, since a signature covers its exact spelling.

    >>> _quoted("https://host/100% sure.txt?key=a%2Fb")
    'https://host/100%25%20sure.txt?key=a%2Fb'
    """
    return quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", url), safe="%/:?#[]@!$&'()*+,;=")


def _web_options(**client: Any) -> dict[str, Any]:
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=retries.SILENCE_SECONDS, sock_read=retries.SILENCE_SECONDS)
    # By default aiohttp quotes each URL again, which turns a signature's %2F into a slash.
    return {"encoded": True, "client_kwargs": {"timeout": timeout, "requote_redirect_url": False, **client}}


def pinned(location: str) -> str:
    """A location that keeps its content when a branch on the hub moves. Any other location is returned as it is."""
    if not location.startswith("hf://") or split_options(location)[1]:
        return location
    filesystem, path = open_location(location)
    try:
        commit = retries.retrying(lambda: filesystem.handler.current_commit(path), location)
    except FileNotFoundError:
        return location
    return f"{location}?commit={commit}" if commit else location


def open_input(filesystem: pafs.FileSystem, path: str) -> pa.NativeFile:
    """Opens a file to read parts of it, or raises where the store would send other bytes than it has listed."""
    with _asking_for_a_reason(filesystem, path):
        file = filesystem.open_input_file(path)
    headers = file.metadata() if filesystem.type_name == "gcs" else {}
    if headers.get("Content-Encoding") == b"gzip" and b"no-transform" not in headers.get("Cache-Control", b""):
        raise OSError(
            "it is stored with Content-Encoding: gzip, so Google Cloud Storage unpacks it and cannot send parts of it. "
            "Upload it again without that header, either unpacked or under a name that ends in .gz"
        )
    return file


def status(filesystem: pafs.FileSystem, path: str) -> Status:
    if isinstance(filesystem, pafs.PyFileSystem):
        return filesystem.handler.status(path)
    with _asking_for_a_reason(filesystem, path):
        info = filesystem.get_file_info(path)
    # To find a folder pyarrow reads one page of its listing, and S3 may send an empty page with more to follow.
    if filesystem.type_name == "s3" and info.type == pafs.FileType.NotFound and children(filesystem, path):
        return Status(pafs.FileInfo(path, pafs.FileType.Directory))
    return Status(info)


def children(filesystem: pafs.FileSystem, path: str) -> list[Status]:
    """The files and folders directly inside a folder."""
    if isinstance(filesystem, pafs.PyFileSystem):
        return filesystem.handler.children(path)
    if filesystem.type_name != "gcs":
        return list(map(Status, filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True))))
    # Unless it is recursive, pyarrow's listing of GCS leaves out every folder that has no marker object.
    prefix, found = f"{path.rstrip('/')}/", {}
    for info in filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True, recursive=True)):
        name, slash, _ = info.path.removeprefix(prefix).partition("/")
        child = pafs.FileInfo(prefix + name, pafs.FileType.Directory) if slash else info
        found[name, child.is_file] = Status(child)
    return list(found.values())


@contextlib.contextmanager
def _asking_for_a_reason(filesystem: pafs.FileSystem, path: str) -> Iterator[None]:
    """S3's refusal of a HEAD request has no body. A listing is refused too, and says why, as in `ExpiredToken`."""
    try:
        yield
    except OSError as error:
        if re.search(r"HTTP status 400\) during Head", str(error)):
            children(filesystem, path)
        raise


class _Fsspec(pafs.FSSpecHandler):
    """An fsspec file system for Arrow.

    Arrow's own handler asks `isfile` and `isdir`, which take a failed request for a missing file.
    """

    def info(self, path: str) -> dict[str, Any]:
        self.fs.invalidate_cache()
        return self.fs.info(path)

    def status(self, path: str) -> Status:
        try:
            return _status(path, self.info(path))
        except OSError as error:
            if not isinstance(retries.as_os_error(error), FileNotFoundError):
                raise
            return Status(pafs.FileInfo(path, pafs.FileType.NotFound))

    def children(self, path: str) -> list[Status]:
        if self.status(path).info.type != pafs.FileType.Directory:
            return []
        listed = (entry for entry in self.fs.ls(path, detail=True) if entry["name"].strip("/") != path.strip("/"))
        return [_status(entry["name"].rstrip("/"), entry) for entry in listed]

    def get_file_info(self, paths: list[str]) -> list[pafs.FileInfo]:
        return [self.status(path).info for path in paths]

    def get_file_info_selector(self, selector: pafs.FileSelector) -> list[pafs.FileInfo]:
        found = [child.info for child in self.children(selector.base_dir)]
        if selector.recursive:
            for info in found:
                if info.type == pafs.FileType.Directory:
                    found += [child.info for child in self.children(info.path)]
        return found

    def open_input_file(self, path: str) -> pa.NativeFile:
        file = self.fs.open(path, mode="rb")
        if getattr(file, "size", 0) is None:
            file.close()
            raise OSError(f"it {UNKNOWN_SIZE}")
        return pa.PythonFile(file, mode="r")


class _Hub(_Fsspec):
    """The Hugging Face hub as a file system, at one commit if that is given.

    It sends its own requests for a repository, since the library's have no time-out or a layer of retries.
    """

    def __init__(self, fs: Any, commit: str) -> None:
        super().__init__(fs)
        self.commit = commit

    def current_commit(self, path: str) -> str | None:
        """The commit that a path's branch is at. A bucket has none."""
        if not _in_repository(place := self.fs.resolve_path(path)):
            return None
        return self._request("GET", self._api_url(place, "revision"), params={"expand": "sha"}).json()["sha"]

    def info(self, path: str) -> dict[str, Any]:
        if not _in_repository(place := self.fs.resolve_path(path)):
            return self.fs.info(path, refresh=True)
        if not place.path_in_repo:
            return {"type": "directory"}
        for entry in self._request(
            "POST", self._api_url(place, "paths-info"), data={"paths": place.path_in_repo}
        ).json():
            if entry["path"] == place.path_in_repo:
                return entry
        raise FileNotFoundError(errno.ENOENT, "the hub has no such file")

    def children(self, path: str) -> list[Status]:
        if not _in_repository(place := self.fs.resolve_path(path)):
            self.fs.dircache.clear()
            return super().children(path)
        if self.status(path).info.type != pafs.FileType.Directory:
            return []
        url, entries = f"{self._api_url(place, 'tree')}/{quote(place.path_in_repo, safe='')}".rstrip("/"), []
        while url:
            page = self._request("GET", url)
            entries += page.json()
            url = page.links.get("next", {}).get("url")
        return [_status(f"{path.rstrip('/')}/{entry['path'].rpartition('/')[2]}", entry) for entry in entries]

    def open_input_file(self, path: str) -> pa.NativeFile:
        import fsspec
        from huggingface_hub import hf_hub_url

        web = fsspec.filesystem("https", headers=self._headers(), **_web_options(trust_env=True))
        if not _in_repository(place := self.fs.resolve_path(path)):
            return pa.PythonFile(web.open(_quoted(self.fs.url(path))), mode="r")
        # The file system's own `url` and `size` would each list the folder, which counts against the hub's rate limit.
        url = hf_hub_url(
            place.repo_id,
            place.path_in_repo,
            repo_type=place.repo_type,
            revision=self.commit or place.revision,
            endpoint=self.fs.endpoint,
        )
        return pa.PythonFile(web.open(url, size=web.info(url)["size"]), mode="r")

    def _api_url(self, place: Any, action: str) -> str:
        revision = quote(self.commit or place.revision, safe="")
        return f"{self.fs.endpoint}/api/{place.repo_type}s/{place.repo_id}/{action}/{revision}"

    def _headers(self) -> dict[str, str]:
        from huggingface_hub.utils import build_hf_headers

        return build_hf_headers(token=self.fs.token)

    def _request(self, method: str, url: str, **arguments: Any) -> Any:
        from huggingface_hub.utils import get_session, hf_raise_for_status

        timeout = retries.SILENCE_SECONDS
        response = get_session().request(method, url, headers=self._headers(), timeout=timeout, **arguments)
        hf_raise_for_status(response)
        return response


def _in_repository(place: Any) -> bool:
    """Whether a path that the hub's library has resolved is in a repository, and not in a bucket."""
    return hasattr(place, "repo_id")


def _status(path: str, entry: dict[str, Any]) -> Status:
    if entry["type"] == "directory":
        return Status(pafs.FileInfo(path, pafs.FileType.Directory))
    kind = pafs.FileType.File if entry["type"] == "file" else pafs.FileType.Unknown
    version = next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), "")
    return Status(pafs.FileInfo(path, kind, size=entry["size"], mtime=entry.get("mtime")), version)
