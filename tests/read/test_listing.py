import json
import os

import pytest

from raypack.errors import InputError
from raypack.read import Inputs, list_inputs
from tests.read.job import config_of, read_all


@pytest.fixture
def listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def listed(paths, **settings):
        inputs = list_inputs(config_of(paths, **settings))
        names = [file.location for file in inputs.files], inputs.passed_over
        return tuple([name.removeprefix(f"{tmp_path}/") for name in part] for part in names)

    return listed


@pytest.mark.parametrize("path", ["data", "data/", "data/*", "data/**", "d*a", "data/**/*"])
def test_what_is_not_data_is_passed_over_and_said_to_be(path, write, listed):
    others = [".git/a.txt", ".hidden.jsonl", "README.txt", "_SUCCESS", "logo.png"]
    for name in ["b.jsonl", "a/z.txt", *others]:
        write(f"data/{name}", "x")
    assert listed(path) == (["data/a/z.txt", "data/b.jsonl"], ["data/.git/", *(f"data/{name}" for name in others[1:])])


def test_a_path_that_exists_is_no_pattern(write, listed):
    for name in ("my data [v2]/a[1].txt", "my data [v2]/a1.txt", "my data v/b.txt"):
        write(name, "x")
    assert listed("my data [v2]/a[1].txt")[0] == ["my data [v2]/a[1].txt"]
    assert listed("my data [v2]/a[0-9].txt")[0] == ["my data [v2]/a1.txt"]
    assert listed("my data [uv]/*.txt")[0] == ["my data v/b.txt"]


def test_paths_keep_their_order_and_no_file_comes_twice(write, listed):
    for name in ("a.txt", "b.txt", "_c.txt", "deep/er/d.txt"):
        write(name, "x")
    assert listed(["b.txt", "**/*.txt", "_c.txt"]) == (["b.txt", "a.txt", "deep/er/d.txt", "_c.txt"], [])


@pytest.mark.parametrize("path", [".", "**/*.parquet", "*/*", "*"])
def test_the_output_is_never_input(path, write, listed):
    write("in/a.parquet", "x")
    before = listed(path, output="out")
    for name in ("out/part-0.parquet", "out/_manifest.json", "out-validation/part-0.parquet"):
        write(name, "x")
    assert listed(path, output="out", validation=0.1) == before == (["in/a.parquet"], [])
    assert listed(path, output="out")[0] == ["in/a.parquet", "out-validation/part-0.parquet"]  # not this job's
    with pytest.raises(InputError, match="both input and output"):
        listed("out", output="out")


def test_links_are_followed_but_not_in_circles(write, listed):
    write("data/a.txt", "x")
    os.symlink(".", "data/again")
    os.symlink(write("elsewhere/b.txt", "x"), "data/b.txt")
    assert listed("data")[0] == listed("data/**/*.txt")[0] == ["data/a.txt", "data/b.txt"]
    os.remove("elsewhere/b.txt")
    with pytest.raises(InputError, match=r"b\.txt is a broken link"):
        listed("data")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("nowhere.txt", r"input\.paths: no file matches .*nowhere\.txt"),
        ("data/*.txt", "no file matches"),
        ("data/train.en/x", "no file matches"),
        ("data", r"only such as train\.en\. Set input\.format"),
        ("data/*.en", r"Set input\.format"),
    ],
)
def test_a_path_without_data_says_why(path, message, write, listed):
    write("data/train.en", "x")
    with pytest.raises(InputError, match=message):
        listed(path)


def test_a_folder_saved_by_datasets(tmp_path):
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_dict({"text": list("abcd")})
    datasets.DatasetDict(train=data, test=data).save_to_disk(tmp_path / "both", num_shards={"train": 2, "test": 1})
    datasets.load_from_disk(tmp_path / "both/train").map(lambda record: {"text": "cached"})
    assert list(tmp_path.glob("both/train/cache-*.arrow"))
    assert read_all(tmp_path / "both/train").text == list("abcd")
    with pytest.raises(InputError, match="splits train, test"):
        read_all(tmp_path / "both")


def test_the_stamp_follows_location_size_and_time_and_the_fingerprint_only_size(write, tmp_path):
    def look():
        inputs = list_inputs(config_of(tmp_path))
        return inputs.stamp, inputs.fingerprint

    os.utime(path := write("a.txt", "a"), (1, 1))
    seen = [look()]
    assert look() == seen[0]
    os.utime(path, (2, 2))
    seen.append(look())
    os.utime(write("a.txt", "ab"), (2, 2))
    seen.append(look())
    os.rename(path, tmp_path / "b.txt")
    assert [len(set(kind)) for kind in zip(*seen, look(), strict=True)] == [4, 2]


def test_inputs_survive_json(write):
    inputs = list_inputs(config_of(write("a.txt", "four"), repeat=2.5))
    assert Inputs.from_json(json.loads(json.dumps(inputs.to_json()))) == inputs
    assert inputs.estimated_bytes == 10
