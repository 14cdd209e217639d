"""The file of examples that `raypack find --output` writes, and `Loader(exclude=...)` reads."""

import os
from collections.abc import Iterable
from pathlib import Path

import msgspec

from raypack import files
from raypack.errors import ConfigError


class ExcludedExample(msgspec.Struct):
    """One example. Ids are places in the input, so the hash shows whether an id still means the same content."""

    source: str
    example_id: int
    hash: str
    data: str = ""  # the identity of its dataset
    file: str = ""
    place: str = ""


class _ExclusionFile(msgspec.Struct):
    """The JSON file that `raypack find --output` writes."""

    examples: list[ExcludedExample]


def write_exclusions(path: Path, examples: Iterable[ExcludedExample]) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(_ExclusionFile(list(examples))), indent=1) + b"\n")
    except OSError as error:
        raise ConfigError(f"--output: cannot write {path}: {error.strerror}.") from None


def require_replaceable(path: Path) -> None:
    """Only an earlier list may be written over."""
    try:
        if path.exists():
            read_exclusions(path)
    except ConfigError:
        raise ConfigError(f"--output: {path} exists, and is not a list from `raypack find`. Name another.") from None


def read_exclusions(location: str | os.PathLike[str]) -> list[ExcludedExample]:
    location = files.absolute(os.fspath(location))
    try:
        text = files.read_bytes(location).to_pybytes().decode("utf-8-sig")
        return msgspec.json.decode(text, type=_ExclusionFile).examples
    except OSError as error:
        reason = error.strerror or files.without_credentials(str(error), location)
        raise ConfigError(f"exclude: cannot read {files.shown(location)}: {reason}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConfigError(f"exclude: {files.shown(location)} is not a list from `raypack find`: {error}") from None
