"""The stages, chained with `map_batches`.

    work ─cut─▶ chunks ─read─▶ records ─tokenize─▶ examples ─bucket─▶ ─lay out─▶ rows ─transform─▶ tensors

Stages that ask for the same resources fuse into one task, so a chunk of a plain file never leaves its worker.
"""

import inspect
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pyarrow as pa
import ray.data
from ray.data import Dataset

from raypack.cluster.resources import total_cpus
from raypack.job import stages
from raypack.job.prepare import Job
from raypack.pipeline.envelope import as_item, unwrap, wrap
from raypack.read import Chunk, Work
from raypack.store.output.receipt import Permit

Options = dict[str, Any]


@dataclass(frozen=True)
class Task:
    """A work item, and which of its chunks to make: those listed, and all from `start` on."""

    work: Work
    listed: set[int] = field(default_factory=set)
    start: int | None = 0


def chunks(tasks: list[Task], options: Options, permit: Permit | None = None) -> Dataset:
    # Unlike from_arrow, this needs no free CPU.
    ds = ray.data.from_items([as_item(task) for task in tasks], override_num_blocks=len(tasks))
    configure(ds)
    if any(task.work.streamed for task in tasks):
        # Other resources keep Ray from fusing this with the rest, which would leave one large archive to one
        # process. It reserves no CPU, or on one core it would starve the stages that it feeds.
        pool = ray.data.TaskPoolStrategy(size=max(1, -(-total_cpus() // 2)))
        options = options | {"num_cpus": 0, "compute": pool, "memory": 1}
    return stage(ds, "cut", partial(_cut, permit=permit), options)


def records(chunks: Dataset, job: Job, options: Options, permit: Permit | None = None) -> Dataset:
    return stage(chunks, "read", partial(_read, job=job, permit=permit), options)


def rows(records: Dataset, job: Job, options: Options) -> Dataset:
    ds = stage(records, "tokenize", partial(stages.tokenize_records, job=job), options)
    ds = stage(ds, "bucket", partial(stages.bucket_examples, job=job), options)
    return stage(ds, job.shape.mode, partial(stages.lay_out_rows, job=job), options)


def stage(ds: Dataset, name: str, function: Callable[[Any], Iterable[Any]], options: Options) -> Dataset:
    def apply(batch: pa.Table) -> Iterator[pa.Table]:
        yield from timed(name, function, batch)

    apply.__name__ = apply.__qualname__ = name
    return map_chunks(ds, apply, **options)


def map_chunks(ds: Dataset, function: Any, **options: Any) -> Dataset:
    """`map_batches`, a chunk at a time."""
    # Ray retries without limit unless told otherwise, and means to remove the only way of telling it.
    known = inspect.signature(Dataset.map_batches).parameters
    if "ray_remote_args" not in known:
        options = {name: value for name, value in options.items() if name in known}
    options = {"batch_size": 1, "batch_format": "pyarrow", **options}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*ray_remote_args.*")
        return ds.map_batches(function, **options)


def timed(name: str, function: Callable[[Any], Iterable[Any]], batch: pa.Table) -> Iterator[pa.Table]:
    for payload in unwrap(batch):
        started = time.perf_counter()
        for result in function(payload):
            if hasattr(result, "origin"):
                result.origin.seconds[name] = time.perf_counter() - started
            yield wrap(result)
            started = time.perf_counter()


def configure(ds: Dataset) -> None:
    warnings.filterwarnings("ignore", message="The maximum number of concurrent tasks for")  # a cap is not a wish
    context = ds.context
    context.target_max_block_size = 1  # a block is one chunk, and is sent on as soon as it exists
    context.raise_original_map_exception = True
    context.enable_progress_bars = context.print_on_execution_start = False


def _cut(task: Task, permit: Permit | None) -> Iterator[Chunk]:
    if permit and task.work.streamed:
        permit.begin("cut", (task.work.index, 0), task.work.describe())
    for number, chunk in enumerate(stages.cut_work(task.work)):
        if number in task.listed or (task.start is not None and number >= task.start):
            yield chunk
        if task.start is None and number >= max(task.listed):
            return


def _read(chunk: Chunk, job: Job, permit: Permit | None) -> Iterable[Any]:
    if permit:
        permit.begin("read", chunk.origin.key, chunk.origin.label)
    return stages.read_chunk(chunk, job)
