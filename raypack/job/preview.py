"""The first chunk through the job's stages, in this process."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raypack import layout
from raypack.config import BucketConfig, LayoutConfig
from raypack.core.account import Counts
from raypack.core.chunk import BadRecord, Examples, Origin, Records, RowTable
from raypack.errors import InputError
from raypack.job import stages
from raypack.job.messages import naming_skipped, nothing_to_write
from raypack.job.prepare import InputPlan, Job

SAMPLE_BYTES = 2 * 2**20  # about a second of the slowest engine
COMPARED_ROWS_A_BATCH = 8


class Preview(NamedTuple):
    rows: RowTable
    sampled: bool  # only the chunk's first records were laid out


class Estimate(NamedTuple):
    length: int
    layout: str
    padding: float  # the share of cells
    truncated: float  # the share of tokens
    split: float  # the share of records


def preview(job: Job, plan: InputPlan, exact: bool) -> Preview:
    """The first chunk that gives rows. If `exact`, all of it, so that the rows are those that would be stored."""
    total, skipped = Counts(), list[BadRecord]()
    for records in _chunks(job, plan):
        sample = records if exact else _head(records)
        rows = stages.rows_of(sample, job)
        if len(rows.table):
            return Preview(rows, len(sample.ids) < len(records.ids))
        total.add(rows.origin.counts)
        skipped += rows.origin.bad
    with naming_skipped(skipped):
        raise nothing_to_write(total)


def as_stored(compact: pa.Table, job: Job) -> pa.Table:
    if job.config.output.form == "compact":
        return compact
    from raypack.transform.tensors import Transform  # brings in torch

    return Transform(job.shape, job.config.seed).table(compact)


def _chunks(job: Job, plan: InputPlan) -> Iterator[Records]:
    for work in plan.work:
        for chunk in stages.cut_work(work):
            yield from stages.read_chunk(chunk, job)


def _head(records: Records) -> Records:
    sizes = np.zeros(len(records.ids), np.int64)
    for column in records.columns.values():
        if isinstance(column, list):
            sizes += [len(str(value)) for value in column]
        elif pa.types.is_large_string(column.type):
            sizes += pc.binary_length(column).fill_null(0).to_numpy()
    head = records.take(np.flatnonzero(np.cumsum(sizes) - sizes < SAMPLE_BYTES))
    head.origin.counts.records_read -= len(records.ids) - len(head.ids)
    return head


def compare(job: Job, plan: InputPlan) -> tuple[int, list[Estimate]]:
    """The number of records sampled, and how each layout does on them at lengths around the job's own."""
    samples = (stages.tokenize_records(_head(records), job)[0] for records in _chunks(job, plan))
    examples = next((sample for sample in samples if len(sample)), None)
    if examples is None:
        raise InputError("The input gives no examples to compare layouts on.")
    own = max(field.length for field in job.shape.fields)
    lengths = sorted({max(own * factor // 4, 8) for factor in (1, 2, 4, 8)})
    kinds = ("pad", "bucket", "pack")
    return len(examples), [_estimate(examples, job, length, kind) for length in lengths for kind in kinds]


def _estimate(examples: Examples, job: Job, length: int, kind: str) -> Estimate:
    fields = tuple(
        replace(field, length=length, too_long="split" if kind == "pack" and field.too_long == "split" else "truncate")
        for field in job.shape.fields
    )
    budget = max(length, (job.config.bucket and job.config.bucket.max_tokens) or COMPARED_ROWS_A_BATCH * length)
    config = job.config.model_copy(
        update={
            "layout": LayoutConfig(mode="pack" if kind == "pack" else "pad", length=length),
            "bucket": BucketConfig(max_tokens=budget) if kind == "bucket" else None,
        }
    )
    shape = layout.resolve_shape(config, fields, job.shape.values)
    counts = layout.lay_out(
        layout.bucket(replace(examples, origin=Origin()), shape, config), shape, config
    ).origin.counts
    total = counts.to_json()
    return Estimate(
        length,
        kind,
        total["tokens_padding"] / max(total["tokens_padding"] + total["tokens_written"], 1),
        (total["tokens_truncated"] + total["tokens_dropped"]) / max(total["tokens_in"], 1),
        counts.records_split / len(examples),
    )
