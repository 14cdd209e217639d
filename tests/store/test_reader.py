import io
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypack.core.chunk import Origin, RowTable
from raypack.errors import DatasetError
from raypack.store import pages
from raypack.store.folder import Folder
from raypack.store.manifest import StoredDataset
from raypack.store.reader import ShardReader
from raypack.store.shard import encode_shard
from tests.transform.rows import INTS, compact_table, one_field

RANDOM = np.random.default_rng(0)
SHAPE = one_field(length=2**20)
COLUMNS = {
    "short rows": [RANDOM.integers(0, 50, 7).tolist() for _ in range(3000)],
    "every bit, which LZ4 cannot shrink": [RANDOM.integers(-(2**31), 2**31, 500).tolist()],
    "ignored labels": [[-100] * 300 + [70_000, 5]],
    "empty rows": [[], [1, 2], [], [3], []],
    "no tokens": [[], []],
    "several pages": [[7], *(RANDOM.integers(0, 2**17, 150_000).tolist() for _ in range(5)), *[[1]] * 50],
}


def written(folder, table):
    shard, data = encode_shard(RowTable(Origin(), table), SHAPE)
    Folder(folder).write(shard.path, data)
    return ShardReader(Folder(folder), shard)


def column_chunk(rows, **options):
    file = io.BytesIO()
    settings = {"compression": "lz4", "use_byte_stream_split": True, "data_page_version": "2.0"}
    settings |= {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
    pq.write_table(pa.table({"ids": pa.array(rows, INTS)}), file, **settings | options)
    chunk = pq.read_metadata(file).row_group(0).column(0)
    return file.getvalue()[4 : 4 + chunk.total_compressed_size]


def assert_pages_give_what_arrow_does(reader, shape, monkeypatch):
    expected = [reader.read(group) for group in range(reader.shard.groups)]
    monkeypatch.setattr(reader, "read", None)  # no falling back
    for group, table in enumerate(expected):
        tokens, others = reader.read_apart(group, shape)
        assert {name: rows.tolist() for name, rows in tokens.items()} == {"input_ids": table["input_ids"].to_pylist()}
        assert others == table.drop_columns("input_ids")


@pytest.mark.parametrize("name", COLUMNS)
def test_tokens_come_straight_from_the_pages(name, tmp_path, monkeypatch):
    rows = COLUMNS[name]
    nested = {"a.value": [[{"x": 1, "y": "z"}]] * len(rows)}
    table = pa.table(nested | compact_table(SHAPE, [[row] for row in rows]).to_pydict())
    table = table.set_column(1, "input_ids", pa.array(rows, INTS))
    assert_pages_give_what_arrow_does(written(tmp_path, table), SHAPE, monkeypatch)


def test_so_do_those_of_version_1(monkeypatch):
    dataset = StoredDataset(Path(__file__).parent / "version_1/dataset")
    assert_pages_give_what_arrow_does(ShardReader(dataset.folder, dataset.shards[0]), dataset.shape, monkeypatch)


def test_pages_are_joined():
    chunk = column_chunk([[row] * 100 for row in range(50)], data_page_size=500, write_batch_size=100)
    assert pages.int32_values(chunk, 5000).tolist() == np.arange(50).repeat(100).tolist()
    assert pages.int32_values(chunk, 4999) is pages.int32_values(chunk, 5001) is None


def test_no_flipped_bit_or_cut_gives_other_values():
    values = [*range(40), *[-100] * 40]
    chunk = column_chunk([values[:30], values[30:]])
    assert pages.int32_values(chunk, 80).tolist() == values
    for at in range(len(chunk)):
        assert pages.int32_values(chunk[:at], 80) is None
        for bit in range(8):
            read = pages.int32_values(chunk[:at] + bytes([chunk[at] ^ 1 << bit]) + chunk[at + 1 :], 80)
            assert read is None or read.tolist() == values


@pytest.mark.parametrize(
    "options",
    [{"use_byte_stream_split": False}, {"data_page_version": "1.0"}, {"write_page_checksum": False}],
    ids=str,
)
def test_other_pages_are_left_to_arrow(options):
    assert pages.int32_values(column_chunk([[1, 2, 3]], **options), 3) is None


def test_arrow_reads_what_the_pages_do_not_give(tmp_path, monkeypatch):
    monkeypatch.setattr(pages, "int32_values", lambda chunk, count: None)
    tokens, others = written(tmp_path, compact_table(SHAPE, [[[5, 6], [7]], [[8]]])).read_apart(0, SHAPE)
    assert tokens["input_ids"].tolist() == [[5, 6, 7], [8]]
    assert others.column_names == ["seq_lengths", "example_ids"]


def test_tokens_that_disagree_with_their_lengths_are_refused(tmp_path):
    table = compact_table(SHAPE, [[[5, 6]]]).set_column(0, "input_ids", pa.array([[5, 6, 7]], INTS))
    with pytest.raises(DatasetError, match="not as long as seq_lengths"):
        written(tmp_path, table).read_apart(0, SHAPE)
