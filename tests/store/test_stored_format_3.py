"""What the last release of format 3 stored, beyond what `test_versions_2_to_4.py` reads. Never write it again."""

import json
from pathlib import Path

import pytest

import raypack
from raypack.errors import DatasetError
from tests.store.released import assert_resumes, restore_inputs

STORED = Path(__file__).parent / "version_3"
EXPECTED = json.loads((STORED / "expected_more.json").read_text())


@pytest.mark.parametrize("name", ["split", "split-validation", "fanned", "values"])
def test_a_dataset_verifies_and_its_state_resumes(name, cli):
    assert cli("verify", STORED / name)[0] == 0
    assert_resumes(STORED / name, EXPECTED[name])


def test_a_state_over_a_mixture_whose_weights_were_changed_resumes(monkeypatch):
    monkeypatch.chdir(STORED)
    assert_resumes("mixture.yaml", EXPECTED["mixture"])


def test_a_dataset_of_format_2_that_was_repaired_in_format_3_keeps_its_states(cli):
    older = STORED.parent / "version_2"
    mixture = raypack.load_mixture(older / "mixture.yaml")
    sources = {"texts": older / "texts", "more": STORED / "repaired"}
    assert cli("verify", STORED / "repaired")[0] == 0
    expected = {name: entry for path in older.glob("expected*") for name, entry in json.loads(path.read_text()).items()}
    assert_resumes(raypack.Mixture(**mixture.model_dump() | {"sources": sources}), expected["mixture"])


def test_value_fields_come_back_as_they_were_stored():
    batch = next(iter(raypack.Loader(STORED / "values", global_batch_size=12, evaluate=True)))
    for name, values in EXPECTED["values"]["values"].items():
        assert (batch[name] if name == "url" else batch[name].tolist()) == values


def test_the_ids_of_a_map_that_doubled_some_records_lead_to_their_lines():
    restore_inputs(Path("/tmp/raypack-version-3/inputs"))  # where the dataset says that they are
    ids, places = zip(*EXPECTED["fanned"]["places"], strict=True)
    assert tuple(record["place"] for record in raypack.locate(STORED / "fanned", ids)) == places


def test_an_unfinished_job_is_not_taken_for_a_dataset():
    with pytest.raises(DatasetError, match="unfinished"):
        raypack.Loader(STORED / "unfinished", global_batch_size=2)
