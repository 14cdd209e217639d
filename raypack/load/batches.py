"""Turns a rank's rows into batches on its device."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, count, repeat
from typing import NamedTuple

import numpy as np
import torch

from raypack.core import randomness
from raypack.core.ragged import Int64Array, Ragged, offsets_of
from raypack.core.units import EXAMPLES, ROWS, TRAINED
from raypack.core.values import VectorShapes
from raypack.load.feed import Block, Cursor
from raypack.order.dealing import Dealing
from raypack.transform.batch import Batch, BatchCuts
from raypack.transform.runs import upload
from raypack.transform.tensors import Transform

log = logging.getLogger(__name__)


class StepInfo(NamedTuple):
    """The size and the end of the step that a batch is part of."""

    full: bool
    rows: int  # on all ranks
    cursor: Cursor | None  # where the next step starts, if this batch ends one
    tokens: int  # in this batch alone


class Batcher:
    """Makes a rank's batches of a block's rows, and gives each the counts of its whole step."""

    def __init__(self, transform: Transform, dealing: Dealing) -> None:
        self._transform, self._dealing = transform, dealing
        # Where the data does not say which value fields come as lists, as raw text cannot, the rows so far have to.
        self._vectors = VectorShapes() if transform.shape.values and transform.shape.list_values is None else None

    def batches(self, block: Block) -> Iterator[Iterator[tuple[Batch, StepInfo]]]:
        """The block's micro-batches, in groups as the transform gives them. Each group must be finished in turn."""
        if self._vectors is not None:
            self._follow_values(self._vectors, block)
        micro_batches = self._dealing.micro_batches(block.slots)
        starts = np.arange(0, len(block.measures), block.slots)
        units = np.minimum(block.slots, len(block.measures) - starts)
        totals = np.add.reduceat(block.measures, starts, dtype=np.int64)
        if block.losses is not None:
            totals -= np.add.reduceat(block.losses, starts)
        cut, fields = self._cut(block, units), self._transform.shape.fields
        lengths = np.sum([Ragged.from_arrow(block.table[field.column("seq_lengths")]).sums() for field in fields], 0)
        tokens = iter(np.diff(offsets_of(lengths)[cut.edges]).tolist())
        infos = [
            StepInfo(filled == block.slots, rows, end, next(tokens))
            for filled, rows, cursor in zip(units.tolist(), totals[:, ROWS].tolist(), block.cursors, strict=True)
            for end in chain(repeat(None, micro_batches - 1), [cursor])
        ]
        counts = self._counts(totals[:, TRAINED:].repeat(micro_batches, axis=0))
        if "num_examples" not in self._transform.shape.values:  # a value field of that name keeps it
            counts["num_examples"] = totals[:, EXAMPLES].repeat(micro_batches)
        if self._transform.shape.label and self._transform.shape.mode == "pad":  # each row has one label
            counts["num_trained_tokens"] = totals[:, ROWS].repeat(micro_batches)
        device = self._transform.device
        scalars = dict(zip(counts, upload(np.stack(list(counts.values()), dtype=np.int64), device), strict=True))
        # Loops test this one on the host.
        scalars["last_in_step"] = torch.from_numpy(np.array([info.cursor is not None for info in infos]))
        noted, numbers = list(counts) if device.type != "cpu" else [], count()

        def completed(batches: Iterator[Batch]) -> Iterator[tuple[Batch, StepInfo]]:
            for batch, number, values in zip(batches, numbers, by_batch, strict=False):
                batch.update(zip(scalars, values, strict=True))
                batch.micro_batches = micro_batches
                for name in noted:
                    batch.note(name, int(counts[name][number]))
                yield batch, infos[number]

        by_batch = zip(*scalars.values(), strict=True)
        yield from map(completed, self._transform.batches(block.table, cut, block.cursors[0].epoch))

    def _follow_values(self, vectors: VectorShapes, block: Block) -> None:
        shape, tensors = self._transform.shape, vectors.keys() - vectors.list_values
        vectors.add(VectorShapes.of(block.table, shape))
        for name in sorted(tensors.intersection(vectors.list_values)):
            log.info(
                "Field %s has a missing value, or vectors of another size, so it comes as a list from here on. For a "
                "tensor with NaN where a number is missing, set fields.%s.dtype: float32.",
                name,
                name,
            )
        self._transform.shape = replace(shape, list_values=vectors.list_values)

    def _cut(self, block: Block, units: Int64Array) -> BatchCuts:
        edges, (first, stop) = np.array(self._dealing.micro_edges(block.slots)), self._dealing.own_slots(block.slots)
        unit_rows = offsets_of(block.measures[self._dealing.owns(block.slots, len(block.measures)), ROWS])
        clipped = np.clip(units, first, stop) - first  # units in each step
        rows = unit_rows[offsets_of(np.diff(np.minimum(edges, clipped[:, None])).ravel())]
        sizes = np.maximum(np.diff(rows), np.tile(np.diff(edges), len(units)))
        steps = [randomness.key("step", cursor.step - 1) >> 1 for cursor in block.cursors]
        cut = BatchCuts(rows, sizes, np.repeat(steps, len(edges) - 1))
        return cut if block.kept is None else cut.keeping(block.kept)

    def _counts(self, trained: Int64Array) -> dict[str, Int64Array]:
        """Columns with one number for each batch."""
        numbers = {"num_trained_tokens": trained.sum(axis=1), "dp_size": np.full(len(trained), self._dealing.ranks)}
        if len(fields := self._transform.shape.fields) > 1:
            numbers |= {field.column("num_trained_tokens"): trained[:, index] for index, field in enumerate(fields)}
        return numbers
