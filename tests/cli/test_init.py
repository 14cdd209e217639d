import gzip
import json
from pathlib import Path

import numpy as np
import pytest

import raypack
from tests.samples import jsonl

ASK, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
GPT2 = ["--tokenizer", "openai-community/gpt2"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "flags", "trained"),
    [
        ("a.jsonl", jsonl([{"id": "x1", "text": "Hello there"}]), [], "there"),
        ("no: #1.txt.gz", gzip.compress(b"Hello there\r\n", mtime=0), [], "there"),
        ("a.csv", '\ufeffExport\n\nn;Gedanke: "x"\n1;Hello there\n'.encode(), ["--text", 'Gedanke: "x"'], "there"),
        ("a.tsv", b"1e3\tn\nHello there\t7\n", [], "there"),
        ("a.jsonl", jsonl([{"conversations": [ASK, ANSWER], "system": "Be brief."}]), [], "⟦Because.<|im_end|>⟧"),
        ("a.json", json.dumps([{"instruction": "Add", "input": "1 2", "output": "3"}]).encode(), [], "1 2<|im_end|>"),
        ("a.jsonl", jsonl([{"Question": "Why?", "Answer": "Because."}]), GPT2, "Why?\\n⟦Because."),
        ("a.jsonl", jsonl([{"chosen": "Q: Why? A: So.", "rejected": "Q: Why? A: No."}]), [], "A:⟦ So."),
        ("a.jsonl", jsonl([{"chosen": [ASK, ANSWER], "rejected": [ASK, ANSWER | {"content": "No."}]}]), [], "⟦No."),
        ("a.jsonl", jsonl([{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}]), [], "⟦ 7⟧"),
        ("a.bin", np.arange(9, dtype="<u2").tobytes(), ["input.dtype=uint16"], "7 8⟧"),
    ],
)
def test_it_writes_a_job_that_runs_and_shows_the_first_example(cli, tmp_path, name, data, flags, trained):
    (tmp_path / name).write_bytes(data)
    status, out, log = cli("init", name, *flags)
    assert status == 0 and trained in out, out + log
    counts = raypack.run(raypack.load_config("job.yaml", ["runner=local"]))["counts"]
    assert counts["records_written"] == 1 and not counts.get("warnings")


def test_it_asks_where_it_cannot_tell_and_overwrites_nothing(cli, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl([{"en": "long " * 300, "de": "Hallo"}]))
    status, _, message = cli("init", "a.jsonl")
    assert (
        status == 1
        and "'de': 'Hallo'" in message
        and "--prompt COLUMN" in message
        and not list(tmp_path.glob("*.yaml"))
    )
    assert "no column 'fr'" in cli("init", "a.jsonl", "--text", "fr")[2]
    assert cli("init", "a.jsonl", "--prompt", "en", "--answer", "de", *GPT2)[0] == 0
    assert raypack.load_config("job.yaml").layout.length == 512
    written = (tmp_path / "job.yaml").read_text()
    assert (
        "exists already" in cli("init", "a.jsonl", "--text", "en")[2] and (tmp_path / "job.yaml").read_text() == written
    )


@pytest.mark.parametrize(("column", "too_long"), [("SMILES", "fail"), ("text", "split")])
def test_a_long_molecule_is_not_split(cli, tmp_path, column, too_long):
    (tmp_path / "a.csv").write_text(f"n,{column}\n1,CCO\n")
    assert cli("init", "a.csv")[0] == 0 and raypack.load_config("job.yaml").layout.too_long == too_long


def test_a_question_is_not_taken_for_the_text_where_its_answer_is_a_number(cli, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(jsonl([{"question": "How many?", "answer": 3}]))
    assert "do not tell what to train on" in cli("init", "a.jsonl")[2]


@pytest.mark.parametrize(
    ("name", "data"), [("a.jsonl", b'{"text": "a"}'), ("a.parquet", b"PAR1\xff"), ("a.en", b"a: b: c")]
)
def test_other_commands_point_to_init_when_given_data(cli, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert f"raypack init {name}" in cli("preview", name)[2]


def test_the_version_and_an_example_in_each_help(cli):
    from raypack.cli import app

    assert cli("--version")[1].startswith("raypack 0.")
    for name in (command.callback.__name__ for command in app.registered_commands):
        assert f"Example: raypack {name}" in cli(name, "--help")[1]


def job_for(cli, name, data, *flags):
    Path(name).write_bytes(data if isinstance(data, bytes) else jsonl(data))
    status, out, log = cli("init", name, *flags)
    assert status == 0, log
    return raypack.load_config("job.yaml", ["runner=local"]), out


CHOSEN = {"chosen": "Noon.", "rejected": "No."}
REVIEWS = b"".join(b"%d,A boat that sank %d times\n" % (number % 2, number) for number in range(6))


@pytest.mark.parametrize(
    ("name", "data", "flags", "fields"),
    [
        ("a.jsonl", [{"conversations": [ASK]} | CHOSEN], [], {"rejected": {"kind": "chat", "prompt": "conversations"}}),
        ("a.jsonl", [{"history": [ASK, ANSWER]}], ["--chat", "history"], {"messages": {"history": "auto"}}),
        (
            "a.jsonl",
            [
                {
                    "input": {"messages": [ASK]},
                    "preferred_output": [ANSWER],
                    "non_preferred_output": [ANSWER | {"content": "No."}],
                }
            ],
            [],
            {"chosen": {"prompt": "input.messages"}},
        ),
        (
            "a.jsonl",
            [{"messages": [ASK], "ground_truth": "18"}],
            [],
            {"prompt": {"generation_prompt": True}, "ground_truth": {"kind": "value"}},
        ),
        (
            "a.csv",
            b"id,smiles,solubility\n1,CCO,1.1\n2,CCN,-2\n",
            [],
            {"label": {"column": "solubility", "dtype": "float32"}},
        ),
        (
            "a.tsv",
            b"sentence1\tsentence2\tscore\nA boat.\tA ship.\t4\n",
            [],
            {"text": {"pair": "sentence2"}, "label": {"dtype": "float32"}},
        ),
        (
            "a.jsonl",
            [{"text": "Fine.", "labels": name} for name in ("good", "bad")],
            [],
            {"label": {"classes": "auto"}},
        ),
        ("a.csv", REVIEWS, [], {"text": {"column": "column_2"}, "label": {"column": "column_1", "classes": "auto"}}),
        ("a.csv", b"a,b,smiles\n1,,CCO\n0,1,CC\n", ["--label", "a", "--label", "b"], {"b": {"dtype": "float32"}}),
        ("a.jsonl", [{"tokens": ["In", "Rome"], "ner_tags": ["O", "LOC"]}], [], {"tags": {"role": "tags"}}),
        (
            "a.jsonl",
            [{"id": 7, "url": "https://a.b", "text": "Hi", "meta": {"score": 2}}],
            [],
            {"text": {"role": "causal"}},
        ),
    ],
)
def test_each_kind_of_file_gets_its_job_and_every_record_is_written(cli, name, data, flags, fields):
    config, out = job_for(cli, name, data, *flags)
    assert {
        field: {key: getattr(config.fields[field], key) for key in keys} for field, keys in fields.items()
    } == fields
    records = len(data) if isinstance(data, list) else data.count(b"\n") - (data != REVIEWS)
    assert raypack.run(config)["counts"]["records_written"] == records
    assert all(f"#   '{column}" in out for column in (data[0] if isinstance(data, list) else ()))


@pytest.mark.parametrize(
    ("record", "column"),
    [
        ({"text": "A long story.", "summary": "A story."}, "summary"),
        ({"smiles": "CCO", "mass": 46.1, "solubility": 1.5}, "solubility"),
        ({"problem": "Why?", "solution": "So and so.", "answer": "So."}, "solution"),
        ({"messages": [ASK, ANSWER], "other": [ASK, ANSWER, ASK, ANSWER]}, "other"),
    ],
)
def test_messages_and_likely_targets_are_not_left_out_without_a_question(cli, record, column):
    Path("a.jsonl").write_bytes(jsonl([record]))
    status, _, message = cli("init", "a.jsonl")
    assert status == 1 and repr(column) in message.partition("The columns, each")[0]


def test_a_folder_gives_its_training_files_and_a_length_that_loses_none_of_them(cli):
    Path("data").mkdir()
    for name, words in {"train-0": 3, "train-1": 700, "test-0": 3000}.items():
        Path(f"data/{name}.jsonl").write_bytes(jsonl([{"messages": [ASK, ANSWER | {"content": "so " * words}]}] * 2))
    status, out, _ = cli("init", "data")
    config = raypack.load_config("job.yaml", ["runner=local"])
    assert status == 0 and "test-0.jsonl" in out and (config.layout.length, config.layout.too_long) == (2048, "fail")
    assert raypack.run(config)["counts"]["records_written"] == 4


def test_the_job_is_written_where_only_the_stand_in_cannot_take_it(cli):
    call = ANSWER | {"tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": {}}}]}
    config, out = job_for(cli, "a.jsonl", [{"messages": [ASK, call]}])
    assert config.fields["messages"].kind == "chat" and "--tokenizer NAME" in out.splitlines()[-1]
