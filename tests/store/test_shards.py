"""raypack's Parquet writer, against pyarrow and other readers."""

import os
import subprocess
import sys
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal

import datasets
import duckdb
import numpy as np
import polars
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypack.core.chunk import Origin, RowTable
from raypack.core.columns import columns_of
from raypack.core.field import Column, Field, Objective, Shape
from raypack.core.ragged import list_array, offsets_of
from raypack.errors import DatasetError
from raypack.shards import bits, pages, take, thrift, values
from raypack.shards.encoding import encode_shard
from raypack.shards.folder import Folder
from raypack.shards.footer import footer_size
from raypack.shards.take import FlatShards, ShardRows

VALUES = {
    "text": (pa.string(), ["", "é雪", "a" * 300]),
    "flag": (pa.bool_(), [True, False]),
    "small": (pa.int8(), [-128, 7]),
    "large": (pa.uint64(), [2**64 - 1, 0]),
    "a score": (pa.float32(), [0.5, -3.0]),
    "point": (pa.list_(pa.float64(), 2), [[1.5, 2.0], [0.0, -1.0]]),
    "words": (pa.list_(pa.string()), [[], ["a", None]]),
    "meta": (
        pa.struct({"id": pa.int64(), "tags": pa.list_(pa.int32())}),
        [{"id": 1, "tags": [2]}, {"id": 2, "tags": []}],
    ),
    "day": (pa.date32(), [date(2024, 2, 29)]),
    "time": (pa.timestamp("us"), [datetime(2020, 1, 2, 3, 4, 5)]),
    "price": (pa.decimal128(7, 2), [Decimal("10.25")]),
    "bytes": (pa.binary(), [b"\0\xff"]),
}
# The largest id, and the most tokens in a segment. Long segments repay the dictionary.
SIZES = [(0, 0), (0, 3), (200, 40), (2**31 - 1, 40), (2**16 - 1, 6000), (2**17 - 1, 14_000), (2**18 - 1, 28_000)]


@dataclass(frozen=True)
class WithFloats(Objective):
    def columns(self, field):
        return Column("weights", "token", pa.float32()), Column("rewards", "segment", pa.float64())


def random_rows(seed, largest, longest, rows=40):
    """A shape with every kind of column, and rows for it. Some have no segment, and some segments no token."""
    random = np.random.default_rng(seed)
    names = tuple(random.permutation(list(VALUES))[: [len(VALUES), 0, 3][seed % 3]].tolist())
    fields = Field("a", 2**20, "a_", masked=True, objective=WithFloats()), Field("b", 2**20, "b_")
    shape = Shape(fields, names, mode="pad" if seed % 2 else "pack", bucketed=seed % 4 > 1)
    edges = offsets_of(np.ones(rows) if shape.mode == "pad" else random.integers(0, 4, rows))
    lengths = {own: random.integers(0, longest + 1, edges[-1]) * (random.random(edges[-1]) > 0.2) for own in fields}
    lengths[fields[1]] //= 100
    columns = {}
    for column in columns_of(shape, "compact"):
        offsets = offsets_of(lengths[column.field])[edges] if column.per == "token" else edges
        count = rows if column.per == "row" else offsets[-1]
        if column.dtype is None:
            kind, choices = VALUES[column.name]
            choices = choices if column.name == "point" else [*choices, None]  # pyarrow cannot read a null vector
            entries = pa.array([choices[at] for at in random.integers(0, len(choices), count)], kind)
        else:
            numbers = random.integers(0, (largest if column.per == "token" else 2**62) + 1, count)
            numbers[-1:] = largest
            special = {
                "seq_lengths": lambda column=column: lengths[column.field],
                "labels": lambda numbers=numbers: np.where(numbers % 3, numbers, -100),
                "batch_id": lambda: 2**60 + np.arange(rows) // 3,
                "rewards": lambda numbers=numbers: numbers / -3,
            }
            entries = pa.array(special.get(column.own_name, numbers.copy)().astype(column.numpy_dtype))
        columns[column.name] = entries if column.per == "row" else list_array(entries, offsets)
    return pa.table(columns), shape


def write(folder, table, shape, number=0):
    shard, data = encode_shard(RowTable(Origin(key=(number, 0)), table), shape)
    (folder / shard.path).write_bytes(b"".join(data))
    return shard


def taken(folder, wanted):
    """The rows of each shard, by their numbers, in a random order."""
    reader, order = FlatShards(Folder(folder), 1), np.random.default_rng(0).permutation(sum(map(len, wanted.values())))
    places = np.split(order, offsets_of(list(map(len, wanted.values())))[1:-1])
    indexes = [reader.parse_index(shard, reader.fetch_index(shard), True) for shard in wanted]
    return reader.take(list(map(ShardRows, wanted, indexes, wanted.values(), places))).take(order)


def through_pyarrow(table):
    sink = pa.BufferOutputStream()
    pq.write_table(table, sink)
    return pq.ParquetFile(sink.getvalue())


@pytest.fixture(
    scope="module", params=[(3 * number + turn, *own) for number, own in enumerate(SIZES) for turn in (0, 1, 5)]
)
def written(request, tmp_path_factory):
    folder, (table, shape) = tmp_path_factory.mktemp("shard"), random_rows(*request.param, rows=80)
    with pytest.MonkeyPatch.context() as patch:
        if request.param[0] % 3 != 1:  # several pages, and several groups of values
            patch.setattr(pages, "PAGE_VALUES", 10 * request.param[2] + 1)
            patch.setattr(values, "GROUP_ROWS", 7)
        return folder, write(folder, table, shape), table, request.param[1]


def test_pyarrow_reads_what_it_would_have_written(written):
    folder, shard, table, largest = written
    ours, theirs = pq.ParquetFile(folder / shard.path, page_checksum_verification=True), through_pyarrow(table)
    assert ours.schema.equals(theirs.schema) and ours.read().equals(theirs.read())
    assert pa.Table.from_batches(ours.iter_batches(7)).equals(theirs.read())
    assert ours.metadata.row_group(0).column(0).has_dictionary_page or not 200 <= largest < 2**18


def test_other_readers_read_it_as_they_read_pyarrows_file(written, tmp_path):
    folder, shard, table, _ = written
    pq.write_table(table, theirs := tmp_path / "theirs.parquet")
    readers = [
        lambda path: polars.read_parquet(path).to_arrow(),
        lambda path: duckdb.read_parquet(str(path)).to_arrow_table(),
        lambda path: datasets.Dataset.from_parquet(str(path), cache_dir=str(tmp_path)).data.table,
    ]
    for read in readers:
        ours = read(folder / shard.path)
        assert ours.equals(read(theirs)) and ours["a_input_ids"].cast(pa.list_(pa.int32())) == table["a_input_ids"]


@pytest.mark.skipif("OLD_PYARROW" not in os.environ, reason="`make test-pyarrow-15` installs that release")
def test_pyarrow_15_reads_it(written, tmp_path):
    folder, shard, table, _ = written
    pq.write_table(table, theirs := tmp_path / "theirs.parquet")
    script = (
        "import sys, pyarrow, pyarrow.parquet as pq; assert pyarrow.__version__.startswith('15.');"
        "ours, theirs = (pq.ParquetFile(path, page_checksum_verification=True).read() for path in sys.argv[1:]);"
        "assert ours.equals(theirs)"
    )
    line = [sys.executable, "-S", "-c", script, folder / shard.path, theirs]
    subprocess.run(line, env={"PYTHONPATH": os.environ["OLD_PYARROW"]}, check=True)


@pytest.mark.parametrize("held", [True, False])
def test_any_rows_come_back_from_their_places(written, monkeypatch, held):
    folder, shard, table, _ = written
    monkeypatch.setattr(take, "HELD_BYTES", take.HELD_BYTES * held)
    monkeypatch.setattr(take, "SEGMENT_GAP", 64)
    expected = through_pyarrow(table).read()
    for rows in (np.arange(80), np.array([79]), np.sort(np.random.default_rng(1).integers(0, 80, 30))):
        assert taken(folder, {shard: rows}).cast(expected.schema).equals(expected.take(rows))


def test_shards_whose_ids_have_other_widths_are_read_together(tmp_path):
    made = [random_rows(4, *size) for size in SIZES]
    shards = [write(tmp_path, *own, number) for number, own in enumerate(made)]
    rows = np.array([0, 1, 17])
    expected = pa.concat_tables(table.take(rows) for table, _ in made)
    assert taken(tmp_path, dict.fromkeys(shards, rows)).equals(expected)


@pytest.mark.parametrize("width", [8, *range(16, 32)])
def test_packed_bits_are_those_of_a_plain_loop(width):
    numbers = np.random.default_rng(width).integers(0, 2**width, 29).tolist()
    whole = sum(number << width * place for place, number in enumerate(numbers))
    packed = bits.pack(np.array(numbers, np.int32) - 100, -100, width).tobytes()
    assert packed == whole.to_bytes(4 * width, "little")
    data, encoding = np.frombuffer(packed + bytes(8), np.uint8), np.array([[width], [0]])
    assert bits.unpack(data, np.array([3 * width]), np.array([0, 26]), *encoding).tolist() == numbers[3:]
    with pytest.raises(ValueError, match="fewer values"):
        bits.unpack(data, np.array([0]), np.array([0, 33]), *encoding)


def test_a_footer_of_pyarrows_loses_nothing_when_it_is_decoded_and_encoded():
    sink = pa.BufferOutputStream()
    pq.write_table(random_rows(0, 200, 40)[0], sink, row_group_size=2)
    data = sink.getvalue().to_pybytes()
    footer = data[-footer_size(data) : -8]
    assert len(thrift.decode(footer)[4]) == 20 and thrift.decode(thrift.encode(thrift.decode(footer))) == thrift.decode(
        footer
    )
    assert len(thrift.encode(thrift.decode(footer))) == len(footer)


@pytest.mark.parametrize(("vocabulary", "most"), [(50_257, 2.2), (262_144, 2.6)])
def test_a_token_takes_little_more_than_its_bits(vocabulary, most):
    rows, shape = 2500, Shape((Field("text", 2048),))
    ids = pa.array(np.random.default_rng(0).integers(0, vocabulary, rows * 2048, np.int32))
    entries = {"seq_lengths": np.full(4 * rows, 512, np.int32), "example_offsets": np.zeros(4 * rows, np.int64)}
    entries["example_ids"] = np.arange(4 * rows)
    columns = {name: list_array(pa.array(own), np.arange(rows + 1) * 4) for name, own in entries.items()}
    table = pa.table({"input_ids": list_array(ids, np.arange(rows + 1) * 2048)} | columns)
    assert encode_shard(RowTable(Origin(), table), shape)[0].bytes / len(ids) <= most


@pytest.mark.parametrize("held", [True, False])
@pytest.mark.long
def test_no_flipped_bit_or_cut_gives_other_rows(tmp_path, monkeypatch, held):
    monkeypatch.setattr(take, "HELD_BYTES", take.HELD_BYTES * held)
    table, shape = random_rows(2, 5, 20, rows=4)
    shard, rows, refused = write(tmp_path, table, shape), np.arange(4), 0
    path, expected = tmp_path / shard.path, taken(tmp_path, {shard: rows})
    data, end = path.read_bytes(), shard.bytes - shard.footer_bytes
    places = [*range(0, end, 3), *range(end, len(data), 97)]
    for at in places:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :])
        try:
            assert taken(tmp_path, {shard: rows}).equals(expected)  # page headers and levels are not read
        except DatasetError as error:
            assert shard.path in str(error) and "checksum" in str(error)
            refused += 1
    assert refused > len(places) / 2
    for at in range(0, len(data), 499):
        path.write_bytes(data[:at])
        with pytest.raises(DatasetError, match=shard.path):
            taken(tmp_path, {shard: rows})


def spark_keeps_the_rows(path):
    """parquet-mr gives a row group to the split that holds its middle, which it counts from the first column."""
    group = pq.read_metadata(path).row_group(0)
    columns = [group.column(number) for number in range(group.num_columns)]
    starts = [column.dictionary_page_offset or column.data_page_offset for column in columns]
    middle = starts[0] + sum(column.total_compressed_size for column in columns) // 2
    return starts == sorted(starts) and middle < path.stat().st_size


def test_columns_lie_in_schema_order_as_spark_needs(written):
    folder, shard, *_ = written
    assert spark_keeps_the_rows(folder / shard.path)


def with_notes(notes):
    ones = list_array(pa.array(np.ones(len(notes), np.int32)), np.arange(len(notes) + 1))
    columns = {"input_ids": ones, "seq_lengths": ones, "example_ids": ones.cast(pa.list_(pa.int64())), "note": notes}
    return pa.table(columns), Shape((Field("text", 8),), ("note",), mode="pad")


def test_spark_keeps_a_shard_whose_values_outweigh_its_ids(tmp_path):
    shard = write(tmp_path, *with_notes(pa.array([np.random.default_rng(0).bytes(50_000)])))
    assert spark_keeps_the_rows(tmp_path / shard.path)


def test_columns_by_segment_are_held_wherever_they_lie(written):
    folder, shard, *_ = written
    reader = FlatShards(Folder(folder), 1)
    index = reader.parse_index(shard, reader.fetch_index(shard), True)
    assert set(index.held) == {column.name for column in index.columns if column.per != "token"}


def test_the_bytes_do_not_depend_on_how_arrow_holds_the_values(tmp_path):
    plain = pa.array(["x" * 130] * 2000)
    with_validity = pa.array([None, *plain.to_pylist()])[1:]
    assert plain.nbytes != with_validity.nbytes
    assert write(tmp_path, *with_notes(plain)) == write(tmp_path, *with_notes(with_validity))
