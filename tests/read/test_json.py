import json

import pytest

from raypack.errors import InputError
from tests.read.job import read_all


def lines(*records):
    return "".join(f"{record if isinstance(record, str) else json.dumps(record)}\n" for record in records)


def test_unused_fields_may_hold_anything(write, chunk_mb):
    others = ["1", '"one"', "NaN", "[-Infinity]", "1e999", "9" * 40, '"\\ud800"', "[" * 200 + "]" * 200]
    path = write("a.jsonl", lines({"text": "0"}, *(f'{{"x": {other}, "text": "2024-01-01"}}' for other in others)))
    assert read_all(path, chunk_mb=chunk_mb).text == ["0"] + ["2024-01-01"] * len(others)


def test_a_lone_surrogate_becomes_the_replacement_character(write):
    path = write("a.jsonl", lines({"text": "a\ud83d 😀", "chat": [{"content": "\udc00"}]}))
    assert read_all(path).text == ["a\ufffd 😀"]
    assert read_all(path, {"chat": "any"}).columns == {"chat": [[{"content": "\ufffd"}]]}


def test_values_stay_as_parsed(write):
    values = [{"a": 1}, {"b": "2024-01-01"}, 7, 7.0, None, 2**70]
    result = read_all(write("a.jsonl", lines(*({"v": value} for value in values))), {"v": "any", "w": "optional"})
    assert repr(result.columns) == repr({"v": values, "w": [None] * 6})


def test_null_and_empty_text_are_passed_on(write):
    assert read_all(write("a.jsonl", lines({"text": None}, {"text": ""}, {"text": "a"}))).text == [None, "", "a"]


def test_a_dotted_key_wins_over_a_nested_one(write):
    path = write("a.jsonl", lines({"meta": {"body": "a"}}, {"meta": {"body": "x"}, "meta.body": "b"}, {"meta": None}))
    assert read_all(path, {"meta.body": "text"}).columns == {"meta.body": ["a", "b", None]}
    assert read_all(path, rename={"meta.body": "text"}).text == ["a", "b", None]


def test_keys_may_hold_quotes_and_spaces(write):
    name = 'the "text" \\ é'
    assert read_all(write("a.jsonl", lines({name: "a"})), {name: "any"}).columns == {name: ["a"]}


def test_rename_may_swap_columns(write):
    path = write("a.jsonl", lines({"a": "1", "b": "2"}))
    assert read_all(path, {"a": "text", "b": "any"}, rename={"a": "b", "b": "a"}).columns == {"a": ["2"], "b": ["1"]}


def test_a_wrong_column_lists_those_present_even_under_skip(write, chunk_mb):
    path = write("a.jsonl", lines(*[{"Text": "a", "meta": {"id": 1}}] * 20))
    with pytest.raises(InputError, match=r"no column 'text'.*'Text', 'meta', 'meta.id'. Did you mean 'Text'"):
        read_all(path, on_bad_record="skip", chunk_mb=chunk_mb)


def test_records_that_lack_a_key_are_bad_at_any_chunk_size(write, chunk_mb):
    path = write("a.jsonl", lines(*[{"other": 1}] * 40, {"text": "a"}, *[{"other": 1}] * 40))
    result = read_all(path, on_bad_record="skip", chunk_mb=chunk_mb)
    assert (result.text, len(result.bad)) == (["a"], 80)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"text": "a"} {"text": "b"}', "trailing characters"),
        (b'{"text": [7]}', "'text' is a list, not text; messages need a field of kind: chat"),
        (b'{"text": 7}', "'text' is a number, not text"),
        (b'["text"]', "a list, not a JSON object"),
        (b'{"text": "\xff"}', "invalid UTF-8"),
        (b'{"text": "a", "unused": "\xff"}', "invalid UTF-8"),
        (b'{"text": "a", "unused": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_stops_the_job_or_is_listed(line, reason, write, chunk_mb):
    good = b'{"text": "good"}\n\n' * 10
    path = write("a.jsonl", good + line + b"\n" + good)
    chunk_mb = chunk_mb if len(line) < 100 else "auto"
    with pytest.raises(InputError, match=rf"a\.jsonl, line 21: .*{reason}"):
        read_all(path, chunk_mb=chunk_mb)
    result = read_all(path, chunk_mb=chunk_mb, on_bad_record="skip")
    assert result.text == ["good"] * 20
    assert result.ids == [*range(10), *range(11, 21)]
    assert [bad[:2] for bad in result.bad] == [(path, "line 21")]


def test_a_bad_item_of_an_array_is_named_by_line_and_number(write, chunk_mb):
    path = write("a.json", '[\n{"text": "a"}, {"text": oops},\n 7, {"text": "b"}]')
    result = read_all(path, on_bad_record="skip", chunk_mb=chunk_mb)
    assert result.text == ["a", "b"]
    assert [bad.place for bad in result.bad] == ["line 2, record 2", "line 3, record 3"]


@pytest.mark.parametrize("end", ["", ",", ', {"text": "b', ', {"text": "b"', ', {"text": "b}\n]', "}"])
def test_a_broken_array_is_never_taken_for_whole(end, write, chunk_mb):
    result = read_all(write("a.json", '[{"text": "a"}' + end), on_bad_record="skip", chunk_mb=chunk_mb)
    assert (result.text, len(result.bad)) == (["a"], 1)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.csv"])
def test_a_30_mb_word_is_read(name, write):
    word = "w" * 30_000_000
    content = {"jsonl": '{"text": "%s"}', "json": '[{"text": "%s"}]', "txt": "%s", "csv": 'id,text\n1,"%s"'}[name[2:]]
    assert [len(text) for text in read_all(write(name, content % word)).text] == [len(word)]


@pytest.mark.parametrize("escaped", [False, True])
@pytest.mark.parametrize("how", ["text", "any", "optional"])
def test_keys_in_any_script_are_read(write, how, escaped):
    record = {"é": "a", "entrée": "b", "вопрос": "c", "答え": "d", "🙂": "e", "task": "f"}
    path = write("a.jsonl", json.dumps(record, ensure_ascii=escaped))
    assert read_all(path, dict.fromkeys(record, how)).columns == {key: [value] for key, value in record.items()}


def test_what_only_python_writes_is_read_as_python_reads_it(write):
    values = [
        float("nan"),
        float("inf"),
        -float("inf"),
        -1.5,
        0.0,
        2**70,
        'NaN " -Infinity \\',
        "\\ud83d 🙂",
        {"NaN": 1},
    ]
    path = write("a.jsonl", json.dumps({"text": values}))
    assert repr(read_all(path, {"text": "any"}).text) == repr([values])


@pytest.mark.parametrize("number", ["-NaN", "1NaN", "NaN1", "--Infinity", "nan"])
def test_a_misspelled_constant_is_no_number(write, number):
    with pytest.raises(InputError, match="line 1: not valid JSON"):
        read_all(write("a.jsonl", f'{{"text": {number}}}'), {"text": "any"})
