import gzip
import os
import resource
import signal

import pytest

import raypack
from raypack.errors import ClusterError, DatasetError
from raypack.job import fingerprint, stages
from raypack.runners.ray import runner as actors
from raypack.runners.ray.envelope import unwrap
from raypack.shards.folder import Folder
from raypack.write import execute as write
from raypack.write.run import locked
from raypack.write.vocab import build_vocabularies
from tests.samples import run, save, shard_bytes, start_command, write_jsonl
from tests.write.faults import check_rerun, long_job, unbroken, wait_for_shards

pytestmark = pytest.mark.usefixtures("cluster")


def dying(function, marks, chunk, times):
    """The function, but its process is killed on one chunk, so many times."""

    def call(*arguments, **options):
        if any(getattr(getattr(argument, "origin", None), "key", None) == chunk for argument in arguments):
            deaths = len(list(marks.glob("death-*")))
            if deaths < times:
                (marks / f"death-{deaths}").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return function(*arguments, **options)

    return call


@pytest.mark.long
def test_a_killed_worker_costs_nothing_but_time(tmp_path, monkeypatch):
    settings = long_job(tmp_path, 300)
    expected = unbroken(settings, tmp_path)
    monkeypatch.setattr(stages, "lay_out_rows", dying(stages.lay_out_rows, tmp_path, (3, 0), 1))
    run(settings)
    assert (tmp_path / "death-0").exists() and shard_bytes(tmp_path / "out") == expected


@pytest.mark.long
def test_a_killed_actor_costs_nothing_but_time(tmp_path, monkeypatch):
    output = {"path": str(tmp_path / "out"), "form": "tensors"}
    settings = long_job(tmp_path, 300, output=output, transform={"dropout": 0.2, "dropout_token": 99})
    expected = unbroken(settings, tmp_path)
    die = dying(lambda rows: None, tmp_path, (3, 0), 1)

    class Mortal(actors.TransformActor):
        def apply(self, batch, epoch):
            die(*unwrap(batch))
            return super().apply(batch, epoch)

    monkeypatch.setattr(actors, "TransformActor", Mortal)
    run(settings)
    assert (tmp_path / "death-0").exists() and shard_bytes(tmp_path / "out") == expected


@pytest.mark.long
def test_a_chunk_that_keeps_crashing_is_named(tmp_path, monkeypatch):
    settings = long_job(tmp_path, 300)
    with monkeypatch.context() as patch:
        patch.setattr(stages, "lay_out_rows", dying(stages.lay_out_rows, tmp_path, (5, 0), 100))
        with pytest.raises(ClusterError, match=r"Chunk 5-0 \(.*in\.jsonl, bytes .*\) killed its worker 4 times"):
            run(settings)
    assert len(list(tmp_path.glob("death-*"))) == 4
    check_rerun(settings, tmp_path, "ray")


@pytest.mark.parametrize("use", ["stream", "dataset", "vocab"])
@pytest.mark.long
def test_a_chunk_that_keeps_crashing_ends_work_that_has_no_output_folder(tmp_path, use):
    def kill(record):
        (tmp_path / f"death-{os.getpid()}").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    source = {"paths": write_jsonl(tmp_path / "text.jsonl", [{"text": "a"}]), "map": kill}
    (tmp_path / "vocab.txt").write_text("a")
    config = raypack.Config(input=source, tokenizer={"vocab": str(tmp_path / "vocab.txt")}, runner="ray")
    with pytest.raises(ClusterError, match=r"Chunk 0-0 .*text\.jsonl.* killed its worker 4 times"):
        if use == "stream":
            list(raypack.Loader(config, global_batch_size=1))
        else:
            raypack.dataset(config, form="compact").take_all() if use == "dataset" else list(build_vocabularies(config))
    assert len(list(tmp_path.glob("death-*"))) == 4


@pytest.mark.parametrize(("runner", "resumer"), [("ray", "local"), ("local", "ray")])
@pytest.mark.parametrize("name", ["in.jsonl", "in.jsonl.gz"])
def test_a_full_disk_leaves_no_part_of_a_shard_and_the_other_runner_resumes(
    tmp_path, monkeypatch, name, runner, resumer
):
    settings, write_rows = (
        long_job(tmp_path, 300, input={"paths": str(tmp_path / name)}, runner=runner),
        write._write_rows,
    )
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress((tmp_path / "in.jsonl").read_bytes()))

    def write_until_full(rows, **options):
        before = resource.getrlimit(resource.RLIMIT_FSIZE)
        try:
            if max(rows.origin.key) >= 5:  # the kernel takes the first bytes and refuses the rest
                resource.setrlimit(resource.RLIMIT_FSIZE, (500, before[1]))
            return write_rows(rows, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with monkeypatch.context() as patch:
        patch.setattr(write, "_write_rows", write_until_full)
        with pytest.raises(DatasetError, match=r"Cannot write .*part-.*File too large"):
            run(settings)
    assert len(shard_bytes(tmp_path / "out")) <= 5
    check_rerun(settings, tmp_path, resumer)


@pytest.mark.long
def test_a_killed_driver_is_resumed_but_not_under_another_plan_version(tmp_path, cluster, monkeypatch):
    settings = long_job(tmp_path)
    with start_command("run", save(tmp_path, settings), environment=cluster) as driver:
        try:
            wait_for_shards(tmp_path / "out", driver)
            with pytest.raises(DatasetError, match="Another job is writing"):
                run(settings | {"seed": 1}, overwrite=True)
        finally:
            driver.kill()
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "PLAN_VERSION", fingerprint.PLAN_VERSION + 1)
        with pytest.raises(DatasetError, match="plan version"):
            run(settings)
    check_rerun(settings, tmp_path)


def test_without_a_lock_the_later_job_takes_over_and_the_earlier_stops(tmp_path, monkeypatch):
    settings, lay_out = long_job(tmp_path, 300), stages.lay_out_rows

    def overtaken(bucketed, job):
        if bucketed.origin.key == (4, 0):
            claim = Folder(tmp_path / "out").read_json("_job.json")
            Folder(tmp_path / "out").write_json("_job.json", claim | {"run": "another"})
        return lay_out(bucketed, job)

    with monkeypatch.context() as patch:
        patch.setattr(stages, "lay_out_rows", overtaken)
        with pytest.raises(DatasetError, match="Another run has taken over"):
            run(settings)
    check_rerun(settings, tmp_path)
    with locked(Folder(tmp_path / "out")):  # the lock went with the run
        pass
