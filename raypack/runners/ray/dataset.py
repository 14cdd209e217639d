"""`raypack.dataset`: the rows of a job, or of a written dataset, as a lazy Ray Dataset."""

import os
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import ray.data
from ray.data import DataContext, Dataset, Datasource, ReadTask
from ray.data.block import BlockMetadata

from raypack.config import Config
from raypack.core.compact import as_compact
from raypack.core.field import Shape
from raypack.core.ragged import offsets_of
from raypack.errors import ConfigError
from raypack.job.messages import refuse_dedup
from raypack.job.prepare import prepare
from raypack.job.shares import StreamFindings
from raypack.job.stages import Task, chunk_name, split_after, stages_of
from raypack.runners.choose import input_checks
from raypack.runners.metrics import dataset_label
from raypack.runners.ray.blocks import read_blocks, records_of, resolve_with_blocks
from raypack.runners.ray.connect import connect
from raypack.runners.ray.envelope import unwrap
from raypack.runners.ray.internals import current_pass
from raypack.runners.ray.rectangles import for_ray
from raypack.runners.ray.resources import task_options
from raypack.runners.ray.runner import chained, follow_cpus, from_tasks, map_chunks
from raypack.runners.ray.tries import counted_try
from raypack.runners.ray.visibility import require_on_every_node
from raypack.shards.folder import Folder
from raypack.shards.reader import ShardReader
from raypack.shards.shard import Shard
from raypack.store.manifest import StoredDataset

BLOCK_BYTES = 8 * 2**20  # small enough that chunks leave the cutting stage one by one
ROW_ID = "row_id"
_findings: dict[str, StreamFindings] = {}  # of this worker, for each Dataset


def dataset(
    config: Config | str | os.PathLike[str],
    *,
    records: Dataset | None = None,
    form: Literal["tensors", "compact"] = "tensors",
) -> Dataset:
    """Gives a job's rows, or those of a written dataset's folder, as a lazy Ray Dataset.

    When bucketed, a row of the Dataset is one whole batch. Each pass draws new dropout and masks. A written dataset's
    rows have a unique `row_id`. `records` is any Ray Dataset, in place of a job's `input`.
    """
    if form not in ("tensors", "compact"):
        raise ConfigError(f"form: expected 'tensors' or 'compact'; got {form!r}")
    if not isinstance(config, str | os.PathLike):
        return _from_job(config, records, form == "tensors")
    if records is not None:
        raise ConfigError("records go with a job's Config, and not with a written dataset.")
    stored = StoredDataset(config)
    stored.require_shards()
    connect(hidden=False)
    source = WrittenRows(stored, form == "tensors")
    options = task_options(beside_trainers=True)
    rows = ray.data.read_datasource(source, override_num_blocks=max(len(stored.shards), 1), **options)
    follow_cpus(rows, f"Read{source.get_name()}", 1)
    rows.context.execution_options.preserve_order = True
    rows.set_name(dataset_label(stored.folder.location))
    return rows


def _from_job(config: Config, records: Dataset | None, tensors: bool) -> Dataset:
    refuse_dedup(config, "raypack.dataset")
    if records is None and isinstance(config, Config) and config.reads_ray:
        connect(hidden=False)
        records = records_of(config)
    if records is None:
        job, plan = prepare(config)
        connect(hidden=False)
        require_on_every_node(input_checks(plan))
        options = task_options(beside_trainers=True)
        ds = from_tasks([Task(work) for work in plan.work], stages_of(job, tensors), options, lazy=True)
        ds.context.target_max_block_size = BLOCK_BYTES
        ds.context.execution_options.preserve_order = True
    else:
        job, options = resolve_with_blocks(config, records), task_options(beside_trainers=True)
        ds = chained(read_blocks(records, job, options), split_after(stages_of(job, tensors), "read")[1], options, True)
    most_segments = _most_segments(job.config.layout.max_segments, job.shape) if tensors else None
    ds = map_chunks(ds, _open, "open", fn_args=[job.shape, most_segments, config.allow, uuid.uuid4().hex], **options)
    ds.set_name(dataset_label(config.output.path))
    return ds


def _most_segments(limit: int | None, shape: Shape) -> int:
    return limit or min(field.length for field in shape.fields)


def _open(
    batch: pa.Table, shape: Shape, most_segments: int | None, allow: tuple[str, ...], name: str
) -> Iterator[pa.Table]:
    if DataContext.get_current().checkpoint_config:
        raise ConfigError(
            "Ray cannot resume rows that are made as they are read, and would repeat them. Write the dataset with "
            f'raypack.run, and give raypack.dataset its folder and DatasetCheckpointConfig(id_column="{ROW_ID}").'
        )
    for rows in unwrap(batch):
        with counted_try("open", chunk_name(rows)):
            _findings.setdefault(name, StreamFindings(allow)).add(rows.origin)
            if len(rows.table) and not rows.origin.held_out:
                yield from for_ray(rows.table, shape, most_segments)


class WrittenRows(Datasource):
    """A written dataset for Ray Data, with a task for each shard. Ray resumes only what a Datasource has read."""

    def __init__(self, stored: StoredDataset, tensors: bool) -> None:
        super().__init__()
        most_segments = _most_segments(stored.header["config"]["layout"].get("max_segments"), stored.shape)
        self._read = partial(_read_shard, stored.folder, stored.shape, stored.seed, most_segments if tensors else None)
        self._shards = list(stored.shards)

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        first_ids = offsets_of([shard.units for shard in self._shards]).tolist()
        return [
            ReadTask(partial(self._read, shard, first_id), BlockMetadata(shard.units, shard.bytes, None, None))
            for shard, first_id in zip(self._shards, first_ids, strict=False)
        ]


def _read_shard(
    folder: Folder, shape: Shape, seed: int, most_segments: int | None, shard: Shard, first_id: int
) -> Iterator[pa.Table]:
    checkpointing = DataContext.get_current().checkpoint_config
    if checkpointing and checkpointing.id_column != ROW_ID:
        raise ConfigError(f'Give DatasetCheckpointConfig id_column="{ROW_ID}", and let it generate no column.')
    table = as_compact(ShardReader(folder, shard).read(), shape).combine_chunks()
    if most_segments is not None:
        from raypack.transform.tensors import Transform  # brings in torch

        noised = {field.column("noised_input_ids") for field in shape.fields} & set(table.column_names)
        table = Transform(shape, seed, "cpu").table(table.drop_columns(list(noised)), current_pass())
    for rows in for_ray(table, shape, most_segments):
        yield rows.append_column(ROW_ID, pa.array(first_id + np.arange(len(rows))))
        first_id += len(rows)
