"""Datasets of format 2 and states of version 2, as their first release stored them. Never write that folder again."""

import json
import shutil
from pathlib import Path

import pytest

import raypack
from tests.store.released import assert_resumes, contents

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


@pytest.mark.parametrize("name", ["chats", "buckets"])
def test_a_state_over_a_dataset_resumes(name, kept):
    assert_resumes(name, EXPECTED[name])


def test_a_state_over_a_mixture_resumes(kept):
    assert_resumes(raypack.load_mixture("mixture.yaml"), EXPECTED["mixture"])


def test_a_state_over_raw_text_resumes(cluster, kept):
    assert_resumes(raypack.load_config("raw.yaml"), EXPECTED["raw"])
