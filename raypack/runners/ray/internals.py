"""What raypack needs from Ray's private names, each imported where it is used. Look here first when Ray is upgraded."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import ray

_NAMESPACE = "raypack"


def current_data_task() -> tuple[int, dict[str, Any]]:
    """The current Ray Data task's number within its operator, and a dict that lives as long as the task."""
    from ray.data._internal.execution.interfaces import TaskContext

    task = TaskContext.get_current()
    assert task is not None
    return task.task_idx, task.kwargs


def current_pass() -> int:
    """How often the current Ray Data task's Dataset has been read to the end. Ray Train restores that at a resume."""
    from ray.data import DataContext

    return DataContext.get_current()._execution_idx


def without_progress_bars(dataset: Any) -> None:
    """Turns off a Dataset's progress bars, which would count chunks, and Ray's warning that they are off."""
    from ray.util.debug import log_once

    dataset.context.enable_progress_bars = dataset.context.enable_operator_progress_bars = False
    log_once("ray_data_progress_manager_disabled")


def block_references(dataset: Any) -> Iterator[Any]:
    """Runs a Ray Dataset, and gives its blocks without fetching them."""
    for bundle in dataset.iter_internal_ref_bundles():
        yield from bundle.block_refs


def driver_directory() -> str | None:
    """The driver's working directory as a worker sees it, which may be this node's copy."""
    context = ray.get_runtime_context()
    if context.runtime_env.get("working_dir"):
        return next((path for path in sys.path if "working_dir_files" in path), None)
    return next(reversed(context.worker.core_worker.get_job_config().py_driver_sys_path), None)


def stored(key: str) -> bytes | None:
    from ray.experimental.internal_kv import _internal_kv_get

    return _internal_kv_get(key.encode(errors="replace"), namespace=_NAMESPACE)


def store(key: str, value: bytes) -> None:
    from ray.experimental.internal_kv import _internal_kv_put

    _internal_kv_put(key.encode(errors="replace"), value, namespace=_NAMESPACE)


def forget(prefix: str) -> None:
    """Removes every key that starts so."""
    from ray.experimental.internal_kv import _internal_kv_del

    _internal_kv_del(prefix.encode(errors="replace"), del_by_prefix=True, namespace=_NAMESPACE)


def limit_running_tasks(dataset: Any, limit: Callable[[str], int | None]) -> None:
    """While the Dataset runs, `limit` is asked how many tasks an operator of a given name may have."""
    from ray.data._internal.execution import backpressure_policy as policies

    class Limited(policies.BackpressurePolicy):
        """A backpressure policy that asks `limit` for each operator's most tasks."""

        def can_add_input(self, op: Any) -> bool:
            return (most := limit(op.name)) is None or op.metrics.num_tasks_running < most

    key = policies.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY
    others = dataset.context.get_config(key, policies.ENABLED_BACKPRESSURE_POLICIES)
    dataset.context.set_config(
        key, [*(policy for policy in others if policy.__qualname__ != Limited.__qualname__), Limited]
    )


def without_resource_budget(dataset: Any) -> None:
    """Lets a Dataset submit more tasks than the cluster can run at once."""
    from ray.data._internal.execution import backpressure_policy as policies

    dataset.context.op_resource_reservation_enabled = False
    # Up to Ray 2.55, the budget's policy fails without the reservation.
    kept = [
        policy
        for policy in policies.ENABLED_BACKPRESSURE_POLICIES
        if policy is not policies.ResourceBudgetBackpressurePolicy
    ]
    dataset.context.set_config(policies.ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, kept)


def reload_settings() -> None:
    """Ray reads its environment variables once."""
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def on_loopback() -> Iterator[None]:
    """Keeps Ray off the network, and from uploading the working directory as it would under `uv run`.

    Ray read the variables that say so when it was imported.
    """
    from ray._private import ray_constants

    before = {name: getattr(ray_constants, name) for name in ("ENABLE_RAY_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")}
    vars(ray_constants).update(dict.fromkeys(before, False))
    try:
        yield
    finally:
        vars(ray_constants).update(before)
