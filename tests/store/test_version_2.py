"""Datasets of format 2 and states of version 2, as their first release stored them. Never write that folder again."""

import json
import shutil
from pathlib import Path

import pytest

import raypack
from tests.store.released import contents
from tests.train.steps import global_steps

KEPT = Path(__file__).parent / "version_2"
EXPECTED = json.loads((KEPT / "expected.json").read_text())
DATASETS = ["chats", "buckets", "texts", "more"]


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Works in a copy, whose jobs have relative paths."""
    shutil.copytree(KEPT.with_name("version_1") / "inputs", tmp_path / "inputs")
    shutil.copytree(KEPT, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_verifies_and_a_rerun_leaves_it_as_it_is(name, kept, cli):
    before = contents(kept / name)
    assert cli("verify", name)[0] == 0
    assert raypack.run(raypack.load_config(f"{name}.yaml")) == json.loads(before["_manifest.json"])
    after = contents(kept / name)
    del before["_inputs.json"], after["_inputs.json"]  # it takes the copied inputs' times
    assert after == before


def assert_resumes(source, name):
    expected = EXPECTED[name]
    loader = raypack.Loader(source, **expected["options"])
    loader.load_state_dict(expected["state"])
    for part in ("rest", "next_epoch"):
        assert json.loads(json.dumps(global_steps([loader], expected["column"]))) == expected[part] != []


@pytest.mark.parametrize("name", ["chats", "buckets"])
def test_a_state_over_a_dataset_resumes(name, kept):
    assert_resumes(name, name)


def test_a_state_over_a_mixture_resumes(kept):
    assert_resumes(raypack.load_mixture("mixture.yaml"), "mixture")


def test_a_state_over_raw_text_resumes(cluster, kept):
    assert_resumes(raypack.load_config("raw.yaml"), "raw")
