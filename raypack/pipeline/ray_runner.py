"""The stages, chained with Ray Data's `map_batches`.

A task takes a run of chunks through all the stages, so a chunk never leaves its worker. Only the transform's actors,
and the chunks of a large archive, need the stages apart.
"""

import contextlib
import logging
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

import ray.data
from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy

from raypack.cluster import resources
from raypack.cluster.internals import limit_running_tasks, without_resource_budget
from raypack.cluster.visibility import require_on_every_node
from raypack.job.stages import Stage, Task, ToTensors
from raypack.pipeline import actors
from raypack.pipeline.chunk_runs import chunks_in, make_runs, run_edges
from raypack.pipeline.envelope import apply_stage, as_item, unwrap

log = logging.getLogger(__name__)

QUEUED_TASKS = 256
FIRST_RUNS_PER_CPU = 3
MOST_TASKS = 16384

Options = dict[str, Any]

_CHUNK_BY_CHUNK: Options = {"batch_size": 1, "batch_format": "pyarrow"}
_SHARES = "raypack.cpus_each"


class RayRunner:
    """The runner that does the work on Ray Data."""

    def require_visible(self, checks: Mapping[str, Callable[[], object]]) -> None:
        require_on_every_node(checks)

    def results(self, tasks: Sequence[Any], stages: list[Stage]) -> Generator[Any, None, None]:
        options = resources.task_options(beside_trainers=False)
        resources.warn_if_no_cpu_is_free()
        cpus, chunks = max(resources.total_cpus(), 1), list(map(chunks_in, tasks))
        # An archive that is a large share of the input would leave one CPU working alone, so its chunks are spread.
        spread = _has_archives(tasks) and max(chunks) > max(sum(chunks) // (4 * cpus), 1)
        if spread or any(isinstance(stage.function, ToTensors) for stage in stages):
            yield from _results_of(from_tasks(tasks, stages, options))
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
                    _items(part), partial(make_runs, stages), "->".join(own.name for own in stages), **options
                )
                without_resource_budget(ds)
                started.append(running.enter_context(contextlib.closing(_results_of(ds))))
                yield from next(started[-1])
            for results in chain.from_iterable(started):
                yield from results


def _results_of(ds: Dataset) -> Generator[Any, None, None]:
    for batch in ds.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        yield from unwrap(batch)


def _items(tasks: Sequence[Any]) -> Dataset:
    """A Dataset with a block for each."""
    # Unlike from_arrow, this needs no free CPU.
    ds: Dataset = ray.data.from_items([as_item(task) for task in tasks], override_num_blocks=len(tasks))
    ds.context.target_max_block_size = 1  # a block is one chunk, and is sent on as soon as it exists
    ds.context.raise_original_map_exception = True
    ds.context.enable_progress_bars = ds.context.enable_operator_progress_bars = False
    ds.context.print_on_execution_start = False
    return ds


def from_tasks(tasks: Sequence[Any], stages: list[Stage], options: Options, lazy: bool = False) -> Dataset:
    """A Dataset of what the last stage gives, in envelopes. `lazy` is as in `chained`."""
    return from_items(tasks, stages, options, _has_archives(tasks), lazy)


def from_items(
    tasks: Sequence[Any], stages: list[Stage], options: Options, cut_apart: bool, lazy: bool = False
) -> Dataset:
    """The same for any input of the first stage. With `cut_apart`, that stage gives many chunks for each."""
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
    actor = actors.LateGpuActor if late else actors.TransformActor
    if pool.most:
        # Ray adds actors while each has about two tasks.
        _follow_cpus(ds, actor.__name__, resources.CPUS_PER_ACTOR // 2)
    return ds.map_batches(
        actor,
        fn_constructor_args=[transform, pool] if late else [transform],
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
        _follow_cpus(ds, name, cpus_each)
    return ds


def _follow_cpus(ds: Dataset, name: str, cpus_each: int) -> None:
    """Limits a stage's tasks by the CPUs that the cluster has at each moment. Ray's own limit is fixed at the start."""
    shares, cpus = ds.context.get_config(_SHARES, {}) | {f"({name})": cpus_each}, resources.CpuCount()

    def limit(operator: str) -> int | None:
        each = min((each for stage, each in shares.items() if stage in operator), default=None)
        return each and max(1, -(-cpus() // each))

    ds.context.set_config(_SHARES, shares)
    limit_running_tasks(ds, limit)


def _has_archives(tasks: Sequence[Any]) -> bool:
    return any(isinstance(task, Task) and task.work.streamed for task in tasks)
