"""Ends a chunk that keeps killing its worker. Ray Data repeats it without limit, and cannot say which it is."""

import contextlib
import json
from collections.abc import Iterator

import ray

from raypack.cluster import internals
from raypack.errors import ClusterError

MOST_TRIES = 4

_counting: set[str] = set()  # the tasks of this process that are inside a counted try


@contextlib.contextmanager
def counted_try(stage: str, chunk: str) -> Iterator[None]:
    """Leaves this node's id in Ray's key-value store while it lasts, so what a later try finds there are deaths.

    Those on nodes that have since gone, as by preemption, are not the chunk's doing.
    """
    context = ray.get_runtime_context()
    owner = str(context.get_actor_id() or context.get_task_id())
    if owner in _counting:  # an earlier stage, fused with this one
        yield
        return
    key = f"{owner} {stage} {chunk}"
    nodes = json.loads(internals.stored(key) or "[]")
    try:
        if len(nodes) >= MOST_TRIES:
            alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
            if (kills := sum(node in alive for node in nodes)) >= MOST_TRIES:
                raise ClusterError(
                    f"{chunk} killed its worker {kills} times. If the node ran out of memory, lower chunk_mb."
                )
        internals.store(key, json.dumps([*nodes, context.get_node_id()]).encode())
        _counting.add(owner)
        yield
    except (SystemExit, KeyboardInterrupt):
        key = ""  # the worker is ending
        raise
    finally:
        _counting.discard(owner)
        if key:
            internals.forget(key)
