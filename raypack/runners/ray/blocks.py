"""A user's Ray Dataset as a job's input. Its blocks become chunks on the workers that hold them."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Dataset

from raypack.config import Config, FieldConfig
from raypack.core.chunk import Origin, Place, Records
from raypack.core.ragged import Int64Array
from raypack.errors import ConfigError, InputError
from raypack.job.prepare import Job, Selections, resolve_job
from raypack.read import records_from_table
from raypack.read.fan_out import record_ids
from raypack.read.formats.tables import parse_table
from raypack.read.inputs import RAY_DATASET
from raypack.read.limits import MIB, PLACE_BITS, PLACE_MASK
from raypack.runners.ray.envelope import wrap
from raypack.runners.ray.internals import current_data_task, without_progress_bars
from raypack.runners.ray.runner import Options, map_chunks
from raypack.runners.ray.tries import counted_try
from raypack.select.mapping import imported, with_its_line

AUTO_CHUNK_BYTES = 32 * MIB
SAMPLE_RECORDS = 1000
_SECOND_JOB = "Write the dataset without it, and then run a second job with that dataset as input.dataset."


@dataclass
class BlockOrigin(Origin):
    """The origin of a chunk from a Ray Dataset, which names a record by its `id_column` if it has one."""

    first_id: int = 0
    names: pa.Array | None = None

    def locate(self, example_ids: Any) -> list[Place]:
        ids = record_ids(np.asarray(example_ids, np.int64)).tolist()
        if self.names is None:
            return [
                Place(f"{RAY_DATASET} block {key >> PLACE_BITS}", f"record {(key & PLACE_MASK) + 1}") for key in ids
            ]
        return [Place(RAY_DATASET, str(self.names[key - self.first_id].as_py())) for key in ids]


def records_of(config: Config) -> Dataset:
    """Calls the job's `input.ray`. Ray must be running."""
    if len(config.sources) > 1:
        raise ConfigError("input.ray must be the job's only source. Join others to it with Dataset.union.")
    (source,) = config.sources.values()
    function: Any = imported(source.ray, "input.ray", os.getcwd()) if isinstance(source.ray, str) else source.ray
    try:
        records = function()
    except Exception as error:
        raise InputError(f"input.ray raised {with_its_line(error)}") from error
    if not isinstance(records, Dataset):
        raise ConfigError(f"input.ray must return a Ray Dataset, and returned {type(records).__name__}.")
    return records


def refuse_whole_input_settings(config: Config) -> None:
    """A Ray Dataset runs once, so nothing can be done that needs all of it first."""
    if config.dedup:
        raise ConfigError(f"dedup reads its input twice, and a Ray Dataset runs once. {_SECOND_JOB}")
    for name, source in config.sources.items():
        if source.repeat != 1:
            raise ConfigError(f"{name}.repeat needs input that can be read again. {_SECOND_JOB}")
    for name, field in config.fields.items():
        if field.classes == "auto":
            raise ConfigError(
                f"fields.{name}.classes: auto reads the input twice, and a Ray Dataset runs once. List the names, "
                "which Dataset.unique gives, or write the Dataset as Parquet and run a second job on those files."
            )


def resolve_with_blocks(config: Config, records: Dataset) -> Job:
    """The job, in which `id_column` is a value field. Only where it must find columns or types is a sample read."""
    refuse_whole_input_settings(config)
    if (column := _id_column(config)) and config.id_field is None:
        if column in config.fields:
            raise ConfigError(f"input.id_column: field {column} has tokens. Name a column that holds a record's id.")
        config = config.model_copy(update={"fields": config.fields | {column: FieldConfig(kind="value")}})
    return resolve_job(config, _Sample(records).records)


def _id_column(config: Config) -> str | None:
    return next((source.id_column for source in config.sources.values()), None)


class _Sample:
    """A Dataset's first records, which are fetched once, and only if they are asked for."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._tables: list[pa.Table] | None = None

    def records(self, selections: Selections) -> Iterator[Records]:
        if self._tables is None:
            self._tables = list(first_tables(self._dataset))
        for table in self._tables:
            origin = BlockOrigin(skip_bad=True)  # the job itself reports bad records, with their true places
            yield records_from_table(table, next(iter(selections.values())), origin, np.arange(len(table)))


def first_tables(records: Dataset) -> Iterable[pa.Table]:
    return _private_copy(records).limit(SAMPLE_RECORDS).iter_batches(batch_size=None, batch_format="pyarrow")


def _private_copy(records: Dataset) -> Dataset:
    """Copies the Dataset with separate settings, so that the user's stay as they are."""
    copy: Dataset = records.copy(records, _deep_copy=True)
    copy.context.raise_original_map_exception = True
    without_progress_bars(copy)
    return copy


def read_blocks(records: Dataset, job: Job, options: Options) -> Dataset:
    """A Dataset of chunks of records, in envelopes."""
    return map_chunks(_private_copy(records), partial(_read, job), "read", batch_size=None, **options)


def chunk_bytes_of(config: Config) -> int:
    return AUTO_CHUNK_BYTES if config.chunk_mb == "auto" else max(round(config.chunk_mb * MIB), 1)


def _read(job: Job, block: pa.Table) -> Iterator[pa.Table]:
    """A block as chunks. Their ids follow the task's number, and a task may hold several blocks."""
    task, notes = current_data_task()
    (name, selection), column = next(iter(job.selections.items())), _id_column(job.config)
    skips = any(source.on_bad_record == "skip" for source in job.config.sources.values())
    chunks = min(max(round(block.nbytes / chunk_bytes_of(job.config)), 1), len(block))
    size = math.ceil(len(block) / max(chunks, 1))
    for start in range(0, len(block), max(size, 1)):
        table = block.slice(start, size)
        chunk, first = notes.get("raypack", (0, task << PLACE_BITS))
        notes["raypack"] = chunk + 1, first + len(table)
        names = column and parse_table(table, {column: "any"}, "The dataset").columns[column]
        origin = BlockOrigin(
            (task, chunk), name, skip_bad=skips, label=RAY_DATASET, first_id=first, names=names or None
        )
        ids: Int64Array = first + np.arange(len(table))
        with counted_try("read", f"Chunk {task}-{chunk} of the records"):
            yield wrap(records_from_table(table, selection, origin, ids))
