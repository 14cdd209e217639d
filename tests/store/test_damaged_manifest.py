import copy
import json

import pytest

import raypack
from raypack.errors import DatasetError, RaypackError
from raypack.job.verify import problems
from raypack.report import terminal
from raypack.report.page import render_page
from raypack.store.manifest import StoredDataset
from tests.samples import run, write_jsonl


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "vocab.txt").write_text("a\nb\n")
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a b <eos>"}, {"text": "b"}, {"text": 1}])
    settings = {
        "input": {"paths": source, "on_bad_record": "skip"},
        "tokenizer": {"vocab": str(tmp_path / "vocab.txt")},
    }
    settings |= {"layout": {"length": 8}, "output": {"path": str(tmp_path / "out")}}
    run(settings)
    return settings


@pytest.mark.parametrize(
    ("key", "name"),
    [("tokenizer", "../../vocab.txt"), ("tokenizer", "/etc/hostname"), ("tokenizer/../..", "vocab.txt")],
)
def test_no_file_outside_the_folder_is_read(settings, tmp_path, key, name):
    path = tmp_path / "out/_manifest.json"
    manifest = json.loads(path.read_text())
    manifest["tokenizers"][key] = manifest["tokenizers"]["tokenizer"] | {"files": ["vocab.txt", name]}
    path.write_text(json.dumps(manifest))
    for call in (lambda: StoredDataset(tmp_path / "out"), lambda: run(settings)):
        with pytest.raises(DatasetError, match=r"damaged: .*a name inside the folder.*tokenizers"):
            call()
    assert run(settings, overwrite=True)["counts"]["rows"] == 1 and (tmp_path / "vocab.txt").exists()


def places(value, path=()):
    items = value.items() if isinstance(value, dict) else enumerate(value[:1]) if isinstance(value, list) else ()
    for key, item in items:
        yield (*path, key), item
        yield from places(item, (*path, key))


@pytest.mark.parametrize("name", ["_manifest.json", "_inputs.json"])
def test_a_wrong_type_anywhere_does_no_harm_or_is_named(settings, tmp_path, name):
    folder, refused = tmp_path / "out", 0
    original = json.loads((folder / name).read_text())

    def look(dataset):
        terminal.show_summary(dataset)
        terminal.show_details(dataset)
        return list(problems(dataset)), render_page(dataset)

    uses = [
        lambda: look(StoredDataset(folder)),
        lambda: list(raypack.Loader(folder, global_batch_size=1, transform={"dropout": 0.5})),
        lambda: run({"input": {"dataset": str(folder)}, "output": {"path": str(tmp_path / "again")}}, overwrite=True),
        lambda: run(settings),
    ]
    for path, value in places(original):
        damaged = parent = copy.deepcopy(original)
        for key in path[:-1]:
            parent = parent[key]
        parent[path[-1]] = 7 if isinstance(value, list | dict) else [{}]
        (folder / name).write_text(json.dumps(damaged))
        for use in uses:
            try:
                use()
            except RaypackError:
                refused += 1
            except Exception as error:
                error.add_note(str(path))
                raise
    assert refused > 15
