"""The types of what a dataset stores as JSON. Keys that a later release adds are ignored."""

# These types are built as the module loads, for msgspec.
# mypy: disable-error-code="misc, valid-type, operator"

import re
from collections import Counter
from typing import Annotated, Any, Literal, NotRequired, TypedDict, get_origin, get_type_hints

import msgspec

from raypack.core.account import Counts, TokenCounts
from raypack.core.field import Field, Shape
from raypack.errors import DatasetError
from raypack.shards.folder import Folder

# No path that leads out of the dataset's folder.
_FileName = Annotated[str, msgspec.Meta(pattern=r"\A(?!(.*/)?\.\.(/|\Z))[^/\\\x00\n][^\\\x00\n]*\Z")]
_TokenizerKey = Annotated[str, msgspec.Meta(pattern=r"\Atokenizer(-[^/\\\x00]*)?\Z")]


def json_type(kind: type, *required: str, **changes: Any) -> Any:
    """A class's attributes as the keys of a JSON object. Those in `changes` are required, unless they say not."""
    hints = {
        name: dict[str, int] if get_origin(hint) is Counter else hint for name, hint in get_type_hints(kind).items()
    }
    optional = {name: hint if name in required else NotRequired[hint] for name, hint in hints.items()}
    return TypedDict(kind.__name__, optional | changes)


def json_object(**keys: Any) -> Any:
    """The type of a JSON object with these keys."""
    return TypedDict("Object", keys)


_fields = dict[str, json_type(TokenCounts)]
_totals = {name: NotRequired[int] for name in get_type_hints(TokenCounts) if name != "lengths"}
_PLACE = {"file": str, "place": str}
_SECTION = dict[str, Any]
_TOKENIZERS = dict[_TokenizerKey, json_object(name=str, vocab_size=int, files=list[_FileName], fingerprint=str)]
_FIELD = json_type(Field, "name", "length", objective=NotRequired[_SECTION | None])
_SOURCE_COUNTS = json_type(Counts, fields=_fields)
MANIFEST_TYPE = json_object(
    fingerprint=str,
    fingerprint_parts=_SECTION,
    config=json_object(
        seed=int,
        allow=NotRequired[list[str]],
        input=_SECTION | list[_SECTION] | None,
        tokenizer=_SECTION | None,
        fields=dict[str, json_object(shift=bool | None, dropout=float | None)],
        layout=json_object(max_segments=NotRequired[int | None]),
        transform=json_object(dropout_token=str | int),
        output=json_object(form=Literal["compact", "tensors"]),
    ),
    shape=json_type(
        Shape, fields=Annotated[list[_FIELD], msgspec.Meta(min_length=1)], classes=NotRequired[dict[str, list[str]]]
    ),
    counts=json_type(Counts, fields=_fields, sources=dict[str, _SOURCE_COUNTS], **_totals),
    engine=str | None,
    tokenizers=_TOKENIZERS,
    sources=list[str],
    bad_records=list[json_object(**_PLACE, reason=str)],
    warnings=NotRequired[dict[str, json_object(**_PLACE, message=str)]],
    validation=NotRequired[str],
    files=NotRequired[dict[_FileName, str]],
    corrections=NotRequired[list[str]],
    largest_ids=NotRequired[dict[str, int]],
    commit=NotRequired[int],
    commits=NotRequired[list[json_object(shards=int, counts=json_object(sources=dict[str, _SOURCE_COUNTS]))]],
    value_types=NotRequired[str],
    file_checksums=NotRequired[list[str]],
    input_checksums=NotRequired[list[list[str | None]]],
)
CLAIM_TYPE = json_object(
    fingerprint_parts=_SECTION,
    config=json_object(output=_SECTION, allow=NotRequired[list[str]]),
    tokenizers=_TOKENIZERS,
    corrections=NotRequired[list[str] | None],
    replaces=NotRequired[list[_FileName]],
)


class DamagedJsonError(DatasetError):
    """A JSON file of a dataset is not what raypack writes."""


def check(folder: Folder, name: str, data: Any, kind: Any) -> None:
    try:
        msgspec.convert(data, kind)
    except msgspec.ValidationError as error:
        words = re.sub(r"matching regex .* - at", "that is a name inside the folder - at", str(error))
        raise damaged_json(folder, name, words) from None


def check_manifest(folder: Folder, name: str, manifest: dict[str, Any]) -> None:
    """The types, and that its parts name each other."""
    check(folder, name, manifest, MANIFEST_TYPE)
    fields, counts = manifest["shape"]["fields"], manifest["counts"]
    needed = {
        "config.fields": ([field["name"] for field in fields], manifest["config"]["fields"]),
        "tokenizers": (filter(None, (field.get("tokenizer") for field in fields)), manifest["tokenizers"]),
        "counts.sources": (manifest["sources"], counts["sources"]),
        "counts.warnings": (manifest.get("warnings", ()), counts.get("warnings", ())),
    }
    for key, (names, present) in needed.items():
        if lacking := sorted(set(names) - set(present)):
            raise damaged_json(folder, name, f"{key} lacks {lacking[0]!r}")


def damaged_json(folder: Folder, name: str, words: object) -> DatasetError:
    return DamagedJsonError(f"{folder.name(name)} is damaged: {words}. Run the job with --overwrite.")
