"""Records and tokenizers from Python."""

import pyarrow as pa
import pytest

import raypack
from raypack.errors import ConfigError, DatasetError, InputError
from tests.samples import documents, examples_of, run, shard_bytes, stored_rows, text_job

TEXTS = [*documents(60), ""]
RECORDS = [{"text": text, "number": number} for number, text in enumerate(TEXTS)]


@pytest.fixture
def job(tmp_path, gpt2):
    return {"tokenizer": gpt2, "layout": {"length": 128}, "chunk_mb": 0.004, "output": {"path": tmp_path / "given"}}


def given(kind):
    import datasets
    import pandas

    makers = {"list": list, "generator": iter, "table": pa.Table.from_pylist, "frame": pandas.DataFrame}
    makers["dataset"] = lambda records: datasets.Dataset.from_list(records[::-1]).select(range(len(records))[::-1])
    makers["transformed"] = lambda records: datasets.Dataset.from_dict({"body": TEXTS}).with_transform(
        lambda batch: {"text": batch["body"]}
    )
    return makers[kind](RECORDS)


def assert_as_from_a_file(manifest, folder, gpt2):
    expected = run(text_job(folder, gpt2, TEXTS))["counts"]
    for key in ("records_read", "records_written", "records_dropped", "tokens_in", "tokens_written"):
        assert manifest["counts"][key] == expected[key]
    assert examples_of(stored_rows(folder / "given")) == examples_of(stored_rows(folder / "out"))
    assert sorted(path.name for path in folder.iterdir()) == ["given", "in.jsonl", "out"]


@pytest.mark.parametrize("kind", ["list", "generator", "table", "frame", "dataset", "transformed"])
def test_records_give_the_examples_and_account_of_a_file(job, kind, tmp_path, gpt2):
    manifest = run(job, records=given(kind))
    assert_as_from_a_file(manifest, tmp_path, gpt2)
    (place,) = raypack.locate(tmp_path / "given", [17])
    assert place["file"] == "<records>" and place["place"].endswith(" 18")
    assert run(job, records=given(kind))["shards"] == manifest["shards"]


@pytest.mark.parametrize("make", [list, pa.Table.from_pylist])
def test_other_records_never_pass_for_the_same(job, make, tmp_path):
    run(job, records=make([{"text": "one"}]))
    before = shard_bytes(tmp_path / "given")
    with pytest.raises(DatasetError, match="overwrite"):
        run(job, records=make([{"text": "two"}]))
    assert shard_bytes(tmp_path / "given") == before


def test_bad_records_are_named_or_skipped(job):
    import pandas

    records = [{"text": b"bytes", "image": object()}, {"text": object()}, {"text": 3}, {"text": "\ud83d"}]
    with pytest.raises(InputError, match="<records>, line 2"):
        run(job, records=records)
    counts = run(job | {"input": {"on_bad_record": "skip"}}, records=records, overwrite=True)["counts"]
    assert (counts["records_written"], counts["records_dropped"]) == (1, {"bad_record": 3})
    frame = pandas.DataFrame({"body": ["a", float("nan"), None]})
    counts = run(job | {"input": {"rename": {"body": "text"}}}, records=frame, overwrite=True)["counts"]
    assert counts["records_dropped"] == {"empty": 2}


@pytest.mark.parametrize(
    ("records", "message"), [("a.jsonl", "list of dicts"), ({"text": []}, "got dict"), (["a"], "got str"), ([], "none")]
)
def test_what_is_no_records_is_refused(job, records, message, tmp_path):
    with pytest.raises((ConfigError, InputError), match=message):
        run(job, records=records)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("library", ["transformers", "tokenizers"])
def test_a_tokenizer_object_brings_its_added_tokens(job, gpt2, library, tmp_path):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt2)
    tokenizer.add_tokens(["<mol>"])
    text = "a <mol> b"
    given = tokenizer if library == "transformers" else {"name": tokenizer.backend_tokenizer}
    run(job | {"tokenizer": given}, records=[{"text": text}])
    assert stored_rows(tmp_path / "given")[0]["input_ids"] == [*tokenizer.encode(text), 50256]
    assert raypack.Loader(tmp_path / "given", global_batch_size=1).vocab_size == 50258


def test_a_path_alone_is_an_input(tmp_path):
    short = {"tokenizer": "a", "input": "a.jsonl"}
    assert raypack.Config(**short) == raypack.Config(**short | {"input": {"paths": "a.jsonl"}})
    assert raypack.Config(**short | {"input": ["a", tmp_path]}).input.paths == ["a", str(tmp_path)]
    (tmp_path / "job.yaml").write_text(str(short))
    assert raypack.load_config(tmp_path / "job.yaml", ["input.repeat=2"]).input.paths == "a.jsonl"
