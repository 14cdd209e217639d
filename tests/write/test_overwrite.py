"""An overwrite leaves the earlier dataset whole until its commit, resumes, and survives an interruption anywhere."""

import gzip
import itertools
import json
import os
import shutil
from collections import Counter

import datasets
import duckdb
import pyarrow.parquet as pq
import pytest

import raypack
from raypack import files
from raypack.errors import DatasetError, InputError
from raypack.examine.verify import problems
from raypack.job.stored import read_inputs, tokenizers_of
from raypack.shards.folder import Folder
from raypack.store.manifest import StoredDataset
from tests.samples import ONLY_IDS, id_lists, ids_job, jsonl, run, shard_bytes, stored_rows, write_jsonl
from tests.select.jobs import Killed, killed_after


def two_sources(tmp_path, **settings):
    """The first is an archive of several chunks. Each record's ids start with its own number."""
    examples = [[number, *ids] for number, ids in enumerate(id_lists(300))]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(jsonl({"ids": ids} for ids in examples[:150])))
    settings = ids_job(tmp_path, examples[150:], **settings)
    return settings | {"input": [{"paths": str(tmp_path / "a.jsonl.gz")}, settings["input"]]}


def with_map(settings, function):
    return settings | {"input": [source | {"map": function} for source in settings["input"]]}


def stored(location):
    folder = Folder(location)
    return {name: folder.read(name) for name in folder.sizes() if name != "_timings.json"}


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """The start and the end of a location on that kind of store."""
    if request.param == "disk":
        return tmp_path, ""
    root, options = f"s3://someone:secret@overwritten/{tmp_path.name}", request.getfixturevalue("s3_options")
    files.open_location(root + options)[0].create_dir("overwritten")
    return root, options


def test_a_map_is_called_once_for_each_record_and_the_files_are_a_fresh_runs(tmp_path, place):
    root, options = place
    paths, calls = [f"{root}/out{side}{options}" for side in ("", "-validation")], Counter()
    settings = two_sources(tmp_path, output={"path": paths[0], "validation": 0.2}, chunk_mb=0.004, fields=ONLY_IDS)
    settings = with_map(settings, lambda record: calls.update(record["ids"][:1]) or record)
    run(settings)
    fresh = list(map(stored, paths))
    calls.clear()
    run(settings, overwrite=True)
    assert calls == Counter(range(300)) and list(map(stored, paths)) == fresh


def test_on_ray_the_files_are_a_fresh_runs(tmp_path, cluster):
    settings = two_sources(tmp_path)
    run(settings)
    fresh = stored(tmp_path / "out")
    run(settings | {"runner": "ray"}, overwrite=True)
    assert stored(tmp_path / "out") == fresh


def failing_in_the_last_file(tmp_path, out):
    """Writes a dataset, and gives the settings of another job whose last line is bad."""
    examples = id_lists(90)
    paths = [write_jsonl(tmp_path / f"{n}.jsonl", [{"ids": ids} for ids in examples[n::3]]) for n in range(3)]
    settings = ids_job(tmp_path, [], input={"paths": paths}, output={"path": str(out)})
    run(settings)
    with open(paths[-1], "a") as file:
        file.write("{oops\n")
    return settings | {"layout": {"length": 64}}


def test_a_bad_last_line_leaves_the_old_dataset_and_the_mended_job_resumes(tmp_path, place):
    out = "{}/out{}".format(*place)
    settings = failing_in_the_last_file(tmp_path, out)
    before, calls = stored(out), Counter()
    with pytest.raises(InputError, match=r"2\.jsonl, line 31"):
        run(settings, overwrite=True)
    assert stored(out).items() >= before.items() and not list(problems(StoredDataset(out)))
    assert next(iter(raypack.Loader(out, global_batch_size=1)))["input_ids"].shape == (1, 32)

    last = tmp_path / "2.jsonl"
    last.write_text(last.read_text().replace("{oops", '{"ids": [1, 2, 3]}'))
    write = raypack.write.staging.WritePermit.write
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "raypack.write.staging.WritePermit.write",
            lambda *given: calls.update([given[1].origin.key]) or write(*given),
        )
        run(settings, overwrite=True)
    resumed = stored(out)
    assert list(calls) == [(2, 0)]
    Folder(out).remove_subfolder("")
    run(settings)
    assert resumed == stored(out)


def test_parquet_readers_see_only_the_old_rows_of_a_failed_overwrite(tmp_path):
    out = tmp_path / "out"
    settings = failing_in_the_last_file(tmp_path, out)
    rows = stored_rows(out)
    with pytest.raises(InputError):
        run(settings, overwrite=True)
    assert list(out.glob("_progress/part-*")) and stored_rows(out) == rows
    assert duckdb.sql(f"select count(*) from '{out}/**/*.parquet'").fetchall() == [(len(rows),)]
    loaded = datasets.load_dataset("parquet", data_dir=str(out), split="train", cache_dir=str(tmp_path / "cache"))
    assert len(loaded) == len(rows)


def words_job(folder, out, words):
    """A job with a split, a skipped record and a vocabulary of its own."""
    folder.mkdir(exist_ok=True)
    (folder / "vocab.txt").write_text("\n".join(words))
    texts = [" ".join(pair) for pair in itertools.product(words, repeat=2)]
    source = {
        "paths": write_jsonl(folder / "in.jsonl", [{"text": text} for text in [*texts, 1]]),
        "on_bad_record": "skip",
    }
    settings = {"input": source, "tokenizer": {"vocab": str(folder / "vocab.txt")}, "layout": {"length": 8}}
    return settings | {"output": {"path": out, "validation": 0.3}}


def as_readers_see(location):
    dataset = StoredDataset(location)
    rows = [dataset.compact_rows(shard).to_pylist() for shard in dataset.shards]
    return rows, tokenizers_of(dataset)["tokenizer"].files, read_inputs(dataset).files[0].path


@pytest.mark.long
def test_an_interruption_anywhere_leaves_one_whole_dataset_and_the_next_run_finishes(tmp_path, place, monkeypatch):
    folders = [f"{place[0]}/out{side}{place[1]}" for side in ("", "-validation")]
    old, new = words_job(tmp_path / "old", folders[0], "abcd"), words_job(tmp_path / "new", folders[0], "vwxyz")
    run(new)
    new_views, new_files = list(map(as_readers_see, folders)), list(map(stored, folders))
    act, seen = Folder._do, set()
    for stop in itertools.count(0, 11 if place[1] else 1):  # each request to the S3 server takes a while
        run(old, overwrite=True)
        old_views, changes = list(map(as_readers_see, folders)), itertools.count()

        def interrupted(folder, verb, name, action, stop=stop, changes=changes):
            if verb in ("write", "remove") and next(changes) >= stop:
                raise Killed
            return act(folder, verb, name, action)

        with monkeypatch.context() as patch:
            patch.setattr(Folder, "_do", interrupted)
            try:
                run(new, overwrite=True)
                break
            except Killed:
                pass
        views = list(map(as_readers_see, folders))
        assert all(view in pair for view, *pair in zip(views, old_views, new_views, strict=True)), stop
        seen.add(views[0] == new_views[0])
        run(new, overwrite=stop < 2)  # once the folder is claimed, it knows that it is being overwritten
        assert list(map(stored, folders)) == new_files, stop
    assert seen == {False, True} or place[1]  # its larger steps may pass over the few after the switch


def test_new_shards_and_the_manifest_are_synced_before_old_shards_go(tmp_path, monkeypatch):
    settings, events = ids_job(tmp_path, id_lists(60)), []
    run(settings)
    sync, remove = os.fsync, Folder.remove
    monkeypatch.setattr(os, "fsync", lambda handle: events.append(os.fstat(handle).st_ino) or sync(handle))
    monkeypatch.setattr(Folder, "remove", lambda folder, name: events.append(name[:5]) or remove(folder, name))
    run(settings | {"seed": 1}, overwrite=True)
    out = tmp_path / "out"
    assert {path.stat().st_ino for path in [out, *out.iterdir()]} <= set(events[: events.index("part-")])


def test_a_shards_name_never_stands_for_other_bytes(tmp_path):
    settings = ids_job(tmp_path, id_lists(60))
    run(settings)
    before = shard_bytes(tmp_path / "out")
    run(settings | {"layout": {"length": 64}}, overwrite=True)
    assert before.keys().isdisjoint(shard_bytes(tmp_path / "out"))


def test_an_overwrite_does_not_trust_staged_chunks_of_a_map_that_has_changed(tmp_path):
    settings = ids_job(tmp_path, id_lists(100))
    first, second = (
        {"input": settings["input"] | {"map": lambda _, n=n: {"ids": [n, n]}, "map_version": 1}} for n in (1, 2)
    )
    with killed_after(2):
        run(settings | first)
    run(settings | second, overwrite=True)
    assert set(pq.read_table(tmp_path / "out")["input_ids"].combine_chunks().flatten().to_pylist()) == {2}


def test_a_validation_dataset_goes_when_its_records_are_trained_on(tmp_path):
    settings = ids_job(tmp_path, id_lists(60))
    run(settings | {"output": settings["output"] | {"validation": 0.3}})
    shutil.rmtree(tmp_path / "out")
    with pytest.raises(DatasetError, match="holds records that this job would train on"):
        run(settings)
    assert run(settings, overwrite=True)["counts"]["records_written"] == 60
    assert not (tmp_path / "out-validation").exists()


def test_another_jobs_dataset_that_is_only_named_like_a_validation_one_stays(tmp_path):
    settings, other = ids_job(tmp_path, id_lists(60)), tmp_path / "out-validation"
    manifest = run(settings | {"output": {"path": str(other)}})
    run(settings)
    run(settings, overwrite=True)
    assert json.loads((other / "_manifest.json").read_text()) == manifest and not list(problems(StoredDataset(other)))
