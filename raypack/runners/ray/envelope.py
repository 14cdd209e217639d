"""Wraps a chunk as a table of one row, which Ray Data can neither split nor mix with another."""

import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from raypack.job.stages import Stage, chunk_name
from raypack.runners.ray.tries import counted_try

# The large arrays each take a column as they are, without a copy. Any beyond these go into the pickle.
_ATTACHMENTS = 16
_SMALLEST_ATTACHMENT = 2**16
_COLUMNS = ["pickle", *(f"attachment_{number}" for number in range(_ATTACHMENTS))]


def wrap(payload: Any) -> pa.Table:
    attached: list[Any] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if len(attached) == _ATTACHMENTS or buffer.raw().nbytes < _SMALLEST_ATTACHMENT:
            return True
        attached.append(buffer.raw())
        return False

    cells = [pickle.dumps(payload, protocol=5, buffer_callback=stays_inside), *attached]
    cells += [b""] * (len(_COLUMNS) - len(cells))
    return pa.Table.from_arrays([_cell(pa.py_buffer(cell)) for cell in cells], names=_COLUMNS)


def apply_stage(stage: Stage, batch: pa.Table) -> Iterator[pa.Table]:
    """A stage from envelope to envelope."""
    for payload in unwrap(batch):
        with counted_try(stage.name, chunk_name(payload)):
            yield from map(wrap, stage(payload))


def as_item(payload: Any) -> dict[str, bytes]:
    """A small payload as a row for `from_items`."""
    return {_COLUMNS[0]: pickle.dumps(payload)}


def _cell(data: pa.Buffer) -> pa.Array:
    offsets = pa.py_buffer(np.array([0, data.size], dtype=np.int64))
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, offsets, data])


def unwrap(table: pa.Table) -> Iterator[Any]:
    for row in range(len(table)):
        head, *attached = (_content(column, row) for column in table.columns)
        yield pickle.loads(head, buffers=map(_aligned, attached))


def _content(column: pa.ChunkedArray, row: int) -> pa.Buffer:
    """The cell's buffer, without a copy."""
    cell = next(chunk for chunk in column.slice(row, 1).chunks if len(chunk))
    _, offsets, data = cell.buffers()
    start, stop = np.frombuffer(offsets, np.int64 if cell.type == pa.large_binary() else np.int32)[cell.offset :][:2]
    return data[int(start) : int(stop)] if stop > start else pa.py_buffer(b"")


def _aligned(data: pa.Buffer) -> Any:
    """Returns an aligned array. Where Ray has joined two tables, an array may start at any byte."""
    return data if data.address % 8 == 0 else data.to_pybytes()
