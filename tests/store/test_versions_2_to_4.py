"""Datasets of formats 2 to 4, and states over them, as released. Never write those folders again."""

import json
import shutil
from pathlib import Path

import pytest

import raypack
from raypack.examine.locate import step_records
from tests.load.steps import global_steps
from tests.store.released import assert_resumes, contents

HERE = Path(__file__).parent
DATASETS = {
    2: ["chats", "buckets", "texts", "more", "infill", "masked"],
    3: ["chats", "buckets", "ids", "tensors"],
    4: ["chats", "buckets", "split", "tensors"],
}


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Works in a copy of one version's folder, whose jobs have relative paths. Gives what its release loaded."""

    def kept(version):
        shutil.copytree(HERE / "version_1/inputs", tmp_path / "inputs")
        shutil.copytree(HERE / f"version_{version}", tmp_path, dirs_exist_ok=True)
        monkeypatch.chdir(tmp_path)
        return {name: own for path in tmp_path.glob("expected*") for name, own in json.loads(path.read_text()).items()}

    return kept


def rerun(name):
    return raypack.run(raypack.load_config(f"{name}.yaml", ["runner=local"]))


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version, names in DATASETS.items() for name in names]
)
def test_a_dataset_verifies_resumes_and_is_left_as_it_is_by_a_rerun(version, name, kept, cli):
    expected, before = kept(version), contents(name)
    assert cli("verify", name)[0] == 0
    if name in expected:
        assert_resumes(name, expected[name])
    returned, after = rerun(name), contents(name)
    manifests = [json.loads(files.pop("_manifest.json")) for files in (before, after)]
    assert returned == manifests[1] and returned["format_version"] == version
    del before["_inputs.json"], after["_inputs.json"]  # it takes the copied inputs' times
    for manifest in manifests if version >= 4 else ():  # these hold its checksum
        del manifest["files"]["_inputs.json"], manifest["checksum"]
    assert after == before and manifests[0] == manifests[1]


@pytest.mark.parametrize("version", [2, 4])
def test_a_state_over_a_mixture_resumes(kept, version):
    expected = kept(version)["mixture"]
    assert_resumes(raypack.load_mixture("mixture.yaml"), expected)


@pytest.mark.parametrize("version", [2, 4])
def test_a_state_over_raw_text_resumes(cluster, kept, version):
    expected = kept(version)["raw"]
    assert_resumes(raypack.load_config("raw.yaml"), expected)


def test_a_state_of_format_4_lists_its_steps_through_new_weights_an_append_and_another_batch_size(kept):
    expected = kept(4)["mixture"]
    for step, example_ids in enumerate(expected["past"]):
        records = step_records("mixture.yaml", expected["state"], step, whole_run=True)[2]
        assert [record["example_id"] for record in records] == example_ids


def test_a_list_of_exclusions_of_format_4_hides_the_same_examples(kept):
    expected = kept(4)["banned"]["first_epoch"]
    loader = raypack.Loader("mixture.yaml", global_batch_size=3, exclude="exclude.json")
    assert json.loads(json.dumps(global_steps([loader]))) == expected


def test_an_append_to_a_dataset_of_format_4_knows_the_records_of_its_commits(kept, cli):
    kept(4)
    before = json.loads(Path("grown/_manifest.json").read_text())
    known = Path("days/1.jsonl").read_text() + Path("days/2.jsonl").read_text()
    Path("days/3.jsonl").write_text(known + '{"text": "gull gull gull"}\n')
    after = raypack.run(raypack.load_config("grown.yaml", ["runner=local"]), append=True)
    assert after["counts"]["records_written"] == before["counts"]["records_written"] + 1
    assert after["shards"][:-1] == before["shards"] and cli("verify", "grown")[0] == 0


def test_a_damaged_dataset_of_format_2_is_written_anew_and_keeps_states_valid(kept, cli):
    expected = kept(2)["mixture"]
    min(Path("more").glob("part-*")).unlink()
    manifest = rerun("more")
    assert manifest["format_version"] == 4 and all("segment_bytes" in entry for entry in manifest["shards"])
    assert cli("verify", "more")[0] == 0
    assert_resumes(raypack.load_mixture("mixture.yaml"), expected)


def test_a_damaged_dataset_of_format_3_is_repaired_and_keeps_states_valid(kept, cli):
    expected = kept(3)["split"]
    lost, *others = sorted(Path("split").glob("part-*"))
    lost.unlink()
    before = {path: path.read_bytes() for path in others}
    rerun("split")
    assert {path: path.read_bytes() for path in others} == before != {} and cli("verify", "split")[0] == 0
    assert_resumes("split", expected)


def test_an_unfinished_job_of_format_2_starts_again_and_gives_the_same_steps(kept, cli):
    expected = kept(2)["unfinished"]
    assert rerun("unfinished")["counts"] == expected["counts"] and cli("verify", "unfinished")[0] == 0
    assert_resumes("unfinished", expected)


def test_a_format_2_manifest_that_is_cut_short_is_mended_and_keeps_states_valid(kept):
    expected = kept(2)["chats"]
    Path("chats/_manifest.json").write_text("{")
    rerun("chats")
    assert_resumes("chats", expected)
