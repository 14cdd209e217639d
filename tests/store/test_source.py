"""Any units by their numbers, against what pyarrow reads from the same files."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypack import files
from raypack.core.chunk import Origin, RowTable
from raypack.core.compact import as_compact
from raypack.core.ragged import Ragged
from raypack.core.units import measure_units, take_units, unit_offsets
from raypack.errors import DatasetError
from raypack.store import pages
from raypack.store.encoding import encode_shard
from raypack.store.folder import Folder
from raypack.store.index import ShardIndex
from raypack.store.manifest import StoredDataset
from raypack.store.reader import read_footer
from raypack.store.source import Source
from raypack.store.take import ShardRows, take_pages
from tests.samples import id_lists, ids_job, run, run_as_format_1, write_jsonl
from tests.transform.rows import compact_table, one_field

RANDOM = np.random.default_rng(0)
IDS, VALUE = {"kind": "tokens"}, {"kind": "value"}
JOBS = {
    "packed": {},
    "split": {"layout": {"length": 8, "too_long": "split"}},
    "long rows": {"layout": {"length": 3000}},
    "buckets": {"layout": {"mode": "pad", "length": 32}, "bucket": {"max_tokens": 700}},
    "values": {"fields": {"ids": IDS, "note": VALUE, "point": VALUE, "ints": VALUE | {"dtype": "int32"}}},
    "two fields": {"fields": {"ids": IDS, "ints": IDS}, "layout": {"mode": "pad", "length": 32}},
    "tensors": {"output": {"form": "tensors"}, "transform": {"dropout": 0.5, "dropout_token": 99, "shift": True}},
    "left": {"output": {"form": "tensors"}, "layout": {"mode": "pad", "length": 32, "pad_side": "left"}},
}


@pytest.mark.parametrize("write", [run, run_as_format_1])
@pytest.mark.parametrize("name", JOBS)
def test_any_units_come_back_as_stored(name, write, tmp_path):
    settings = ids_job(tmp_path, [], chunk_mb=0.2) | JOBS[name]
    settings["output"] = settings["output"] | {"path": str(tmp_path / "out")}
    records = [
        {"ids": ids, "note": None if n % 7 else "é" * (n % 5), "point": [n, 0.5], "ints": ids[: 1 + n % 3]}
        for n, ids in enumerate(id_lists(3000))
    ]
    write_jsonl(tmp_path / "in.jsonl", records)
    assert len(write(settings)["shards"]) > 1
    source = Source(StoredDataset(tmp_path / "out"))
    whole = as_compact(pq.read_table(tmp_path / "out"), source.shape)
    for units in (RANDOM.permutation(len(source)), RANDOM.integers(0, len(source), 5), np.zeros(0, np.int64)):
        assert source.take(units).to_pydict() == take_units(whole, unit_offsets(whole), units).to_pydict()
        expected = measure_units(whole, source.shape)[units]
        assert source.measure(units, range(expected.shape[1])).tolist() == expected.tolist()


def taken(folder, rows, damage=lambda data: data):
    shape = one_field(length=2**20)
    table = compact_table(shape, [[row] for row in rows])
    table = table.set_column(
        table.column_names.index("example_ids"), "example_ids", pa.array([[2**62 + 5]] * len(rows))
    )
    shard, data = encode_shard(RowTable(Origin(), table), shape, 2)
    (folder / shard.path).write_bytes(damage(data))
    index, order = ShardIndex.parse(read_footer(Folder(folder), shard)), np.arange(len(rows))
    return take_pages(Folder(folder), [ShardRows(shard, index, order, order)]).to_pydict(), table.to_pydict(), len(data)


@pytest.mark.parametrize(
    "rows",
    [
        [RANDOM.integers(-(2**31), 2**31, 500).tolist()],  # every bit, which LZ4 cannot shrink
        [[-100] * 300 + [70_000, 5]],
        [[], [1, 2], [], [3], []],
        [[], []],
        [[7], *(RANDOM.integers(0, 2**17, 150_000).tolist() for _ in range(3)), *[[1]] * 50],
    ],
)
def test_odd_columns_come_straight_from_the_pages(rows, tmp_path):
    got, expected, _ = taken(tmp_path, rows)
    assert got == expected


def test_no_flipped_bit_or_cut_gives_other_rows(tmp_path):
    rows = [list(range(30)), [-100] * 40]
    size = taken(tmp_path, rows)[2]
    for at in [*range(4, 300), *range(300, size, 40)]:
        for damage in (lambda data, at=at: data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :],) + (
            lambda data, at=at: data[:at],
        ) * (at % 20 == 0):
            with pytest.raises(DatasetError, match=r"part-.*(checksum|Cannot read)|Cannot read"):
                taken(tmp_path, rows, damage)


def test_the_compiled_loop_is_never_led_outside_the_pages():
    with pytest.raises(ValueError, match="fewer values"):
        pages.copy_rows(bytes(7), np.array([0]), np.array([2]), Ragged.from_lists([[0, 0]]), np.array([0]))


def test_behind_a_uri_a_shard_is_asked_for_its_size_once(tmp_path, s3_options, caplog):
    filesystem, bucket = files.open_location(f"s3://key:secret@sizes{s3_options}")
    filesystem.create_dir(bucket)
    run(ids_job(tmp_path, id_lists(300), output={"path": f"s3://key:secret@sizes/out{s3_options}"}))
    run(ids_job(tmp_path, id_lists(300)))
    source = Source(StoredDataset(f"s3://key:secret@sizes/out{s3_options}"))
    units = RANDOM.permutation(len(source))
    caplog.clear()
    with caplog.at_level("INFO", "werkzeug"):
        assert source.take(units) == Source(StoredDataset(tmp_path / "out")).take(units)
        source.take(units[:50])
    assert caplog.text.count("GET /sizes/out/part-") > 2 * caplog.text.count("HEAD /") == 2 * len(source.shards)
