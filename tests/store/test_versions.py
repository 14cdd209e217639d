"""version_1/ holds released work in format 1. Never write it again: every later release must open it as it is."""

import json
import shutil
from pathlib import Path

import pytest

import raypack
from raypack.errors import DatasetError
from tests.load.steps import global_steps

KEPT = Path(__file__).parent / "version_1"


def test_a_version_1_dataset_opens_whole(cli):
    assert cli("verify", KEPT / "dataset")[0] == 0
    segment = json.loads(cli("inspect", KEPT / "dataset", "--row", 0, "--json")[1])["segments"][0]
    assert segment["text"] == {"text": "<bos> the tide comes in <eos>"}
    batch = next(iter(raypack.Loader(KEPT / "dataset", global_batch_size=1, evaluate=True)))
    assert batch["input_ids"].tolist() == [[1, 18, 19, 7, 11, 2, 1, 18, 16, 12, 22, 2]]
    assert batch["weight"].tolist() == [[0.0, 1.5]]


def test_a_version_1_state_resumes_on_the_same_rows_with_the_same_dropout():
    loader = raypack.Loader(KEPT / "dataset", global_batch_size=2, seed=5)
    loader.load_state_dict(json.loads((KEPT / "state.json").read_text()))
    rest = json.loads(json.dumps(global_steps([loader], "noised_input_ids")))
    assert rest == json.loads((KEPT / "rest_of_epoch.json").read_text()) != []


@pytest.fixture
def edited(tmp_path):
    def edited(change):
        shutil.copytree(KEPT / "dataset", tmp_path / "copy")
        manifest = json.loads((tmp_path / "copy/_manifest.json").read_text())
        change(manifest)
        (tmp_path / "copy/_manifest.json").write_text(json.dumps(manifest))
        return tmp_path / "copy"

    return edited


def test_a_newer_format_is_refused(edited):
    with pytest.raises(DatasetError, match=r"format_version 5.*Upgrade raypack"):
        raypack.Loader(edited(lambda manifest: manifest.update(format_version=5)), global_batch_size=1)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda manifest: manifest["counts"].update(records_read=99), "does not balance"),
        (lambda manifest: manifest["counts"].update(tokens_written=1), "fields add up to"),
        (lambda manifest: manifest["shards"].pop(), "is not in the manifest"),
        (lambda manifest: manifest["shape"]["fields"][0].update(length=4), "whose length is 4"),
        (lambda manifest: manifest.pop("shards"), "is damaged"),
    ],
)
def test_verify_checks_the_manifest_against_the_rows(edited, cli, change, words):
    status, _, message = cli("verify", edited(change))
    assert status == 1 and words in message
