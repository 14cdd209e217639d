"""A map that gives several examples for a record."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raypack
from raypack.core.account import Counts
from raypack.core.chunk import Origin
from raypack.errors import InputError
from raypack.read.fan_out import fan_out, record_ids
from tests.samples import examples_of, jsonl, run, save, stored_rows, write_jsonl
from tests.select.jobs import job, numbered, written


def windows(record):
    """Record n gives n % 4 examples."""
    first = record["ids"][0]
    return [{"ids": [first, part]} for part in range(first % 4)]


EXPECTED = [example["ids"] for record in numbered(60) for example in windows(record)]


@pytest.mark.parametrize("name", ["in.jsonl", "in.jsonl.gz", "in.parquet"])
def test_examples_are_in_input_order_counted_and_traced_whatever_the_chunks(place, name):
    write_jsonl(place / "in.jsonl", numbered(60))
    (place / "in.jsonl.gz").write_bytes(gzip.compress(jsonl(numbered(60))))
    pq.write_table(pa.Table.from_pylist(numbered(60)), "in.parquet", row_group_size=10)
    run(job(source={"paths": name, "map": windows}, chunk_mb=1, output={"path": "whole"}))
    manifest = run(job(source={"paths": name, "map": windows}))
    examples, counts = examples_of(stored_rows("out")), manifest["counts"]
    assert list(examples.values()) == EXPECTED and examples == examples_of(stored_rows("whole"))
    assert (counts["records_read"], counts["records_added"], counts["records_written"]) == (60, 45, 90)
    assert counts["records_dropped"] == {"map": 15} and len(manifest["shards"]) > 1
    places = [found["place"].split()[1] for found in raypack.locate("out", list(examples))]
    assert places == [str(first - 99) for first, _ in EXPECTED]


def test_sources_without_a_map_keep_their_ids(place):
    plain = {"paths": write_jsonl(place / "plain.jsonl", numbered(2))}
    generator = {"paths": "in.jsonl", "map": lambda record: (yield from windows(record))}
    manifest = run(job(numbered(60), input=[plain, generator, plain]))
    examples = examples_of(stored_rows("out"))
    assert list(examples.values())[2:-2] == EXPECTED
    assert [*list(examples)[:2], *list(examples)[-2:]] == [0, 1, 2 << 40, (2 << 40) + 1]
    assert "records_added" not in manifest["counts"]["sources"]["input.0"]


def test_lists_dicts_and_none_may_be_mixed_and_a_bad_item_names_its_line(place):
    results = [{"ids": [1, 1]}, [{"ids": [2, 1]}, None, {"other": 1}, {"ids": [2, 2]}], None, ["text"], {"ids": [5, 1]}]
    source = {"map": lambda record: results[record["ids"][0] - 100]}
    with pytest.raises(InputError, match=r"line 2: after input\.map, the record has no 'ids'"):
        run(job(numbered(5), source))
    manifest = run(job(source=source | {"on_bad_record": "skip"}))
    assert written() == [[1, 1], [2, 1], [2, 2], [5, 1]]
    assert manifest["counts"]["records_dropped"] == {"map": 2, "bad_record": 2}
    assert [record["place"] for record in manifest["bad_records"]] == ["line 2", "line 4"]


def test_equal_examples_of_a_record_get_their_own_dropout_and_stay_apart_in_a_dataset_as_input(place, cli):
    source = {"map": lambda record: [{"ids": list(range(1, 41))}] * 3}
    layout, transform = {"mode": "pad", "length": 40}, {"dropout": 0.5, "dropout_token": 0}
    run(job(numbered(2), source, layout=layout, transform=transform))
    (batch,) = raypack.Loader("out", global_batch_size=6)
    assert len(batch["noised_input_ids"].unique(dim=0)) == 6
    run({"input": [{"dataset": "out"}, {"dataset": "out"}], "layout": {"length": 128}, "output": {"path": "again"}})
    examples = examples_of(stored_rows("again"))
    assert list(examples.values()) == [list(range(1, 41))] * 12
    assert [found["place"] for found in raypack.locate("again", list(examples))] == (
        ["line 1"] * 3 + ["line 2"] * 3
    ) * 2
    assert cli("verify", "again")[0] == 0 and "2 read, 4 added, 6 written" in cli("inspect", "out")[1]


def test_repeats_lose_the_same_duplicates_and_both_sides_of_a_split_balance(place):
    def rarely_a_list(record):
        first = record["ids"][0]
        return [{"ids": [first, 1]}, {"ids": [first, 2]}] * 2 if first % 20 == 0 else {"ids": [first % 7, 1]}

    output = {"path": "out", "validation": 0.3}
    counts = run(job(numbered(60), {"map": rarely_a_list, "repeat": 2.5}, dedup=True, output=output))["counts"]
    train, held = [tuple(ids) for ids in written()], [tuple(ids) for ids in written("out-validation")]
    assert len(set(train)) + len(held) == len({*train, *held}) == 7 + 3 * 2
    assert {train.count(ids) for ids in train} <= {2, 3} and not Counts.from_json(counts).imbalances()


def test_a_preview_of_a_chunks_start_balances_and_names_lines(place, cli, monkeypatch):
    monkeypatch.setattr("raypack.examine.preview.SAMPLE_BYTES", 20)
    (place / "thrice.py").write_text("def each(record): return [record] * 3")
    _, shown, _ = cli("preview", save(place, job(numbered(9), {"map": "thrice:each"})))
    assert "1 read, 2 added, 3 written" in shown and shown.count("in.jsonl, line 1") == 3
    assert len(json.loads(cli("preview", "job.yaml", "--json")[1].splitlines()[0])["example_ids"]) > 3


def test_ids_are_unique_rise_and_tell_their_record_anywhere_in_a_file_and_after_a_second_fan_out():
    rng = np.random.default_rng(0)
    places = (2 ** rng.uniform(0, 13, 3000)).astype(int) - 1 << 20 | (2 ** rng.uniform(0, 10, 3000)).astype(int) - 1
    records = np.unique(np.r_[places, 2**20 - 1, 2**20, 2**23 - 1] | rng.integers(0, 2**23, 3003) // 2**21 << 61 - 3)
    origin, ids, owners, faults = Origin(), records, records, {}
    for _ in range(2):
        parents, ids = fan_out(origin, ids, rng.integers(1, 9, len(ids)), np.ones(len(ids), bool), faults)
        owners = owners[parents]
        assert (np.diff(ids) > 0).all() and (record_ids(ids) == owners).all() and not faults
    assert origin.counts.records_added == len(ids) - len(records)


def test_stored_ids_never_change_and_a_record_without_room_is_a_bad_record():
    records, faults = np.array([0, 1, 4095 << 20 | 255, 2**39 - 1]), {}
    parents, ids = fan_out(Origin(), records, np.array([2, 1, 1249, 1]), np.ones(4, bool), faults)
    assert ids.tolist() == [2**39, 2**39 + 1, 2**39 + 2**39 // 20 // 21, *records[2:]] and parents.tolist() == [
        0,
        0,
        1,
        2,
        3,
    ]
    assert "gives 1,249 examples, and this far into its file there are ids for 1,248" in faults[2] and 3 not in faults


def doubles_one(record):
    return [record, record] if record["ids"][0] == 120 else record


DOUBLED = [[first, 1] for first in sorted([*range(100, 160), 120])]
PADDED = {"mode": "pad", "length": 4}


def test_a_map_that_doubles_one_record_gives_the_same_rising_ids_for_any_chunk_size(place):
    run(job(numbered(60), {"map": doubles_one}))
    run(job(source={"map": doubles_one}, chunk_mb=1, output={"path": "whole"}))
    assert written() == DOUBLED and examples_of(stored_rows("out")) == examples_of(stored_rows("whole"))


@pytest.fixture
def ids_by_chunk(place, monkeypatch):
    """The ids, in input order, of a dataset in which only the doubled record's chunk has new ids, as in 0.1.0."""
    with monkeypatch.context() as patch:
        patch.setattr("raypack.read.selection.shared_out_ids", lambda ids: ids)
        run(job(numbered(60), {"map": doubles_one}, layout=PADDED))
    examples = examples_of(stored_rows("out"))
    ids = sorted(examples, key=examples.get)
    assert ids != sorted(ids)
    return ids


def test_stored_ids_that_do_not_rise_are_put_in_input_order(ids_by_chunk):
    rows = raypack.Rows("out", order="input")
    assert [row.table["example_ids"][0][0].as_py() for row in rows] == ids_by_chunk


def test_stored_ids_that_do_not_rise_can_each_be_excluded(ids_by_chunk):
    for excluded in ids_by_chunk[::6]:
        (batch,) = raypack.Loader("out", global_batch_size=61, exclude=[excluded])
        assert set(batch["example_ids"].flatten().tolist()) == {*ids_by_chunk, -1} - {excluded}


def test_stored_ids_that_do_not_rise_lead_to_their_lines(ids_by_chunk):
    lines = [first - 99 for first, _ in DOUBLED]
    assert [found["place"] for found in raypack.locate("out", ids_by_chunk)] == [f"line {line}" for line in lines]
    results = {example_id: line for line, example_id in dict(zip(lines, ids_by_chunk, strict=True)).items()}
    assert raypack.in_input_order("out", results) == list(range(1, 61))
