import os
import shutil

import pytest

import raypack
from raypack.errors import DatasetError, InputError
from raypack.examine.verify import problems
from raypack.store.manifest import StoredDataset
from tests.samples import documents, id_lists, ids_job, run, shard_bytes, text_job, write_jsonl
from tests.store.released import contents

TEXTS = documents(20)


def test_another_job_is_refused_with_what_changed(tmp_path, gpt2):
    shutil.copytree(gpt2, tmp_path / "tokenizer")
    settings = text_job(tmp_path, str(tmp_path / "tokenizer"), TEXTS[:20])
    first = run(settings)
    before = shard_bytes(tmp_path / "out")
    assert run(settings | {"train": {"lr": 1}, "transform": {"device": "cpu"}})["fingerprint"] == first["fingerprint"]
    with pytest.raises(DatasetError, match=r"other settings \(layout\.length: 128 there, and 64 here\)"):
        run(settings | {"layout": {"length": 64}})
    definition = tmp_path / "tokenizer/tokenizer.json"
    original = definition.read_text()
    definition.write_text(original.replace('"add_prefix_space":false', '"add_prefix_space":true'))
    with pytest.raises(DatasetError, match="another tokenizer"):
        run(settings)
    definition.write_text(original)
    write_jsonl(tmp_path / "in.jsonl", [{"text": "changed"}])
    with pytest.raises(DatasetError, match="other input files"):
        run(settings)
    assert shard_bytes(tmp_path / "out") == before


def test_overwrite_removes_only_what_raypack_wrote(tmp_path):
    out = tmp_path / "out"
    (out / "notes").mkdir(parents=True)
    (out / "notes/keep.txt").write_text("mine")
    with pytest.raises(DatasetError, match=r"other files \(notes/keep\.txt\)"):
        run(ids_job(tmp_path, id_lists(200)))
    assert len(run(ids_job(tmp_path, id_lists(200)), overwrite=True)["shards"]) > 1
    (shard,) = run(ids_job(tmp_path, [[1, 2]]), overwrite=True)["shards"]
    names = {str(path.relative_to(out)) for path in out.rglob("*") if path.is_file()}
    assert names == {
        "notes/keep.txt",
        "_manifest.json",
        "_timings.json",
        "_inputs.json",
        shard["path"],
    }


def test_overwrite_never_removes_the_jobs_own_input(tmp_path):
    settings = ids_job(tmp_path, id_lists(20))
    run(settings)
    before = shard_bytes(tmp_path / "out")
    again = {"input": {"paths": f"{tmp_path}/out/*.parquet"}, "fields": {"input_ids": {"kind": "tokens"}}}
    with pytest.raises(raypack.RaypackError, match="is a raypack shard"):
        run(settings | again, overwrite=True)
    assert shard_bytes(tmp_path / "out") == before


def test_a_damaged_tokenizer_file_is_named_and_repaired(tmp_path, gpt2):
    settings = text_job(tmp_path, gpt2, TEXTS[:5])
    run(settings)
    saved = tmp_path / "out/_tokenizer/tokenizer.json"
    saved.write_text(saved.read_text().replace("true", "false"))
    assert "_tokenizer" in next(problems(StoredDataset(tmp_path / "out")))
    run(settings)
    assert not list(problems(StoredDataset(tmp_path / "out")))


def test_a_strangers_manifest_is_never_replaced(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/_manifest.json").write_text('{"theirs": 1}')
    with pytest.raises(DatasetError, match="Remove the folder yourself"):
        run(ids_job(tmp_path, [[1, 2]]), overwrite=True)
    assert (tmp_path / "out/_manifest.json").read_text() == '{"theirs": 1}'


def test_a_finished_job_is_not_written_again(tmp_path):
    settings = ids_job(tmp_path, id_lists(100))
    manifest = run(settings)
    times = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()}
    assert run(settings) == manifest
    assert {path: path.stat().st_mtime_ns for path in (tmp_path / "out").iterdir()} == times


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"fields": {"ids": {"kind": "tokens", "column": "txt"}}}, "has no column 'txt'"),
        ({"layout": {"length": 8}}, "is too long"),
        ({"layout": {"length": 1, "too_long": "drop"}}, "gives no rows"),
        ("a second source", "second.jsonl, line 1"),
        ("too many bad records", "max_bad_share"),
    ],
)
def test_overwrite_removes_nothing_for_a_job_that_cannot_start(tmp_path, change, words):
    settings = ids_job(tmp_path, id_lists(200))
    run(settings)
    before, second = contents(tmp_path / "out"), tmp_path / "second.jsonl"
    second.write_text("{oops\n" * 1000 + '{"ids": [1, 2]}\n')
    if change == "a second source":
        change = {"input": [settings["input"], {"paths": str(second)}]}
    elif change == "too many bad records":
        change = {"input": {"paths": str(second), "on_bad_record": "skip"}, "chunk_mb": 1}
    with pytest.raises(InputError, match=words):
        run(settings | change, overwrite=True)
    assert contents(tmp_path / "out").items() >= before.items()
    assert shard_bytes(tmp_path / "out").keys() <= before.keys()


@pytest.mark.parametrize("name", ["_progress", "_tokenizer", "notes"])
def test_nothing_behind_a_link_is_removed_or_replaced(tmp_path, gpt2, name):
    settings, out, outside = text_job(tmp_path, gpt2, TEXTS), tmp_path / "out", tmp_path / "outside"
    run(settings)
    outside.mkdir()
    for file in ("tokenizer.json", "0-0.json", ".raypack-half-written"):
        (outside / file).write_text("mine")
    before = contents(outside)
    shutil.rmtree(out / name, ignore_errors=True)
    os.symlink(outside, out / name)

    min(out.glob("part-*")).unlink()
    if name == "notes":
        run(settings)
    else:
        with pytest.raises(DatasetError, match=f"{name} is a symbolic link"):
            run(settings)
    run(settings, overwrite=True)
    assert contents(outside) == before and not list(problems(StoredDataset(out)))
    assert (out / name).is_symlink() == (name == "notes")


@pytest.mark.parametrize("linked", ["shard", "folder"])
def test_overwrite_never_removes_an_input_that_is_a_link_to_a_shard(tmp_path, linked):
    settings = ids_job(tmp_path, id_lists(20))
    run(settings)
    before, shard = contents(tmp_path / "out"), next(tmp_path.glob("out/part-*"))
    os.symlink(*((shard, tmp_path / "link.parquet") if linked == "shard" else (shard.parent, tmp_path / "link")))
    path = tmp_path / ("link.parquet" if linked == "shard" else f"link/{shard.name}")
    with pytest.raises(raypack.RaypackError, match=r"both input and output|is a raypack shard"):
        run(settings | {"input": {"paths": str(path)}, "fields": {"input_ids": {"kind": "tokens"}}}, overwrite=True)
    assert contents(tmp_path / "out") == before
