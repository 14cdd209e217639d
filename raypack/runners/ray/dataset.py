"""`raypack.dataset`: the rows as a lazy Ray Dataset."""

import uuid
from collections.abc import Iterator
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa
from ray.data import Dataset

from raypack.config import Config
from raypack.core.chunk import Origin, Records
from raypack.core.field import Shape
from raypack.errors import ConfigError
from raypack.job.messages import refuse_dedup
from raypack.job.prepare import Job, Selections, prepare, resolve_job
from raypack.job.shares import StreamFindings
from raypack.job.stages import Task, chunk_name, split_after, stages_of
from raypack.read import records_from_table
from raypack.read.limits import PLACE_BITS
from raypack.runners.choose import input_checks
from raypack.runners.ray.connect import connect
from raypack.runners.ray.envelope import unwrap, wrap
from raypack.runners.ray.internals import current_data_task
from raypack.runners.ray.rectangles import for_ray
from raypack.runners.ray.resources import task_options
from raypack.runners.ray.runner import chained, from_tasks, map_chunks
from raypack.runners.ray.tries import counted_try
from raypack.runners.ray.visibility import require_on_every_node

BLOCK_BYTES = 8 * 2**20  # small enough that chunks leave the cutting stage one by one
SAMPLE_RECORDS = 1000
_findings: dict[str, StreamFindings] = {}  # of this worker, for each Dataset


def dataset(
    config: Config, *, records: Dataset | None = None, form: Literal["tensors", "compact"] = "tensors"
) -> Dataset:
    """Gives a job's rows as a lazy Ray Dataset. When bucketed, a row of the Dataset is one whole batch.

    `records` is any Ray Dataset, in place of `input`. Each of its blocks is then a chunk.
    """
    if form not in ("tensors", "compact"):
        raise ConfigError(f"form: expected 'tensors' or 'compact'; got {form!r}")
    tensors = form == "tensors"
    refuse_dedup(config, "raypack.dataset")
    if records is None:
        job, plan = prepare(config)
        connect(hidden=False)
        require_on_every_node(input_checks(plan))
        options = task_options(beside_trainers=True)
        ds = from_tasks([Task(work) for work in plan.work], stages_of(job, tensors), options, lazy=True)
        ds.context.target_max_block_size = BLOCK_BYTES
        ds.context.execution_options.preserve_order = True
    else:
        job = resolve_job(config, partial(_sample, records))
        options = task_options(beside_trainers=True)
        ds = map_chunks(records, _read, "read", fn_args=[job], batch_size=None, **options)
        ds.context.raise_original_map_exception = True
        ds = chained(ds, split_after(stages_of(job, tensors), "read")[1], options, lazy=True)
    most_segments = job.config.layout.max_segments or min(field.length for field in job.shape.fields)
    return map_chunks(
        ds,
        _open,
        "open",
        fn_args=[job.shape, most_segments if tensors else None, job.config.allow, uuid.uuid4().hex],
        **options,
    )


def _sample(records: Dataset, selections: Selections) -> Iterator[Records]:
    for table in records.limit(SAMPLE_RECORDS).iter_batches(batch_size=None, batch_format="pyarrow"):
        yield records_from_table(table, next(iter(selections.values())), Origin(), np.arange(len(table)))


def _read(table: pa.Table, job: Job) -> Iterator[pa.Table]:
    """A block of the user's as a chunk. Its ids follow its task's number, so they sort as the blocks do."""
    if not len(table):
        return
    task, notes = current_data_task()
    block, first = notes.get("raypack", (0, 0))  # a task may hold several blocks
    notes["raypack"] = block + 1, first + len(table)
    skip = any(source.on_bad_record == "skip" for source in job.config.sources.values())
    origin = Origin(key=(task, block), skip_bad=skip)
    ids = (task << PLACE_BITS) + first + np.arange(len(table))
    with counted_try("read", f"Block {task}-{block} of the records"):
        yield wrap(records_from_table(table, next(iter(job.selections.values())), origin, ids))


def _open(
    batch: pa.Table, shape: Shape, most_segments: int | None, allow: tuple[str, ...], name: str
) -> Iterator[pa.Table]:
    for rows in unwrap(batch):
        with counted_try("open", chunk_name(rows)):
            _findings.setdefault(name, StreamFindings(allow)).add(rows.origin)
            if len(rows.table) and not rows.origin.held_out:
                yield from for_ray(rows.table, shape, most_segments)
