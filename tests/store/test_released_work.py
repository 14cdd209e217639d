"""Datasets, unfinished jobs, states and scripts from the release with format 1."""

import json

import pytest

import raypack
from tests.store.released import EXPECTED, KEPT, assert_resumes, config_of, contents, copy_of

FINISHED = ["chats", "buckets", "tensors", "split"]


@pytest.mark.parametrize("name", FINISHED)
def test_a_dataset_verifies_and_its_state_resumes(name, cli):
    assert cli("verify", KEPT / "written" / name)[0] == 0
    assert_resumes(KEPT / "written" / name, EXPECTED[name])


def test_a_state_over_raw_text_resumes(cluster):
    assert_resumes(config_of("raw"), EXPECTED["raw"])


@pytest.mark.parametrize("name", FINISHED)
def test_a_rerun_leaves_a_finished_dataset_as_it_is(name, tmp_path):
    config = copy_of(name, tmp_path)
    before = contents(tmp_path)
    assert raypack.run(config) == json.loads(before[f"{name}/_manifest.json"])
    assert contents(tmp_path) == before


def test_an_unfinished_job_starts_again_and_ends_with_the_same_counts(tmp_path, cli):
    manifest = raypack.run(copy_of("unfinished", tmp_path, "runner=local"))
    assert manifest["counts"] == EXPECTED["unfinished"]["counts"] and manifest["format_version"] == 4
    assert cli("verify", tmp_path / "unfinished")[0] == 0


def test_keys_of_a_later_release_are_ignored_and_kept(tmp_path, cli):
    def extended(value, path=""):
        if isinstance(value, list):
            return [extended(item, path) for item in value]
        if not isinstance(value, dict):
            return value
        by_name = path.endswith(
            ("fields", "tokenizers", "sources", "dropped", "lengths", "_tokens", "roles", "templates")
        )
        later = {} if by_name and "shape" not in path else {"later": [1]}
        return {key: extended(item, f"{path}.{key}") for key, item in value.items()} | later

    config, folder = copy_of("chats", tmp_path), tmp_path / "chats"
    manifest = extended(json.loads((folder / "_manifest.json").read_text()))
    (folder / "_manifest.json").write_text(json.dumps(manifest))
    (folder / "_inputs.json").write_text(json.dumps(extended(json.loads((folder / "_inputs.json").read_text()))))
    assert cli("verify", folder)[0] == cli("inspect", folder, "--row", 0, "--html", tmp_path / "page.html")[0] == 0
    assert_resumes(folder, EXPECTED["chats"])
    assert raypack.Loader(folder, global_batch_size=2, transform={"dropout": 0.5}).vocab_size == 27
    assert raypack.run(config) == manifest
