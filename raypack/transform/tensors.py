"""Turns compact rows into tensors on any device: padding, segment and position ids, labels, shift and noise."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor

from raypack.core.columns import columns_of, token_tensors
from raypack.core.field import IGNORE, Column, Field, Shape
from raypack.core.lists import RowArrays
from raypack.core.ragged import Int64Array, Ragged, as_numpy, offsets_of
from raypack.core.randomness import DRAW_BITS, key
from raypack.core.widths import batch_widths, row_widths
from raypack.errors import ConfigError, DatasetError
from raypack.transform.batch import Batch, BatchCuts, SegmentCells, value_columns
from raypack.transform.columns import NOISE_KEY, SOURCE_ID
from raypack.transform.draws import Draw, draws, first_counters, is_ordinary
from raypack.transform.padding import fill_around
from raypack.transform.runs import Runs, shift, upload

# A chunk is laid out in slices of about this many cells: few enough for a CPU's cache, and enough to occupy a GPU.
CPU_SLICE_CELLS = 1 << 17
GPU_SLICE_CELLS = 1 << 23
# Batches are laid out together to spread the cost of a call; fewer on a GPU, whose memory is the model's.
CPU_BATCH_CELLS = 1 << 20
GPU_BATCH_CELLS = 1 << 18


class Transform:
    """Lays compact rows out on one device. The result does not depend on which."""

    def __init__(self, shape: Shape, seed: int, device: str | torch.device = "cpu") -> None:
        self.shape = shape
        self.seed = seed
        self.device = torch.device(device)
        if self.device.type == "cuda" and not torch.cuda.is_available():
            raise ConfigError("device: torch finds no CUDA device here. Use cpu, or install a CUDA build of torch.")
        for field in shape.fields:
            if field.dropout > 0 and field.dropout_id is None:
                raise ConfigError(f"transform.dropout_token: field {field.name} has dropout, so it needs one.")
        self._token_tensors = [token_tensors(shape, sequence) for sequence in shape.sequences]
        self._other_columns = [column for column in columns_of(shape, "compact") if column.per != "token"]
        # glibc gives freed memory back to the system, to be faulted in again by the next batch, unless it has seen
        # a larger block freed. This one is never touched, and spares most of a large batch's time.
        np.empty(30 << 20, dtype=np.uint8)

    def table(self, compact: pa.Table, epoch: int = 0) -> pa.Table:
        """A chunk's rows in the stored `tensors` form. Each row has its own width."""
        columns = dict(zip(compact.column_names, compact.columns, strict=True))
        lists = RowArrays(compact)
        step = self._own_step(lists)
        for field in self.shape.fields:
            for column in field.objective.originals(field):
                columns[field.column(column.name)] = columns[field.column(str(column.original_of))]
            cells = lists.cells(field)
            columns[field.column("seq_lengths")] = Ragged(cells.values.astype(np.int32), cells.offsets).to_arrow()
        for field, tensors in zip(self.shape.sequences, self._token_tensors, strict=True):
            widths = row_widths(self.shape, field, compact)
            offsets = offsets_of(widths)
            if offsets[-1] >= 2**31:
                raise ConfigError(
                    f"chunk_mb: padding makes {offsets[-1]:,} cells of one chunk of field {field.name}. "
                    "Lower chunk_mb or layout.length, or add a bucket section."
                )
            sizes = {column.name: column.size or 1 for column in tensors}
            stored = {
                field_tensors.name: np.empty((offsets[-1], sizes[field_tensors.name]), field_tensors.numpy_dtype)
                for field_tensors in tensors
            }
            for start, stop in _slices(offsets, CPU_SLICE_CELLS if self.device.type == "cpu" else GPU_SLICE_CELLS):
                cut = _one_batch(stop - start, stop - start, step)
                for name, laid in self._cells(field, tensors, lists.slice(start, stop), cut, widths[start:stop], epoch):
                    target = torch.from_numpy(stored[name][offsets[start] : offsets[stop]].reshape(-1))
                    # A GPU narrows first, which halves the copy back. A CPU narrows as it copies.
                    target.copy_(laid if laid.is_cpu else laid.to(target.dtype))
            columns |= {
                name: Ragged(column.reshape(-1), offsets * sizes[name]).to_arrow() for name, column in stored.items()
            }
        return pa.table(columns)

    def batch(self, compact: pa.Table, epoch: int = 0, rows: int | None = None, step: int | None = None) -> Batch:
        """The rows as one of `batches`, followed by filler up to `rows`."""
        step = self._own_step(RowArrays(compact)) if step is None else step
        return next(next(self.batches(compact, _one_batch(len(compact), max(rows or 0, len(compact)), step), epoch)))

    def batches(self, compact: pa.Table, cut: BatchCuts, epoch: int = 0) -> Iterator[Iterator[Batch]]:
        """Batches of int64 tensors on the device, in groups that are laid out together.

        A group is cut into its batches only as it is looped over. That work needs the GIL, so a thread that did it
        ahead would only contend with the trainer's.
        """
        lists = RowArrays(compact)
        widths = np.stack([batch_widths(self.shape, field, compact, cut.edges) for field in self.shape.sequences])
        cells = offsets_of(np.maximum(cut.sizes * widths.sum(axis=0), 1))
        for first, stop in _slices(cells, CPU_BATCH_CELLS if self.device.type == "cpu" else GPU_BATCH_CELLS):
            rows = lists.slice(cut.edges[first], cut.edges[stop])
            part = cut.part(first, stop), widths[:, first:stop]
            runs = self._run_lengths(rows, *part) if self.device.type != "cpu" else {}
            yield self._cut_apart(dict(self._columns(rows, *part, epoch)), runs)

    def _cut_apart(self, columns: dict[str, Iterable[Any]], runs: dict[str, Ragged]) -> Iterator[Batch]:
        for number, parts in enumerate(zip(*columns.values(), strict=True)):
            batch = Batch(zip(columns, parts, strict=True))
            batch.shape = self.shape
            for name, lengths in runs.items():
                batch.note(name, lengths[number])
            yield batch

    def drawn(self, compact: pa.Table, field: Field) -> Int64Array:
        """The id that the input has for each stored token that the first epoch predicts. Other tokens have -100."""
        rows = RowArrays(compact)
        runs = Runs(rows.cells(field), rows.cells(field).sums(), device=self.device)
        return field.objective.stand_ins(field, Draw(field, rows, runs, {}, self.seed, 0))

    def _runs(self, field: Field, compact: RowArrays, cut: BatchCuts, widths: Int64Array) -> Runs:
        is_target = not any(field is declared for declared in self.shape.fields)
        side = "right" if is_target else self.shape.pad_side
        return Runs(cut.filled(compact.cells(field)), widths, side, self.device, field.segment_multiple)

    def _run_lengths(self, compact: RowArrays, cut: BatchCuts, widths: Int64Array) -> dict[str, Ragged]:
        """The lengths of the runs in each batch, for each column of positions."""
        lengths = {}
        for field, field_widths in zip(self.shape.fields, widths, strict=False):
            runs = self._runs(field, compact, cut, field_widths.repeat(cut.sizes))
            sequences = runs if field.isolate else runs.joined()
            lengths[field.column("position_ids")] = sequences.lengths_between(offsets_of(cut.sizes))
        return lengths

    def _columns(
        self, compact: RowArrays, cut: BatchCuts, widths: Int64Array, epoch: int
    ) -> Iterator[tuple[str, Iterable[Any]]]:
        """Each column, with its part for each batch. `widths` is `[sequences, batches]`."""
        by_segment = SegmentCells(compact["example_ids"], cut, self.device)
        for field, tensors, field_widths in zip(self.shape.sequences, self._token_tensors, widths, strict=True):
            laid = self._cells(field, tensors, compact, cut, field_widths.repeat(cut.sizes), epoch)
            for column, (name, cells) in zip(tensors, laid, strict=True):
                yield name, cut.views(cells, field_widths, column.size)
        for column in self._other_columns:
            if column.name not in compact.names:
                continue
            if column.dtype is None:
                yield column.name, self._values(column, compact.table[column.name], cut)
            elif column.per == "row":
                yield column.name, self._by_row(compact.table[column.name], cut, column.fill)
            elif column.field and column.own_name == "seq_lengths":
                yield column.name, by_segment.views(compact.cells(column.field).values, column.fill)
            else:
                yield column.name, by_segment.views(compact[column.name].values, column.fill)
        if SOURCE_ID in compact.names:
            yield "source_ids", self._by_row(compact.table[SOURCE_ID], cut, -1)

    def _by_row(self, column: pa.ChunkedArray, cut: BatchCuts, fill: float) -> Iterator[Tensor]:
        entries = upload(fill_around(as_numpy(column.combine_chunks()), cut.real, fill), self.device)
        flat: Any = entries.numpy() if entries.is_cpu else entries
        views = (flat[start:stop] for start, stop in pairwise(offsets_of(cut.sizes).tolist()))
        return map(torch.from_numpy, views) if entries.is_cpu else views

    def _values(self, column: Column, values: pa.ChunkedArray, cut: BatchCuts) -> list[Any]:
        as_list = column.name in (self.shape.list_values or ())
        settings = column.per == "segment", int(column.fill), self.device, as_list
        if as_list or (self.shape.pad_to == "length" and not self.shape.bucketed):
            return value_columns(values, cut, *settings)
        # Batches that each have their own width may each have their own size of vector.
        return [
            value_columns(values[start:stop], cut.part(number, number + 1), *settings)[0]
            for number, (start, stop) in enumerate(pairwise(cut.edges.tolist()))
        ]

    def _cells(
        self,
        field: Field,
        tensors: tuple[Column, ...],
        compact: RowArrays,
        cut: BatchCuts,
        widths: Int64Array,
        epoch: int,
    ) -> Iterator[tuple[str, Tensor]]:
        """One sequence's `tensors` by name, flat. There is a width for each row, filler too."""
        runs = self._runs(field, compact, cut, widths)
        sequences = runs if field.isolate else runs.joined()
        cells = {"segment_ids": sequences.segment_ids(), "position_ids": sequences.positions()}
        if not self.shape.isolates:
            cells["attention_mask"] = cells["segment_ids"].clamp(max=1)
        cells |= field.objective.draw(field, Draw(field, compact, runs, dict(cells), self.seed, epoch))
        for column in tensors:
            name = column.own_name
            if not column.prefixed:
                yield column.name, runs.scaled(column.size or 1).spread(compact[column.name].values, column.fill)
            elif name in cells:
                yield column.name, cells[name]
            elif name == "noised_input_ids" and field.evaluated:
                yield column.name, cells["input_ids"].clone()
            elif column.name in compact.names:
                yield column.name, runs.spread(compact.tokens(field, name).values, column.fill)
            elif name == "shift_labels":
                yield column.name, shift(cells["labels"], sequences.ends, IGNORE)
            elif name == "token_type_ids":
                yield column.name, runs.spread(_token_types(field, compact), 0)
            elif name == "noised_input_ids":
                counters = runs.count_from(self._first_counters(field, compact, cut, runs, widths, epoch))
                yield column.name, noised(cells["input_ids"], cells["segment_ids"].bool(), counters, field)
            else:
                raise DatasetError(f"The rows have no {column.name}, which field {field.name} needs.")

    def _first_counters(
        self, field: Field, compact: RowArrays, cut: BatchCuts, runs: Runs, widths: Int64Array, epoch: int
    ) -> Int64Array:
        """The counter that decides each segment's first token. The tokens after it count on from there."""
        salts: Int64Array | int = 0
        occasion: tuple[int | str, ...] = epoch, field.name
        if NOISE_KEY in compact.names:
            salts = compact.table[NOISE_KEY].to_numpy().repeat(compact["example_ids"].lengths)
            # An unbucketed step loses the same time steps in all its rows, whatever their sources.
            by_step = self.shape.dropout_unit == "step" and not self.shape.bucketed
            occasion = (epoch if by_step else "mixture", field.prefix)
        purpose = key("dropout", self.shape.dropout_unit, self.seed, *occasion)
        if self.shape.dropout_unit == "token":
            firsts = first_counters(purpose, compact["example_ids"].values ^ salts)
            return firsts + compact.example_offsets(field)
        row_of = np.repeat(np.arange(len(widths)), runs.seq_lengths.lengths)
        if self.shape.bucketed:
            batches = compact.table["batch_id"].to_numpy().repeat(compact["example_ids"].lengths) ^ salts
        else:
            batches = cut.steps.repeat(cut.sizes)[row_of]
        return first_counters(purpose, batches) + runs.starts - offsets_of(widths)[row_of]

    def _own_step(self, compact: RowArrays) -> int:
        """A number that tells this table from others, whatever the order of its rows."""
        if self.shape.dropout_unit != "step" or not len(compact.table):
            return 0
        return int(compact["example_ids"].values.min())


def _slices(offsets: Int64Array, size: int) -> Iterator[tuple[int, int]]:
    """Stretches of items that hold about `size` cells each."""
    starts = np.searchsorted(offsets, np.arange(0, offsets[-1], size))
    return pairwise(sorted({*starts.tolist(), len(offsets) - 1}))


def _one_batch(rows: int, size: int, step: int) -> BatchCuts:
    return BatchCuts(np.array([0, rows]), np.array([size]), np.array([step]))


def _token_types(field: Field, compact: RowArrays) -> npt.NDArray[np.int32]:
    assert field.pair
    lengths, seconds = (compact[field.column(name)].values for name in ("seq_lengths", "pair_offsets"))
    start, middle = len(field.start_marker), len(field.pair.middle)
    counts = np.ones((len(lengths), len(field.pair.types)), np.int64)
    counts[:, start], counts[:, start + 1 + middle] = (
        seconds - start - middle,
        lengths - seconds - len(field.end_marker),
    )
    return np.tile(np.array(field.pair.types, np.int32), len(lengths)).repeat(counts.ravel())


def noised(input_ids: Tensor, real: Tensor, counters: Tensor, field: Field) -> Tensor:
    """`input_ids` with the field's share of its ordinary tokens replaced: token dropout."""
    assert field.dropout_id is not None
    dropped = (draws(counters) < round(field.dropout * 2**DRAW_BITS)).logical_and_(real)
    return torch.where(dropped.logical_and_(is_ordinary(input_ids, field)), field.dropout_id, input_ids)
