"""Checks that every node sees the job's paths. Otherwise each writes to its own disk, and the job seems to succeed."""

from collections.abc import Callable, Mapping

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raypack.errors import ClusterError, RaypackError
from raypack.runners.environment import SHARED


def require_on_every_node(checks: Mapping[str, Callable[[], object]]) -> None:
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


def _first_unseen(checks: Mapping[str, Callable[[], object]]) -> str | None:
    for name, check in checks.items():
        try:
            check()
        except (OSError, RaypackError):
            return name
    return None
