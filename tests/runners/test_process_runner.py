"""`runner: processes`. A job that is to fork is a command of its own, since pytest's process may have threads."""

import gzip
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest

import raypack
from raypack.errors import ConfigError
from raypack.runners import choose as runner
from tests.samples import ROOT, documents, id_lists, ids_job, jsonl, run, save, shard_bytes, text_job, wait_until
from tests.tokenize.support import GPT2

SCRIPT = """
import os, time
from raypack import cli
from raypack.job import stages
from raypack.runners import choose as runner

runner.SMALL_JOB_BYTES, runner.usable_cpus, bucket = 0, lambda: 3, stages.bucket_examples

def watched(examples, job):
    chunk = examples.origin.key[0]
    {}
    return bucket(examples, job)

stages.bucket_examples = watched
cli.main()
"""


def forked(*arguments, in_chunk="pass"):
    line = [sys.executable, "-c", SCRIPT.format(in_chunk), "run", *map(str, arguments)]
    options = {"env": os.environ | {"RAY_ADDRESS": "local"}, "cwd": ROOT, "start_new_session": True}
    return subprocess.Popen(line, text=True, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, **options)


@pytest.mark.parametrize("name", ["pretrain", "translation"])
def test_the_bytes_are_those_of_one_process(name, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    job = [f"configs/{name}.yaml", "chunk_mb=0.002", "dedup=true"]
    log = forked(*job, f"output.path={tmp_path}/forked").communicate()[1]
    raypack.run(raypack.load_config(job[0], [*job[1:], "runner=local", f"output.path={tmp_path}/one"]))
    assert "Runner: processes (up to 3," in log and len(shard_bytes(tmp_path / "one")) > 3
    assert shard_bytes(tmp_path / "forked") == shard_bytes(tmp_path / "one")


def test_forked_workers_do_not_wait_for_the_threads_of_tokenizers(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")
    settings = text_job(tmp_path, GPT2, documents(200))
    job = forked(save(tmp_path, settings), "runner=auto", "tokenizer.engine=tokenizers")
    try:
        assert "Runner: processes" in job.communicate(timeout=90)[1] and job.returncode == 0
    finally:
        job.kill()


def test_an_archives_chunks_are_shared_and_its_first_bad_record_is_named(tmp_path):
    records = [{"ids": "bad" if line > 200 else ids} for line, ids in enumerate(id_lists(400), 1)]
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(jsonl(records)))
    config = save(tmp_path, ids_job(tmp_path, [], input={"paths": str(tmp_path / "in.jsonl.gz")}))
    job = forked(config, "runner=auto", in_chunk=f"open(f'{tmp_path}/{{os.getpid()}}.pid', 'w')")
    log = job.communicate()[1]
    assert job.returncode == 3 and "line 201" in log and "Traceback" not in log
    assert len(list(tmp_path.glob("*.pid"))) == 3


def test_a_dead_worker_names_its_chunk_and_a_rerun_finishes(tmp_path):
    settings = ids_job(tmp_path, id_lists(400))
    job = forked(save(tmp_path, settings), "runner=auto", in_chunk="if chunk == 4: os.kill(os.getpid(), 9)")
    assert "Chunk 4-0" in (log := job.communicate()[1]) and "killed its worker" in log and job.returncode == 75
    assert run(settings)["counts"]["records_written"] == 400


@pytest.mark.parametrize(
    ("send", "number", "status"), [(os.killpg, signal.SIGTERM, 143), (os.kill, signal.SIGKILL, -9)]
)
def test_no_worker_outlives_the_job(tmp_path, send, number, status):
    settings = ids_job(tmp_path, id_lists(400))
    job = forked(
        save(tmp_path, settings), "runner=auto", in_chunk=f"open(f'{tmp_path}/{{chunk}}.busy', 'w'); time.sleep(600)"
    )
    wait_until(lambda: len(list(tmp_path.glob("*.busy"))) == 3)
    workers = psutil.Process(job.pid).children()
    send(job.pid, number)
    assert "Traceback" not in job.communicate(timeout=60)[1]  # which returns once the workers have closed stderr too
    assert job.returncode == status and len(workers) == 3
    assert run(settings)["counts"]["records_written"] == 400


@pytest.mark.parametrize(
    ("source", "location", "forks"),
    [({}, "/out", True), ({"map": "a:b"}, "/out", False), ({}, "s3://bucket/out", False)],
)
def test_only_what_survives_a_fork_is_forked(monkeypatch, source, location, forks):
    monkeypatch.setattr(runner, "can_fork", lambda: True)
    assert runner._may_fork(raypack.Config(input={"paths": "in"} | source, tokenizer="unused"), [location]) == forks


def test_spawned_workers_run_a_lambda_through_every_pass_and_end_with_the_job(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "usable_cpus", lambda: 2)
    settings = ids_job(tmp_path, id_lists(200) * 2, dedup=True)
    settings["input"]["map"] = lambda record: (tmp_path / f"{os.getpid()}.pid").touch() or {"ids": record["ids"][::-1]}
    written = {}
    for name in ("processes", "local"):
        run(settings | {"runner": name, "output": {"path": tmp_path / name, "form": "tensors"}})
        written[name] = shard_bytes(tmp_path / name)
    workers = {int(path.stem) for path in tmp_path.glob("*.pid")} - {os.getpid()}
    assert len(workers) == 2 and not any(map(psutil.pid_exists, workers))
    assert written["processes"] == written["local"] and len(written["local"]) > 3


def test_a_map_that_cannot_be_sent_is_refused_by_name_and_runs_locally_under_auto(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.setattr(runner, "usable_cpus", lambda: 2)
    settings, lock = ids_job(tmp_path, [[1, 2]]), threading.Lock()
    settings["input"]["map"] = lambda record: lock and record
    assert runner.choose_runner(raypack.Config(**settings), 1e8)[0] == "local"
    with pytest.raises(ConfigError, match=r"input\.map cannot be sent to another process.*Set runner: local"):
        run(settings | {"runner": "processes"})
