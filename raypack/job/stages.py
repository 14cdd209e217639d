"""The stages. Each takes a chunk in one state and gives it in the next."""

from collections.abc import Iterator

from raypack import layout, read, tokenize
from raypack.core.chunk import Examples, Records, RowTable
from raypack.job.prepare import Job
from raypack.select.holdout import held_out_ids, hold_out


def cut_work(work: read.Work) -> Iterator[read.Chunk]:
    label = work.describe()
    for chunk in read.cut(work):
        chunk.origin.label, chunk.origin.last, chunk.origin.stored_bytes = label, chunk.last, chunk.stored_bytes
        yield chunk


def read_chunk(chunk: read.Chunk, job: Job) -> list[Records]:
    return [read.read(chunk, job.wanted)]


def tokenize_records(records: Records, job: Job) -> list[Examples]:
    """With `output.validation`, the held-out part goes on as a chunk of its own."""
    examples = tokenize.tokenize(records, job.tokenizing)
    share = job.config.output.validation
    return hold_out(examples, held_out_ids(records, share)) if share else [examples]


def bucket_examples(examples: Examples, job: Job) -> list[layout.Bucketed]:
    return [layout.bucket(examples, job.shape, job.config)]


def lay_out_rows(bucketed: layout.Bucketed, job: Job) -> list[RowTable]:
    return [layout.lay_out(bucketed, job.shape, job.config)]


def rows_of(records: Records, job: Job) -> RowTable:
    """The stages after reading, in this process, without the held-out part."""
    examples = tokenize_records(records, job)[0]
    return lay_out_rows(bucket_examples(examples, job)[0], job)[0]
