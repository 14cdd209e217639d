"""Compact rows to tensors: padding, segment and position ids, labels, shift and dropout, on any device."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor

from raypack.errors import ConfigError, DatasetError
from raypack.field import IGNORE, Field, Shape
from raypack.layout.widths import padded, row_widths
from raypack.ragged import Int64Array, Ragged, offsets_of, positions
from raypack.randomness import key
from raypack.transform import dropout
from raypack.transform.batch import Batch, by_row, by_segment, value_column, with_empty_rows
from raypack.transform.runs import Runs, shift, upload

# A chunk is laid out in slices of about this many cells: few enough for a CPU's cache, and enough to occupy a GPU.
CPU_SLICE_CELLS = 1 << 17
GPU_SLICE_CELLS = 1 << 23


def token_columns(shape: Shape, field: Field) -> list[str]:
    """The field's columns that have an entry for each cell, without its prefix."""
    labelled = field.role != "encoder"
    present = {
        "input_ids": True,
        "segment_ids": True,
        "position_ids": True,
        "labels": labelled,
        "attention_mask": shape.mode == "pad",
        "shift_labels": labelled and field.shift,
        "noised_input_ids": field.dropout > 0,
    }
    return [name for name in present if present[name]]


class _Lists(dict[str, Ragged]):
    """A table's list columns as NumPy views, each made once: for a small batch, that is much of the work."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table
        self.names = table.schema.names

    def __missing__(self, name: str) -> Ragged:
        self[name] = Ragged.from_arrow(self.table.column(name))
        return self[name]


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
        # glibc gives freed memory back to the system, to be faulted in again by the next batch, unless it has seen
        # a larger block freed. This one is never touched, and spares most of a large batch's time.
        np.empty(30 << 20, dtype=np.uint8)

    def table(self, compact: pa.Table, epoch: int = 0) -> pa.Table:
        """A chunk's rows in the stored `tensors` form. Each row has its own width."""
        columns = dict(zip(compact.column_names, compact.columns, strict=True))
        step = self._own_step(_Lists(compact))
        for field in self.shape.fields:
            widths = row_widths(self.shape, field, compact)
            offsets = offsets_of(widths)
            if offsets[-1] >= 2**31:
                raise ConfigError(
                    f"chunk_mb: padding makes {offsets[-1]:,} cells of one chunk of field {field.name}. "
                    "Lower chunk_mb or layout.length, or add a bucket section."
                )
            stored = {name: np.empty(offsets[-1], dtype=np.int32) for name in token_columns(self.shape, field)}
            for start, stop in self._slices(offsets):
                laid = self._cells(field, _Lists(compact[start:stop]), widths[start:stop], epoch, step)
                for name, cells in laid.items():
                    # A GPU narrows first, which halves the copy back. A CPU narrows as it copies.
                    narrow = cells if cells.is_cpu else cells.int()
                    torch.from_numpy(stored[name][offsets[start] : offsets[stop]]).copy_(narrow)
            columns |= {field.column(name): Ragged(cells, offsets).to_arrow() for name, cells in stored.items()}
        return pa.table(columns)

    def batch(
        self,
        compact: pa.Table,
        epoch: int = 0,
        rows: int | None = None,
        widths: dict[str, int] | None = None,
        step: int | None = None,
    ) -> Batch:
        """The rows as int64 tensors on the device, followed by filler up to `rows`.

        `widths`, by field name, replaces the widest row's. Under `dropout_unit: step`, unbucketed tables that are
        given the same `step` lose the same time steps.
        """
        rows = max(rows or 0, len(compact))
        lists = _Lists(compact)
        step = self._own_step(lists) if step is None else step
        batch = Batch()
        batch.shape = self.shape
        for field in self.shape.fields:
            width = (widths or {}).get(field.name) or self._width(field, compact)
            for name, cells in self._cells(field, lists, np.full(rows, width), epoch, step).items():
                batch[field.column(name)] = cells.view(rows, width)
            for name in (field.column("seq_lengths"), field.column("example_offsets")):
                if name in lists.names:
                    batch[name] = by_segment(lists[name], rows, 0, self.device)
        batch["example_ids"] = by_segment(lists["example_ids"], rows, -1, self.device)
        if "batch_id" in lists.names:
            batch["batch_id"] = by_row(compact["batch_id"].to_numpy(), rows, -1, self.device)
        for name in self.shape.values:
            batch[name] = value_column(compact[name], rows, self.shape.mode == "pack", self.device)
        return batch

    def _width(self, field: Field, compact: pa.Table) -> int:
        if len(compact):
            return int(row_widths(self.shape, field, compact).max())
        if self.shape.pad_to == "length" and not self.shape.bucketed:
            return field.length
        # Two cells, so that a model that shifts its labels is left with one.
        return int(padded(2, self.shape.pad_multiple, field.length))

    def _slices(self, offsets: Int64Array) -> Iterator[tuple[int, int]]:
        size = CPU_SLICE_CELLS if self.device.type == "cpu" else GPU_SLICE_CELLS
        starts = np.searchsorted(offsets, np.arange(0, offsets[-1], size))
        return pairwise(np.unique(np.append(starts, len(offsets) - 1)).tolist())

    def _cells(self, field: Field, compact: _Lists, widths: Int64Array, epoch: int, step: int) -> dict[str, Tensor]:
        """The field's token columns, flat. Widths beyond the table's rows make filler."""
        seq_lengths = compact[field.column("seq_lengths")]
        runs = Runs(with_empty_rows(seq_lengths, len(widths)), widths, self.shape.pad_side, self.device)
        names = token_columns(self.shape, field)

        ids = self._tokens(compact, field.column("input_ids"), runs)
        cells = {
            "input_ids": runs.spread(ids, field.pad_id),
            "segment_ids": runs.segment_ids(),
            "position_ids": runs.positions(),
        }
        if "labels" in names:
            targets = self._tokens(compact, field.column("labels"), runs) if field.masked else ids
            untrained = upload(_untrained_cells(field, compact, runs), self.device)
            cells["labels"] = runs.spread(targets, IGNORE).index_fill_(0, untrained, IGNORE)
        if "attention_mask" in names:
            cells["attention_mask"] = cells["segment_ids"].clamp(max=1)
        if "shift_labels" in names:
            cells["shift_labels"] = shift(cells["labels"], runs.ends, IGNORE)
        if "noised_input_ids" in names:
            if field.column("noised_input_ids") in compact.names:
                stored = self._tokens(compact, field.column("noised_input_ids"), runs)
                cells["noised_input_ids"] = runs.spread(stored, field.pad_id)
            else:
                counters = runs.count_from(self._first_counters(field, compact, runs, widths, epoch, step))
                cells["noised_input_ids"] = dropout.noised(
                    cells["input_ids"], cells["segment_ids"].bool(), counters, field
                )
        return cells

    def _tokens(self, compact: _Lists, name: str, runs: Runs) -> npt.NDArray[np.int32]:
        tokens = compact[name]
        if (tokens.offsets != runs.row_offsets[: len(tokens.offsets)]).any():
            raise DatasetError(f"{name} is not as long as seq_lengths says. The transform takes compact rows.")
        return tokens.values

    def _first_counters(
        self, field: Field, compact: _Lists, runs: Runs, widths: Int64Array, epoch: int, step: int
    ) -> Int64Array:
        """The counter that decides each segment's first token. The tokens after it count on from there."""
        purpose = key("dropout", self.shape.dropout_unit, self.seed, epoch, field.name)
        if self.shape.dropout_unit == "token":
            firsts = dropout.first_counters(purpose, compact["example_ids"].values)
            return firsts + _example_offsets(field, compact)
        row_of = np.repeat(np.arange(len(widths)), runs.seq_lengths.lengths)
        batches = compact.table["batch_id"].to_numpy()[row_of] if self.shape.bucketed else np.array([step])
        return dropout.first_counters(purpose, batches) + runs.starts - offsets_of(widths)[row_of]

    def _own_step(self, compact: _Lists) -> int:
        """A number that tells this table from others, whatever the order of its rows."""
        if self.shape.dropout_unit != "step" or not len(compact.table):
            return 0
        return int(compact["example_ids"].values.min())


def _untrained_cells(field: Field, compact: _Lists, runs: Runs) -> Int64Array:
    """The cells at the head of each segment that nothing predicts."""
    lengths = runs.seq_lengths.values
    if field.role == "causal":
        return runs.starts[lengths > 0]
    heads = np.minimum(lengths, len(field.start_marker)) * (_example_offsets(field, compact) == 0)
    return np.repeat(runs.starts, heads) + positions(heads)


def _example_offsets(field: Field, compact: _Lists) -> Int64Array | int:
    name = field.column("example_offsets")
    return compact[name].values if name in compact.names else 0
