"""Any units by their numbers, against what pyarrow reads from the same files."""

import json
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch import Tensor

import raypack
from raypack import files
from raypack.core.compact import as_compact
from raypack.core.units import measure_units, take_units, unit_offsets
from raypack.shards import take
from raypack.store.manifest import StoredDataset
from raypack.store.source import Source
from tests.samples import id_lists, ids_job, run, run_as_format_1, write_jsonl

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


@pytest.mark.parametrize("held", [True, False])
def test_a_row_costs_one_request_where_the_index_holds_its_segments(tmp_path, monkeypatch, held):
    run(ids_job(tmp_path, id_lists(3000), chunk_mb=1))
    monkeypatch.setattr(take, "HELD_BYTES", take.HELD_BYTES * held)
    source, whole, ranges = Source(StoredDataset(tmp_path / "out")), pq.read_table(tmp_path / "out"), []
    source.take(np.array([0]))
    read_ranges = source.folder.read_ranges
    monkeypatch.setattr(files, "is_local", lambda location: False)
    monkeypatch.setattr(source.folder, "read_ranges", lambda name, own: ranges.extend(own) or read_ranges(name, own))
    assert source.take(np.array([900, 7, 400])).to_pylist() == whole.take([900, 7, 400]).to_pylist()
    assert [size for _, size in ranges[:3]] == [len(whole["input_ids"][row]) for row in (7, 400, 900)]  # a byte an id
    assert (len(ranges) == 3) == held


def test_a_field_comes_as_a_tensor_in_every_batch_or_in_none(tmp_path):
    records = [
        {"ids": [1, 2], "whole": n, "rare": None if n == 290 else 1, "score": None if n == 9 else 0.5}
        | {"uneven": [1] * (1 + (n == 3)), "nested": [[1] * (1 + (n > 280))]}
        for n in range(300)
    ]
    fields = {"ids": IDS} | dict.fromkeys(list(records[0])[1:], VALUE)
    expected = {"whole": {Tensor}, "rare": {list}, "score": {Tensor}, "uneven": {list}, "nested": {list}}
    layouts = [{"layout": {"length": 4}}, {"layout": {"mode": "pad", "pad_to": "longest"}}]
    for number, (write, layout) in enumerate(zip([run, run, run_as_format_1], [*layouts, layouts[0]], strict=True)):
        settings = ids_job(tmp_path, [], fields=fields, output={"path": tmp_path / f"{number}"}, **layout)
        write_jsonl(tmp_path / "in.jsonl", records)
        manifest = write(settings)
        if write is run_as_format_1:  # whose release did not note it
            del manifest["shape"]["list_values"]
            (tmp_path / f"{number}/_manifest.json").write_text(json.dumps(manifest))
        batches = list(raypack.Loader(tmp_path / f"{number}", global_batch_size=4))
        assert {name: {type(batch[name]) for batch in batches} for name in expected} == expected


def test_integers_too_large_for_int64_come_exactly_in_lists(tmp_path):
    hashes = [*range(7), 2**64 - 1]
    columns = {"hash": pa.array(hashes, pa.uint64()), "count": pa.array(range(8), pa.uint64())}
    pq.write_table(pa.table(columns | {"ids": [[1, 2]] * 8}), tmp_path / "in.parquet")
    fields = {"ids": IDS, "hash": VALUE, "count": VALUE}
    run(ids_job(tmp_path, [], input=tmp_path / "in.parquet", fields=fields, layout={"mode": "pad"}))
    batches = list(raypack.Loader(tmp_path / "out", global_batch_size=2))
    assert sorted(value for batch in batches for value in batch["hash"]) == hashes
    assert {(type(batch["hash"]), type(batch["count"])) for batch in batches} == {(list, Tensor)}


def test_where_that_is_not_known_a_change_is_said_and_lasts(tmp_path, monkeypatch, caplog):
    settings = ids_job(tmp_path, [], fields={"ids": IDS, "rare": VALUE}, layout={"mode": "pad"}, shuffle=False)
    write_jsonl(tmp_path / "in.jsonl", [{"ids": [1, 2], "rare": None if n == 9 else 1} for n in range(300)])
    run(settings)
    monkeypatch.setattr(StoredDataset, "list_values", None)
    caplog.set_level("INFO", "raypack")
    kinds = [type(batch["rare"]) for batch in raypack.Loader(tmp_path / "out", global_batch_size=4, evaluate=True)]
    assert [kind for kind, _ in groupby(kinds)] == [Tensor, list]
    assert caplog.text.count("Field rare has a missing value") == 1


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
