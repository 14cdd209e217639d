import random
import sys

import pytest

from tests.samples import run, write_jsonl


@pytest.fixture(scope="session")
def tuning_data(tmp_path_factory):
    """A folder with out/chat and out/preference: packed rows of a tiny vocabulary, with prompts."""
    folder, rng = tmp_path_factory.mktemp("tuning"), random.Random(0)
    (folder / "vocab.txt").write_text("\n".join(f"w{number}" for number in range(40)))

    def text(most):
        return "".join(f"w{rng.randrange(40)} " for _ in range(rng.randint(1, most)))

    records = [{"prompt": text(5), "chosen": text(12), "rejected": text(6)} for _ in range(24)]
    base = {"input": write_jsonl(folder / "in.jsonl", records), "tokenizer": {"vocab": folder / "vocab.txt"}}
    for name, fields in {"chat": ["chosen"], "preference": ["chosen", "rejected"]}.items():
        settings = {"fields": {field: {"prompt": "prompt"} for field in fields}, "layout": {"length": 32}}
        counts = run(base | settings | {"output": {"path": folder / "out" / name}})["counts"]
        assert counts["rows"] % 4 and 8 < counts["rows"] <= 12  # three steps, and the last is short
    return folder


@pytest.fixture
def workplace(tuning_data, tmp_path, monkeypatch):
    (tmp_path / "out").symlink_to(tuning_data / "out")
    monkeypatch.chdir(tmp_path)
    yield tmp_path
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
