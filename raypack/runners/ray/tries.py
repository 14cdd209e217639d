"""Ends a chunk that keeps killing its worker. Ray Data repeats it without limit, and cannot say which it is."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import ray

from raypack.errors import ClusterError
from raypack.runners.ray import internals

MOST_TRIES = 4
MOST_LOST_NODES = 8  # preemption takes nodes too, but hardly so often under one chunk
_counting: set[str] = set()  # the tasks of this process that keep a journal


class Journal:
    """A task's record of its progress in Ray's key-value store. A later try reads it after a death."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._node, self._chunk = prefix, ray.get_runtime_context().get_node_id(), ""
        earlier = internals.stored(prefix)
        self._deaths: dict[str, list[str]] = pickle.loads(earlier) if earlier else {}  # the nodes, by chunk

    def begin(self, chunk: str) -> None:
        """Records the current chunk, so that a crash of the worker can be blamed on it."""
        if chunk == self._chunk:
            return
        self._chunk, nodes = chunk, self._deaths.get(chunk, [])
        if len(nodes) >= MOST_TRIES:
            alive = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
            if (kills := sum(node in alive for node in nodes)) >= MOST_TRIES:
                raise ClusterError(
                    f"{chunk} killed its worker {kills} times. If the node ran out of memory, lower chunk_mb.",
                    temporary=True,
                )
            if len(nodes) - kills >= MOST_LOST_NODES:
                raise ClusterError(
                    f"{chunk} was running on {len(nodes) - kills} nodes as they went down. If they ran out of memory, "
                    "lower chunk_mb. If they were preempted, run the job again.",
                    temporary=True,
                )
        internals.store(self._prefix, pickle.dumps(self._deaths | {chunk: [*nodes, self._node]}))

    def keep(self, number: int, results: list[Any]) -> None:
        """Saves what a chunk gave, so that a later try need not make it again."""
        internals.store(f"{self._prefix}{number}", pickle.dumps(results))

    def kept(self, number: int) -> list[Any] | None:
        saved = internals.stored(f"{self._prefix}{number}") if self._deaths else None
        return pickle.loads(saved) if saved else None


@contextlib.contextmanager
def journal(name: str) -> Iterator[Journal | None]:
    """The running task's, or None inside a stage that Ray has fused with one that keeps it already."""
    context = ray.get_runtime_context()
    owner = str(context.get_actor_id() or context.get_task_id())
    if owner in _counting:
        yield None
        return
    prefix = f"{owner} {name}:"
    try:
        _counting.add(owner)
        yield Journal(prefix)
    except (SystemExit, KeyboardInterrupt):
        prefix = ""  # the worker is ending
        raise
    finally:
        _counting.discard(owner)
        if prefix:
            internals.forget(prefix)


@contextlib.contextmanager
def counted_try(stage: str, chunk: str) -> Iterator[None]:
    """Around one stage's work on one chunk."""
    with journal(f"{stage} {chunk}") as entry:
        if entry:
            entry.begin(chunk)
        yield
