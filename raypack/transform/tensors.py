"""Compact rows to tensors: padding, segment and position ids, labels, shift and noise, on any device."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import torch
from torch import Tensor

from raypack.core.field import IGNORE, Field, Shape
from raypack.core.ragged import Int64Array, Ragged, offsets_of, positions
from raypack.core.randomness import key
from raypack.core.widths import batch_widths, row_widths
from raypack.errors import ConfigError, DatasetError
from raypack.transform.batch import Batch, Cut, SegmentCells, value_columns
from raypack.transform.columns import NOISE_KEY, SOURCE_ID
from raypack.transform.objectives import dropout
from raypack.transform.objectives.draws import first_counters
from raypack.transform.objectives.masked import masked
from raypack.transform.objectives.spans import Spans
from raypack.transform.padding import fill_around
from raypack.transform.runs import Runs, shift, upload

# A chunk is laid out in slices of about this many cells: few enough for a CPU's cache, and enough to occupy a GPU.
CPU_SLICE_CELLS = 1 << 17
GPU_SLICE_CELLS = 1 << 23
# Batches are laid out together to spread the cost of a call; fewer on a GPU, whose memory is the model's.
CPU_BATCH_CELLS = 1 << 20
GPU_BATCH_CELLS = 1 << 18


def token_columns(shape: Shape, field: Field) -> list[str]:
    """The columns of one of the shape's sequences that have an entry for each cell, without its prefix."""
    if field.spans and field.role == "decoder":
        return [
            "labels",
            "decoder_segment_ids",
            "decoder_position_ids",
            *["decoder_attention_mask"] * (shape.mode == "pad"),
        ]
    labelled = field.labelled and not field.spans
    present = {
        "input_ids": True,
        "segment_ids": True,
        "position_ids": True,
        "labels": labelled,
        "attention_mask": shape.mode == "pad",
        "shift_labels": labelled and field.shift,
        "noised_input_ids": field.dropout > 0,
        "original_ids": labelled and field.objective is not None,
        "token_type_ids": field.pair is not None,
    }
    return [name for name in present if present[name]]


class _Lists(dict[str, Ragged]):
    """A table's list columns as NumPy views, each made once. A slice cuts those of the whole, which costs less."""

    def __init__(self, table: pa.Table, make: Callable[[str], Ragged] | None = None) -> None:
        self.table = table
        self.names = table.schema.names
        self._make = make or (lambda name: Ragged.from_arrow(table.column(name)))

    def __missing__(self, name: str) -> Ragged:
        self[name] = self._make(name)
        return self[name]

    def cells(self, field: Field) -> Ragged:
        """For each row, the cells that each of its segments takes."""
        stored = self[field.column("seq_lengths")]
        return Ragged(field.cells(stored.values), stored.offsets)

    def tokens(self, field: Field, column: str = "input_ids") -> Ragged:
        """By segment."""
        name, lengths = field.column(column), self[field.column("seq_lengths")]
        offsets = offsets_of(lengths.values)
        if not np.array_equal(self[name].offsets, offsets[lengths.offsets]):
            raise DatasetError(f"{name} is not as long as seq_lengths says. The transform takes compact rows.")
        return Ragged(self[name].values, offsets)

    def slice(self, start: int, stop: int) -> "_Lists":
        return _Lists(self.table.slice(start, stop - start), lambda name: self[name].slice(start, stop))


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
        lists = _Lists(compact)
        step = self._own_step(lists)
        if (first := self.shape.fields[0]).spans:
            columns |= {"original_ids": columns["input_ids"], "original_lengths": columns["seq_lengths"]}
            lengths = lists.cells(first)
            columns["seq_lengths"] = Ragged(lengths.values.astype(np.int32), lengths.offsets).to_arrow()
        for field in self.shape.sequences:
            widths = row_widths(self.shape, field, compact)
            offsets = offsets_of(widths)
            if offsets[-1] >= 2**31:
                raise ConfigError(
                    f"chunk_mb: padding makes {offsets[-1]:,} cells of one chunk of field {field.name}. "
                    "Lower chunk_mb or layout.length, or add a bucket section."
                )
            stored = {name: np.empty(offsets[-1], dtype=np.int32) for name in token_columns(self.shape, field)}
            for start, stop in _slices(offsets, CPU_SLICE_CELLS if self.device.type == "cpu" else GPU_SLICE_CELLS):
                cut = _one_batch(stop - start, stop - start, step)
                laid = self._cells(field, lists.slice(start, stop), cut, widths[start:stop], epoch)
                for name, cells in laid.items():
                    # A GPU narrows first, which halves the copy back. A CPU narrows as it copies.
                    narrow = cells if cells.is_cpu else cells.int()
                    torch.from_numpy(stored[name][offsets[start] : offsets[stop]]).copy_(narrow)
            columns |= {field.column(name): Ragged(cells, offsets).to_arrow() for name, cells in stored.items()}
        return pa.table(columns)

    def batch(self, compact: pa.Table, epoch: int = 0, rows: int | None = None, step: int | None = None) -> Batch:
        """The rows as one of `batches`, followed by filler up to `rows`."""
        step = self._own_step(_Lists(compact)) if step is None else step
        return next(self.batches(compact, _one_batch(len(compact), max(rows or 0, len(compact)), step), epoch))[0]

    def batches(self, compact: pa.Table, cut: Cut, epoch: int = 0) -> Iterator[list[Batch]]:
        """Batches of int64 tensors on the device, a few at a time."""
        lists = _Lists(compact)
        widths = np.stack([batch_widths(self.shape, field, compact, cut.edges) for field in self.shape.sequences])
        cells = offsets_of(np.maximum(cut.sizes * widths.sum(axis=0), 1))
        for first, stop in _slices(cells, CPU_BATCH_CELLS if self.device.type == "cpu" else GPU_BATCH_CELLS):
            rows = lists.slice(cut.edges[first], cut.edges[stop])
            batches = [Batch() for _ in range(first, stop)]
            own = cut.part(first, stop), widths[:, first:stop]
            for name, parts in self._columns(rows, *own, epoch):
                for batch, part in zip(batches, parts, strict=True):
                    batch[name] = part
            for batch in batches:
                batch.shape = self.shape
            if self.device.type != "cpu":
                self._note_runs(batches, rows, *own)
            yield batches

    def drawn(self, compact: pa.Table, field: Field) -> Int64Array:
        """For each stored token that the first epoch predicts, the id that the input has for it. Others have -100."""
        lists = _Lists(compact)
        tokens, firsts = lists.tokens(field), self._objective_counters(field, lists, 0)
        if not field.spans:
            runs = Runs(lists.cells(field), lists.cells(field).sums(), device=self.device)
            fed, labels = masked(
                runs.spread(tokens.values, 0), runs, firsts, lists[field.column("label_counts")].values, field
            )
            return fed.masked_fill_(labels == IGNORE, IGNORE).numpy()
        spans, ids = Spans(tokens, firsts, field, self.device), np.full(len(tokens.values), IGNORE)
        starts, lengths, sentinels = (own.numpy() for own in (spans.starts, spans.lengths, spans.sentinels))
        ids[starts.repeat(lengths) + positions(lengths)] = sentinels.repeat(lengths)
        return ids

    def _note_runs(self, batches: list[Batch], compact: _Lists, cut: Cut, widths: Int64Array) -> None:
        for field, own in zip(self.shape.fields, widths, strict=False):
            runs = Runs(cut.filled(compact.cells(field)), own.repeat(cut.sizes), self.shape.pad_side)
            lengths = runs.lengths_between(offsets_of(cut.sizes))
            for batch, (start, stop) in zip(batches, pairwise(lengths.offsets.tolist()), strict=True):
                batch.note(field.column("position_ids"), lengths.values[start:stop])

    def _columns(self, compact: _Lists, cut: Cut, widths: Int64Array, epoch: int) -> Iterator[tuple[str, list[Any]]]:
        """Each column, with its part for each batch. `widths` is `[sequences, batches]`."""
        by_segment = SegmentCells(compact["example_ids"], cut, self.device)
        for field, own in zip(self.shape.sequences, widths, strict=True):
            for name, cells in self._cells(field, compact, cut, own.repeat(cut.sizes), epoch).items():
                yield field.column(name), cut.views(cells, own)
            for name in field.segment_columns if field in self.shape.fields else ():
                if field.column(name) in compact.names:
                    entries = compact.cells(field) if name == "seq_lengths" else compact[field.column(name)]
                    yield field.column(name), by_segment.views(entries.values, 0)
        yield "example_ids", by_segment.views(compact["example_ids"].values, -1)
        for stored, name in (("batch_id", "batch_id"), (SOURCE_ID, "source_ids")):
            if stored in compact.names:
                ids = upload(fill_around(compact.table[stored].to_numpy(), cut.real, -1), self.device)
                yield name, list(ids.split_with_sizes(cut.sizes.tolist()))
        for name in self.shape.values:
            yield name, self._values(compact.table[name], cut, IGNORE if name in dict(self.shape.classes) else 0)

    def _values(self, column: pa.ChunkedArray, cut: Cut, fill: int) -> list[Any]:
        packed = self.shape.mode == "pack"
        if self.shape.pad_to == "length" and not self.shape.bucketed:
            return value_columns(column, cut, packed, fill, self.device)
        # Batches that each have their own width may each have their own size of vector.
        return [
            value_columns(column[start:stop], cut.part(number, number + 1), packed, fill, self.device)[0]
            for number, (start, stop) in enumerate(pairwise(cut.edges.tolist()))
        ]

    def _cells(self, field: Field, compact: _Lists, cut: Cut, widths: Int64Array, epoch: int) -> dict[str, Tensor]:
        """The field's token columns, flat. There is a width for each row, filler too."""
        is_target = bool(field.spans) and field.role == "decoder"
        runs = Runs(
            cut.filled(compact.cells(field)), widths, "right" if is_target else self.shape.pad_side, self.device
        )
        names, tokens = token_columns(self.shape, field), compact.tokens(field)
        cells = {"segment_ids": runs.segment_ids(), "position_ids": runs.positions()}
        if self.shape.mode == "pad":
            cells["attention_mask"] = cells["segment_ids"].clamp(max=1)
        if field.spans:
            spans = Spans(tokens, self._objective_counters(field, compact, epoch), field, self.device)
            if is_target:
                return {"labels": runs.spread(spans.targets(), IGNORE)} | {
                    f"decoder_{name}": cells[name] for name in cells
                }
            return {"input_ids": runs.spread(spans.inputs(), field.pad_id)} | cells
        cells["input_ids"] = runs.spread(tokens.values, field.pad_id)
        if field.objective:
            cells["original_ids"], counts = cells["input_ids"], compact[field.column("label_counts")].values
            firsts = self._objective_counters(field, compact, epoch)
            cells["input_ids"], cells["labels"] = masked(cells["original_ids"], runs, firsts, counts, field)
        elif "labels" in names:
            targets = compact.tokens(field, "labels") if field.masked else tokens
            untrained = upload(_untrained_cells(field, compact, runs), self.device)
            cells["labels"] = runs.spread(targets.values, IGNORE).index_fill_(0, untrained, IGNORE)
        if field.pair:
            cells["token_type_ids"] = runs.spread(_token_types(field, compact), 0)
        if "shift_labels" in names:
            cells["shift_labels"] = shift(cells["labels"], runs.ends, IGNORE)
        if "noised_input_ids" in names:
            if field.column("noised_input_ids") in compact.names:
                cells["noised_input_ids"] = runs.spread(compact.tokens(field, "noised_input_ids").values, field.pad_id)
            else:
                counters = runs.count_from(self._first_counters(field, compact, cut, runs, widths, epoch))
                cells["noised_input_ids"] = dropout.noised(
                    cells["input_ids"], cells["segment_ids"].bool(), counters, field
                )
        return {name: cells[name] for name in names}

    def _objective_counters(self, field: Field, compact: _Lists, epoch: int) -> Int64Array:
        """As for dropout by token."""
        assert field.objective
        ids, fixed = compact["example_ids"], field.objective.fixed_seed
        occasion: tuple[int | str, int | str] = (self.seed, epoch) if fixed is None else (fixed, 0)
        salts: Int64Array | int = 0
        if fixed is None and NOISE_KEY in compact.names:
            salts, occasion = compact.table[NOISE_KEY].to_numpy().repeat(ids.lengths), (self.seed, "mixture")
        purpose = key(field.objective.name, *occasion, field.prefix)
        return first_counters(purpose, ids.values ^ salts) + _example_offsets(field, compact)

    def _first_counters(
        self, field: Field, compact: _Lists, cut: Cut, runs: Runs, widths: Int64Array, epoch: int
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
            return firsts + _example_offsets(field, compact)
        row_of = np.repeat(np.arange(len(widths)), runs.seq_lengths.lengths)
        if self.shape.bucketed:
            batches = compact.table["batch_id"].to_numpy().repeat(compact["example_ids"].lengths) ^ salts
        else:
            batches = cut.steps.repeat(cut.sizes)[row_of]
        return first_counters(purpose, batches) + runs.starts - offsets_of(widths)[row_of]

    def _own_step(self, compact: _Lists) -> int:
        """A number that tells this table from others, whatever the order of its rows."""
        if self.shape.dropout_unit != "step" or not len(compact.table):
            return 0
        return int(compact["example_ids"].values.min())


def _slices(offsets: Int64Array, size: int) -> Iterator[tuple[int, int]]:
    """Stretches of items that hold about `size` cells each."""
    starts = np.searchsorted(offsets, np.arange(0, offsets[-1], size))
    return pairwise(sorted({*starts.tolist(), len(offsets) - 1}))


def _one_batch(rows: int, size: int, step: int) -> Cut:
    return Cut(np.array([0, rows]), np.array([size]), np.array([step]))


def _token_types(field: Field, compact: _Lists) -> npt.NDArray[np.int32]:
    assert field.pair
    lengths, seconds = (compact[field.column(name)].values for name in ("seq_lengths", "pair_offsets"))
    start, middle = len(field.start_marker), len(field.pair.middle)
    counts = np.ones((len(lengths), len(field.pair.types)), np.int64)
    counts[:, start], counts[:, start + 1 + middle] = (
        seconds - start - middle,
        lengths - seconds - len(field.end_marker),
    )
    return np.tile(np.array(field.pair.types, np.int32), len(lengths)).repeat(counts.ravel())


def _untrained_cells(field: Field, compact: _Lists, runs: Runs) -> Int64Array:
    """The cells at the head of each segment that nothing predicts."""
    lengths = runs.seq_lengths.values
    heads = np.minimum(lengths, field.untrained_head(_example_offsets(field, compact)))
    return np.repeat(runs.starts, heads) + positions(heads)


def _example_offsets(field: Field, compact: _Lists) -> Int64Array | int:
    name = field.column("example_offsets")
    return compact[name].values if name in compact.names else 0
