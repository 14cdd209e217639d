"""From a batch, or a step of a saved run, back to the records that it holds."""

import json
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from raypack.config import Config, Mixture
from raypack.core.ragged import Int64Array, Ragged
from raypack.core.units import ROWS, groups_of
from raypack.core.wording import amount
from raypack.errors import ConfigError, DatasetError
from raypack.job.prepare import inputs_of
from raypack.job.stored import read_inputs
from raypack.order.dealing import Dealing
from raypack.order.steps import step_count
from raypack.read import Inputs
from raypack.read import locate as locate_in
from raypack.train.feed import WRITTEN, Settings, check_state, position_of, require_same, restored, schedule_of
from raypack.train.sources import Sources
from raypack.train.written import written_feed


def locate(
    source: str | os.PathLike[str] | Mixture | Config, example_ids: Any, source_ids: Any = None
) -> list[dict[str, Any]]:
    """The records behind a batch's `example_ids`, for the data that its Loader was given.

    Each is a dict of `row`, `example_id`, `source`, `file` and `place`, such as "line 12". Filler is left out. A
    mixture's sources share ids, so it needs the batch's `source_ids` too.
    """
    rows = _rows_of(example_ids)
    if isinstance(source, Config):
        return _records([(None, inputs_of(source))], rows, np.zeros(len(rows), np.int64))
    sources = Sources.without_transform(source)
    numbers = np.zeros(len(rows), np.int64)
    if sources.mixture is not None and (source_ids is not None or len(sources.all) > 1):
        numbers = np.array(source_ids.tolist() if hasattr(source_ids, "tolist") else source_ids or [], np.int64).ravel()
        if len(numbers) != len(rows) or not np.isin(numbers[rows.lengths > 0], range(len(sources.all))).all():
            raise ConfigError(
                'For a mixture, give each row\'s source too: locate(data, batch["example_ids"], batch["source_ids"]).'
            )
    return _records(_inputs_of(sources), rows, numbers)


def read_state(path: Path) -> Mapping[str, Any]:
    """A Loader's state from a JSON file or a `torch.save` checkpoint, alone or under one of its keys."""
    try:
        if zipfile.is_zipfile(path):
            import torch

            saved = torch.load(path, map_location="meta", weights_only=True)
        else:
            saved = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"--state: cannot read {path}: {error.strerror}.") from None
    except (ValueError, RuntimeError, pickle.UnpicklingError):
        raise ConfigError(
            f"--state: {path} is neither JSON nor a checkpoint of plain values. Save state_dict() as JSON."
        ) from None
    inner = saved.values() if isinstance(saved, Mapping) and "cursor" not in saved else ()
    return next((value for value in inner if isinstance(value, Mapping) and "cursor" in value), saved)


def step_records(data: str, state: Mapping[str, Any], step: int | None) -> tuple[int, list[dict[str, Any]]]:
    """A step of the state's epoch, by default the one that comes next, and its records on all ranks."""
    check_state(state)
    if state.get("source") != WRITTEN:
        raise DatasetError(
            "The state is over raw text, whose steps are not known ahead. Call raypack.locate on a batch."
        )
    sources = Sources.without_transform(data)
    key = "batches_per_step" if sources.shape.bucketed else "global_batch_size"
    if key not in state:
        require_same(state, {"data": "this"})
    feed = written_feed(sources, Settings(schedule_of(key, state[key]), key, state["seed"], state["evaluate"]))
    cursor = restored(feed, state)
    steps, step = feed.steps(cursor), cursor.step if step is None else step
    if not 0 <= step < (count := step_count(steps)):
        raise DatasetError(
            f"There is no step {step:,}: epoch {cursor.epoch} has {amount(count, 'step')}, numbered from 0."
        )
    numbers, units, _ = feed.units(feed.seek(cursor, step), position_of(steps, step + 1) - position_of(steps, step))
    table, measures = sources.deal(
        Dealing(), len(units), numbers, units, units * 0, sources.measure(numbers, units, [])
    )
    return step, _records(
        _inputs_of(sources), Ragged.from_arrow(table["example_ids"]), numbers.repeat(measures[:, ROWS])
    )


def _rows_of(example_ids: Any) -> Ragged:
    """From `[rows, segments]`, or from a flat list, which counts as one id a row."""
    listed = example_ids.tolist() if hasattr(example_ids, "tolist") else example_ids
    rows = [np.atleast_1d(row) for row in (listed if isinstance(listed, list | tuple) else [listed])]
    if any(row.size and row.dtype.kind != "i" for row in rows):
        raise ConfigError('example_ids must be integers, such as batch["example_ids"].')
    return Ragged.from_lists([row[row >= 0].tolist() for row in rows], np.int64)


def _inputs_of(sources: Sources) -> list[tuple[str | None, Inputs]]:
    """Each dataset's name in the mixture, and its input files."""
    saved = (read_inputs(source.folder) for source in sources.all)
    names = sources.names if sources.mixture else [None]
    return [(name, listed or Inputs([], [])) for name, listed in zip(names, saved, strict=True)]


def _records(datasets: list[tuple[str | None, Inputs]], rows: Ragged, numbers: Int64Array) -> list[dict[str, Any]]:
    row_of = np.arange(len(rows)).repeat(rows.lengths)
    records: list[dict[str, Any]] = [{} for _ in row_of]
    for number, places in groups_of(numbers[row_of]):
        (name, inputs), ids = datasets[number], rows.values[places].tolist()
        for at, example_id, place in zip(places.tolist(), ids, locate_in(inputs, ids), strict=True):
            source = name or inputs.source_of(example_id)
            records[at] = {"row": int(row_of[at]), "example_id": example_id, "source": source, **place._asdict()}
    return records
