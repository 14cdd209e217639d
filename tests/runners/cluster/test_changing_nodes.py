"""Workers that join late, and a node that is lost. One cluster goes through all of it, in changing_nodes.py."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from raypack.runners.ray.connect import private_environment
from tests.samples import ROOT

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as scratch:
        environment = os.environ | private_environment(Path(scratch)) | {"RAY_TMPDIR": scratch}
        os.mkdir(f"{scratch}/ray")
        line = [sys.executable, "-m", "tests.runners.cluster.changing_nodes", scratch, tmp_path_factory.mktemp("nodes")]
        done = subprocess.run(line, env=environment, cwd=ROOT, text=True, capture_output=True, start_new_session=True)
    assert done.returncode == 0, done.stderr[-5000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_a_dataset_asks_for_workers_keeps_off_the_head_and_grows_with_the_cluster(seen):
    assert seen["asked_for_cpus"] and seen["only_workers_ran"] and seen["examples"] == 600


def test_the_raw_stream_outlives_its_coordinators_node(seen):
    assert seen["restarted"] and seen["same_batches"]


def test_tries_on_a_lost_node_are_not_the_chunks_doing(seen):
    assert seen["after_tries"] == ["goes on", "fails"] and seen["after_lost_nodes"] == "fails"
