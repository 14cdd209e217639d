"""Work that released versions stored. Never write those folders again: every later release must open them as they are.

Version 1 knew an input by its path and time, so its jobs name HOME, and `restore_inputs` puts the inputs back there.
"""

import json
import os
import shutil
import uuid
from pathlib import Path

import raypack
from raypack.store.manifest import StoredDataset
from tests.load.steps import global_steps

KEPT = Path(__file__).parent / "version_1"
HOME, TIME = Path("/tmp/raypack-version-1"), 1_700_000_000
EXPECTED = json.loads((KEPT / "expected.json").read_text())


def restore_inputs(home=HOME):
    home.mkdir(parents=True, exist_ok=True)
    for path in (KEPT / "inputs").iterdir():
        there = home / path.name
        if not (there.exists() and there.stat().st_mtime == TIME and there.read_bytes() == path.read_bytes()):
            copy = shutil.copy(path, home / uuid.uuid4().hex)  # another test run may be reading the file
            os.utime(copy, (TIME, TIME))
            os.replace(copy, there)


def config_of(name, *overrides):
    restore_inputs()
    return raypack.load_config(KEPT / f"jobs/{name}.yaml", overrides)


def copy_of(name, folder, *overrides):
    """Copies a written dataset to `folder/name`, and gives the config that would write it there."""
    for path in (KEPT / "written").glob(f"{name}*"):
        shutil.copytree(path, folder / path.name)
    return config_of(name, f"output.path={folder / name}", *overrides)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_resumes(source, expected):
    loader = raypack.Loader(source, **expected["options"])
    loader.load_state_dict(expected["state"])
    for part in ("rest", "next_epoch"):
        draws_anew = loader.epoch > 0 and _holds_tensors(source) and expected["state"]["format_version"] < 4
        steps = json.loads(json.dumps(global_steps([loader], expected["column"])))
        if draws_anew:  # those releases gave the stored draw in every epoch
            assert _without_draws(steps) == _without_draws(expected[part]) != []
        else:
            assert steps == expected[part] != []


def _holds_tensors(source):
    return isinstance(source, str | Path) and Path(source).is_dir() and StoredDataset(source).form == "tensors"


def _without_draws(steps):
    return [[(example_ids, len(tokens)) for example_ids, tokens in step] for step in steps]
