"""Reads what a dataset keeps of its job: the list of input files, and the tokenizers."""

# These types are built as the module loads, for msgspec.
# mypy: disable-error-code="misc, valid-type, operator"

import json
from typing import Any, Literal, NotRequired
from weakref import WeakKeyDictionary

from raypack.read.inputs import InputFile, Inputs, InputSource
from raypack.shards.folder import Folder
from raypack.store.manifest import INPUTS, MANIFEST, StoredDataset, tokenizer_file
from raypack.store.schema import DamagedJsonError, check, damaged_json, json_object, json_type
from raypack.tokenize.tokenizer import DEFINITIONS, Tokenizer

_INPUTS_TYPE = json_object(
    sources=list[json_type(InputSource, "name", inherited=NotRequired[dict[str, Any] | None])],
    files=list[json_type(InputFile, "source", "location", "size", "mtime", "format")],
    passed_over=list[str],
    appended=NotRequired[list[dict[str, Any]]],
)
_TOKENIZERS_TYPE = json_object(
    tokenizers=dict[str, json_type(Tokenizer, engine=Literal[*DEFINITIONS], files=list[str])]
)

_tokenizers: WeakKeyDictionary[StoredDataset, dict[str, Tokenizer]] = WeakKeyDictionary()


def read_inputs(dataset: StoredDataset) -> Inputs | None:
    """The files that a dataset was made from, or None where that list is missing or damaged."""
    try:
        saved = json.loads(dataset.read_file(INPUTS))
    except (ValueError, RecursionError) as error:
        if getattr(error, "temporary", False):
            raise
        return None
    return parse_inputs(dataset.folder, saved)


def parse_inputs(folder: Folder, saved: Any) -> Inputs | None:
    """A stored list of input files, or None if it is damaged."""

    def checked(data: Any) -> None:
        check(folder, INPUTS, data, _INPUTS_TYPE)
        for source in data["sources"]:
            if source.get("inherited") is not None:
                checked(source["inherited"])
        if not {file["source"] for file in data["files"]} <= {source["name"] for source in data["sources"]}:
            raise damaged_json(folder, INPUTS, "a file has no source")
        for commit in data.get("appended", ()):
            checked(commit)

    try:
        checked(saved)
    except DamagedJsonError:
        return None
    return Inputs.from_json(saved)


def tokenizers_of(dataset: StoredDataset) -> dict[str, Tokenizer]:
    """A dataset's tokenizers, by the keys that its fields name. Their files are read once."""

    def restored(key: str, entry: dict[str, Any]) -> Tokenizer:
        if (definition := DEFINITIONS[entry["engine"]]) not in entry["files"]:
            raise damaged_json(dataset.folder, MANIFEST, f"tokenizers.{key}.files lacks {definition!r}")
        saved = {name: dataset.read_file(tokenizer_file(key, name)) for name in entry["files"]}
        return Tokenizer.restore(entry, saved)

    if dataset not in _tokenizers:
        check(dataset.folder, MANIFEST, dataset.header, _TOKENIZERS_TYPE)
        _tokenizers[dataset] = {key: restored(key, entry) for key, entry in dataset.header["tokenizers"].items()}
    return _tokenizers[dataset]
