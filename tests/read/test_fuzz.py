"""Any cut points give the same records as a slow, obvious reading of the whole file."""

import csv
import gzip
import io
import json
from unittest import mock

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from raypack.errors import InputError
from raypack.read.formats import ranges
from tests.read.job import read_all

fuzz = settings(
    derandomize=True, database=None, max_examples=150, deadline=None, suppress_health_check=list(HealthCheck)
)
chunk_sizes = st.integers(1, 80).map(lambda size: size / 2**20)


def text_of(*parts, most=40):
    return st.lists(st.sampled_from(parts), max_size=most).map("".join)


@fuzz
@given(
    text_of("a", "é", "😀", "\n", "\n", "\r", " ", "\u2028", "word " * 5),
    chunk_sizes,
    st.integers(4, 40),
    st.booleans(),
)
def test_lines(write, content, chunk_mb, block, bom):
    lines = [(number, line.removesuffix("\r")) for number, line in enumerate(content.split("\n"), 1)]
    expected = [(f"line {number}", line) for number, line in lines if line.strip(" \r")]
    data = ("\ufeff" * bom + content).encode()
    later_lines = content.lstrip(" \r").split("\r")[1:]
    ends_lines_with_cr = "\n" not in content and any(line[:1].strip(" ") for line in later_lines)
    with mock.patch.object(ranges, "BLOCK", block):
        for path in (write("a.txt", data), write("a.txt.gz", gzip.compress(data))):
            if ends_lines_with_cr:
                with pytest.raises(InputError, match="CR alone"):
                    read_all(path, chunk_mb=chunk_mb)
                continue
            result = read_all(path, chunk_mb=chunk_mb)
            assert [(place.place, text) for place, text in zip(result.places, result.text, strict=True)] == expected
            assert result.ids == read_all(path).ids == sorted(set(result.ids))


@fuzz
@given(st.lists(text_of("a", '"', ",", ";", "\n", " ", "\t", most=8)), chunk_sizes, st.sampled_from(",;"))
def test_csv_as_the_csv_module_writes_it(write, texts, chunk_mb, delimiter):
    rows = [("id", "text", "copy"), *((number, text, f"_{text}") for number, text in enumerate(texts))]
    csv.writer(sink := io.StringIO(), delimiter=delimiter).writerows(rows)
    assert read_all(write("a.csv", sink.getvalue()), chunk_mb=chunk_mb).text == texts


@fuzz
@given(st.lists(text_of("a", '"', "\\", "]", "}", "{", ",", "\n", most=8)), chunk_sizes, st.sampled_from([None, 1]))
def test_json_arrays(write, texts, chunk_mb, indent):
    content = json.dumps([{"other": [{text: [text]}], "text": text} for text in texts], indent=indent)
    assert read_all(write("a.json", content), chunk_mb=chunk_mb).text == texts


@pytest.mark.parametrize(
    ("name", "start", "parts"),
    [
        ("a.csv", "id,text\n", ("a", '"', '""', ",", "\n", "\r", " ", "1,b\n")),
        ("a.tsv", "id\ttext\n", ("a", '"', '""', "\t", "\n", "\r", " ", "1\tb\n")),
        ("a.json", '[{"text":"a"}', (',{"text":"b"}', *'{}[]",\\\n1')),
        ("a.jsonl", '{"text":"a"}\n', ('{"text":"b"}', '{"text":"b"}\n', '{"text":', "\n", *'{}[]",\\\r')),
    ],
)
@fuzz
@given(data=st.data(), chunk_mb=chunk_sizes)
def test_broken_files_read_the_same_at_any_chunk_size(write, name, start, parts, data, chunk_mb):
    path = write(name, start + data.draw(text_of(*parts, most=25)))

    def outcome(chunk_mb):
        try:
            result = read_all(path, chunk_mb=chunk_mb, on_bad_record="skip")
        except InputError as error:
            return str(error)
        return result.text, result.ids, result.places, result.bad

    assert outcome(chunk_mb) == outcome("auto")
