"""Runs a stage over the shards of written datasets, on the runner that a job of that size would get."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from raypack.config import Config
from raypack.job.stages import Stage
from raypack.runners.choose import start_runner
from raypack.runners.progress import progress
from raypack.shards.folder import Folder
from raypack.store.manifest import MANIFEST


def over_shards(tasks: Sequence[Any], stage: Stage, folders: Sequence[Folder], runner: str) -> Iterator[Any]:
    """Gives the stage's results in any order. Each task has a `shard`, and each result `stored_bytes` and `tokens`."""
    if not tasks:
        return
    size, locations = sum(task.shard.bytes for task in tasks), [folder.location for folder in folders]
    checks = {f"the dataset {folder}": partial(folder.read, MANIFEST) for folder in folders}
    with (
        start_runner(Config.model_construct(runner=runner), size, locations, checks) as started,
        contextlib.closing(started.results(tasks, [stage])) as results,
        progress(size, 0) as advance,
    ):
        for result in results:
            advance(result.stored_bytes, result.tokens)
            yield result
