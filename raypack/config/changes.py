"""Compares two configs as manifests store them."""

import json
from typing import Any, NamedTuple

from raypack.config.schema import Config
from raypack.errors import ConfigError

MOST_CHARACTERS = 60  # of a value in a message


class ChangedSetting(NamedTuple):
    """A key whose value differs."""

    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (json.dumps(value, ensure_ascii=False)[:MOST_CHARACTERS] for value in self[1:])
        return f"{self.key}: {before} there, and {after} here"


def changed_settings(before: Any, after: Any) -> list[ChangedSetting]:
    """Keys that an earlier release lacked count as being at their defaults."""
    return _changes(_with_defaults(before), _with_defaults(after), "")


def _with_defaults(stored: Any) -> Any:
    try:
        return Config(**stored).model_dump(mode="json", exclude={"train", "runner"})
    except (ConfigError, TypeError):
        return stored


def _changes(before: Any, after: Any, path: str) -> list[ChangedSetting]:
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after) and path == "input":
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if not (isinstance(before, dict) and isinstance(after, dict)):
        return [ChangedSetting(path, before, after)] if before != after else []
    keys = dict.fromkeys([*after, *before])
    return [change for key in keys for change in _changes(before.get(key), after.get(key), f"{path}.{key}".lstrip("."))]
