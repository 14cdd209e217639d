"""The saved form of a Loader's state, whose keys are the same for every run.

`torch.distributed.checkpoint` flattens nested dicts and lists, and loads only the keys that a fresh Loader's state has.
So the plain values stay at the top, and all that may vary in shape is one JSON string under `cursor`. The feeds work
with the expanded form.
"""

import json
import zlib
from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from raypack.errors import DatasetError
from raypack.upgrade.states import is_nested, with_drop_last

STATE_VERSION = 4
SIZE_KEYS = ("global_batch_size", "batches_per_step")
PLAIN_KEYS = (
    "format_version",
    "source",
    "plan_version",
    "data",
    *SIZE_KEYS,
    "seed",
    "evaluate",
    "epoch",
    "step",
    "run_step",
    "rows_dropped",
)


def saved_form(state: Mapping[str, Any]) -> dict[str, Any]:
    """A feed's state with fixed keys.

    >>> state = saved_form({"format_version": 3, "global_batch_size": {"0": 8}, "cursor": {"position": 16}})
    >>> state["global_batch_size"], state["batches_per_step"], state["cursor"]
    ('{"0": 8}', None, '{"cursor": {"position": 16}}')
    """
    plain = {key: state.get(key) for key in PLAIN_KEYS}
    schedules = {key: json.dumps(plain[key]) for key in SIZE_KEYS if isinstance(plain[key], Mapping)}
    rest = {key: value for key, value in state.items() if key not in PLAIN_KEYS}
    return plain | schedules | {"cursor": json.dumps(rest)}


def packed(value: Any) -> str:
    """A long list in a state, as compressed JSON."""
    return b64encode(zlib.compress(json.dumps(value).encode())).decode()


def unpacked(text: str) -> Any:
    try:
        return json.loads(zlib.decompress(b64decode(text)))
    except (ValueError, zlib.error) as error:
        raise damaged(error) from None


def is_state(value: Any) -> bool:
    """Whether it has the keys that the states of all versions have."""
    return isinstance(value, Mapping) and {"format_version", "epoch", "step", "cursor"} <= value.keys()


def expanded_form(state: Any) -> Mapping[str, Any]:
    """A saved state of any version, as the feeds read it."""
    version = state.get("format_version") if isinstance(state, Mapping) else None
    if isinstance(version, int) and version > STATE_VERSION:
        raise DatasetError(f"The state has format_version {version}, newer than {STATE_VERSION}. Upgrade raypack.")
    if not isinstance(version, int) or not is_state(state):
        raise DatasetError("This is not a Loader's state: pass what state_dict() gave.")
    if is_nested(state):
        return with_drop_last(state)
    try:
        plain = {key: state[key] for key in PLAIN_KEYS if state[key] is not None}
        schedules = {key: json.loads(plain[key]) for key in SIZE_KEYS if isinstance(plain.get(key), str)}
        return with_drop_last(json.loads(state["cursor"]) | plain | schedules)
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(error) from None


def damaged(error: Exception) -> DatasetError:
    return DatasetError(f"The Loader's state is damaged at {error}: pass what state_dict() gave.")
