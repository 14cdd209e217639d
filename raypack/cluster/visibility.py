"""Every node must see the job's paths: otherwise each writes to its own disk, and the job seems to succeed."""

from collections.abc import Callable

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypack import files
from raypack.cluster.connect import in_submitted_job
from raypack.errors import ClusterError, ConfigError, RaypackError

SHARED = "a URI such as s3://bucket/folder, or an absolute path that every node mounts"


def refuse_relative(key: str, location: str) -> None:
    if in_submitted_job() and not files.is_uri(location) and not location.startswith(("/", "~")):
        raise ConfigError(
            f"{key} is the relative path {location}. Under `ray job submit` that is a temporary folder on each node, "
            f"and the result would be lost. Use {SHARED}."
        )


def require_on_every_node(checks: dict[str, Callable[[], object]]) -> None:
    """Run each check, by the name of what it looks for, on every other node that can take work."""
    here = ray.get_runtime_context().get_node_id()
    nodes = [
        node
        for node in ray.nodes()
        if node["Alive"] and node["NodeID"] != here and {"CPU", "GPU"} & node["Resources"].keys()
    ]
    probe = ray.remote(num_cpus=0)(_first_unseen)
    # Soft, so that a node which has just died fails no check.
    answers = [
        probe.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)).remote(checks)
        for node in nodes
    ]
    for node, unseen in zip(nodes, ray.get(answers), strict=True):
        if unseen:
            raise ClusterError(
                f"The node {node['NodeManagerAddress']} ({node['NodeID'][:8]}) cannot see {unseen}. Use {SHARED}."
            )


def _first_unseen(checks: dict[str, Callable[[], object]]) -> str | None:
    for name, check in checks.items():
        try:
            check()
        except (OSError, RaypackError):
            return name
    return None
