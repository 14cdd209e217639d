"""Datasets, unfinished jobs, states and scripts of the first release."""

import json

import pytest

import raypack
from tests.store.released import EXPECTED, KEPT, config_of, contents, copy_of
from tests.train.steps import global_steps

FINISHED = ["chats", "buckets", "tensors", "split"]


def assert_resumes(source, name):
    expected = EXPECTED[name]
    loader = raypack.Loader(source, **expected["options"])
    loader.load_state_dict(expected["state"])
    for part in ("rest", "next_epoch"):
        assert json.loads(json.dumps(global_steps([loader], expected["column"]))) == expected[part] != []


@pytest.mark.parametrize("name", FINISHED)
def test_a_dataset_verifies_and_its_state_resumes(name, cli):
    assert cli("verify", KEPT / "written" / name)[0] == 0
    assert_resumes(KEPT / "written" / name, name)


def test_a_state_over_raw_text_resumes(cluster):
    assert_resumes(config_of("raw"), "raw")


@pytest.mark.parametrize("name", FINISHED)
def test_a_rerun_leaves_a_finished_dataset_as_it_is(name, tmp_path):
    config = copy_of(name, tmp_path)
    before = contents(tmp_path)
    assert raypack.run(config) == json.loads(before[f"{name}/_manifest.json"])
    assert contents(tmp_path) == before


def test_an_unfinished_job_keeps_its_chunks_and_ends_with_the_same_counts(tmp_path, cli):
    config = copy_of("unfinished", tmp_path)
    kept = {path: path.stat().st_mtime_ns for path in tmp_path.glob("unfinished/part-*")}
    manifest = raypack.run(config)
    assert manifest["counts"] == EXPECTED["unfinished"]["counts"] and len(manifest["shards"]) > len(kept) == 2
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    assert cli("verify", tmp_path / "unfinished")[0] == 0
