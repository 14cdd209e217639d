"""A rank's steps as batches on its device."""

from collections.abc import Iterator
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np
import torch

from raypack.core import randomness
from raypack.core.ragged import Int64Array, offsets_of
from raypack.train.step import Block, Dealing
from raypack.transform.batch import Batch, Cut
from raypack.transform.runs import upload
from raypack.transform.tensors import Transform


class StepInfo(NamedTuple):
    """Where a batch stands in its epoch."""

    units: int  # in its step, on all ranks
    rows: int  # likewise
    cursor: dict[str, int] | None  # where the next step starts, if this batch ends one


class Batcher:
    def __init__(self, transform: Transform, dealing: Dealing, edges: list[int], ranks: int) -> None:
        """`edges` cut a rank's slots into micro-batches."""
        self._transform, self._dealing, self._edges, self._ranks = transform, dealing, np.array(edges), ranks

    def batches(self, block: Block, epoch: int, first_step: int) -> Iterator[list[tuple[Batch, StepInfo]]]:
        """The block's micro-batches, a few at a time."""
        starts = np.arange(0, len(block.counts), self._dealing.slots)
        units = np.minimum(self._dealing.slots, len(block.counts) - starts)
        totals = np.add.reduceat(block.counts, starts, dtype=np.int64)
        infos = [
            StepInfo(count, rows, end)
            for count, rows, cursor in zip(units.tolist(), totals[:, 0].tolist(), block.cursors, strict=True)
            for end in chain(repeat(None, len(self._edges) - 2), [cursor])
        ]
        scalars = self._scalars(totals[:, 1:].repeat(len(self._edges) - 1, axis=0), infos)
        done = 0
        for batches in self._transform.batches(block.table, self._cut(block.counts, units, first_step), epoch):
            part = slice(done, done := done + len(batches))
            for name, column in scalars.items():
                for batch, value in zip(batches, column[part].unbind(), strict=True):
                    batch[name] = value
            yield list(zip(batches, infos[part], strict=True))

    def _cut(self, counts: Int64Array, units: Int64Array, first_step: int) -> Cut:
        dealing, edges = self._dealing, self._edges
        unit_rows = offsets_of(dealing.own_rows(counts))
        own = np.clip(units, dealing.first, dealing.stop) - dealing.first  # units in each step
        rows = unit_rows[offsets_of(np.diff(np.minimum(edges, own[:, None])).ravel())]
        sizes = np.maximum(np.diff(rows), np.tile(np.diff(edges), len(units)))
        steps = [randomness.key("step", number) >> 1 for number in range(first_step, first_step + len(units))]
        return Cut(rows, sizes, np.repeat(steps, len(edges) - 1))

    def _scalars(self, trained: Int64Array, infos: list[StepInfo]) -> dict[str, torch.Tensor]:
        """Columns with one value for each batch."""
        numbers = {"num_trained_tokens": trained.sum(axis=1), "dp_size": np.full(len(trained), self._ranks)}
        if len(fields := self._transform.shape.fields) > 1:
            numbers |= {field.column("num_trained_tokens"): trained[:, index] for index, field in enumerate(fields)}
        uploaded = upload(np.stack(list(numbers.values()), dtype=np.int64), self._transform.device)
        lasts = torch.from_numpy(np.array([info.cursor is not None for info in infos]))  # loops test it on the host
        return {**dict(zip(numbers, uploaded, strict=True)), "last_in_step": lasts}
