"""`raypack.read_state`: finds a Loader's state in a JSON file or in a trainer's checkpoint."""

import io
import json
import os
import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa
from pyarrow.fs import FileType

from raypack import files
from raypack.errors import ConfigError, DatasetError
from raypack.load.state import expanded_form, is_state


def read_state(path: str | os.PathLike[str], key: str | None = None) -> dict[str, Any]:
    """Reads a Loader's state from a file or a checkpoint, for `load_state_dict`.

    `path` is a JSON file, a `torch.save` file, or the folder of a `torch.distributed.checkpoint`, as a local path or a
    URI. The state may lie at any depth in it. A training Loader's is preferred to an evaluating one's. If that leaves
    several, `key` names one, with dots between the levels. No code in the checkpoint is run.
    """
    location = files.absolute(os.fspath(path))
    path = files.shown(location)
    try:
        is_folder = _file_type(location) == FileType.Directory
        found = dict(_states_in(_read_distributed(location) if is_folder else _read_file(location), ()))
    except OSError as error:
        reason = files.without_credentials(error.strerror or str(error), location).rstrip(".")
        raise ConfigError(f"Cannot read the state in {path}: {reason}.") from None
    if not found:
        raise DatasetError(f"{path} holds no Loader's state. Save what state_dict() gives, as it is.")
    if key is None:
        state, *others = [state for state in found.values() if not state.get("evaluate")] or found.values()
        if any(other != state for other in others):
            raise ConfigError(f"{path} holds several Loaders' states. Give one's key: {', '.join(found)}.")
    elif (state := found.get(key, {})) == {}:
        raise ConfigError(f"{path} has no state under the key {key}. It has {', '.join(map(repr, found))}.")
    expanded_form(state)  # refuses one that is damaged or too new
    return dict(state)


def _states_in(value: Any, keys: tuple[Any, ...]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    if is_state(value):
        yield ".".join(map(str, keys)), value
    elif isinstance(value, Mapping | list | tuple):
        entries = value.items() if isinstance(value, Mapping) else enumerate(value)
        for key, item in entries:
            yield from _states_in(item, (*keys, key))


def _file_type(location: str) -> FileType:
    filesystem, path = files.open_location(location)
    return files.retrying(lambda: files.status(filesystem, path), location).info.type


def _read_file(location: str) -> Any:
    filesystem, path = files.open_location(location)

    def read() -> Any:
        with filesystem.open_input_file(path) as file:
            if files.read_range(file, 0, 2) == b"PK":  # torch.save writes a zip archive
                file.seek(0)
                return _load_plain_values(file)
            return json.loads(files.read_range(file))

    try:
        return files.retrying(read, location)
    except (ValueError, RuntimeError, pickle.UnpicklingError):
        raise ConfigError(
            f"{files.shown(location)} is neither JSON nor a torch.save file of tensors and plain values. For a "
            "distributed checkpoint, name its folder."
        ) from None


def _load_plain_values(file: Any) -> Any:
    import torch

    try:
        return torch.load(file, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:  # its message advises to turn the check off
        raise pickle.UnpicklingError("a value is neither a tensor nor a plain value") from None


class _PickledFields:
    """Takes the place of a class or function that a pickle names. It keeps an object's fields, and does nothing."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # a tensor's properties are a tuple, and are not needed
            vars(self).update(state)


class _MetadataUnpickler(pickle.Unpickler):
    """Reads a distributed checkpoint's `.metadata`, which torch's own reader would let run any code."""

    def find_class(self, module: str, name: str) -> type:
        if module.partition(".")[0] not in ("torch", "pathlib"):
            raise pickle.UnpicklingError(f"its .metadata names {f'{module}.{name}'!r}, which no checkpoint holds")
        return type(name, (_PickledFields,), {})


def _read_distributed(folder: str) -> dict[Any, Any]:
    """Reads only the entries of Loaders' states, so no weights. No other rank has to take part."""
    if _file_type(files.join(folder, ".metadata")) != FileType.File:
        raise ConfigError(
            f"{files.shown(folder)} has no .metadata, so it is not a finished distributed checkpoint. Name that "
            "checkpoint's own folder, or the file that holds the state."
        )
    try:
        metadata = _MetadataUnpickler(io.BytesIO(files.read_bytes(files.join(folder, ".metadata")))).load()
        paths = metadata.planner_data or {}  # each flat name's keys in the nested state
        levels: dict[tuple[Any, ...], dict[Any, None]] = {}
        for keys in paths.values():
            for depth, key in enumerate(keys):
                levels.setdefault(keys[:depth], {})[key] = None
        roots = [root for root, level in levels.items() if is_state(level)]
        names = {name for name, keys in paths.items() if any(keys[: len(root)] == root for root in roots)}
        names = {name for name in names if not hasattr(metadata.state_dict_metadata[name], "size")}  # no tensor
        flat = {at.fqn: _read_entry(folder, entry) for at, entry in metadata.storage_data.items() if at.fqn in names}
    except (EOFError, ValueError, RuntimeError, AttributeError, LookupError, TypeError, pickle.PickleError) as error:
        raise DatasetError(f"The distributed checkpoint {files.shown(folder)} is damaged: {error}") from None
    nested: dict[Any, Any] = {}
    for name, value in flat.items():
        level = nested
        for key in paths[name][:-1]:
            level = level.setdefault(key, {})
        level[paths[name][-1]] = value
    return _with_lists(nested)


def _read_entry(folder: str, entry: Any) -> Any:
    data = files.read_bytes(files.join(folder, entry.relative_path), entry.offset, entry.length)
    if len(data) != entry.length:
        raise EOFError(f"{entry.relative_path!r} is cut short")
    if getattr(entry, "transform_descriptors", None):  # torch's only one is Zstandard
        data = pa.input_stream(data, compression="zstd").read()
    return _load_plain_values(io.BytesIO(data))


def _with_lists(value: Any) -> Any:
    """A flattened list's keys are integers, and a dict's are always strings.

    >>> _with_lists({"stages": {1: "b", 0: "a"}})
    {'stages': ['a', 'b']}
    """
    if not isinstance(value, dict):
        return value
    items = {key: _with_lists(item) for key, item in value.items()}
    is_list = any(isinstance(key, int) for key in items)
    return [items.get(index) for index in range(max(items) + 1)] if is_list else items
