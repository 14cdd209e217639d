"""A manifest lists the corrections that may touch its job, and no others."""

import pytest

from tests.samples import run

JSON, CSV = '{"ids": [1, 2], "é": 1}', 'ids,é\n"[1, 2]",1'


@pytest.mark.parametrize(
    ("name", "content", "source", "expected"),
    [
        ("a.jsonl", JSON, {}, []),
        ("a.jsonl", JSON, {"where": ["é", "==", 1]}, ["JSON keys that are not ASCII"]),
        ("a.jsonl", JSON, {"map": dict}, ["example ids under a map"]),
        ("a.csv", CSV, {"where": ["é", "==", 1]}, ["the search for a CSV file's header"]),
        ("a.csv", CSV, {"columns": ["ids", "é"]}, []),
    ],
)
def test_corrections_of_reading(tmp_path, name, content, source, expected):
    (tmp_path / name).write_text(content, encoding="utf-8")
    settings = {"input": {"paths": tmp_path / name} | source, "fields": {"ids": {"kind": "tokens"}}}
    listed = run(settings | {"output": {"path": tmp_path / "out"}})["corrections"]
    assert [words for words in listed if "where" not in words] == expected
