"""The actor that runs the raw stream once for all ranks. It handles references and counts, never tokens."""

import logging
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import ray

from raypack.core.account import Counts
from raypack.core.chunk import ChunkSet, Key
from raypack.core.compact import as_compact
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array
from raypack.core.units import measure_units, take_units, unit_offsets
from raypack.errors import InputError
from raypack.job.prepare import Job
from raypack.job.shares import StreamFindings
from raypack.job.stages import Stage, Task, cut_chunks, stages_of
from raypack.order.interleaving import ChunkPosition, Strand, length_of, next_strand, strands_of, time_at
from raypack.read import Chunk, WorkItem, check_bad_share
from raypack.runners.metrics import dataset_label
from raypack.runners.ray.envelope import unwrap
from raypack.runners.ray.internals import block_references
from raypack.runners.ray.resources import on_working_nodes, task_options
from raypack.runners.ray.runner import from_items
from raypack.runners.ray.session import plain_errors
from raypack.tokenize import Tokenizer

Marks = tuple[ChunkPosition, ...]  # for each strand


MOST_CHUNKS_KEPT = 128  # for a rank that lags; beyond that, its chunks are made again


class ChunkRef(NamedTuple):
    """One chunk in Ray's object store."""

    block: Any  # the reference
    key: Key
    source: str
    measures: Int64Array
    account: Counts
    input_checksum: str


class Window(NamedTuple):
    """A few consecutive chunks of one strand, whose rows are shuffled together."""

    chunks: list[ChunkRef]
    strand: int
    times: tuple[float, float]  # at its start and end
    after: Marks
    horizon: float  # the time at which the next window starts; infinity after the last


class Request(NamedTuple):
    """A rank's request for the next window of a stream."""

    epoch: int
    interleave: bool
    marks: Marks  # none for the epoch's start


def small_task() -> dict[str, Any]:
    # Not in the trainers' placement group, so that it runs on the node that holds the chunk.
    return {"num_cpus": 0, "scheduling_strategy": "DEFAULT"} | on_working_nodes()


@ray.remote
def describe(block: pa.Table, shape: Shape) -> tuple[Any, Int64Array] | None:
    (rows,) = unwrap(block)
    return None if rows.origin.held_out else (rows.origin, measure_units(as_compact(rows.table, shape), shape))


@ray.remote
def share(block: pa.Table, shape: Shape, units: Int64Array) -> pa.Table:
    """One rank's units of a chunk."""
    (rows,) = unwrap(block)
    return as_compact(take_units(rows.table, unit_offsets(rows.table), units), shape)


@ray.remote(num_cpus=0, max_restarts=-1)
class Coordinator:
    """The Ray actor that runs the raw stream for all ranks.

    A window follows from its request alone, so a restart loses only time and the references given out.
    """

    def __init__(self, seed: int, shuffle: bool, consumers: int) -> None:
        logging.getLogger("ray.data").setLevel(logging.WARNING)  # or the trainer's log would show each Dataset's end
        self._loaded = False
        self._seed, self._shuffle = seed, shuffle
        self._latest: list[int | None] = [None] * consumers  # the epoch that each last asked for
        self._waiting: dict[Request, tuple[Window, set[int]]] = {}
        self._streams: dict[Request, Iterator[Window]] = {}

    def _load(self, resolved: list[Any]) -> None:
        """Fetches the job once. As an argument of the constructor, Ray would log an error for it."""
        if not self._loaded:
            job_and_work: tuple[Job, list[WorkItem]] = ray.get(resolved[0])
            self._job, self._work = job_and_work
            self._findings, self._loaded = StreamFindings(self._job.config.allow), True

    def tokenizers(self, resolved: list[Any]) -> dict[str, Tokenizer]:
        """The tokenizer of each field that has one, by the field's name."""
        self._load(resolved)
        job = self._job
        return {field.name: job.tokenizing.tokenizers[field.tokenizer] for field in job.shape.fields if field.tokenizer}

    def window(self, resolved: list[Any], request: Request, consumer: int) -> Window:
        """Returns a window of rows. It is made for the first consumer to ask, and kept until all have asked."""
        self._load(resolved)
        self._latest[consumer] = request.epoch
        if request not in self._waiting:
            stream = self._streams.pop(request, None) or self._windows(request)
            with plain_errors():
                window = next(stream)
                if window.horizon == float("inf"):
                    next(stream, None)  # lets Ray Data finish, and free its actors
                else:
                    self._streams = dict([*self._streams.items(), (request._replace(marks=window.after), stream)][-2:])
            self._waiting[request] = window, set()
        window, served = self._waiting[request]
        served.add(consumer)
        oldest = min(-1 if latest is None else latest for latest in self._latest)
        self._waiting = {
            key: entry
            for key, entry in self._waiting.items()
            if key.epoch >= oldest and len(entry[1]) < len(self._latest)
        }
        while sum(len(kept.chunks) for kept, _ in self._waiting.values()) > MOST_CHUNKS_KEPT:
            del self._waiting[next(iter(self._waiting))]
        self._streams = {key: stream for key, stream in self._streams.items() if key.epoch >= oldest}
        return window

    def _windows(self, request: Request) -> Iterator[Window]:
        job, transform = self._job, self._job.config.transform
        strands = strands_of(self._work, self._seed, request.epoch, self._shuffle, request.interleave)
        marks = request.marks or (ChunkPosition(),) * len(strands)
        if next_strand(strands, marks)[1] is None:
            yield Window([], 0, (0, 0), marks, float("inf"))
            return
        on_actors = job.config.output.form == "tensors" or transform.device == "cuda" or transform.actors != "auto"
        stages = [Stage("cut", cut_windows), *stages_of(job, on_actors, self._seed, request.epoch)[1:]]
        ds = from_items([StreamTask(strands, marks)], stages, task_options(beside_trainers=True), cut_apart=True)
        ds.context.execution_options.preserve_order = True
        ds.set_name(dataset_label(job.config.output.path))

        accounts, chunks = {name: Counts() for name in job.config.sources}, []
        for block in block_references(ds):
            if not (described := ray.get(describe.options(**small_task()).remote(block, job.shape))):
                continue
            origin, measures = described
            accounts[origin.source].add(origin.counts)
            self._findings.add(origin)
            chunks.append(ChunkRef(block, origin.key, origin.source, measures, origin.counts, origin.checksum))
            if after := origin.note:
                number, horizon = next_strand(strands, marks)[1], next_strand(strands, after)[0]
                assert number is not None
                if horizon == float("inf") and not request.marks:  # a part of the input says little about the whole
                    for name, source in job.config.sources.items():
                        check_bad_share(accounts[name], source, name)
                times = time_at(strands[number], marks[number]), time_at(strands[number], after[number])
                yield Window(chunks, number, times, after, horizon)
                chunks, marks = [], after


class StreamTask(NamedTuple):
    """The input of the raw stream's first stage."""

    strands: list[Strand]
    marks: Marks  # where each starts


def cut_windows(task: StreamTask) -> Iterator[Chunk]:
    """A window's last chunk has a note: the marks after that window."""
    marks = list(task.marks)
    streams = [_chunks(strand, mark) for strand, mark in zip(task.strands, marks, strict=True)]
    while (number := next_strand(task.strands, marks)[1]) is not None:
        strand = task.strands[number]
        for count, (chunk, after) in enumerate(islice(streams[number], strand.window_chunks), 1):
            marks[number] = after
            if count == strand.window_chunks or after.item == len(strand.work):
                chunk.origin.note = tuple(marks)
            yield chunk


def _chunks(strand: Strand, mark: ChunkPosition) -> Iterator[tuple[Chunk, ChunkPosition]]:
    """Each chunk from the mark on, with the mark of the next."""
    while mark.item < len(strand.work):
        work = strand.work[mark.item]
        for chunk in cut_chunks(Task(work, ChunkSet(start=mark.chunk))):
            done = mark.done + length_of(work, chunk.origin.stored_bytes)
            mark = (
                ChunkPosition(mark.item + 1, 0, done)
                if chunk.origin.last
                else ChunkPosition(mark.item, mark.chunk + 1, done)
            )
            yield chunk, mark
        if mark.chunk:
            raise InputError(f"Cannot resume: {work.describe()} now has fewer chunks than when the state was saved.")
