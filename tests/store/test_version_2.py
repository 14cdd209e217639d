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
    assert contents(kept / name) == before


@pytest.mark.parametrize("name", ["chats", "buckets", "mixture", pytest.param("raw", marks=pytest.mark.slow)])
def test_a_state_resumes(name, kept, request):
    expected, source = EXPECTED[name], name
    if name == "raw":
        request.getfixturevalue("cluster")
        source = raypack.load_config("raw.yaml")
    elif name == "mixture":
        source = raypack.load_mixture("mixture.yaml")
    loader = raypack.Loader(source, **expected["options"])
    loader.load_state_dict(expected["state"])
    for part in ("rest", "next_epoch"):
        assert json.loads(json.dumps(global_steps([loader], expected["column"]))) == expected[part] != []
