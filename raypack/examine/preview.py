"""The first chunk through the job's stages, in this process."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from raypack import layout
from raypack.config import BucketConfig, Config, LayoutConfig
from raypack.core.account import Counts
from raypack.core.chunk import BadRecord, Examples, Origin, Records, RowTable
from raypack.core.findings import LOSSES, RECORD_LOSSES, refuse_losses
from raypack.core.ragged import Int64Array
from raypack.errors import FindingError, InputError, RaypackError
from raypack.examine.views.figures import Estimate
from raypack.job.announce import announce
from raypack.job.messages import naming_skipped, nothing_to_write
from raypack.job.prepare import InputPlan, Job, prepare
from raypack.job.shares import frequent_losses, uneven_split
from raypack.job.stages import Task, split_after, stages_of, tokenize_records
from raypack.read.fan_out import record_ids
from raypack.runners.local import in_process
from raypack.write.records import with_paths

SAMPLE_BYTES = 2 * 2**20  # about a second of the slowest engine
COMPARED_ROWS_A_BATCH = 8


class Preview(NamedTuple):
    """The first rows of a job."""

    rows: RowTable
    sampled: bool  # only the chunk's first records were laid out


@contextlib.contextmanager
def with_readable_input(config: Config) -> Iterator[Config]:
    """Yields a job whose input can be read here. With `input.ray`, it reads a temporary copy of the first records."""
    if not config.reads_ray:
        yield config
        return
    from raypack.runners.ray.blocks import first_tables, records_of, refuse_whole_input_settings
    from raypack.runners.ray.session import quiet_ray

    refuse_whole_input_settings(config)
    with quiet_ray():
        tables = list(first_tables(records_of(config)))
    if not tables:
        raise InputError("input.ray gives no records.")
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/first-records.parquet"
        pq.write_table(pa.concat_tables(tables, promote_options="permissive"), path)
        source = with_paths(config, path).sources.popitem()[1].model_copy(update={"id_column": None})
        yield config.model_copy(update={"input": source})


def checked_preview(config: Config, exact: bool) -> tuple[Job, Preview]:
    """Prepares a job and previews it. Where a run would stop for a finding, the error lists all the kinds it met."""
    try:
        job, plan = prepare(config)
        announce(job, plan)
        made = preview(job, plan, exact)
        refuse_losses(_findings(job, plan, made.rows.origin, with_records=False), config.allow)
    except FindingError:
        found: dict[str, str] = {}
        with contextlib.suppress(RaypackError):
            job, plan = prepare(config.model_copy(update={"allow": tuple(LOSSES)}))
            found = plan.inputs.findings
            skips = any(source.on_bad_record == "skip" for source in config.sources.values())
            found = _findings(job, plan, _first_origin(job, plan, exact), with_records=not skips)
        if len(found.keys() & LOSSES.keys() - set(config.allow)) > 1:
            refuse_losses(found, config.allow)
        raise
    return job, made


def _first_origin(job: Job, plan: InputPlan, exact: bool) -> Origin:
    """The account of the first chunk, in which other bad records are skipped so that they hide no finding."""
    reading, rest = split_after(stages_of(job, tensors=False), "read")
    records = next(in_process(map(Task, plan.work), reading))
    records.origin.skip_bad = True
    with contextlib.suppress(FindingError):
        next(in_process([records if exact else _head(records)], rest))
    return records.origin


def _findings(job: Job, plan: InputPlan, origin: Origin, with_records: bool) -> dict[str, str]:
    messages = origin.first_findings()
    of_records = {kind: message for kind, message in messages.items() if with_records and kind in RECORD_LOSSES}
    return (
        plan.inputs.findings
        | of_records
        | frequent_losses(origin.counts, messages)
        | uneven_split(origin.counts, job.config)
    )


def preview(job: Job, plan: InputPlan, exact: bool) -> Preview:
    """The first chunk that gives rows. If `exact`, all of it, as it would be stored."""
    reading, rest = split_after(stages_of(job, tensors=exact and job.config.output.form == "tensors"), "read")
    total, skipped = Counts(), list[BadRecord]()
    for records in in_process(map(Task, plan.work), reading):
        sample = records if exact else _head(records)
        rows = next(in_process([sample], rest))  # a held-out part would come second
        if len(rows.table):
            return Preview(rows, len(sample.ids) < len(records.ids))
        total.add(rows.origin.counts)
        skipped += rows.origin.bad
    refuse_losses(uneven_split(total, job.config), job.config.allow)
    with naming_skipped(skipped):
        raise nothing_to_write(total)


def record_sizes(records: Records) -> Int64Array:
    """Roughly, in characters or ids."""
    sizes = np.zeros(len(records.ids), np.int64)
    for column in records.columns.values():
        if isinstance(column, list):
            sizes += [len(str(value)) for value in column]
        elif pa.types.is_large_string(column.type):
            sizes += pc.binary_length(column).fill_null(0).to_numpy()
        elif records.origin.tokenized and pa.types.is_list(column.type):
            sizes += pc.list_value_length(column).fill_null(0).to_numpy()
    return sizes


def _head(records: Records) -> Records:
    sizes = record_sizes(records)
    head = records.take(np.flatnonzero(np.cumsum(sizes) - sizes < SAMPLE_BYTES))
    counts, left = head.origin.counts, len(records.ids) - len(head.ids)
    # A record of which the head has no example counts as not read. The rest of what is left out was added.
    unread = len(np.setdiff1d(record_ids(records.ids), record_ids(head.ids))) if counts.records_added else left
    counts.records_read, counts.records_added = counts.records_read - unread, counts.records_added - (left - unread)
    return head


def compare(job: Job, plan: InputPlan) -> tuple[int, list[Estimate]]:
    """The number of records sampled, and how each layout does on them at lengths around the job's own."""
    reading = split_after(stages_of(job, tensors=False), "read")[0]
    samples = (tokenize_records(_head(records), job)[0] for records in in_process(map(Task, plan.work), reading))
    examples = next((sample for sample in samples if len(sample)), None)
    if examples is None:
        raise InputError("The input gives no examples to compare layouts on.")
    longest = max(field.length for field in job.shape.fields)
    lengths = sorted({max(longest * factor // 4, 8) for factor in (1, 2, 4, 8)})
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
        layout.bucket(replace(examples, origin=Origin(), cuts=None), shape, config), shape, config
    ).origin.counts
    total = counts.to_json()
    return Estimate(
        length,
        kind,
        total["tokens_padding"] / max(total["tokens_padding"] + total["tokens_written"], 1),
        (total["tokens_truncated"] + total["tokens_dropped"])
        / max(sum(len(tokens.values) for tokens in examples.tokens.values()), 1),
        counts.records_split / len(examples),
    )
