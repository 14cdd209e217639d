import copy
import json

import pytest

import raypack
from raypack.errors import DatasetError, RaypackError
from raypack.examine.verify import problems
from raypack.examine.views import terminal
from raypack.examine.views.page import render_page
from raypack.store.manifest import StoredDataset, encode_manifest
from tests.samples import id_lists, ids_job, run, write_jsonl
from tests.store.released import contents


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
    path.write_bytes(encode_manifest(manifest))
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
@pytest.mark.long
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
        sealed = name == "_manifest.json" and path != ("format_version",)  # or only the checksum would be tried
        (folder / name).write_bytes(encode_manifest(damaged) if sealed else json.dumps(damaged).encode())
        for use in uses:
            try:
                use()
            except RaypackError:
                refused += 1
            except Exception as error:
                error.add_note(str(path))
                raise
    assert refused > 15


def test_every_flipped_bit_is_refused_by_name(settings, tmp_path):
    path = tmp_path / "out/_manifest.json"
    data = path.read_bytes()
    version = data.index(b'"format_version": 4') + len('"format_version": ')
    for at, bit in [*((at, at % 8) for at in range(0, len(data), 3)), *((version, bit) for bit in range(8))]:
        path.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
        with pytest.raises(DatasetError, match=r"_manifest.json is damaged"):
            StoredDataset(tmp_path / "out")


def test_other_line_endings_and_indentation_do_no_harm(settings, tmp_path):
    path = tmp_path / "out/_manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=4), newline="\r\n")
    assert not list(problems(StoredDataset(tmp_path / "out")))


def test_a_later_format_is_told_from_damage(settings, tmp_path):
    path = tmp_path / "out/_manifest.json"
    path.write_bytes(encode_manifest(json.loads(path.read_text()) | {"format_version": 5}))
    for call in (lambda: StoredDataset(tmp_path / "out"), lambda: run(settings)):
        with pytest.raises(DatasetError, match=r"has format_version 5.*Upgrade raypack"):
            call()


DAMAGE = {
    "units": lambda data: data.replace(b'"units": 1', b'"units": 0', 1),
    "seed": lambda data: data.replace(b'"seed": 0', b'"seed": 1'),
    "version": lambda data: data.replace(b'"format_version": 4', b'"format_version": 2'),
    "cut short": lambda data: data[:-200],
    "empty": lambda data: b"",
}


def stable_contents(folder):
    return {name: data for name, data in contents(folder).items() if "_timings" not in name}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_rerun_mends_it_and_leaves_the_whole_shards_alone(tmp_path, cli, damage):
    settings = ids_job(tmp_path, id_lists(200), output={"path": str(tmp_path / "out"), "validation": 0.2})
    manifest, expected, path = run(settings), stable_contents(tmp_path), tmp_path / "out/_manifest.json"
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    lost, cut, *others = sorted(tmp_path.glob("out*/part-*"))
    lost.unlink()
    cut.write_bytes(cut.read_bytes()[:-9])
    times = [own.stat().st_mtime_ns for own in others]
    status, _, message = cli("verify", tmp_path / "out")
    assert status == 1 and "_manifest.json is damaged" in message
    assert run(settings) == manifest and stable_contents(tmp_path) == expected
    assert [own.stat().st_mtime_ns for own in others] == times


@pytest.mark.parametrize("change", [{"seed": 1}, {"chunk_mb": 1}, {"layout": {"length": 64}}])
def test_another_job_does_not_take_it_for_its_own(tmp_path, change):
    settings, path = ids_job(tmp_path, id_lists(200)), tmp_path / "out/_manifest.json"
    run(settings)
    path.write_bytes(DAMAGE["seed"](path.read_bytes()))
    before = contents(tmp_path)
    with pytest.raises(DatasetError, match=r"cannot mend it: it gives .*--overwrite"):
        run(settings | change)
    assert contents(tmp_path) == before
    run(settings | change, overwrite=True)
    assert not list(problems(StoredDataset(tmp_path / "out")))


def test_a_rerun_mends_a_folder_whose_manifest_is_missing(settings, tmp_path):
    expected = stable_contents(tmp_path)
    (tmp_path / "out/_manifest.json").unlink()
    with pytest.raises(DatasetError, match=r"is missing\. Run its job again"):
        StoredDataset(tmp_path / "out")
    run(settings)
    assert stable_contents(tmp_path) == expected


@pytest.mark.parametrize("name", ["_inputs.json", "_bad_records.jsonl", "_tokenizer/vocab.txt"])
def test_a_changed_small_file_is_named_and_restored(settings, tmp_path, name):
    expected, path = stable_contents(tmp_path), tmp_path / "out" / name
    path.write_text(path.read_text().replace("in.jsonl", "on.jsonl").replace("b\n", "c\n"))
    assert list(problems(StoredDataset(tmp_path / "out"))) == [f"{name} does not match its checksum"]
    run(settings)
    assert stable_contents(tmp_path) == expected


def test_a_changed_list_of_inputs_names_no_wrong_file(settings, tmp_path, cli):
    path = tmp_path / "out/_inputs.json"
    path.write_text(path.read_text().replace("in.jsonl", "on.jsonl"))
    assert "on.jsonl" not in "".join(cli("inspect", tmp_path / "out", "--row", 0)[1:])
