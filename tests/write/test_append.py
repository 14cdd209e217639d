"""`--append`: a dataset grows by commits, and what it had stays as it was."""

import gzip
import json
import os
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raypack
from raypack.errors import ConfigError, DatasetError, InputError, OutputError
from raypack.examine.verify import problems
from raypack.store.manifest import StoredDataset
from raypack.write import commit
from tests.samples import examples_of, run, save, shard_bytes, stored_rows, write_jsonl
from tests.store.released import copy_of

JOB = {
    "input": {"paths": "in"},
    "fields": {"ids": {"kind": "tokens"}},
    "layout": {"length": 8},
    "output": {"path": "out"},
}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()


def arrive(name, numbers, **columns):
    records = [{"ids": [number, 1, 2]} | columns for number in numbers]
    path = Path("in", name)
    path.parent.mkdir(exist_ok=True)
    if name.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(records), path)
    elif name.endswith(".gz"):
        path.write_bytes(gzip.compress("".join(json.dumps(record) + "\n" for record in records).encode(), mtime=0))
    else:
        write_jsonl(path, records)


def append(**settings):
    return run(JOB | settings, append=True)


def numbers(folder="out"):
    return [ids[0] for _, ids in sorted(examples_of(stored_rows(Path(folder))).items())]


def test_new_files_are_added_and_old_shards_and_ids_stay(tmp_path, cli):
    arrive("m.jsonl", range(10, 20))
    append()
    old, shards = examples_of(stored_rows(tmp_path / "out")), shard_bytes(tmp_path / "out")
    arrive("a.jsonl", range(20, 25))
    with pytest.raises(OutputError, match="--append"):
        run(JOB)
    Path("in/m.jsonl").unlink()
    assert cli("run", save(tmp_path, JOB), "--append", "--dry-run", "--json")[1].startswith('{"chunks": {"keep": 0')
    result = json.loads(cli("run", save(tmp_path, JOB), "--append", "--json")[1])
    assert (result["commit"], result["counts"]["records_written"]) == (2, 15) and numbers() == list(range(10, 25))
    assert old.items() <= examples_of(stored_rows(tmp_path / "out")).items()
    assert shards.items() <= shard_bytes(tmp_path / "out").items() and not list(problems(StoredDataset("out")))
    last = max(examples_of(stored_rows(tmp_path / "out")))
    assert [raypack.locate("out", [last])[0][key] for key in ("file", "place")] == [
        str(tmp_path / "in/a.jsonl"),
        "line 5",
    ]
    manifest = json.loads(Path("out/_manifest.json").read_bytes())
    assert [entry["counts"]["records_written"] for entry in manifest["commits"]] == [10, 5]
    assert append() == run(JOB) == manifest
    Path("in/a.jsonl").unlink()
    assert append() == manifest
    with pytest.raises(InputError, match="no file matches"):
        append(input={"paths": "elsewhere"})


@pytest.mark.parametrize("name", ["b.jsonl", "b.jsonl.gz", "b.parquet"])
@pytest.mark.parametrize("chunk_mb", [0.0005, 1])
def test_a_touched_file_is_read_alone_and_refused_if_its_bytes_changed(name, chunk_mb, caplog):
    caplog.set_level("INFO", "raypack")
    arrive("a.jsonl.gz", range(10, 15))
    arrive(name, range(100, 160))
    append(chunk_mb=chunk_mb)
    arrive("c.jsonl", [7])
    assert append(chunk_mb=chunk_mb)["commit"] == 2 and "again" not in caplog.text
    Path("in/a.jsonl.gz").unlink()
    os.utime(f"in/{name}", (1, 1))
    arrive("d.jsonl", [8])
    assert append(chunk_mb=chunk_mb)["commit"] == 3 and f"{name} again" in caplog.text
    arrive(name, [*range(100, 158), 159, 158])
    with pytest.raises(OutputError, match=f"{name} has changed since commit 1"):
        append(chunk_mb=chunk_mb)


def test_a_folder_that_has_moved_is_not_added_again():
    arrive("a.jsonl", range(10, 15))
    append()
    shutil.move("in", "moved")
    assert append(input={"paths": "moved"})["commit"] == 1


def test_other_settings_and_older_formats_are_refused_and_each_auto_stays(tmp_path):
    fields = {"ids": {"kind": "tokens"}, "score": {"kind": "value"}, "label": {"kind": "value", "classes": "auto"}}
    arrive("a.jsonl", [5], score=0.5, label="b", loss_mask=[0, 1, 1])
    first = append(fields=fields)
    arrive("b.jsonl", [6], score=2, label="b")
    with pytest.raises(OutputError, match=r"layout\.length: 8 there, and 9 here"):
        append(fields=fields, layout={"length": 9})
    assert append(fields=fields)["shape"] == first["shape"]
    assert sorted(row["score"] + row["labels"] for row in stored_rows(tmp_path / "out")) == [
        [0.5, -100, 1, 2],
        [2, 6, 1, 2],
    ]
    arrive("c.jsonl", [7], score=1, label="a")
    with pytest.raises(InputError, match="not one of its classes"):
        append(fields=fields)
    with pytest.raises(ConfigError, match="neither overwrite"):
        run(JOB, append=True, overwrite=True)
    (tmp_path / "old").mkdir()
    with pytest.raises(OutputError, match=r"format 1.*--overwrite"):
        raypack.run(copy_of("chats", tmp_path / "old"), append=True)


def test_dedup_and_the_split_cover_earlier_commits():
    settings = {"dedup": True, "output": {"path": "out", "validation": 0.4}}
    for day in range(3):
        shutil.rmtree("in")
        arrive(f"{day}.jsonl", range(10 + 10 * day, 30 + 10 * day))
        manifest = append(**settings)
    assert sorted(numbers() + numbers("out-validation")) == list(range(10, 50))
    assert manifest["counts"]["records_dropped"] == {"duplicate": 20}
    arrive("all.jsonl", range(10, 50))
    run(JOB | settings | {"output": {"path": "once", "validation": 0.4}})
    assert sorted(numbers("once")) == sorted(numbers())
    assert append(**settings)["commits"][-1]["shards"] == 0 and not list(problems(StoredDataset("out")))


def test_a_first_append_that_failed_does_not_block_the_next_days(monkeypatch):
    arrive("a.jsonl", range(10, 20))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(commit, "_prepare", lambda results: 1 / 0)
        append()
    arrive("b.jsonl", range(20, 25))
    with pytest.raises(OutputError, match="another job"):
        append(layout={"length": 16})
    assert append()["counts"]["records_written"] == 15 and not list(problems(StoredDataset("out")))


def test_a_job_that_gave_no_rows_gives_way_to_the_mended_one():
    arrive("a.jsonl", range(10, 20), score=1)
    with pytest.raises(InputError, match="no rows"):
        run(JOB | {"input": {"paths": "in", "where": [["score", ">", 1]]}})
    assert run(JOB)["counts"]["records_written"] == 10


def test_an_append_that_stopped_between_its_two_commits_is_finished_first(monkeypatch):
    settings, switch = {"output": {"path": "out", "validation": 0.4}}, commit._switch
    arrive("a.jsonl", range(10, 20))
    append(**settings)
    arrive("b.jsonl", range(20, 30))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(commit, "_switch", lambda ready: switch(ready) if "validation" not in ready.manifest else 1 / 0)
        append(**settings)
    arrive("c.jsonl", range(30, 40))
    assert append(**settings)["commit"] == StoredDataset("out-validation").commit == 3
    assert sorted(numbers() + numbers("out-validation")) == list(range(10, 40))


def test_a_bad_record_leaves_the_dataset_and_skipped_ones_are_all_listed():
    settings = {"input": {"paths": "in", "on_bad_record": "skip"}}
    for day in range(2):
        Path(f"in/{day}.jsonl").write_text('{"ids": [5, 6]}\n{\n')
        append(**settings)
    assert len(Path("out/_bad_records.jsonl").read_text().splitlines()) == 2 and not list(
        problems(StoredDataset("out"))
    )


def test_a_rerun_repairs_any_commit_whose_input_is_there(tmp_path):
    for day in range(3):
        arrive(f"{day}.jsonl", range(10 + 5 * day, 20 + 5 * day))
        manifest = append(dedup=True)
    shards = shard_bytes(tmp_path / "out")
    Path("in/0.jsonl").unlink()
    for entry in manifest["shards"][1:]:
        Path("out", entry["path"]).write_bytes(b"damaged")
    assert run(JOB | {"dedup": True}) == manifest and shard_bytes(tmp_path / "out") == shards
    Path("out", manifest["shards"][0]["path"]).unlink()
    with pytest.raises(OutputError, match=r"0\.jsonl is gone"):
        run(JOB | {"dedup": True})


@pytest.mark.parametrize("moment", ["_prepare", "_switch", "_publish"])
def test_of_two_appends_at_once_on_an_object_store_none_is_lost_in_silence(tmp_path, s3_options, monkeypatch, moment):
    output = {"path": f"s3://someone:secret@appends/{tmp_path.name}{s3_options}"}
    raypack.files.open_location(output["path"])[0].create_dir("appends")
    for name, number in ("a", 5), ("b", 6), ("c", 7):
        arrive(f"{name}.jsonl", [number])
    append(input="in/a.jsonl", output=output)
    step = getattr(commit, moment)

    def with_a_rival(*arguments):
        monkeypatch.setattr(commit, moment, step)
        append(input="in/c.jsonl", output=output)
        return step(*arguments)

    monkeypatch.setattr(commit, moment, with_a_rival)
    with pytest.raises(DatasetError) as lost:
        append(input="in/b.jsonl", output=output)
    assert lost.value.temporary
    assert append(output=output)["counts"]["records_written"] == 3 and not list(problems(StoredDataset(output["path"])))


def test_sources_keep_their_rows_through_commits_mixtures_and_repacking():
    sources = [{"name": name, "paths": f"in/{name}"} for name in ("web", "code")]
    for day in range(2):
        arrive(f"web/{day}.jsonl", [10 + day])
        arrive(f"code/{day}.jsonl", [20 + day])
        append(input=sources)
    run({"input": {"dataset": "out"}, "layout": {"mode": "pad", "length": 8}, "output": {"path": "again"}})
    for data in ("out", "again"):
        loader = raypack.Loader(data, global_batch_size=1)
        found = {
            (int(batch["input_ids"][0, 0]), loader.sources[batch["source_ids"]], Path(record["file"]).parent.name)
            for batch in loader
            for record in raypack.locate(data, batch["example_ids"])
        }
        assert found == {(10, "web", "web"), (11, "web", "web"), (20, "code", "code"), (21, "code", "code")}
    mixture = raypack.Mixture(sources={"code": {"path": "out", "source": "code"}, "old": {"path": "out", "commit": 1}})
    assert sorted(int(batch["input_ids"][0, 0]) for batch in raypack.Loader(mixture, global_batch_size=1)) == [
        10,
        20,
        20,
        21,
    ]


def test_merged_datasets_keep_their_sources_names():
    for day in range(2):
        arrive(f"web/{day}.jsonl", [10 + day])
        arrive(f"code/{day}.jsonl", [20 + day])
        sources = [{"name": name, "paths": f"in/{name}/{day}.jsonl"} for name in ("web", "code")]
        run(JOB | {"input": sources, "output": {"path": f"day-{day}"}})
    padded = {"layout": {"mode": "pad", "length": 8}}
    manifest = run(padded | {"input": [{"dataset": "day-0"}, {"dataset": "day-1"}], "output": {"path": "merged"}})
    assert {name: counts["rows"] for name, counts in manifest["counts"]["sources"].items()} == {"web": 2, "code": 2}
    run(padded | {"input": {"dataset": "merged", "source": "code"}, "output": {"path": "code"}})
    for data in (raypack.Mixture(sources={"code": {"path": "merged", "source": "code"}}), "code"):
        batch = next(iter(raypack.Loader(data, global_batch_size=2, evaluate=True)))
        assert batch["input_ids"][:, 0].tolist() == [20, 21]
        assert [Path(found["file"]).name for found in raypack.locate(data, batch["example_ids"])] == [
            "0.jsonl",
            "1.jsonl",
        ]
    assert {found["source"] for found in raypack.locate("merged", list(examples_of(stored_rows(Path("merged")))))} == {
        "web",
        "code",
    }
