import json

import pytest

import raypack
from raypack import files
from raypack.errors import DatasetError
from raypack.files import retries
from raypack.shards.folder import Folder
from tests.load.steps import global_steps, ranks
from tests.samples import id_lists, ids_job, run, save, shard_bytes


def test_a_job_from_s3_to_s3_equals_a_local_one_and_shows_no_credential(tmp_path, s3_options, cli, cluster):
    def uri(key):
        return f"s3://someone:hunter2@jobs/{key}{s3_options}"

    local = ids_job(tmp_path, id_lists(100))
    run(local)
    filesystem, bucket = files.open_location(uri(""))
    filesystem.create_dir(bucket)
    Folder(uri("raw")).write("in.jsonl", (tmp_path / "in.jsonl").read_bytes())
    config = save(tmp_path, local | {"input": {"paths": uri("raw/*.jsonl")}, "output": {"path": uri("out")}})

    shown = [cli("run", config), cli("verify", uri("out")), cli("inspect", uri("out"), "--row", 0)]
    out = Folder(uri("out"))
    out.remove(min(shard_bytes(tmp_path / "out")))
    with pytest.raises(DatasetError, match="is missing") as missing:
        raypack.Loader(uri("out"), global_batch_size=4)
    shown += [cli("run", config, "seed=1"), cli("run", config)]
    assert [status for status, _, _ in shown] == [0, 0, 0, 4, 0]

    stored = {name: out.read(name).to_pybytes() for name in out.sizes()}
    assert {name: data for name, data in stored.items() if name.startswith("part-")} == shard_bytes(tmp_path / "out")
    assert "s3://jobs/raw" in json.loads(stored["_manifest.json"])["config"]["input"]["paths"]
    assert "hunter2" not in f"{shown} {stored} {missing.value}"
    assert global_steps(ranks(uri("out"), 2, global_batch_size=4)) == global_steps(
        ranks(tmp_path / "out", 1, global_batch_size=4)
    )


def test_passing_errors_are_retried_and_lasting_ones_are_not(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)

    def failing(*errors):
        left = list(errors)

        def action():
            if left:
                raise left.pop(0)
            return "done"

        return action

    busy = OSError("AWS Error SLOW_DOWN during PutObject operation")
    assert files.retrying(failing(busy, ConnectionResetError())) == "done"
    with pytest.raises(FileNotFoundError):
        files.retrying(failing(FileNotFoundError(2, "gone")))
    with pytest.raises(OSError, match="SLOW_DOWN"):
        files.retrying(failing(*[busy] * retries.ATTEMPTS))
