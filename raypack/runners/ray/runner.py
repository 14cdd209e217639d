"""The stages, chained with Ray Data's `map_batches`.

A task takes a run of chunks through all the stages, so a chunk never leaves its worker. Only the transform's actors,
and the chunks of a large archive, need the stages apart.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, count, pairwise
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy

from raypack.errors import ClusterError
from raypack.job.stages import Stage, Task, ToTensors, chunk_name
from raypack.runners.local import in_process
from raypack.runners.ray import resources
from raypack.runners.ray.envelope import apply_stage, as_item, unwrap, wrap
from raypack.runners.ray.internals import (
    current_pass,
    limit_running_tasks,
    without_progress_bars,
    without_resource_budget,
)
from raypack.runners.ray.resources import Actors, gpus_beside_trainers, no_gpu
from raypack.runners.ray.tries import journal
from raypack.runners.ray.visibility import require_on_every_node

MOST_CHUNKS = 64  # in a run: about a minute's work, which is how late the driver may hear of a chunk
GROWTH = 4


log = logging.getLogger(__name__)

QUEUED_TASKS = 256
FIRST_RUNS_PER_CPU = 3
MOST_TASKS = 16384

Options = dict[str, Any]

_CHUNK_BY_CHUNK: Options = {"batch_size": 1, "batch_format": "pyarrow"}
_SHARES = "raypack.cpus_each"


class RayRunner:
    """The runner that does the work on Ray Data."""

    def __init__(self, name: str = "raypack") -> None:
        self._name = name

    def require_visible(self, checks: Mapping[str, Callable[[], object]]) -> None:
        require_on_every_node(checks)

    def results(self, tasks: Sequence[Any], stages: list[Stage]) -> Generator[Any, None, None]:
        options = resources.task_options(beside_trainers=False)
        resources.wait_for_a_cpu()
        cpus = max(resources.total_cpus(), 1)
        chunks = [task.work.estimated_chunks if isinstance(task, Task) else 1 for task in tasks]
        # An archive that is a large share of the input would leave one CPU working alone, so its chunks are spread.
        spread = _has_archives(tasks) and max(chunks) > max(sum(chunks) // (4 * cpus), 1)
        if spread or any(isinstance(stage.function, ToTensors) for stage in stages):
            yield from results_of(from_tasks(tasks, stages, options), self._name)
            return
        # Ray Data sends the next task up to 0.1 s after one ends. Tasks that leave nothing in the object store can
        # wait in Ray's own queue instead.
        options |= {"compute": TaskPoolStrategy(size=max(2 * cpus, QUEUED_TASKS))}
        runs = [tasks[start:stop] for start, stop in pairwise(run_edges(chunks, cpus))]
        # Handing Ray all the runs of a huge job takes a while, so enough to keep the CPUs busy start before that.
        ahead = FIRST_RUNS_PER_CPU * cpus if len(runs) > FIRST_RUNS_PER_CPU * cpus + QUEUED_TASKS else len(runs)
        started = []
        with contextlib.ExitStack() as running:
            for part in filter(None, [runs[:ahead], runs[ahead:]]):
                ds = map_chunks(
                    _items(part), partial(make_runs, stages), "->".join(stage.name for stage in stages), **options
                )
                without_resource_budget(ds)
                started.append(running.enter_context(contextlib.closing(results_of(ds, self._name))))
                yield from next(started[-1])
            for results in chain.from_iterable(started):
                yield from results


def results_of(ds: Dataset, name: str) -> Generator[Any, None, None]:
    """Runs a Dataset of envelopes, which Ray's dashboard then shows under that name."""
    ds.set_name(name)
    for batch in ds.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from unwrap(batch)


def _items(tasks: Sequence[Any]) -> Dataset:
    """A Dataset with a block for each."""
    # Unlike from_arrow, this needs no free CPU.
    ds: Dataset = ray.data.from_items([as_item(task) for task in tasks], override_num_blocks=len(tasks))
    ds.context.target_max_block_size = 1  # a block is one chunk, and is sent on as soon as it exists
    ds.context.raise_original_map_exception = True
    without_progress_bars(ds)
    ds.context.print_on_execution_start = False
    return ds


def from_tasks(tasks: Sequence[Any], stages: list[Stage], options: Options, lazy: bool = False) -> Dataset:
    """A Dataset of what the last stage gives, in envelopes. `lazy` is as in `chained`."""
    return from_items(tasks, stages, options, _has_archives(tasks), lazy)


def from_items(
    tasks: Sequence[Any], stages: list[Stage], options: Options, cut_apart: bool, lazy: bool = False
) -> Dataset:
    """Builds the Dataset for any input of the first stage.

    With `cut_apart`, that stage gives many chunks for each item.
    """
    ds = _items(tasks)
    if not cut_apart:
        return chained(ds, stages, options, lazy, len(tasks))
    # Other resources keep Ray from fusing this with the rest, which would leave one large archive to one process.
    # It reserves no CPU, or on one core it would starve the stages that it feeds.
    ds.context.issue_detectors_config.detectors = []  # they would tell the user to raise that byte
    ds = _as_tasks(ds, stages[0], resources.task_options(beside_trainers=True) | {"memory": 1}, cpus_each=2)
    return chained(ds, stages[1:], options, lazy)


def chained(
    ds: Dataset, stages: list[Stage], options: Options, lazy: bool = False, chunks: int | None = None
) -> Dataset:
    """Applies stages to a Dataset of envelopes. A `lazy` one runs later, when trainers may have taken the GPUs."""
    for stage in stages:
        if isinstance(stage.function, ToTensors):
            ds = _as_actors(ds, stage.function, lazy, chunks)
        else:
            ds = _as_tasks(ds, stage, options)
    return ds


def _as_tasks(ds: Dataset, stage: Stage, options: Options, cpus_each: int = 1) -> Dataset:
    return map_chunks(ds, partial(apply_stage, stage), stage.name, cpus_each, **options)


def _as_actors(ds: Dataset, transform: ToTensors, lazy: bool, chunks: int | None) -> Dataset:
    pool = resources.plan_actors(transform.settings, chunks)
    if not lazy:
        count = f"{pool.count} to {pool.most}" if pool.most else pool.count
        log.info("Transform actors: %s, %s", count, f"with {pool.gpus:g} GPU each" if pool.gpus else "on the CPU")
    late = lazy and pool.gpus > 0 and not transform.settings.wait_for_gpus
    actor = LateGpuActor if late else TransformActor
    if pool.most:
        # Ray adds actors while each has about two tasks.
        follow_cpus(ds, f"({actor.__name__})", resources.CPUS_PER_ACTOR // 2)
    return ds.map_batches(
        actor,
        fn_constructor_args=[transform, pool] if late else [transform, lazy],
        compute=ActorPoolStrategy(min_size=pool.count, max_size=pool.most or pool.count),
        num_cpus=0,
        num_gpus=0 if late else pool.gpus,
        **_CHUNK_BY_CHUNK | ({} if pool.gpus else resources.on_working_nodes()),
    )


def map_chunks(ds: Dataset, function: Callable[..., Any], name: str, cpus_each: int = 1, **options: Any) -> Dataset:
    """`map_batches` in tasks, a chunk at a time. Of those that reserve no CPU, one runs for every `cpus_each`."""

    def apply(*arguments: Any) -> Iterator[Any]:
        yield from function(*arguments)

    apply.__name__ = apply.__qualname__ = name
    # Ray warns when the task limit exceeds the cluster, which is harmless here.
    warnings.filterwarnings("ignore", message="The maximum number of concurrent tasks for")
    if options["num_cpus"] == 0:
        options["compute"] = TaskPoolStrategy(size=MOST_TASKS)  # without a size, they would fuse with the actors
    ds = ds.map_batches(apply, **_CHUNK_BY_CHUNK | options)
    if options["num_cpus"] == 0:
        follow_cpus(ds, f"({name})", cpus_each)
    return ds


def follow_cpus(ds: Dataset, name: str, cpus_each: int) -> None:
    """Limits the tasks of the operator that has `name` in its name by the CPUs that the cluster has at each moment.

    Ray's own limit is fixed at the start.
    """
    shares, cpus = ds.context.get_config(_SHARES, {}) | {name: cpus_each}, resources.CpuCount()

    def limit(operator: str) -> int | None:
        each = min((each for stage, each in shares.items() if stage in operator), default=None)
        return each and max(1, -(-cpus() // each))

    ds.context.set_config(_SHARES, shares)
    limit_running_tasks(ds, limit)


def _has_archives(tasks: Sequence[Any]) -> bool:
    return any(isinstance(task, Task) and task.work.streamed for task in tasks)


def run_edges(chunks: Sequence[int], cpus: int) -> list[int]:
    """The edges at which tasks of so many chunks each are cut into runs.

    One Ray task makes a whole run, since scheduling a task costs the driver some ten milliseconds.
    The first runs are short, so that a mistake shows early. A run is also at most half a CPU's share of what is left,
    so that all CPUs end together.

    >>> run_edges([1] * 40, 2)
    [0, 1, 2, 7, 15, 21, 25, 28, 31, 33, 34, 35, 36, 37, 38, 39, 40]
    """
    edges, total, done, stop = [], sum(chunks), 0, 0
    for index, size in enumerate(chunks):
        if done + size > stop:
            edges.append(index)
            stop = done + min(MOST_CHUNKS, 1 + GROWTH * (done // cpus), (total - done) // (2 * cpus))
        done += size
    return [*edges, len(chunks)]


def make_runs(stages: list[Stage], batch: pa.Table) -> Iterator[pa.Table]:
    """Takes each chunk of a run through all the stages, and gives their results in one envelope.

    After a worker's death Ray tries the task again, and that goes on at the first chunk that was not finished.
    """
    for run in unwrap(batch):
        results, numbers = [], count()
        with journal(chunk_name(run[0])) as entry:
            assert entry is not None
            for task in run:
                chunks = stages[0](task)
                while True:
                    if (made := entry.kept(number := next(numbers))) is None:
                        entry.begin(chunk_name(task))  # cutting an archive reads it
                    if (chunk := next(chunks, None)) is None:
                        break
                    if made is None:
                        entry.begin(chunk_name(chunk) if hasattr(chunk, "origin") else chunk_name(task))
                        entry.keep(number, made := list(in_process([chunk], stages[1:])))
                    results += made
        yield wrap(results)


class TransformActor:
    """A Ray actor that runs the transform stage on its own device. With `redraws`, each pass is another epoch."""

    def __init__(self, transform: ToTensors, redraws: bool = True) -> None:
        import torch

        on_gpu = bool(ray.get_gpu_ids()) and torch.cuda.is_available()
        self._transform, self._redraws = transform.on("cuda") if on_gpu else transform, redraws
        self._lacks_cuda = transform.settings.device == "cuda" and not on_gpu

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        yield from self.apply(batch, current_pass() if self._redraws else self._transform.epoch)

    def apply(self, batch: pa.Table, epoch: int) -> list[pa.Table]:
        if self._lacks_cuda:  # raised here, where Ray passes it on as it is
            raise ClusterError(
                "transform.device is cuda, and Ray gave the actor a GPU, but torch finds no CUDA device on that node. "
                "Install a CUDA build of torch there, or set transform.device to auto or cpu."
            )
        if epoch != self._transform.epoch:
            self._transform = replace(self._transform, epoch=epoch)
        return list(apply_stage(Stage("transform", self._transform), batch))


class LateGpuActor:
    """A transform actor for a lazy Dataset.

    Asks for its share of a GPU when the dataset starts to run.

    A dataset is built before its trainers take their GPUs. An actor that Ray Data itself places would wait for ever
    where they take them all.
    """

    def __init__(self, transform: ToTensors, pool: Actors) -> None:
        self._pool, self._remote, self._local = pool, None, None
        if gpus_beside_trainers() >= pool.count * pool.gpus:
            options = {"num_gpus": pool.gpus, "max_restarts": -1, "max_task_retries": -1}  # it counts its own tries
            placed = ray.remote(TransformActor).options(num_cpus=0, scheduling_strategy="DEFAULT", **options)
            self._remote = placed.remote(transform)
        elif transform.settings.device == "auto":
            self._local = TransformActor(transform)

    def __call__(self, batch: pa.Table) -> Iterator[pa.Table]:
        if self._local:
            yield from self._local(batch)
        elif self._remote:
            yield from ray.get(self._remote.apply.remote(batch, current_pass()))  # type: ignore[attr-defined]
        else:
            raise no_gpu(f"{self._pool.count} x {self._pool.gpus:g} GPU beside the trainers")
