"""The file of examples that `raypack find --output` writes, and `Loader(exclude=...)` reads."""

import os
from collections.abc import Iterable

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
    examples: list[ExcludedExample]


def encode_exclusions(examples: Iterable[ExcludedExample]) -> bytes:
    return msgspec.json.format(msgspec.json.encode(_ExclusionFile(list(examples))), indent=1) + b"\n"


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
