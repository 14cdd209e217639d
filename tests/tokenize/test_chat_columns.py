"""The columns beside a chat: those that are read by default, and those that matter and are not read."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypack.config import Config
from raypack.errors import InputError
from raypack.job.corrections import corrections
from raypack.job.fingerprint import fingerprint_parts
from raypack.job.prepare import prepare
from tests.samples import run, write_jsonl
from tests.tokenize.real_templates import AGAIN, ANSWER, ASK, LAST, TOOLS, say, write_tokenizer
from tests.tokenize.support import Stage
from tests.tokenize.test_traces import texts

SYSTEM, PAIRS, CHAT = say("system", "Usystem"), [["Uone Utwo", "Aone Atwo"]], [AGAIN, LAST]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"), "qwen2_5")


@pytest.fixture
def stage_with(tokenizer):
    return lambda **field: Stage(tokenizer=tokenizer, fields={"chat": {"kind": "chat", **field}})


@pytest.fixture
def text(stage_with):
    """The text of one record, which must give no finding."""

    def text(chat=CHAT, field=(), **columns):
        stage = stage_with(**dict(field))
        examples = stage(chat=[chat], **{name: [value] for name, value in columns.items()})
        assert not examples.origin.counts.warnings
        return texts(stage, examples)[0]

    return text


def findings(stage, **columns):
    """The kinds of finding about one record."""
    return set(stage(**{name: [value] for name, value in columns.items()}).origin.counts.warnings)


@pytest.mark.parametrize("system", ["Usystem", [{"type": "text", "text": "Usystem"}], {"parts": [{"text": "Usystem"}]}])
def test_the_system_column_is_read(text, system):
    assert text(system=system) == text([SYSTEM, *CHAT])


def test_the_history_column_is_read_and_not_trained_on(text, stage_with):
    stage = stage_with()
    assert text(history=PAIRS) == text([ASK, ANSWER, *CHAT])
    assert stage.trained(stage(chat=[CHAT], history=[PAIRS]), "chat") == ["Alast.<|im_end|>"]


def test_the_tools_column_is_read(text):
    assert json.dumps(TOOLS[0]) in text(tools=TOOLS)


@pytest.mark.parametrize(
    "columns",
    [
        {"system": "Usystem\n"},
        {"history": PAIRS},
        {"history": [SYSTEM, ASK, ANSWER, *CHAT]},
        {"system_prompt": "Usystem"},
    ],
)
def test_a_repeat_counts_once(text, columns):
    assert text([SYSTEM, ASK, ANSWER, *CHAT], **columns) == text([SYSTEM, ASK, ANSWER, *CHAT])


def test_tools_that_the_system_message_spells_count_once(text):
    chat = [say("system", f"<tools>{json.dumps(TOOLS)}</tools>"), *CHAT]
    assert text(chat, tools=TOOLS) == text(chat)


@pytest.mark.parametrize(("key", "value"), [("system", "Other"), ("history", [["Other", "turns"]])])
def test_a_conflict_stops_and_names_the_key(text, key, value):
    with pytest.raises(InputError, match=rf"differ\. .* fields\.chat\.{key}: null"):
        text([SYSTEM, ASK, ANSWER, *CHAT], **{key: value})


def test_earlier_turns_in_an_unknown_spelling_stop(text):
    with pytest.raises(InputError, match="its history is neither"):
        text(history="User: Hi\nAssistant: Hello")


@pytest.mark.parametrize(("key", "value"), [("system", "Usystem"), ("history", PAIRS), ("tools", TOOLS)])
def test_null_turns_the_reading_off(text, key, value):
    assert text(field={key: None}, **{key: value}) == text()


@pytest.mark.parametrize(
    "columns",
    [
        {"system": 3, "tools": ["hammer", "saw"], "history": [{"edited": "2026-01-05"}]},
        {"system": {"os": "linux"}, "tools": "none", "history": ["created", "edited"]},
        {"id": "a1", "url": "https://example.com/cat.png", "image": "python:3.11", "images": []},
        {"meta": {"model": {"name": "big", "parameters": {"top_p": 1}}, "links": ["https://example.com/a.mp4"]}},
        {"expected_calls": [{"type": "function", "function": {"name": "weather", "arguments": "{}"}}]},
        {"rejected": [ASK, say("assistant", "cat.png")]},
    ],
)
def test_ordinary_metadata_changes_nothing(text, columns):
    assert text(**columns) == text()


def test_a_column_that_a_field_has_is_not_read_again(tokenizer):
    fields = {"chat": {"kind": "chat"}, "system": {"kind": "value"}}
    columns = {"chat": [CHAT], "system": ["Usystem"]}
    stage = Stage(columns, tokenizer=tokenizer, fields=fields)
    assert "Usystem" not in texts(stage, stage(**columns))[0]


@pytest.mark.parametrize(
    ("columns", "kind"),
    [
        ({"apis": TOOLS}, "unread_tools"),
        ({"apis": json.dumps([TOOLS[0]["function"]])}, "unread_tools"),
        ({"request": {"available": TOOLS}}, "unread_tools"),
        ({"photo": "pets/cat.JPG"}, "unread_images"),
        ({"scan": {"bytes": b"\x89PNG" + bytes(40), "path": None}}, "unread_images"),
        ({"files": ["data:image/png;base64," + "A" * 40]}, "unread_images"),
        ({"images": [[0, 255], [255, 0]]}, "unread_images"),
        ({"link": "https://example.com/cat.png", "chat": [say("user", "<image> What?"), LAST]}, "unread_images"),
        ({"clip": {"array": [0.1], "sampling_rate": 8000}}, "unread_audio"),
        ({"clips": ["a.mp4"]}, "unread_videos"),
        ({"system_prompt": "Usystem"}, "unread_system"),
        ({"chat_template_kwargs": {"enable_thinking": False}}, "unread_template_argument"),
    ],
)
def test_a_column_that_matters_is_found_under_any_name(stage_with, columns, kind):
    assert findings(stage_with(), **{"chat": CHAT} | columns) == {kind}


def test_tools_that_the_template_cannot_show_are_a_finding(tmp_path):
    stage = Stage(tokenizer=write_tokenizer(tmp_path, "smollm2"), fields={"chat": {"kind": "chat"}})
    assert findings(stage, chat=CHAT, tools=TOOLS) == {"unread_tools"}


@pytest.mark.parametrize(
    ("field", "chosen", "rejected", "kinds"),
    [
        ({"kind": "chat"}, [ANSWER], [LAST], {"no_prompt"}),
        ({"kind": "chat"}, [ASK, ANSWER], [ASK, LAST], set()),
        ({}, "Red", "Blue", {"no_prompt"}),
        ({}, "Colour? Red", "Colour? Blue", set()),
    ],
)
def test_a_pair_needs_a_prompt(tokenizer, field, chosen, rejected, kinds):
    stage = Stage(tokenizer=tokenizer, fields={"chosen": field, "rejected": field})
    assert findings(stage, chosen=chosen, rejected=rejected) == kinds


def job(folder, tokenizer, records, suffix="jsonl", field=(), **settings):
    path = folder / f"in.{suffix}"
    if suffix == "parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            cells = [[value if isinstance(value, str) else json.dumps(value) for value in r.values()] for r in records]
            csv.writer(file).writerows([list(records[0]), *cells])
    else:
        write_jsonl(path, records)
    fields = {"chat": {"kind": "chat", **dict(field)}}
    return {
        "input": path,
        "tokenizer": tokenizer,
        "fields": fields,
        "allow": "unread_images",
        "output": {"path": folder / "out"},
    } | settings


@pytest.mark.parametrize("suffix", ["jsonl", "parquet", "csv"])
def test_unread_columns_are_found_in_every_format(tmp_path, tokenizer, suffix):
    records = [{"chat": CHAT, "id": number, "photos": photos} for number, photos in enumerate([[], ["cat.png"]])]
    assert run(job(tmp_path, tokenizer, records, suffix))["counts"]["warnings"] == {"unread_images": 1}


def test_a_nested_column_that_is_read_is_no_finding(tmp_path, tokenizer):
    records = [{"request": {"messages": CHAT, "tools": TOOLS}}]
    field = {"column": "request.messages", "tools": "request.tools"}
    assert not run(job(tmp_path, tokenizer, records, field=field))["warnings"]


def test_chats_with_other_system_columns_are_no_copies(tmp_path, tokenizer):
    records = [{"chat": CHAT, "system": system} for system in ("One", "Two", "Two", None, "")]
    assert run(job(tmp_path, tokenizer, records, dedup=True))["counts"]["records_dropped"] == {"duplicate": 2}


@pytest.mark.parametrize("off", [{"system": None}, {"tools": None}, {"history": None}, {"turns": "together"}])
def test_auto_and_off_share_a_fingerprint_and_each_lacks_a_correction_of_the_other(tmp_path, off):
    tokenizer = write_tokenizer(tmp_path / "tokenizer", "qwen3")
    settings = job(tmp_path, tokenizer, [{"chat": CHAT}])
    auto, other = (prepare(Config(**settings | {"fields": {"chat": {"kind": "chat", **field}}})) for field in ({}, off))
    assert fingerprint_parts(*auto) == fingerprint_parts(*other)
    assert len(set(corrections(auto[0], auto[1].inputs)) ^ set(corrections(other[0], other[1].inputs))) == 2
