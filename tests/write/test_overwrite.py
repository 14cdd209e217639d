"""`--overwrite` keeps the chunks that it makes while the earlier dataset is still there."""

import gzip
from collections import Counter

import pytest

from raypack import files
from raypack.errors import InputError
from raypack.runners import choose as runner
from raypack.store.folder import Folder
from tests.samples import id_lists, ids_job, jsonl, run, shard_bytes, wait_until
from tests.store.released import contents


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


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_a_map_is_called_once_for_each_record_and_the_files_are_a_fresh_runs(tmp_path, place, request):
    root, options = tmp_path, ""
    if place == "s3":
        root, options = "s3://someone:secret@overwritten", request.getfixturevalue("s3_options")
        filesystem, bucket = files.open_location(root + options)
        filesystem.create_dir(bucket)
    paths, calls = [f"{root}/out{side}{options}" for side in ("", "-validation")], Counter()
    settings = two_sources(tmp_path, output={"path": paths[0], "validation": 0.2}, chunk_mb=0.004)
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


def test_other_workers_go_on_during_the_trial_and_its_failure_leaves_the_old_dataset(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "usable_cpus", lambda: 2)
    settings, out = two_sources(tmp_path), tmp_path / "out"
    run(settings)
    before = contents(out)

    def failing_late(record):
        if record["ids"][0] == 0:
            wait_until(lambda: len(list(out.glob(".raypack-*"))) > len(shard_bytes(out)) // 2)
            raise KeyError("once others are done")
        return record

    with pytest.raises(InputError, match=r"a\.jsonl\.gz, line 1: .*once others are done"):
        run(with_map(settings, failing_late) | {"runner": "processes"}, overwrite=True)
    assert contents(out) == before
