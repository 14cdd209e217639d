"""The stages, chained with Ray Data's `map_batches`.

Stages that ask for the same resources fuse into one task, so a chunk of a plain file never leaves its worker.
"""

import inspect
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa
import ray.data
from ray.data import ActorPoolStrategy, Dataset

from raypack.cluster import resources
from raypack.cluster.visibility import require_on_every_node
from raypack.job.stages import Stage, Task, ToTensors
from raypack.pipeline import actors
from raypack.pipeline.envelope import apply_stage, as_item, unwrap
from raypack.store.output.receipt import Permit

log = logging.getLogger(__name__)

QUEUED_TASKS = 256

Options = dict[str, Any]


class RayRunner:
    def require_visible(self, checks: Mapping[str, Callable[[], object]]) -> None:
        require_on_every_node(checks)

    def results(self, tasks: Sequence[Any], stages: list[Stage], permit: Permit | None = None) -> Iterator[Any]:
        """With a permit, a chunk's tries are counted, so that one which keeps killing its worker can be named."""
        options = resources.task_options(beside_trainers=False)
        fused = not any(isinstance(stage.function, ToTensors) for stage in stages) and not _has_archives(tasks)
        if fused:
            # Ray Data sends the next task up to 0.1 s after one ends. Tasks that leave nothing in the object store
            # can wait in Ray's own queue instead.
            options |= {"compute": ray.data.TaskPoolStrategy(size=max(2 * resources.total_cpus(), QUEUED_TASKS))}
        resources.warn_if_no_cpu_is_free()
        ds = from_tasks(tasks, stages, options, permit)
        ds.context.op_resource_reservation_enabled = not fused
        for batch in ds.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
            yield from unwrap(batch)


def from_tasks(
    tasks: Sequence[Any], stages: list[Stage], options: Options, permit: Permit | None = None, lazy: bool = False
) -> Dataset:
    """A Dataset of what the last stage gives, in envelopes. `lazy` is as in `chained`."""
    return from_items(tasks, stages, options, _has_archives(tasks), permit, lazy)


def from_items(
    tasks: Sequence[Any],
    stages: list[Stage],
    options: Options,
    cut_apart: bool,
    permit: Permit | None = None,
    lazy: bool = False,
) -> Dataset:
    """The same for any input of the first stage. With `cut_apart`, that stage gives many chunks for each."""
    # Unlike from_arrow, this needs no free CPU.
    ds = ray.data.from_items([as_item(task) for task in tasks], override_num_blocks=len(tasks))
    # Ray warns when the task limit exceeds the cluster, which is harmless here.
    warnings.filterwarnings("ignore", message="The maximum number of concurrent tasks for")
    ds.context.target_max_block_size = 1  # a block is one chunk, and is sent on as soon as it exists
    ds.context.raise_original_map_exception = True
    ds.context.enable_progress_bars = ds.context.print_on_execution_start = False

    cut, cut_options = stages[0], options
    if cut_apart:
        # Other resources keep Ray from fusing this with the rest, which would leave one large archive to one
        # process. It reserves no CPU, or on one core it would starve the stages that it feeds.
        pool = ray.data.TaskPoolStrategy(size=max(1, -(-resources.total_cpus() // 2)))
        cut_options = options | {"num_cpus": 0, "compute": pool, "memory": 1}
        ds.context.issue_detectors_config.detectors = []  # they would tell the user to raise that byte
    return chained(
        _as_tasks(ds, cut, cut_options, permit), stages[1:], options, permit, lazy, None if cut_apart else len(tasks)
    )


def chained(
    ds: Dataset,
    stages: list[Stage],
    options: Options,
    permit: Permit | None = None,
    lazy: bool = False,
    chunks: int | None = None,
) -> Dataset:
    """Applies stages to a Dataset of envelopes. A `lazy` one runs later, when trainers may have taken the GPUs."""
    starts_process = True  # tries are counted once in each task or actor that a chunk passes
    for stage in stages:
        if isinstance(stage.function, ToTensors):
            ds, starts_process = _as_actors(ds, stage.function, permit, lazy, chunks), True
        else:
            ds, starts_process = _as_tasks(ds, stage, options, permit if starts_process else None), False
    return ds


def _as_tasks(ds: Dataset, stage: Stage, options: Options, permit: Permit | None) -> Dataset:
    def apply(batch: pa.Table) -> Iterator[pa.Table]:
        yield from apply_stage(stage, batch, permit)

    apply.__name__ = apply.__qualname__ = stage.name
    return map_chunks(ds, apply, **options)


def _as_actors(ds: Dataset, transform: ToTensors, permit: Permit | None, lazy: bool, chunks: int | None) -> Dataset:
    pool = resources.plan_actors(transform.settings, chunks)
    if permit:
        log.info("Transform actors: %d, %s", pool.count, f"with {pool.gpus:g} GPU each" if pool.gpus else "on the CPU")
    late = lazy and pool.gpus > 0 and not transform.settings.wait_for_gpus
    return map_chunks(
        ds,
        actors.LateGpuActor if late else actors.TransformActor,
        fn_constructor_args=[transform, pool if late else permit],
        compute=ActorPoolStrategy(size=pool.count),
        num_cpus=0,
        num_gpus=0 if late else pool.gpus,
        max_restarts=-1 if permit else resources.RETRIES,  # a permit counts the tries of each chunk
        max_task_retries=resources.RETRIES,
        **({} if pool.gpus else resources.on_working_nodes()),
    )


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


def _has_archives(tasks: Sequence[Any]) -> bool:
    return any(isinstance(task, Task) and task.work.streamed for task in tasks)
