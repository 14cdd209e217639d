"""A rank's steps as batches on its device."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch

from raypack import randomness
from raypack.store.shard import unit_offsets
from raypack.train.step import Step
from raypack.transform.runs import upload
from raypack.transform.tensors import Transform

# A call of the transform costs as much as 20,000 tokens do, so small batches are made together.
CELLS_AT_ONCE = 2**17


class Part(NamedTuple):
    """One micro-batch, still compact."""

    step: Step
    number: int  # of the step
    table: pa.Table
    rows: int  # with filler
    last: bool  # of its step


def parts_of(steps: Iterable[Step], first: int, edges: list[int], bucketed: bool) -> Iterator[Part]:
    """`edges` cut a rank's units into micro-batches."""
    for number, step in enumerate(steps, first):
        offsets = unit_offsets(step.table).tolist() if bucketed else range(len(step.table) + 1)
        for start, stop in pairwise(edges):
            begin, end = (offsets[min(edge, len(offsets) - 1)] for edge in (start, stop))
            rows = max(end - begin, stop - start)
            yield Part(step, number, step.table.slice(begin, end - begin), rows, stop == edges[-1])


def gathered(parts: Iterable[Part], transform: Transform) -> Iterator[list[Part]]:
    """Neighbours that can be laid out in one call. Only the last of them may need filler."""
    shape = transform.shape
    alike = shape.pad_to == "length" and not shape.bucketed and shape.dropout_unit == "token"
    most = CELLS_AT_ONCE // max(field.length for field in shape.fields) if alike else 0
    group: list[Part] = []
    rows = 0
    for part in parts:
        group.append(part)
        rows += part.rows
        if rows >= most or len(part.table) < part.rows:
            yield group
            group, rows = [], 0
    if group:
        yield group


def batches_of(parts: list[Part], transform: Transform, epoch: int, ranks: int) -> list[tuple[dict[str, Any], Step]]:
    table, sizes = pa.concat_tables(part.table for part in parts), [part.rows for part in parts]
    whole = transform.batch(table, epoch, sum(sizes), step=randomness.key("step", parts[0].number) >> 1)
    batches = whole.split(sizes, np.diff(table["example_ids"].combine_chunks().offsets.to_numpy()))

    trained = np.stack([part.step.counts[1:] for part in parts])
    numbers = {"num_trained_tokens": trained.sum(axis=1), "dp_size": np.full(len(parts), ranks)}
    if len(fields := transform.shape.fields) > 1:
        numbers |= {field.column("num_trained_tokens"): trained[:, index] for index, field in enumerate(fields)}
    scalars = upload(np.stack(list(numbers.values()), dtype=np.int64), transform.device)
    lasts = torch.from_numpy(np.array([part.last for part in parts]))  # on the host, where the loop tests it
    for name, column in [*zip(numbers, scalars, strict=True), ("last_in_step", lasts)]:
        for batch, value in zip(batches, column.unbind(), strict=True):
            batch[name] = value
    return [(batch, part.step) for batch, part in zip(batches, parts, strict=True)]
