import subprocess
import sys
from dataclasses import replace

import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from raypack.core.compact import compact
from raypack.core.field import Field, Shape
from raypack.core.trained import trained_tokens
from raypack.errors import DatasetError
from raypack.transform import tensors
from raypack.transform.tensors import Transform
from tests.transform.rows import INTS, compact_table, joined, one_field, random_rows, slow_row

TWO = [[[5, 6, 7, 2], [8, 9, 2]]]


def stored(shape, *fields, **columns):
    return Transform(shape, 0).table(compact_table(shape, *fields, **columns)).to_pydict()


def test_a_packed_row_has_the_documented_columns():
    assert stored(one_field(shift=True), TWO) == {
        "input_ids": [[5, 6, 7, 2, 8, 9, 2, 0, 0]],
        "seq_lengths": [[4, 3]],
        "example_ids": [[0, 1]],
        "segment_ids": [[1, 1, 1, 1, 2, 2, 2, 0, 0]],
        "position_ids": [[0, 1, 2, 3, 0, 1, 2, 0, 1]],
        "labels": [[-100, 6, 7, 2, -100, 9, 2, -100, -100]],
        "shift_labels": [[6, 7, 2, -100, 9, 2, -100, -100, -100]],
    }


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    rows=st.lists(st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=1, max_size=3), max_size=4),
    role=st.sampled_from(["causal", "decoder", "tags"]),
    marker=st.sampled_from([(), (1,), (1, 3)]),
    side=st.sampled_from(["left", "right"]),
    pad_id=st.sampled_from([0, 2, -1]),
)
def test_tables_and_batches_equal_a_slow_layout(rows, role, marker, side, pad_id):
    shape = one_field(side=side, role=role, start_marker=marker, pad_id=pad_id, shift=True)
    table = compact_table(shape, rows)
    laid, batch = Transform(shape, 0).table(table), Transform(shape, 0).batch(table, rows=len(rows) + 1)
    expected = [slow_row(shape.fields[0], row, 9, side) for row in [*rows, []]]
    for name in expected[0]:
        assert batch[name].tolist() == [row[name] for row in expected]
        assert laid[name].to_pylist() == [row[name] for row in expected[:-1]]
    assert compact(laid, shape) == table
    assert (batch["labels"][:-1] != -100).sum(1).tolist() == trained_tokens(shape.fields[0], table).tolist()


def test_eos_is_trained_on_when_it_is_also_the_padding():
    assert stored(one_field(pad_id=2), TWO)["labels"] == [[-100, 6, 7, 2, -100, 9, 2, -100, -100]]


def test_token_zero_is_an_ordinary_token():
    row = stored(one_field("pad", 4), [[[0, 0, 0]]])
    assert (row["labels"], row["attention_mask"]) == ([[-100, 0, 0, -100]], [[1, 1, 1, 0]])


def test_no_decoder_target_crosses_a_segment_or_a_row():
    rows = stored(one_field(length=4, role="decoder", shift=True), [[[5, 6], [7, 8]], [[9, 3, 4]]])
    assert rows["labels"] == [[5, 6, 7, 8], [9, 3, 4, -100]]
    assert rows["shift_labels"] == [[6, -100, 8, -100], [3, 4, -100, -100]]


def test_only_the_first_piece_of_an_example_has_a_start_marker():
    shape = one_field(length=4, role="decoder", start_marker=(1,))
    rows = stored(shape, [[[1, 5], [1, 6]]], example_offsets=pa.array([[0, 4]], INTS))
    assert rows["labels"] == [[-100, 5, 1, 6]]


def test_a_prompt_stays_untrained_and_survives_stripping():
    shape = one_field(masked=True, shift=True, side="left")
    table = compact_table(shape, TWO, labels=joined([[[-100, -100, 7, 2], [-100, 9, 2]]]))
    laid = Transform(shape, 0).table(table)
    assert laid["labels"].to_pylist() == [[-100, -100, -100, -100, 7, 2, -100, 9, 2]]
    assert compact(laid, shape) == table
    assert compact(table, shape) == table


PAIR = Shape(
    (Field("source", 8, "source_", role="encoder", shift=True), Field("target", 8, "target_", role="decoder")),
    mode="pad",
    bucketed=True,
    pad_to="longest",
)


def pair_table():
    sources, targets = [[[5]], [[5, 6]], [[5, 6, 7]]], [[[8, 9, 3, 4]], [[8]], [[8, 9]]]
    return compact_table(PAIR, sources, targets, batch_id=pa.array([7, 7, 8]))


def test_each_bucketed_batch_and_field_has_its_own_width():
    rows = Transform(PAIR, 0).table(pair_table()).to_pydict()
    assert rows["source_input_ids"] == [[5, 0], [5, 6], [5, 6, 7]]
    assert rows["target_labels"] == [[8, 9, 3, 4], [8, -100, -100, -100], [8, 9]]
    assert rows["batch_id"] == [7, 7, 8]
    assert not {"source_labels", "source_shift_labels"} & set(rows)


def test_filler_has_no_batch_example_or_length():
    batch = Transform(PAIR, 0).batch(pair_table().slice(1, 1), rows=2)
    assert batch["target_attention_mask"].tolist() == [[1], [0]]
    assert batch["batch_id"].tolist() == [7, -1]
    assert batch["example_ids"].tolist() == [[1], [-1]]
    assert batch["target_seq_lengths"].tolist() == [[1], [0]]


def test_no_rows_give_the_same_schema_and_keys():
    transform, table = Transform(PAIR, 0), pair_table()
    for empty in (table.slice(0, 0), table.schema.empty_table(), pa.Table.from_batches([], table.schema)):
        assert transform.table(empty).schema == transform.table(table).schema
        filler = transform.batch(empty, rows=1)
        assert list(filler) == list(transform.batch(table))
        assert filler["target_labels"].tolist() == [[-100, -100]]
        assert {cells.dtype for cells in filler.values() if len(cells)} == {torch.int64}
    assert transform.table(table).schema.field("target_labels").type == INTS


@pytest.mark.parametrize("unit", ["token", "step"])
def test_slices_and_arrow_chunks_do_not_change_the_result(monkeypatch, unit):
    shape = one_field(length=32, unit=unit, shift=True, dropout=0.3, dropout_id=99)
    table = compact_table(shape, random_rows(20, 32))
    whole = Transform(shape, 0).table(table)
    monkeypatch.setattr(tensors, "CPU_SLICE_CELLS", 20)
    assert Transform(shape, 0).table(pa.concat_tables([table[:7], table[7:]])) == whole


def test_value_fields_under_pack_have_an_entry_for_each_segment():
    values = {
        "label": pa.array([[3, 4], [5]], INTS),
        "good": pa.array([[True, False], [True]]),
        "vector": pa.array([[[1, 2], [3, 4]], [[5, 6]]], pa.list_(pa.list_(pa.float32(), 2))),
        "title": pa.array([["a", "b"], ["c"]]),
    }
    shape = replace(one_field(), values=tuple(values))
    table = compact_table(shape, [*TWO, [[5]]], **values)
    batch = Transform(shape, 0).batch(table, rows=3)
    assert batch["label"].tolist() == [[3, 4], [5, 0], [0, 0]]
    assert batch["vector"].tolist() == [[[1, 2], [3, 4]], [[5, 6], [0, 0]], [[0, 0], [0, 0]]]
    assert batch["title"] == [["a", "b"], ["c"], []]
    assert [batch[name].dtype for name in ("label", "good", "vector")] == [torch.int64, torch.bool, torch.float32]
    assert Transform(shape, 0).batch(table[:0], rows=1)["vector"].shape == (1, 1, 2)
    assert Transform(shape, 0).table(table).select(list(values)) == pa.table(values)


def test_value_fields_under_pad_have_an_entry_for_each_row():
    values = {"weight": [0.5, 2.0], "vector": [[1, 2], [3, 4]], "title": ["a", "b"], "spans": [[1], [2, 3]]}
    shape = replace(one_field("pad"), values=tuple(values))
    batch = Transform(shape, 0).batch(compact_table(shape, [[[5]], [[6]]], **values), rows=3)
    assert batch["weight"].tolist() == [0.5, 2.0, 0.0]
    assert batch["vector"].tolist() == [[1, 2], [3, 4], [0, 0]]
    assert (batch["title"], batch["spans"]) == (["a", "b", ""], [[1], [2, 3], None])


def test_rows_that_are_already_padded_are_refused():
    transform = Transform(one_field(), 0)
    with pytest.raises(DatasetError, match="takes compact rows"):
        transform.batch(transform.table(compact_table(one_field(), TWO)))


def test_stripping_loads_no_torch():
    code = "import sys, raypack.core.compact; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
