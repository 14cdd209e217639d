"""where, map, min_length and dedup, against a slow and obvious reference."""

import csv
import gzip
import json
import random
import sys
from collections import Counter
from datetime import date

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raypack
from raypack.errors import ConfigError, DatasetError, InputError
from raypack.write import dedup
from tests.samples import command, examples_of, jsonl, run, save, shard_bytes, stored_rows, write_jsonl

CLEANING = """import os
BANNED = {13, 7}

def strip(record):
    if os.path.exists("kill") and record["number"] == 900:
        os.remove("kill")
        os._exit(1)
    return None if record["ids"][0] in BANNED else {"ids": record["ids"][:3]}

def fragile(record):
    return {"ids": [1 // record["score"]]}
"""


@pytest.fixture
def place(tmp_path, monkeypatch):
    (tmp_path / "cleaning.py").write_text(CLEANING.replace('"kill"', repr(str(tmp_path / "kill"))))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("cleaning", None)


def job(source, **settings):
    base = {"fields": {"ids": {"kind": "tokens"}}, "layout": {"length": 16}, "output": {"path": "out"}}
    return base | {"input": source} | settings


@pytest.fixture
def corpus(place):
    rng = random.Random(0)
    records = [
        {"ids": [rng.randrange(14) for _ in range(rng.randint(1, 4))], "number": number, "score": rng.randrange(5)}
        | {"meta": {"language": rng.choice(["en", "de", "fr", None])}}
        for number in range(1500)
    ]
    write_jsonl(place / "a0.jsonl", records[:500])
    (place / "a1.jsonl.gz").write_bytes(gzip.compress(jsonl(records[500:1000])))
    pq.write_table(pa.Table.from_pylist(records[1000:]), place / "b.parquet", row_group_size=100)
    chosen = {"where": [["score", ">=", 1], ["meta.language", "in", ["en", "de"]]], "map": "cleaning:strip"}
    sources = [{"name": "a", "paths": "a?.*", **chosen}, {"name": "b", "paths": "b.parquet", "repeat": 2, **chosen}]
    fields = {"ids": {"kind": "tokens", "min_length": 2}}
    return {"a": records[:1000], "b": records[1000:]}, job(sources, dedup=True, chunk_mb=0.008, fields=fields)


def test_where_map_and_dedup_equal_the_reference(corpus, place, monkeypatch):
    monkeypatch.setattr(dedup, "RECORDS_A_PART", 100)
    sources, settings = corpus
    seen, expected, dropped = set(), [], {}
    for name, records in sources.items():
        kept, reasons, passes = [], Counter(), 1 + (name == "b")
        for record in records:
            ids = record["ids"][:3]
            if record["score"] < 1 or record["meta"]["language"] not in ("en", "de"):
                reasons["where"] += passes
            elif ids[0] in (13, 7):
                reasons["map"] += passes
            elif tuple(ids) in seen:
                reasons["duplicate"] += passes
            else:
                seen.add(tuple(ids))
                reasons["too_short"] += passes * (len(ids) < 2)
                kept += [ids] * (len(ids) >= 2)
        expected, dropped[name] = expected + kept * passes, dict(+reasons)
    manifest = run(settings)
    assert list(examples_of(stored_rows("out")).values()) == expected
    assert {name: own["records_dropped"] for name, own in manifest["counts"]["sources"].items()} == dropped
    assert len(manifest["shards"]) > 8 and not list(place.glob("out/.*"))

    whole = shard_bytes("out")
    (place / "out" / list(whole)[-1]).unlink()
    run(settings)
    assert shard_bytes("out") == whole


@pytest.mark.long
def test_both_runners_write_the_same_bytes_though_a_worker_is_killed(corpus, place, cluster):
    sources, settings = corpus
    for source in settings["input"]:
        source["where"] = source["where"][:1]
    sources["a"][900]["score"] = 3
    (place / "a1.jsonl.gz").write_bytes(gzip.compress(jsonl(sources["a"][500:])))
    run(settings)
    (place / "kill").touch()
    status, _, said = command("run", save(place, settings), "runner=ray", "output.path=ray", environment=cluster)
    assert status == 0 and not (place / "kill").exists(), said
    assert shard_bytes("ray") == shard_bytes("out")


def test_a_callable_works_on_ray_and_in_the_stream(place, cluster):
    source = {"paths": write_jsonl(place / "in.jsonl", [{"n": n} for n in range(20)]), "where": ["n", "<", 10]}
    settings = job(source | {"map": lambda record: {"ids": (record["n"], 1)} if record["n"] % 2 else None})
    run(settings | {"runner": "ray"})
    assert list(examples_of(stored_rows("out")).values()) == [[n, 1] for n in range(1, 10, 2)]
    loader = raypack.Loader(raypack.Config(**settings), global_batch_size=1)
    assert sum(int((batch["example_ids"] >= 0).sum()) for batch in loader) == 5
    assert loader.counts["records_dropped"] == {"where": 10, "map": 5}
    for lazy in (raypack.dataset, lambda config: raypack.Loader(config, global_batch_size=1)):
        with pytest.raises(ConfigError, match="whole input"):
            lazy(raypack.Config(**settings, dedup=True))


def kept(path, where, **source):
    run(job({"paths": str(path), "where": where, **source}), overwrite=True)
    return [ids[0] for ids in examples_of(stored_rows("out")).values()]


@pytest.mark.parametrize(
    ("where", "numbers"),
    [
        (["score", ">", 9], [1]),
        (["score", "<=", 9.0], [0, 3]),
        (["score", "!=", 9], [1, 3]),
        (["score", "not in", [9, 10]], [2, 3]),
        (["score", "==", None], [2]),
        (["score", "!=", None], [0, 1, 3]),
        (["good", "==", True], [0, 2]),
        ([["day", ">=", "2024-01-02"], ["day", "<", "2024-01-04"]], [1, 2]),
    ],
    ids=str,
)
def test_conditions_mean_the_same_in_every_format(place, where, numbers):
    records = [
        {"ids": [number, 1], "score": score, "good": number % 2 == 0, "day": date(2024, 1, number + 1)}
        for number, score in enumerate([9, 10, None, 0.5])
    ]
    pq.write_table(pa.Table.from_pylist(records), "in.parquet")
    present = ({key: value for key, value in record.items() if value is not None} for record in records)
    (place / "in.jsonl").write_text("\n".join(json.dumps(record, default=str) for record in present))
    with open("in.csv", "w") as file:
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    for name in ("in.parquet", "in.jsonl", "in.csv"):
        assert kept(name, where) == numbers, name
        with pytest.raises(InputError, match=r"no column 'scor'.*Did you mean 'score'"):
            kept(name, ["scor", ">", 1])


def test_a_condition_hides_no_damage_but_shields_what_it_drops(place):
    lines = ['{"ids": [1, 1], "score": 1}', '{"score": 0}', '{"ids": [3, 1], "score": "1"}', '{"ids": [4']
    (place / "in.jsonl").write_text("\n".join(lines))
    with pytest.raises(InputError, match=r"line 3: input.where cannot compare 'score', which is '1', with 0"):
        kept("in.jsonl", ["score", ">", 0])
    counts = run(job({"paths": "in.jsonl", "where": ["score", ">", 0], "on_bad_record": "skip"}), overwrite=True)[
        "counts"
    ]
    assert counts["records_dropped"] == {"where": 1, "bad_record": 2}


@pytest.mark.parametrize("where", ["score > 3", [["score", "~", 3]], ["score", "in", 3], ["score", ">", [3]]], ids=str)
def test_a_malformed_condition_is_named(where):
    with pytest.raises(ConfigError, match=r"input\.where: "):
        raypack.Config(**job({"paths": "a", "where": where}))


def test_a_map_that_raises_makes_a_bad_record_and_readers_never_import_it(place, cli):
    source = {"paths": write_jsonl(place / "in.jsonl", [{"score": 1}, {"score": 0}]), "map": "cleaning:fragile"}
    with pytest.raises(
        InputError, match=r"line 2: input.map raised ZeroDivisionError.* cleaning\.py, line 11 \(return"
    ):
        run(job(source))
    with pytest.raises(ConfigError, match="cannot load cleaning:absent"):
        run(job(source | {"map": "cleaning:absent"}))
    run(job(source | {"on_bad_record": "skip"}), overwrite=True)
    (place / "cleaning.py").write_text(CLEANING.replace("1 //", "22 //"))
    del sys.modules["cleaning"]
    assert cli("inspect", "out", "--row", 0)[0] == cli("verify", "out")[0] == 0
    run({"input": {"dataset": "out"}, "output": {"path": "again"}})
    assert len(list(raypack.Loader("out", global_batch_size=1))) == 1 and "cleaning" not in sys.modules
    with pytest.raises(DatasetError, match=r"input\.map that gave other records"):
        run(job(source | {"on_bad_record": "skip"}))


def test_preview_shows_what_is_dropped(corpus, place, cli):
    _, shown, _ = cli("preview", save(place, corpus[1]))
    for reason, hint in {"where": "score is 0", "map": "'ids': [", "duplicate": "[", "too_short": "1 tokens"}.items():
        first_lines = "".join(shown.partition(f"Dropped ({reason})")[2].splitlines()[1:4])
        assert "a0.jsonl, line" in first_lines and hint in first_lines
