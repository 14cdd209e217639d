"""The filesystem behind a location, with time-outs and without retries of its own."""

from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote

import pyarrow as pa
import pyarrow.fs as pafs

from raypack.errors import ConfigError
from raypack.files import retries
from raypack.files.locations import absolute, is_local, shown, split_credentials, split_options

_NATIVE_SCHEMES = {"s3", "gs", "gcs", "hdfs", "viewfs", "abfs", "abfss"}
_VERSION_KEYS = ("ETag", "etag", "blob_id", "xet_hash", "Last-Modified")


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

            filesystem, path = fsspec.core.url_to_fs(location, **_web_options() if scheme in ("http", "https") else {})
            return pafs.PyFileSystem((_Hub if scheme == "hf" else _Fsspec)(filesystem)), path
        host, _, path = rest.partition("/")
        user = f"{quote(credentials, safe=':%')}@" if credentials else ""
        filesystem, root = _native(f"{scheme}://{user}{host}{options}")
        path = f"{root.rstrip('/')}/{path}".rstrip("/")
        return filesystem, path.lstrip("/") if filesystem.type_name == "abfs" else path
    except (ImportError, ValueError, OSError) as error:
        reason = "check the URI" if credentials or options else str(error)  # pyarrow quotes the URI whole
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


def _web_options(**client: Any) -> dict[str, Any]:
    import aiohttp

    timeout = aiohttp.ClientTimeout(sock_connect=retries.SILENCE_SECONDS, sock_read=retries.SILENCE_SECONDS)
    return {"client_kwargs": {"timeout": timeout, **client}}


def status(filesystem: pafs.FileSystem, path: str) -> Status:
    if isinstance(filesystem, pafs.PyFileSystem):
        return filesystem.handler.status(path)
    return Status(filesystem.get_file_info(path))


def children(filesystem: pafs.FileSystem, path: str) -> list[Status]:
    if isinstance(filesystem, pafs.PyFileSystem):
        return filesystem.handler.children(path)
    return list(map(Status, filesystem.get_file_info(pafs.FileSelector(path, allow_not_found=True))))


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
        except FileNotFoundError as error:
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
        for info in found if selector.recursive else ():
            if info.type == pafs.FileType.Directory:
                found += [child.info for child in self.children(info.path)]
        return found

    def open_input_file(self, path: str) -> pa.NativeFile:
        return pa.PythonFile(self.fs.open(path, mode="rb"), mode="r")


class _Hub(_Fsspec):
    """The Hugging Face hub as a file system.

    Reads by plain HTTP, since the hub's own files have a layer of retries.
    """

    def info(self, path: str) -> dict[str, Any]:
        """Asks for this one path, and does not list its folder. Only the expanded answer has the file's hash."""
        return self.fs.info(path, refresh=True, expand_info=bool(self.fs.resolve_path(path).path_in_repo))

    def children(self, path: str) -> list[Status]:
        self.fs.dircache.clear()
        return super().children(path)

    def open_input_file(self, path: str) -> pa.NativeFile:
        import fsspec
        from huggingface_hub import hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        headers, own = build_hf_headers(token=self.fs.token), self.fs.resolve_path(path)
        web = fsspec.filesystem("https", headers=headers, **_web_options(trust_env=True))
        if not hasattr(own, "repo_id"):  # a bucket
            return pa.PythonFile(web.open(self.fs.url(path)), mode="r")
        # The file system's own `url` and `size` would each list the folder, which counts against the hub's rate limit.
        url = hf_hub_url(
            own.repo_id, own.path_in_repo, repo_type=own.repo_type, revision=own.revision, endpoint=self.fs.endpoint
        )
        return pa.PythonFile(web.open(url, size=web.info(url)["size"]), mode="r")


def _status(path: str, entry: dict[str, Any]) -> Status:
    if entry["type"] == "directory":
        return Status(pafs.FileInfo(path, pafs.FileType.Directory))
    kind = pafs.FileType.File if entry["type"] == "file" else pafs.FileType.Unknown
    version = next((str(entry[key]) for key in _VERSION_KEYS if entry.get(key)), "")
    return Status(pafs.FileInfo(path, kind, size=entry["size"], mtime=entry.get("mtime")), version)
