"""A batch, and the columns in it that have an entry for each segment or row instead of each token."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor

from raypack.core.field import Shape
from raypack.core.ragged import BoolArray, Int64Array, Ragged, offsets_of, positions
from raypack.core.values import list_lengths, numbers_of
from raypack.transform.padding import fill_around, pad_flat
from raypack.transform.runs import tensor_dtype, upload

INFO = "raypack:info"  # the key of a batch's BatchInfo


class BatchInfo(Tensor):
    """The entry of a batch that holds what `model_inputs` needs to know of its columns.

    Frameworks rebuild a batch from its items, and loops move each of its values to a device. So this is a tensor. It
    has no elements, and every operation on it hands its attributes on, so reading them never waits for a device.

    >>> info = BatchInfo()
    >>> info.micro_batches = 4
    >>> info.to("meta").micro_batches
    4
    """

    rows_shape: Shape | None = None
    micro_batches: int | None = None  # in its step, on each rank
    rows_in_step: int | None = None  # on all ranks, without filler
    most_nodes: int | None = None  # that the prefix tree of any rank's batch may have
    on_host: Mapping[str, tuple[Tensor, Any]] = {}  # see Batch.note

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, cls) and isinstance(args[0], cls):
            vars(result).update(vars(args[0]))
        return result

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return f"BatchInfo({self.rows_shape.describe() if self.rows_shape else ''})"


def info_of(batch: Mapping[str, Any]) -> BatchInfo:
    """What raypack noted about a batch. It is empty for a dict that raypack did not make."""
    info = batch.get(INFO)
    return info if isinstance(info, BatchInfo) else BatchInfo()


def noted(batch: Mapping[str, Any], name: str) -> Any:
    """What `Batch.note` kept. None if there is no note, or if the column has been replaced since."""
    column, value = info_of(batch).on_host.get(name, (None, None))
    return value if column is batch.get(name) else None


def _in_info(name: str) -> Any:
    return property(
        lambda batch: getattr(info_of(batch), name), lambda batch, value: setattr(batch._info(), name, value)
    )


class Batch(dict[str, Any]):
    """A dict of columns. All else that it knows is in its `BatchInfo` entry, so a copy of its items loses nothing."""

    __slots__ = ()

    shape: Shape | None = _in_info("rows_shape")
    micro_batches: int | None = _in_info("micro_batches")
    rows_in_step: int | None = _in_info("rows_in_step")
    most_nodes: int | None = _in_info("most_nodes")

    def _info(self) -> BatchInfo:
        if INFO not in self:
            self[INFO] = BatchInfo()
        return self[INFO]

    def note(self, name: str, value: Any) -> None:
        """Keeps what the host knows of a column on a device: a count, or the lengths of `position_ids`' runs."""
        info = self._info()
        info.on_host = {**info.on_host, name: (self[name], value)}

    def copy(self) -> "Batch":
        return Batch(self | {INFO: info_of(self).clone()})

    def to(self, device: str | torch.device, non_blocking: bool = False) -> "Batch":
        """Moves the columns, and notes what `model_inputs` would read back. Lightning and Accelerate call this."""
        batch = self.copy()
        for name, column in self.items():
            if isinstance(column, Tensor) and name not in ("last_in_step", INFO):
                batch[name] = column.to(device, non_blocking=non_blocking)
                value = _worth_noting(name, column) if column.is_cpu and not batch[name].is_cpu else noted(self, name)
                if value is not None:
                    batch.note(name, value)
        return batch


def _worth_noting(name: str, column: Tensor) -> Any:
    if name.endswith("position_ids"):
        return np.diff(np.flatnonzero(column.numpy() == 0), append=column.numel())
    return column.item() if column.ndim == 0 else None


@dataclass(frozen=True)
class BatchCuts:
    """How a table's rows make batches. A batch takes the rows between two edges, and filler up to its size."""

    edges: Int64Array
    sizes: Int64Array
    steps: Int64Array  # under `dropout_unit: step`, unbucketed batches with the same number lose the same time steps
    places: BoolArray | None = None  # as `real`, where filler stands among the rows and not only after them

    def part(self, first: int, stop: int) -> "BatchCuts":
        """Selects a range of the batches, for a table that starts with the first of them."""
        places = None if self.places is None else self.places[self.sizes[:first].sum() : self.sizes[:stop].sum()]
        edges = self.edges[first : stop + 1] - self.edges[first]
        return BatchCuts(edges, self.sizes[first:stop], self.steps[first:stop], places)

    def keeping(self, kept: BoolArray) -> "BatchCuts":
        """Keeps only these of the table's rows in the batches, with filler in the place of the others."""
        places = self.real.copy()
        places[self.real] = kept
        return BatchCuts(offsets_of(kept)[self.edges], self.sizes, self.steps, places)

    @cached_property
    def real(self) -> BoolArray:
        """Marks the rows of each batch that are the table's, and not filler."""
        return positions(self.sizes) < np.diff(self.edges).repeat(self.sizes) if self.places is None else self.places

    def filled(self, lists: Ragged) -> Ragged:
        """The table's lists, and an empty one for each row of filler."""
        return lists if len(lists) == len(self.real) else Ragged(lists.values, lists.offsets[offsets_of(self.real)])

    def views(self, cells: Tensor, widths: Int64Array, vector: int | None = None) -> Iterator[Tensor]:
        """Flat cells as each batch's `[size, width]` or `[size, width, vector]`, each made when it is asked for."""
        # By way of NumPy, each has a storage of its own size, and is saved or sent without its neighbours.
        flat: Any = cells.numpy() if cells.is_cpu else cells
        inner = (vector,) if vector else ()
        shapes = [(*shape, *inner) for shape in zip(self.sizes.tolist(), widths.tolist(), strict=True)]
        if len(set(shapes)) == 1:
            views = flat.reshape(len(shapes), *shapes[0])
        else:
            spans = pairwise(offsets_of(self.sizes * widths * (vector or 1)).tolist())
            views = (flat[start:stop].reshape(shape) for shape, (start, stop) in zip(shapes, spans, strict=True))
        return map(torch.from_numpy, views) if cells.is_cpu else iter(views)


class SegmentCells:
    """The cells that segments take in each batch's `[rows, most segments]`. There is always a first column."""

    def __init__(self, example_ids: Ragged, cut: BatchCuts, device: torch.device) -> None:
        self._cut, self._device = cut, device
        segments = cut.filled(example_ids).lengths
        self._widths = np.maximum(Ragged(segments, offsets_of(cut.sizes)).maxima(), 1)
        row_widths = self._widths.repeat(cut.sizes)
        self._real = positions(row_widths) < segments.repeat(row_widths)

    def views(self, values: npt.NDArray[Any], fill: float) -> Iterator[Tensor]:
        """Yields a tensor for each batch from one number for each segment."""
        cells = fill_around(values, self._real, fill, tensor_dtype(values))
        return self._cut.views(upload(cells, self._device), self._widths)


def _by_segment(lists: Ragged, real: BoolArray, fill: int, device: torch.device) -> Tensor:
    """`[rows, most segments, ...]`. There is always a first segment."""
    lengths = fill_around(lists.lengths, real, 0)
    return upload(pad_flat(_widened(lists.values), lengths, int(lengths.max(initial=1)), fill), device)


def value_columns(
    column: pa.ChunkedArray, cut: BatchCuts, packed: bool, fill: int, device: torch.device, as_list: bool
) -> list[Any]:
    """Yields a value column for each batch: a tensor of numbers or equal vectors or else, also with `as_list`, a Python
    list.
    """
    array = column.combine_chunks()
    numbers = None if as_list else numbers_of(array.flatten() if packed else array)
    places = zip(pairwise(cut.edges.tolist()), np.split(cut.real, cut.sizes.cumsum()[:-1]), strict=True)
    if numbers is None:
        blank = "" if pa.types.is_string(array.type) or pa.types.is_large_string(array.type) else None
        rows = iter(array.to_pylist())
        return [
            [next(rows) if real_rows else [] if packed else blank for real_rows in real.tolist()] for _, real in places
        ]
    if packed:
        lists = Ragged(numbers, offsets_of(list_lengths(array)))
        return [_by_segment(lists.slice(start, stop), real, fill, device) for (start, stop), real in places]
    return [upload(fill_around(_widened(numbers[start:stop]), real, fill), device) for (start, stop), real in places]


def _widened(values: npt.NDArray[Any]) -> npt.NDArray[Any]:
    return values.astype(tensor_dtype(values), copy=False)
