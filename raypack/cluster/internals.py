"""What raypack needs from Ray's private names, beside starting it. Look here first when Ray is upgraded."""

import sys
from collections.abc import Iterator
from typing import Any

import ray


def current_data_task() -> tuple[int, dict[str, Any]]:
    """In a Ray Data task: its number within its operator, and a dict that lives as long as the task."""
    from ray.data._internal.execution.interfaces import TaskContext

    task = TaskContext.get_current()
    assert task is not None
    return task.task_idx, task.kwargs


def block_references(dataset: Any) -> Iterator[Any]:
    """Runs a Ray Dataset, and gives its blocks without fetching them."""
    for bundle in dataset.iter_internal_ref_bundles():
        yield from bundle.block_refs


def driver_directory() -> str | None:
    """In a worker: the driver's working directory, or this node's copy of it."""
    context = ray.get_runtime_context()
    if context.runtime_env.get("working_dir"):
        return next((path for path in sys.path if "working_dir_files" in path), None)
    return next(reversed(context.worker.core_worker.get_job_config().py_driver_sys_path), None)
