"""The one list of stages. Each takes a chunk in one state and gives it in the next.

task ─cut─▶ chunks ─read─▶ records ─tokenize─▶ examples ─bucket─▶ ─pad or pack─▶ rows ─transform─▶ tensors
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from raypack import layout, read, tokenize
from raypack.config import TransformConfig
from raypack.core.chunk import ChunkSet, Examples, Records, RowTable
from raypack.core.field import Shape
from raypack.job.identity import compared, note_near_copies
from raypack.job.prepare import READ_AHEAD, Job
from raypack.job.repack import read_shards
from raypack.job.rereading import require_same_reading
from raypack.job.split import HELD_OUT, with_sides
from raypack.select.duplicates import copies
from raypack.select.holdout import hold_out

if TYPE_CHECKING:
    from raypack.transform.tensors import Transform


@dataclass(frozen=True)
class Task:
    """A work item, and which of its chunks to make."""

    work: read.WorkItem
    chunks: ChunkSet = field(default_factory=ChunkSet)


@dataclass(frozen=True)
class Stage:
    """A named function from one state of a chunk to the next."""

    name: str
    function: Callable[[Any], Iterable[Any]]

    def __call__(self, payload: Any) -> Iterator[Any]:
        """The function's results, each with the time that it took noted on its origin."""
        started = time.perf_counter()
        for result in self.function(payload):
            if hasattr(result, "origin"):
                result.origin.seconds[self.name] = time.perf_counter() - started
            yield result
            started = time.perf_counter()


def chunk_name(payload: Any) -> str:
    if isinstance(payload, Task):
        return f"Chunk {payload.work.index}-0 ({payload.work.describe()})"
    if origin := getattr(payload, "origin", None):
        return f"Chunk {origin.key[0]}-{origin.key[1]} ({origin.label})"
    return "A part of the input"


def stages_of(job: Job, tensors: bool, seed: int | None = None, epoch: int = 0) -> list[Stage]:
    """The stages that turn a Task into compact rows or, with `tensors`, into tensors with one epoch's dropout."""
    stages = [
        Stage("cut", cut_chunks),
        Stage("read", partial(read_chunk, job=job)),
        *([Stage("dedup", partial(dedup_records, job=job))] if job.config.dedup else []),
        Stage("tokenize", partial(tokenize_records, job=job)),
        Stage("bucket", partial(bucket_examples, job=job)),
        Stage(job.shape.mode, partial(lay_out_rows, job=job)),
    ]
    if tensors:
        seed = job.config.seed if seed is None else seed
        stages.append(Stage("transform", ToTensors(job.shape, job.config.transform, seed, epoch)))
    return stages


def split_after(stages: list[Stage], name: str) -> tuple[list[Stage], list[Stage]]:
    """The stages up to and including the named one, and the rest."""
    count = [stage.name for stage in stages].index(name) + 1
    return stages[:count], stages[count:]


def cut_chunks(task: Task) -> Iterator[read.Chunk]:
    chunks = task.chunks
    for number, chunk in enumerate(read.cut(task.work)):
        if number in chunks:
            yield chunk
        if chunks.start is None and number >= max(chunks.listed):
            return


def read_chunk(chunk: read.Chunk, job: Job) -> list[Records]:
    source = chunk.origin.source
    if source in job.shards:
        return [read_shards(chunk, job.shards[source], job.shape, job.selections[source], job.config.grouped_by)]
    records = read.read(chunk, job.selections[source])
    if earlier := job.read_ahead.get(chunk.origin.key):
        require_same_reading(records.origin, earlier, READ_AHEAD)
    return [records]


def dedup_records(records: Records, job: Job) -> list[Records]:
    """Drops duplicate records.

    Without a search, a chunk's records are compared only with each other, which is exact for the first chunk.
    """
    records, by = with_sides(records, job), job.config.dedup_by
    later, near = (
        job.duplicates.among(records)
        if job.duplicates
        else copies(compared(records, job, by, as_rendered=True).hashes())
    )
    records.origin.drop("duplicate", records.ids[later], map(records.excerpt, np.flatnonzero(later).tolist()))
    findings = job.tokenizing.new_findings()
    if job.shape.values and not by:
        note_near_copies(records, job, near & ~later, findings)
        findings.report(records)
    kept = ~later
    kept[list(findings.problems)] = False
    return [records if kept.all() else records.take(np.flatnonzero(kept))]


def tokenize_records(records: Records, job: Job) -> list[Examples]:
    """Turns records into examples. With `output.validation`, the held-out part goes on as a chunk of its own."""
    records = tokenize.one_for_each_example(with_sides(records, job), job.tokenizing)
    examples = tokenize.tokenize(records, job.tokenizing)
    if not job.config.output.split:
        return [examples]
    return hold_out(examples, records.ids[np.array(records.watched[HELD_OUT], bool)])


def bucket_examples(examples: Examples, job: Job) -> list[layout.Bucketed]:
    return [layout.bucket(examples, job.shape, job.config)]


def lay_out_rows(bucketed: layout.Bucketed, job: Job) -> list[RowTable]:
    return [layout.lay_out(bucketed, job.shape, job.config)]


@dataclass(frozen=True)
class ToTensors:
    """The transform stage. It is the only one with a device, which the runner chooses with `on`."""

    shape: Shape
    settings: TransformConfig
    seed: int
    epoch: int
    device: str = "cpu"

    def on(self, device: str) -> "ToTensors":
        return replace(self, device=device)

    @cached_property
    def _transform(self) -> "Transform":
        from raypack.transform.tensors import Transform  # brings in torch

        return Transform(self.shape, self.seed, self.device)

    def __call__(self, rows: RowTable) -> list[RowTable]:
        return [RowTable(rows.origin, self._transform.table(rows.table, self.epoch))]
