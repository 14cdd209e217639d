"""The actor that runs the raw stream once for all ranks. It handles references and counts, never tokens."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import ray

from raypack.cluster.internals import block_references
from raypack.cluster.resources import on_working_nodes, task_options
from raypack.core import randomness
from raypack.core.account import Counts
from raypack.core.chunk import ChunkSet
from raypack.core.field import Shape
from raypack.core.ragged import Int64Array
from raypack.job.prepare import Job
from raypack.job.stages import Task, stages_of
from raypack.pipeline.envelope import unwrap
from raypack.pipeline.ray_runner import from_tasks
from raypack.pipeline.session import plain_errors
from raypack.read import Work, check_bad_share
from raypack.store.shard import as_compact, take_units, unit_counts, unit_offsets

WINDOW_CHUNKS = 8
MOST_WINDOWS_KEPT = 16  # for a rank that lags; beyond that, its chunks are made again

Start = tuple[int, int]  # a work item's place in the epoch's order, and a chunk within it


class ChunkRef(NamedTuple):
    """One chunk in Ray's object store."""

    block: Any  # the reference
    counts: Int64Array  # see unit_counts
    account: Counts
    after: Start


class Window(NamedTuple):
    chunks: list[ChunkRef]
    after: Start


def small_task() -> dict[str, Any]:
    # Not in the trainers' placement group, so that it runs on the node that holds the chunk.
    return {"num_cpus": 0, "scheduling_strategy": "DEFAULT"} | on_working_nodes()


@ray.remote
def describe(block: pa.Table, shape: Shape) -> tuple[Any, Int64Array] | None:
    (rows,) = unwrap(block)
    return None if rows.origin.held_out else (rows.origin, unit_counts(rows.table, shape))


@ray.remote
def share(block: pa.Table, shape: Shape, units: Int64Array) -> pa.Table:
    """One rank's units of a chunk."""
    (rows,) = unwrap(block)
    return as_compact(take_units(rows.table, unit_offsets(rows.table), units), shape)


@ray.remote(num_cpus=0)
class Coordinator:
    def __init__(self, job: Job, work: list[Work], seed: int, shuffle: bool, consumers: int) -> None:
        self._job, self._work, self._seed, self._shuffle = job, work, seed, shuffle
        self._latest: list[int | None] = [None] * consumers  # the epoch that each last asked for
        self._waiting: dict[tuple[int, Start], tuple[Window, set[int]]] = {}
        self._streams: dict[tuple[int, Start], Iterator[ChunkRef]] = {}

    def window(self, epoch: int, start: Start, consumer: int) -> Window:
        """The chunks from `start` on. They are made for the first consumer to ask, and kept until all have."""
        self._latest[consumer] = epoch
        if (epoch, start) not in self._waiting:
            stream = self._streams.pop((epoch, start), None) or self._chunks(epoch, start)
            with plain_errors():
                chunks = list(islice(stream, WINDOW_CHUNKS))
            window = Window(chunks, chunks[-1].after)
            self._waiting[epoch, start] = window, set()
            if window.after[0] < len(self._work):
                self._streams = dict([*self._streams.items(), ((epoch, window.after), stream)][-2:])
            else:
                next(stream, None)  # lets Ray Data finish, and free its actors
        window, served = self._waiting[epoch, start]
        served.add(consumer)
        oldest = min(-1 if latest is None else latest for latest in self._latest)
        self._waiting = {
            key: entry
            for key, entry in [*self._waiting.items()][-MOST_WINDOWS_KEPT:]
            if key[0] >= oldest and len(entry[1]) < len(self._latest)
        }
        self._streams = {key: stream for key, stream in self._streams.items() if key[0] >= oldest}
        return window

    def _chunks(self, epoch: int, start: Start) -> Iterator[ChunkRef]:
        job, count = self._job, len(self._work)
        order = randomness.permutation(randomness.key("work", self._seed, epoch), count) if self._shuffle else None
        work = [self._work[index] for index in (np.arange(count) if order is None else order)]
        place = {item.index: number for number, item in enumerate(work)}
        tasks = [Task(work[start[0]], ChunkSet(start=start[1])), *map(Task, work[start[0] + 1 :])]

        transform = job.config.transform
        on_actors = job.config.output.form == "tensors" or transform.device == "cuda" or transform.actors != "auto"
        ds = from_tasks(tasks, stages_of(job, on_actors, self._seed, epoch), task_options(beside_trainers=True))
        ds.context.execution_options.preserve_order = True

        accounts = {name: Counts() for name in job.config.sources}
        for block in block_references(ds):
            if described := ray.get(describe.options(**small_task()).remote(block, job.shape)):
                origin, counts = described
                accounts[origin.source].add(origin.counts)
                origin.log_skipped()
                here = place[origin.key[0]]
                after = (here + 1, 0) if origin.last else (here, origin.key[1] + 1)
                if after[0] == count and start == (0, 0):  # a part of the input says little about the whole
                    for name, source in job.config.sources.items():
                        check_bad_share(accounts[name], source, name)
                yield ChunkRef(block, counts, origin.counts, after)
