"""Steps straight from raw text.

An epoch takes the work items in a seeded order and mixes the units of each window of chunks. A cursor names a window
and how much of it is used, so a resume tokenizes that window again and nothing before it.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import ray
import xxhash

from raypack.cluster.connect import connect
from raypack.cluster.visibility import require_on_every_node
from raypack.config import Config
from raypack.core import randomness
from raypack.core.account import Counts
from raypack.core.checksums import digest
from raypack.core.field import Shape
from raypack.core.ragged import BoolArray, Int64Array, offsets_of
from raypack.errors import DatasetError, RaypackError
from raypack.job.fingerprint import PLAN_VERSION, fingerprint_parts
from raypack.job.messages import nothing_to_write
from raypack.job.prepare import prepare
from raypack.pipeline.runner import input_checks
from raypack.pipeline.session import plain_errors
from raypack.store.shard import take_units
from raypack.tokenize import Tokenizing
from raypack.train.coordinator import Coordinator, Start, Window, share, small_task
from raypack.train.ranks import in_job_directory, ray_train_world
from raypack.train.step import Block, Dealing


class StreamSource:
    kind = "raw text"
    start = {"work": 0, "chunk": 0, "used": 0}  # noqa: RUF012
    plan_version: int | None = PLAN_VERSION
    units: int | None = None

    def __init__(self, config: Config, dealing: Dealing, reshape: Callable[..., Shape], alone: bool) -> None:
        """Under Ray Train every worker makes this call, and they share a stream. With `alone`, one has its own."""
        connect(hidden=False)
        place = None if alone else ray_train_world()
        self._consumer, consumers = place or (0, 1)
        opened: Any = None
        if self._consumer == 0:
            try:
                opened = _open(config, dealing, reshape, consumers)
            except RaypackError as error:
                opened = error  # the others are waiting to hear
        if consumers > 1:
            from ray.train.collective import broadcast_from_rank_zero

            opened = broadcast_from_rank_zero(opened)
        if isinstance(opened, RaypackError):
            raise opened
        self._coordinator, self.shape, self.identity, self._work_items, self.vocab_size = opened
        self._recent: dict[tuple[int, Start], Window] = {}
        self._accounts: tuple[int, dict[Start, Counts]] = 0, {}

    @property
    def counts(self) -> Counts:
        """Of the chunks that the latest epoch has reached in this process."""
        total = Counts()
        for counts in list(self._accounts[1].values()):
            total.add(counts)
        return total

    def blocks(self, epoch: int, cursor: dict[str, int], dealing: Dealing) -> Iterator[Block]:
        start, used = (cursor["work"], cursor["chunk"]), cursor["used"]
        tables: list[pa.Table] = []  # with `counts`: what the window before left over of a step
        counts = np.zeros((0, 1 + len(self.shape.fields)), np.int64)
        empty = cursor == self.start
        while start[0] < self._work_items:
            window = self._window(epoch, start)
            fresh = np.concatenate([chunk.counts for chunk in window.chunks])
            # Another release of a packer's solver could break ties another way.
            check = xxhash.xxh32_intdigest(np.ascontiguousarray(fresh, "<i8").data)
            if used and cursor.get("check", check) != check:
                raise DatasetError("Cannot resume: the same input now gives other rows than when the state was saved.")
            key = randomness.key("window", dealing.seed, epoch, *start)
            order = (randomness.permutation(key, len(fresh)) if dealing.shuffle else np.arange(len(fresh)))[used:]
            owned = dealing.owns(len(counts) + np.arange(len(order)))
            own = pa.concat_tables([*tables, self._fetch(window, fresh, order, owned)])
            used -= len(counts)
            counts = np.concatenate([counts, fresh[order]])
            empty = empty and not len(counts)
            dealt = len(counts) - (0 if window.after[0] == self._work_items else len(counts) % dealing.slots)
            rows = int(dealing.own_rows(counts[:dealt]).sum())
            cursors = []
            for first in range(0, dealt, dealing.slots):
                gone = used + min(first + dealing.slots, dealt)
                at, gone = (window.after, 0) if gone == len(fresh) else (start, gone)
                cursors.append({"work": at[0], "chunk": at[1], "used": gone, "check": check})
            if dealt:
                yield Block(own.slice(0, rows), counts[:dealt], cursors)
            counts, tables = counts[dealt:], [own.slice(rows)]
            start, used = window.after, 0
        if empty:
            raise nothing_to_write(self.counts)

    def _window(self, epoch: int, start: Start) -> Window:
        # Prefetching runs ahead of the cursor, so a loop that is left and entered again needs the window before.
        if (epoch, start) not in self._recent:
            with plain_errors():
                window = ray.get(self._coordinator.window.remote(epoch, start, self._consumer))
            self._recent = dict([*self._recent.items(), ((epoch, start), window)][-2:])
        window = self._recent[epoch, start]
        known = self._accounts[1] if self._accounts[0] == epoch else {}
        account = Counts()
        for chunk in window.chunks:
            account.add(chunk.account)
        self._accounts = epoch, known | {start: account}
        return window

    def _fetch(self, window: Window, counts: Int64Array, order: Int64Array, owned: BoolArray) -> pa.Table:
        """This rank's rows in the order dealt. They are picked out where each chunk lies, and only they travel."""
        wanted = np.sort(order[owned])
        edges = offsets_of([len(chunk.counts) for chunk in window.chunks])
        parts = np.split(wanted, np.searchsorted(wanted, edges[1:-1]))
        task = share.options(**small_task())
        # One at a time: tasks that reserve no CPU would each start a process.
        tables = [
            ray.get(task.remote(chunk.block, self.shape, part - edge))
            for chunk, part, edge in zip(window.chunks, parts, edges, strict=False)
        ]
        table = pa.concat_tables(tables).combine_chunks()
        return take_units(table, offsets_of(counts[wanted, 0]), np.searchsorted(wanted, order[owned]))


def _open(config: Config, dealing: Dealing, reshape: Callable[..., Shape], consumers: int) -> tuple[Any, ...]:
    with in_job_directory():
        job, plan = prepare(config)
    require_on_every_node(input_checks(plan))
    tokenizing: Tokenizing = job.tokenizing
    job = replace(job, shape=reshape(job.shape, config.model_dump(), lambda: tokenizing.tokenizers))
    actor = Coordinator.options(**small_task())  # type: ignore[attr-defined]
    coordinator = actor.remote(job, plan.work, dealing.seed, dealing.shuffle, consumers)
    return (
        coordinator,
        job.shape,
        digest(fingerprint_parts(job, plan) | {"inputs": plan.inputs.stamp}),
        len(plan.work),
        max((tokenizer.vocab_size for tokenizer in tokenizing.tokenizers.values()), default=None),
    )
