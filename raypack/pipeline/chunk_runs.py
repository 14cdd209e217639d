"""Runs of chunks. One Ray task makes a whole run, since scheduling a task costs the driver some ten milliseconds."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import pyarrow as pa

from raypack.cluster.tries import journal
from raypack.job.stages import Stage, Task, chunk_name
from raypack.pipeline.envelope import unwrap, wrap
from raypack.pipeline.local_runner import in_process

MOST_CHUNKS = 64  # in a run: about a minute's work, which is how late the driver may hear of a chunk
GROWTH = 4


def chunks_in(task: Any) -> int:
    """About how many a task gives. Only an archive or another file that cannot be cut gives several."""
    if not isinstance(task, Task) or not task.work.streamed:
        return 1
    return 1 + sum(file.estimated_bytes for file in task.work.files) // task.work.reading.chunk_bytes


def run_edges(chunks: Sequence[int], cpus: int) -> list[int]:
    """Where tasks of so many chunks each are cut into runs.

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
        with journal(chunk_name(run[0])) as own:
            assert own is not None
            for task in run:
                chunks = stages[0](task)
                while True:
                    if (made := own.kept(number := next(numbers))) is None:
                        own.begin(chunk_name(task))  # cutting an archive reads it
                    if (chunk := next(chunks, None)) is None:
                        break
                    if made is None:
                        own.begin(chunk_name(chunk) if hasattr(chunk, "origin") else chunk_name(task))
                        own.keep(number, made := list(in_process([chunk], stages[1:])))
                    results += made
        yield wrap(results)
