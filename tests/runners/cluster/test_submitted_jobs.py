"""The scripts in jobs/ under `ray job submit`, on two nodes. The last test kills one of them."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import psutil
import pytest
import torch
import yaml
from huggingface_hub import constants

import raypack
from raypack.runners.ray.connect import private_environment
from tests.samples import ROOT, code_blocks, save, shard_bytes
from tests.write.faults import long_job, unbroken, wait_for_shards


class Nodes(NamedTuple):
    submit: list[str]
    environment: dict[str, str]
    second_raylet: int

    def start(self, *arguments):
        line = [*self.submit, sys.executable, *map(str, arguments)]
        return subprocess.Popen(line, env=self.environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)

    def finish(self, job):
        with job:
            try:
                log = job.communicate(timeout=300)[0]
            finally:
                job.kill()
        return job.returncode, log

    def run(self, *arguments):
        return self.finish(self.start(*arguments))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


@pytest.fixture(scope="module")
def nodes():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        for folder in ("jobs", "configs"):
            shutil.copytree(ROOT / folder, f"{scratch}/work/{folder}")
        environment = os.environ | private_environment(Path(scratch)) | {"RAY_TMPDIR": scratch}
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        os.mkdir(f"{scratch}/ray")
        dashboard = free_port()
        line = [sys.executable, Path(__file__).with_name("two_nodes.py"), scratch, dashboard, free_port()]
        with subprocess.Popen(line, env=environment, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
            ray = str(Path(sys.executable).with_name("ray"))
            submit = [ray, "job", "submit", f"--address=http://127.0.0.1:{dashboard}", f"--working-dir={scratch}/work"]
            yield Nodes([*submit, "--"], environment, int(owner.stdout.readline()))


@pytest.mark.long
def test_paths_that_would_lose_the_result_are_refused(nodes, tmp_path):
    config = save(tmp_path, long_job(tmp_path, 10))
    status, log = nodes.run("jobs/preprocess.py", config, "output.path=out")
    assert status != 0 and "output.path is the relative path out" in log and "s3://" in log
    # Each node's workers run in that node's own copy of the working directory.
    status, log = nodes.run("jobs/preprocess.py", config, "output.path=/proc/self/cwd/out")
    assert status != 0 and "cannot see output.path" in log, log


@pytest.mark.long
def test_the_guide_writes_trains_and_goes_on_with_other_workers(nodes, tmp_path, gpt2):
    address, work = (option.partition("=")[2] for option in nodes.submit[3:5])
    settings = yaml.safe_load((config := Path(work, "configs/pretrain.yaml")).read_text())
    config.write_text(
        yaml.safe_dump(settings | {"tokenizer": gpt2, "train": settings["train"] | {"micro_batch_size": 1}})
    )
    environment = nodes.environment | {"HEAD": address, "SHARED": str(tmp_path)}
    commands = [code for _, code in code_blocks(ROOT / "docs/guides/cluster.md")]
    for epochs, command in zip(range(3), commands, strict=True):
        done = subprocess.run(
            command, shell=True, cwd=work, env=environment, text=True, capture_output=True, timeout=300
        )
        assert done.returncode == 0 and (tmp_path / "corpus/_manifest.json").exists(), done.stdout + done.stderr
        if not epochs:
            continue
        state = torch.load(max(tmp_path.glob("corpus-runs/run/checkpoint_*/state.pt")))
        steps = epochs * len(raypack.Loader(tmp_path / "corpus", global_batch_size=4))
        assert (state["loader"]["epoch"], state["optimizer"]["state"][0]["step"]) == (epochs, steps)
        assert state["optimizer"]["param_groups"][0]["lr"] == 0.01  # a run that started afresh would have the config's


@pytest.mark.long
def test_the_daily_guide_appends_and_its_run_picks_the_new_rows_up(nodes, tmp_path):
    address, work = (option.partition("=")[2] for option in nodes.submit[3:5])
    script = "".join(code for _, code in code_blocks(ROOT / "docs/guides/daily.md"))
    environment = nodes.environment | {"HEAD": address, "SHARED": str(tmp_path), "HF_HOME": constants.HF_HOME}
    done = subprocess.run(["sh", "-ec", script], cwd=work, env=environment, text=True, capture_output=True, timeout=400)
    assert done.returncode == 0 and "loader_wait_seconds" in done.stdout, done.stdout + done.stderr
    rows = [raypack.Loader(tmp_path / "daily", global_batch_size=1, commit=commit).counts["rows"] for commit in (1, 2)]
    loader = raypack.Loader(tmp_path / "daily", global_batch_size=4)
    loader.load_state_dict(raypack.read_state(max(tmp_path.glob("daily-runs/run/checkpoint_*/state.pt"))))
    assert rows[0] < rows[1] and loader.seen["input"]["rows"] == sum(rows)


@pytest.mark.long
def test_two_nodes_write_what_one_does_even_when_one_dies(nodes, tmp_path):
    settings = long_job(tmp_path, 6000)
    job = nodes.start("jobs/preprocess.py", save(tmp_path, settings))
    try:
        wait_for_shards(tmp_path / "out", job)
        node = psutil.Process(nodes.second_raylet)
        for process in [*node.children(recursive=True), node]:
            process.send_signal(signal.SIGKILL)
        assert not (tmp_path / "out/_manifest.json").exists()
    finally:
        status, log = nodes.finish(job)
    assert status == 0, log
    assert shard_bytes(tmp_path / "out") == unbroken(settings, tmp_path)
