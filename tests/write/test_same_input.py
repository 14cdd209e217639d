"""An input is known by its bytes, wherever it lies and whatever its time."""

import gzip
import json
import os
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raypack
from raypack.errors import DatasetError, InputError
from raypack.job import stages
from tests.samples import id_lists, ids_job, jsonl, run, shard_bytes
from tests.store.released import HOME, contents, copy_of
from tests.write.faults import finished_shards

EXAMPLES = [[1, *ids] for ids in id_lists(200)]
EDITED = [[2, *EXAMPLES[0][1:]], *EXAMPLES[1:]]
NAMES = ["a.jsonl", "a.jsonl.gz", "a.csv", "a.parquet"]


def save(path, examples):
    """Uncompressed in every format, so that an edit keeps the size."""
    if path.suffix == ".parquet":
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        pq.write_table(pa.table({"ids": examples}), path, row_group_size=20, **options)
    elif path.suffix == ".csv":
        path.write_text("ids\n" + "".join(" ".join(map(str, ids)) + "\n" for ids in examples))
    else:
        data = jsonl({"ids": ids} for ids in examples)
        path.write_bytes(gzip.compress(data, 0, mtime=0) if path.suffix == ".gz" else data)
    return {"input": {"paths": str(path)}}


def edit(path):
    """Other bytes, with the same size and even the same time."""
    before = path.stat()
    save(path, EDITED)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def at_fourth_chunk(monkeypatch, action):
    lay_out, seen = stages.lay_out_rows, []

    def call(bucketed, job):
        seen.append(bucketed)
        if len(seen) == 4:
            action()
        return lay_out(bucketed, job)

    monkeypatch.setattr(stages, "lay_out_rows", call)


@pytest.fixture(params=NAMES)
def job(request, tmp_path):
    path = tmp_path / request.param
    return path, ids_job(tmp_path, []) | save(path, EXAMPLES)


def interrupt(settings, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        at_fourth_chunk(patch, lambda: 1 / 0)
        run(settings)


def test_a_moved_copy_resumes_and_gives_the_same_dataset(job, tmp_path, monkeypatch, cli):
    path, settings = job
    whole = run(settings | {"output": {"path": str(tmp_path / "whole")}})
    interrupt(settings, monkeypatch)
    kept = finished_shards(tmp_path / "out")
    moved = shutil.copy(path, tmp_path / f"moved-{path.name}")
    path.unlink()
    manifest = run(settings | {"input": {"paths": str(moved)}})
    assert len(kept) == 3 and {shard: shard.stat().st_mtime_ns for shard in kept} == kept
    assert shard_bytes(tmp_path / "out") == shard_bytes(tmp_path / "whole")
    assert manifest["fingerprint"] == whole["fingerprint"]
    assert "moved-" in json.loads(cli("inspect", tmp_path / "out", "--row", 0, "--json")[1])["segments"][0]["file"]


def test_a_touched_input_leaves_a_finished_dataset_and_is_compared_once(job, tmp_path, monkeypatch):
    path, settings = job
    manifest = run(settings)
    times = {shard: shard.stat().st_mtime_ns for shard in tmp_path.glob("out/part-*")}
    os.utime(path, (1, 1))
    monkeypatch.setattr(stages, "tokenize_records", lambda *_, **__: pytest.fail("tokenized again"))
    assert run(settings) == manifest and {shard: shard.stat().st_mtime_ns for shard in times} == times
    monkeypatch.setattr(stages, "read_chunk", lambda *_, **__: pytest.fail("read again"))
    assert run(settings) == manifest


@pytest.mark.parametrize("finished", [False, True])
def test_other_bytes_of_the_same_size_are_another_input(job, tmp_path, monkeypatch, finished):
    path, settings = job
    run(settings) if finished else interrupt(settings, monkeypatch)
    before = contents(tmp_path / "out")
    edit(path)
    with pytest.raises(DatasetError, match="other input files"):
        run(settings)
    assert contents(tmp_path / "out") == before


def test_the_fingerprint_follows_the_bytes(job):
    path, settings = job
    before = run(settings)["fingerprint"]
    edit(path)
    assert run(settings, overwrite=True)["fingerprint"] != before


def test_an_input_that_is_replaced_during_the_job_fails_it(job, tmp_path, monkeypatch):
    path, settings = job
    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"{path.name} changed while the job ran"):
        at_fourth_chunk(patch, lambda: edit(path))
        run(settings)
    assert not (tmp_path / "out/_manifest.json").exists()
    with pytest.raises(DatasetError, match="other input files"):
        run(settings)


def test_an_input_that_is_only_touched_during_the_job_does_no_harm(job, monkeypatch):
    path, settings = job
    at_fourth_chunk(monkeypatch, lambda: os.utime(path, (1, 1)))
    assert run(settings)["counts"]["records_written"] == len(EXAMPLES)


def test_a_finished_dataset_needs_no_input_unless_it_is_to_change(tmp_path):
    settings = ids_job(tmp_path, EXAMPLES)
    manifest = run(settings)
    (tmp_path / "in.jsonl").unlink()
    assert run(settings | {"train": {"epochs": 2}, "transform": {"device": "cpu"}}) == manifest
    for other in ({"seed": 1}, {"input": {"paths": str(tmp_path / "typo.jsonl")}}):
        with pytest.raises(InputError, match="no file matches"):
            run(settings | other)
    min(tmp_path.glob("out/part-*")).unlink()
    with pytest.raises(InputError, match="no file matches"):
        run(settings)


def test_the_first_releases_dataset_is_compared_by_its_rows(tmp_path):
    copy = tmp_path / "copy.jsonl"
    config = copy_of("split", tmp_path, "runner=local", f"input.paths={copy}")
    text, kept = (HOME / "texts.jsonl").read_text(), shard_bytes(tmp_path / "split")
    copy.write_text(text.replace("gull", "tide", 1))
    with pytest.raises(DatasetError, match="no longer gives the rows"):
        raypack.run(config)
    copy.write_text(text)
    assert raypack.run(config)["format_version"] == 1 and shard_bytes(tmp_path / "split") == kept
