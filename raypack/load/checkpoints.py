"""`raypack.read_state`: finds a Loader's state in a JSON file or in a trainer's checkpoint."""

import json
import os
import pickle
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from raypack import files
from raypack.errors import ConfigError, DatasetError
from raypack.load.state import expanded_form, is_state


def read_state(path: str | os.PathLike[str], key: str | None = None) -> dict[str, Any]:
    """Reads a Loader's state from a file or a checkpoint, for `load_state_dict`.

    `path` is a JSON file, a `torch.save` file, or the folder of a `torch.distributed.checkpoint`. The state may lie at
    any depth in it. A training Loader's is preferred to an evaluating one's. If that leaves several, `key` names one,
    with dots between the levels.
    """
    path = Path(path).expanduser()
    try:
        found = dict(_states_in(_read_distributed(path) if path.is_dir() else _read_file(path), ()))
    except OSError as error:
        raise ConfigError(f"Cannot read the state in {files.shown(str(path))}: {error.strerror or error}.") from None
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
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _states_in(item, (*keys, key))


def _read_file(path: Path) -> Any:
    try:
        if not zipfile.is_zipfile(path):
            return json.loads(path.read_bytes())
        import torch

        return torch.load(path, map_location="meta", weights_only=True)
    except (ValueError, RuntimeError, pickle.UnpicklingError):
        raise ConfigError(
            f"{path} is neither JSON nor a torch.save file of tensors and plain values. For a distributed checkpoint, "
            "name its folder."
        ) from None


def _read_distributed(folder: Path) -> dict[Any, Any]:
    """Reads only the entries beside a `format_version`, so no weights. No other rank has to take part."""
    from torch.distributed.checkpoint import DefaultLoadPlanner, FileSystemReader

    if not (folder / ".metadata").exists():
        raise ConfigError(
            f"{folder} has no .metadata, so it is not a finished distributed checkpoint. Name that checkpoint's own "
            "folder, or the file that holds the state."
        )
    reader, planner = FileSystemReader(folder), DefaultLoadPlanner()
    try:
        metadata = reader.read_metadata()
        paths = metadata.planner_data or {}  # each flat name's keys in the nested state
        roots = {keys[:-1] for keys in paths.values() if keys[-1] == "format_version"}
        flat = {name: None for name, keys in paths.items() if any(keys[: len(root)] == root for root in roots)}
        flat = {name: None for name in flat if not hasattr(metadata.state_dict_metadata[name], "size")}  # no tensor
        planner.set_up_planner(flat, metadata)
        reader.set_up_storage_reader(metadata, True)
        reader.read_data(planner.create_local_plan(), planner).wait()
    except (EOFError, ValueError, RuntimeError, pickle.UnpicklingError) as error:
        raise DatasetError(f"The distributed checkpoint {folder} is damaged: {error}") from None
    nested: dict[Any, Any] = {}
    for name, value in flat.items():
        level = nested
        for key in paths[name][:-1]:
            level = level.setdefault(key, {})
        level[paths[name][-1]] = value
    return _with_lists(nested)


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
