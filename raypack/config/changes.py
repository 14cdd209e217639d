"""Compares two configs as manifests store them."""

import json
from typing import Any, NamedTuple

from raypack.config.schema import Config
from raypack.errors import ConfigError

MOST_CHARACTERS = 100  # of a value in a message


class ChangedSetting(NamedTuple):
    """A key whose value differs."""

    key: str
    before: Any
    after: Any

    @property
    def shown_values(self) -> list[str]:
        """Both values as JSON. Long ones are cut down to the part where they begin to differ."""
        texts = [json.dumps(value, ensure_ascii=False) for value in (self.before, self.after)]
        is_long = max(map(len, texts)) > MOST_CHARACTERS
        same = next(
            (at for at, pair in enumerate(zip(*texts, strict=False)) if pair[0] != pair[1]), min(map(len, texts))
        )
        start = max(same - MOST_CHARACTERS // 3, 0) if is_long else 0
        stop = start + MOST_CHARACTERS
        return [("…" if start else "") + text[start:stop] + ("…" if len(text) > stop else "") for text in texts]

    def __str__(self) -> str:
        return "{}: {} there, and {} here".format(self.key, *self.shown_values)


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
