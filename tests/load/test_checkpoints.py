"""States in distributed checkpoints and other files, and the steps that `inspect` finds from them.

`states/` holds what releases saved over the data in tests/store. Never write it again.
"""

import json
import os
import pickle
import re
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
import yaml

import raypack
from raypack import files
from raypack.errors import ConfigError, DatasetError
from tests.load.steps import global_steps, load_distributed, save_distributed, through_checkpoint
from tests.samples import ROOT
from tests.store.released import assert_resumes

STATES = Path(__file__).parent / "states"
OLD = STATES / "distributed_version_2"
EXPECTED = {version: json.loads((STATES / f"version_{version}.json").read_text()) for version in (2, 3)}


@pytest.fixture(scope="module")
def copied(tmp_path_factory):
    folder, stored = tmp_path_factory.mktemp("kept"), ROOT / "tests/store"
    shutil.copytree(stored / "version_2", folder, dirs_exist_ok=True)
    shutil.copytree(stored / "version_1/inputs", folder / "inputs")
    shutil.copytree(stored / "version_1/dataset", folder / "format_1")
    return folder


@pytest.fixture(autouse=True)
def kept(copied, monkeypatch):
    monkeypatch.chdir(copied)


def stepped(source, steps, state=None, **options):
    loader = raypack.Loader(source, **{"global_batch_size": 4} | options)
    if state:
        loader.load_state_dict(state)
    while steps:
        steps -= len(list(islice(loader, steps)))
    return loader


@pytest.mark.parametrize("name", ["chats", "changed", "format_1"])
def test_released_states_resume_from_json_and_from_a_distributed_checkpoint(name):
    old = EXPECTED[2][name]
    assert raypack.read_state(OLD, name) == old["state"]
    for expected in (old, *filter(None, [EXPECTED[3].get(name)])):
        assert_resumes(old["source"], expected)


def test_so_do_those_over_raw_text(cluster):
    config, expected = raypack.load_config("raw.yaml"), EXPECTED[2]["raw"]
    assert raypack.read_state(OLD, "raw") == expected["state"]
    loader = raypack.Loader(config, **expected["options"])
    with pytest.raises(DatasetError, match="read_state"):
        load_distributed({"raw": loader}, OLD, partial=True)
    for state in (expected["state"], through_checkpoint(EXPECTED[3]["raw"]["state"], loader)):
        loader.load_state_dict(state)
        assert json.loads(json.dumps(global_steps([loader]))) == expected["rest"]


def test_a_state_over_raw_text_from_before_a_correction_of_its_job_is_refused_by_name(cluster):
    config = raypack.load_config("chats.yaml")
    state = stepped(config, 1, global_batch_size=2).state_dict()
    rest = json.loads(state["cursor"])
    lacking = rest["corrections"].pop()
    loader = stepped(config, 0, global_batch_size=2)
    with pytest.raises(DatasetError, match=f"predates a correction of {re.escape(lacking)}, so"):
        loader.load_state_dict(state | {"cursor": json.dumps(rest)})
    assert loader.step == 0
    loader.load_state_dict(state)
    assert loader.step == 1


@pytest.mark.parametrize("name", ["chats", "changed"])
def test_an_old_distributed_checkpoint_loaded_directly_fails_and_moves_nothing(name):
    loader = raypack.Loader(EXPECTED[2][name]["source"], **EXPECTED[2][name]["options"])
    with pytest.raises(BaseException, match="Missing key"):
        load_distributed({name: loader}, OLD)
    with pytest.raises(DatasetError, match=r"raypack\.read_state"):
        load_distributed({name: loader}, OLD, partial=True)
    assert (loader.epoch, loader.step) == (0, 0)


def test_format_1_loads_its_own_old_checkpoint_directly_and_no_other(tmp_path):
    loader = raypack.Loader("format_1", global_batch_size=2)
    save_distributed({"loader": EXPECTED[2]["chats"]["state"] | {"seed": loader.state_dict()["seed"]}}, tmp_path)
    with pytest.raises(DatasetError, match="other data"):
        load_distributed({"loader": loader}, tmp_path, partial=True)
    load_distributed({"format_1": loader}, OLD)
    assert json.loads(json.dumps(global_steps([loader]))) == EXPECTED[2]["format_1"]["rest"]


@pytest.mark.parametrize("partial", [False, True])
def test_a_run_with_changes_resumes_through_distributed_checkpoints_as_through_json(tmp_path, partial):
    more = raypack.Mixture(sources={"a.b": "more"})
    runs = [("texts", 3), ("mixture.yaml", {0: 4, 5: 2}), ("mixture.yaml", {0: 4, 5: 2}), (more, 5), ("texts", 2)]
    state = None
    for number, (source, size) in enumerate(runs):
        expected, loader = stepped(source, 0, state, global_batch_size=size), stepped(source, 0, global_batch_size=size)
        if state:
            load_distributed({"dataloader": loader}, tmp_path / str(number - 1), partial)
        steps = [[batch["input_ids"].tolist() for batch in islice(own, 2)] for own in (loader, expected)]
        assert steps[0] == steps[1] != []
        save_distributed({"dataloader": loader}, tmp_path / str(number))
        state = json.loads(json.dumps(expected.state_dict()))
        assert raypack.read_state(tmp_path / str(number)) == state
        assert not any(isinstance(value, dict | list) for value in state.values())


def test_a_state_is_a_plain_dict_that_can_be_saved_in_any_way(tmp_path):
    loader = stepped("mixture.yaml", 2)
    state = loader.state_dict()
    assert [state[key] for key in ("epoch", "step", "run_step", "global_batch_size", "seed")] == [0, 2, 2, 4, 0]
    assert type(state) is dict and yaml.safe_load(yaml.safe_dump(state)) == state
    torch.save(state, tmp_path / "state.pt")
    assert torch.load(tmp_path / "state.pt", weights_only=True) == state
    assert raypack.read_state(tmp_path / "state.pt") == state


def test_read_state_finds_the_training_loader_at_any_depth_and_does_not_guess(tmp_path):
    one, two, evaluation = (stepped("texts", n, evaluate=n == 3).state_dict() for n in (1, 2, 3))
    saved = {"model": {"w": torch.ones(2)}, "valid": evaluation, "loops": [{"data": one}, {"data": one}]}
    torch.save(saved, tmp_path / "last.ckpt")
    save_distributed(saved, tmp_path / "step-1")
    for path in (tmp_path / "last.ckpt", str(tmp_path / "step-1")):
        assert raypack.read_state(path) == one == raypack.read_state(path, "loops.1.data")
        assert raypack.read_state(path, "valid") == evaluation
    (tmp_path / "both.json").write_text(json.dumps({"a": one, "b": two}), encoding="utf-8-sig")
    with pytest.raises(ConfigError, match="key: a, b"):
        raypack.read_state(tmp_path / "both.json")
    with pytest.raises(ConfigError, match="no state under the key c"):
        raypack.read_state(tmp_path / "both.json", "c")


def test_read_state_names_what_is_wrong_with_a_path(tmp_path):
    save_distributed({"model": {"w": torch.ones(2)}}, tmp_path / "weights")
    shutil.copytree(OLD, tmp_path / "cut")
    (tmp_path / "cut/__0_0.distcp").write_bytes(b"PK")
    for path, words in {
        "absent": "No such file",
        ".": "not a finished distributed checkpoint",
        "weights": "holds no Loader's state",
        "weights/.metadata": "name its folder",
        "cut": "is damaged",
    }.items():
        with pytest.raises(raypack.RaypackError, match=words):
            raypack.read_state(tmp_path / path)


class MakesAFolderWhenUnpickled:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("place", ["metadata", "value", "file"])
def test_read_state_runs_no_code_from_a_checkpoint(tmp_path, place):
    code, path = MakesAFolderWhenUnpickled(tmp_path / "ran"), tmp_path / "checkpoint"
    saved = {"data": stepped("texts", 1).state_dict() | {"seed": code}}
    (torch.save if place == "file" else save_distributed)(saved, path)
    if place == "metadata":
        (path / ".metadata").write_bytes(pickle.dumps(code))
    with pytest.raises(raypack.RaypackError, match=r"mkdir|plain value"):
        raypack.read_state(path)
    assert not (tmp_path / "ran").exists()


def test_objects_beside_the_state_in_a_distributed_checkpoint_are_left_unread(tmp_path):
    state = stepped("texts", 1).state_dict()
    save_distributed(
        {"format_version": 1, "args": MakesAFolderWhenUnpickled(tmp_path / "ran"), "data": state}, tmp_path
    )
    assert raypack.read_state(tmp_path) == state and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["state.json", "last.ckpt", "step-1"])
def test_a_state_is_read_from_a_uri(tmp_path, s3_options, cli, name):
    state = stepped("texts", 1).state_dict()
    (tmp_path / "state.json").write_text(json.dumps(state))
    torch.save({"model": torch.ones(2), "data": state}, tmp_path / "last.ckpt")
    save_distributed({"model": torch.ones(2), "data": state}, tmp_path / "step-1")
    filesystem, bucket = files.open_location(f"s3://someone:hunter2@states{s3_options}")
    filesystem.create_dir(bucket)
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        files.write_whole(filesystem, f"{bucket}/{path.relative_to(tmp_path)}", [path.read_bytes()])
    uri = f"s3://someone:hunter2@states/{name}{s3_options}"
    assert raypack.read_state(uri) == state
    assert cli("inspect", "texts", "--state", uri) == cli("inspect", "texts", "--state", tmp_path / name)
    status, _, said = cli("inspect", "texts", "--state", uri.replace(name, "absent"))
    assert status and "s3://states/absent" in said and "hunter2" not in said


@pytest.mark.parametrize("source", ["chats", "format_1"])
def test_an_evaluation_resumed_at_its_last_step_has_nothing_left(source):
    steps = len(stepped(source, 0, evaluate=True))
    state = stepped(source, steps, evaluate=True).state_dict()
    resumed = stepped(source, 0, state, evaluate=True)
    assert (list(resumed), resumed.epoch, len(list(resumed))) == ([], 1, steps)
    assert len(list(stepped(source, 0, state, evaluate=True, restart=True))) == steps


class TestInspect:
    @pytest.fixture
    def listed(self, cli, tmp_path):
        def call(source, state, *options):
            (tmp_path / "state.json").write_text(json.dumps(state))
            status, out, err = cli("inspect", source, "--state", tmp_path / "state.json", "--json", *options)
            return err if status else [json.loads(line) for line in out.splitlines()]

        return call

    @pytest.mark.parametrize(
        ("source", "options"),
        [
            ("mixture.yaml", {"global_batch_size": {0: 30, 4: 25}}),
            ("chats", {"global_batch_size": 4, "drop_last": True}),
            ("format_1", {"global_batch_size": 4}),
        ],
    )
    def test_it_counts_steps_through_the_whole_run(self, listed, source, options):
        loader, records, states = raypack.Loader(source, **options), [], {}
        while loader.epoch < 3:
            for batch in loader:
                records.append(raypack.locate(source, batch["example_ids"], batch["source_ids"]))
                states[loader.epoch] = loader.state_dict()
        for step, expected in enumerate(records):
            assert listed(source, states[1], "--run-step", step) == expected

    def test_it_lists_steps_from_before_a_change(self, listed):
        before = stepped("chats", 1, global_batch_size=4).state_dict()
        resized = stepped("chats", 2, before, global_batch_size=3).state_dict()  # two steps an epoch, as before
        assert resized["epoch"] == 1
        assert listed("chats", resized, "--run-step", 0) == listed("chats", before, "--run-step", 0) != []
        assert listed("chats", resized, "--run-step", 2) == listed("chats", resized, "--step", 0) != []
        assert "not both" in listed("chats", before, "--run-step", 0, "--step", 0)

    def test_it_shows_the_text_of_a_step_in_a_distributed_checkpoint(self, cli):
        command = "inspect", "mixture.yaml", "--state", OLD, "--key", "changed", "--text"
        records = [json.loads(line) for line in cli(*command, "--json")[1].splitlines()]
        words = Path("inputs/vocab.txt").read_text().split()
        rows = [" ".join(words[token] for token in tokens) for _, tokens in EXPECTED[2]["changed"]["rest"][0]]
        assert " ".join(record["text"]["text"] for record in records) == " ".join(rows)
        assert f"text: {records[0]['text']['text']}" in cli(*command)[1]
        assert "--text needs --state" in cli("inspect", "chats", "--text")[2]
