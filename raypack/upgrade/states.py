"""The Loader states of earlier releases, in the terms of today's expanded form (see `load/state.py`).

Versions 1 and 2 were saved as nested dicts. Version 1 has no step of the whole run, and two orders of its own: lanes
for a dataset, and a single strand for raw text.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import xxhash

from raypack.errors import DatasetError
from raypack.select.checksums import of_input

log = logging.getLogger(__name__)

_RUN_STEP_AND_SHUFFLE, _FLAT = 2, 3  # the versions that brought these
_NOT_IN_VERSION_1 = ("drop_last",)


def is_nested(state: Mapping[str, Any]) -> bool:
    """Whether a saved state is in the expanded form already."""
    if state["format_version"] >= _FLAT:
        return False
    if isinstance(state["cursor"], str):  # the fresh Loader's own, which allow_partial_load left in place
        raise DatasetError(
            "Only part of the state was loaded, since this distributed checkpoint is from an earlier raypack. "
            "Leave the Loader out of the load, and call loader.load_state_dict(raypack.read_state(checkpoint))."
        )
    return True


def with_drop_last(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Older states do not name `drop_last`, but it shows once rows have been dropped. Until then it stays unknown."""
    return {"drop_last": True, **state} if state.get("rows_dropped") else state


def is_in_lanes(state: Mapping[str, Any]) -> bool:
    """Whether a state over written data is a place in the order of `lanes.py`."""
    return state["format_version"] < _RUN_STEP_AND_SHUFFLE


def saved_in_lanes(state: Mapping[str, Any]) -> dict[str, Any]:
    """A place in that order is still saved as version 1, so that its distributed checkpoints find all their keys."""
    kept = {key: value for key, value in state.items() if key not in _NOT_IN_VERSION_1}
    return {"format_version": 1, "plan_version": None, **kept, "cursor": {"step": state["step"]}}


def last_change(state: Mapping[str, Any]) -> list[Any]:
    """The settings of a state over written data that has no list of changes, as the only entry of such a list.

    It starts at the run's first step if the state shows that nothing has changed, and otherwise in the state's epoch.
    """
    saved, change = state["cursor"], state["cursor"]["change"]
    step, position = saved["sized_from"]
    changed = change or step or state.get("resized")
    start = [state["run_step"] - state["step"] + step, state["epoch"], step, position] if changed else [0, 0, 0, 0]
    sources = [
        [identity, entry["name"], 0, 0, 0, None, *entry.get("at_change", (0, 0))]
        for identity, entry in saved["sources"].items()
        if "epoch_cursor" in entry
    ]
    size = state.get("global_batch_size", state.get("batches_per_step"))
    anchor = change and [change["epoch"], change["position"], change["tokens"], 0]
    drop_last = state.get("drop_last", False if state["epoch"] else None)
    return [start, size, drop_last, state.get("mixture"), sources, anchor, 0]


def upgraded_raw_state(
    state: Mapping[str, Any], data: str, stamp: str, sources: Sequence[str], has_map: bool
) -> Mapping[str, Any]:
    """A state over raw text, for the job that has these digests, input sources and maps."""
    if state["format_version"] < _RUN_STEP_AND_SHUFFLE:
        saved = state["cursor"]
        strands = [[saved["work"], saved["chunk"], 0.0, saved["used"], saved.get("check")]] if state["step"] else []
        return {
            **state,
            "data": data if state["data"] == stamp else None,  # it knew the input by its paths and times
            "stamp": stamp,
            "run_step": state["step"],
            "seen": {name: {"rows": 0, "tokens": 0} for name in sources},
            "cursor": {"interleave": False, "strands": strands, "progress": 0.0},
        }
    if has_map and "map_by_results" not in state:
        log.warning(
            "The state is from a release that hashed the code of input.map, so its settings cannot be compared. "
            "Only the input and the rows' lengths are, where it stopped inside a window of chunks."
        )
        return {**state, "data": data, "stamp": stamp}
    return state


def earlier_input_check(checksums: Iterable[str]) -> int:
    """The hash of a window's chunks as states had it before it covered what a map gave."""
    return xxhash.xxh32_intdigest("".join(map(of_input, checksums)).encode())
