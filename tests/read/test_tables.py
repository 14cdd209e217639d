import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypack.core.chunk import Origin
from raypack.errors import InputError
from raypack.read import Selection, cut, records_from_table
from tests.read.job import config_of, read_all, work_of


def test_files_may_differ_in_extra_columns_and_types(tmp_path):
    pq.write_table(pa.table({"text": ["a"], "n": pa.array([1], pa.int8()), "x": [1.5]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": ["y"], "n": [2**40], "text": [None]}), tmp_path / "b.parquet")
    result = read_all(tmp_path, {"text": "text", "n": "any", "tools": "optional"})
    assert result.columns == {"text": ["a", None], "n": [1, 2**40], "tools": [None, None]}


def test_nested_columns(tmp_path, chunk_mb):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"meta": [{"body": "a" * 40, "id": "x"}, None] * 9, "meta.id": ["dotted"] * 18}), path)
    result = read_all(path, {"meta.body": "text", "meta.id": "text"}, chunk_mb=chunk_mb)
    assert result.columns == {"meta.body": ["a" * 40, None] * 9, "meta.id": ["dotted"] * 18}
    with pytest.raises(InputError, match=r"'meta', 'meta\.body'"):
        read_all(path, chunk_mb=chunk_mb)


def test_row_groups_are_work_items_that_need_no_streaming(tmp_path):
    path = tmp_path / "a.parquet"
    pq.write_table(pa.table({"text": [f"{number:0100}" for number in range(900)]}), path, 100, compression="none")
    work = work_of(config_of(path, chunk_mb=0.03))
    assert [(item.streamed, item.describe()[-6:]) for item in work] == [(False, f"{n} to {n + 2}") for n in (0, 3, 6)]
    assert sum(item.stored_bytes for item in work) == path.stat().st_size
    assert read_all(path, chunk_mb=0.03).places[-1].place == "row 900"


def test_a_small_file_of_repeated_values_comes_in_small_chunks(tmp_path):
    pq.write_table(pa.table({"text": ["a" * 1000] * 20_000}), tmp_path / "a.parquet")
    (work,) = work_of(config_of(tmp_path, chunk_mb=1))
    assert max(len(pickle.dumps(chunk)) for chunk in cut(work)) < 2 << 20


def test_a_damaged_row_group_loses_only_its_rows(tmp_path, chunk_mb):
    path = tmp_path / "a.parquet"
    texts = [f"{number:020}" for number in range(30)]
    pq.write_table(pa.table({"text": texts}), path, 10, use_dictionary=False, write_page_checksum=True)
    data = bytearray(path.read_bytes())
    data[pq.read_metadata(path).row_group(2).column(0).data_page_offset - 5] ^= 1
    path.write_bytes(data)
    result = read_all(path, on_bad_record="skip", chunk_mb=chunk_mb)
    assert (result.text, result.counts.records_dropped) == (texts[:10] + texts[20:], {"bad_record": 10})


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
def test_a_file_of_another_kind_is_named(name, write, chunk_mb):
    with pytest.raises(InputError, match=f"{name}, row 1: the file is cut short or is not"):
        read_all(write(name, "hello" * 100), chunk_mb=chunk_mb)


def test_a_users_table_follows_the_same_rules():
    table = pa.concat_tables([pa.table({"raw": [b"a", b"\xff"], "n": [1, 2]}), pa.table({"raw": [b"c"], "n": [3]})])
    ids = np.array([10, 11, 12])
    records = records_from_table(table, Selection({"raw": "text", "n": "any"}), Origin(skip_bad=True), ids)
    assert records.columns == {"raw": pa.array(["a", "c"], pa.large_string()), "n": pa.array([1, 3])}
    assert (records.ids.tolist(), records.origin.counts.records_read) == ([10, 12], 3)
    with pytest.raises(InputError, match="example 10: 'n' is of type int64, not text"):
        records_from_table(table, Selection({"n": "text"}), Origin(), ids)
    with pytest.raises(InputError, match="Its columns are: 'raw', 'n'"):
        records_from_table(table, Selection({"text": "text"}), Origin(), ids)
