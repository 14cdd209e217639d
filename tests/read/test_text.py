import gzip

import pytest

from raypack.errors import ConfigError, InputError
from tests.read.job import read_all

PAIR = {"en": "text", "de": "text"}


def test_only_a_newline_ends_a_line(write, chunk_mb):
    aligned = {"en": write("a.en", "a\rb\nc\u2028d\x85e\n"), "de": write("a.de.gz", gzip.compress(b"x\r\ny"))}
    assert read_all(None, PAIR, aligned=aligned, chunk_mb=chunk_mb).columns == {
        "en": ["a\rb", "c\u2028d\x85e"],
        "de": ["x", "y"],
    }


@pytest.mark.parametrize("lines", [3, 100_000])
def test_lines_that_end_in_cr_alone_are_refused(write, lines, chunk_mb):
    content = "One line.\r\r" * lines
    path = write("a.txt", content)
    for settings in ({}, {"format": "lines"}, {"separator": "blank_line"}, {"on_bad_record": "skip"}):
        with pytest.raises(InputError, match=r"a\.txt: lines end in CR alone"):
            read_all(path, chunk_mb=chunk_mb, **settings)
    with pytest.raises(InputError, match="CR alone"):
        read_all(None, PAIR, aligned={"en": path, "de": write("a.de", content)}, chunk_mb=chunk_mb)
    assert read_all(path, format="documents").text == [content]


def test_aligned_files_keep_blank_lines_and_stay_in_step(write, chunk_mb):
    en = ["" if number % 7 == 0 else "word " * (number % 30) + "." for number in range(200)]
    de = [str(number) for number in range(200)]
    aligned = {"en": write("a.en", "\n".join(en)), "de": write("a.de", "\n".join(de))}
    result = read_all(None, PAIR, aligned=aligned, chunk_mb=chunk_mb)
    assert result.columns == {"en": en, "de": de}
    assert result.ids == list(range(200))


def test_unequal_aligned_files_give_both_counts(write, chunk_mb):
    aligned = {"en": write("a.en", "a\n" * 1200), "de": write("a.de", "b\n" * 70)}
    with pytest.raises(InputError, match=r"a\.en has 1,200, but .*a\.de has 70"):
        read_all(None, PAIR, aligned=aligned, chunk_mb=chunk_mb, on_bad_record="skip")


def test_a_bad_aligned_line_drops_its_pair_and_names_its_file(write):
    aligned = {"en": write("a.en", "a\nb\nc\n"), "de": write("a.de", b"x\n\xff\nz\n")}
    result = read_all(None, PAIR, aligned=aligned, on_bad_record="skip")
    assert result.columns == {"en": ["a", "c"], "de": ["x", "z"]}
    assert [bad[:2] for bad in result.bad] == [(aligned["de"], "line 2")]


def test_aligned_globs_pair_up_in_order(write, tmp_path):
    for name in ("1.en", "2.en", "1.de", "2.de"):
        write(name, name)
    aligned = {"en": tmp_path / "*.en", "de": tmp_path / "*.de"}
    assert read_all(None, PAIR, aligned=aligned).columns == {"en": ["1.en", "2.en"], "de": ["1.de", "2.de"]}
    write("3.en", "x")
    with pytest.raises(InputError, match="en has 3, de has 2"):
        read_all(None, PAIR, aligned=aligned)


def test_a_document_is_a_whole_file(write, tmp_path, chunk_mb):
    write("a.md", "\ufeffone\r\n\r\ntwo\r\n")
    write("b.py", "")
    write("c.gz", gzip.compress(b"x\n" * 500))
    write("d", b"fine\n\xff")
    result = read_all(tmp_path, format="documents", chunk_mb=chunk_mb, on_bad_record="skip")
    assert result.text == ["one\n\ntwo\n", "", "x\n" * 500]
    assert "on its line 2" in result.bad[0].reason


def test_lines_give_the_column_text(write):
    path = write("a.txt", "007\n")
    assert read_all(path, {"body": "any", "tools": "optional"}, rename={"text": "body"}).columns == {
        "body": ["007"],
        "tools": [None],
    }
    with pytest.raises(InputError, match=r"no column 'body'\. Its columns are: 'text'"):
        read_all(path, {"body": "text"})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "gb18030"])
def test_other_encodings_are_read_when_named(encoding, write, chunk_mb):
    path = write("a.txt", ("a coffee\ncafé\n" * 30).encode(encoding))
    assert read_all(path, encoding=encoding, chunk_mb=chunk_mb).text == ["a coffee", "café"] * 30
    with pytest.raises(InputError, match=r"input\.encoding"):
        read_all(path, chunk_mb=chunk_mb, encoding="utf-16" if "16" in encoding else "auto")


def test_a_broken_utf16_character_spoils_only_its_line(write):
    path = write("a.txt", "a\n\ud800b\nc".encode("utf-16", "surrogatepass"))
    result = read_all(path, on_bad_record="skip")
    assert (result.text, result.bad[0].place) == (["a", "c"], "line 2")


@pytest.mark.parametrize("encoding", ["klingon", "base64"])
def test_an_unknown_encoding_names_its_key(encoding, write):
    with pytest.raises(ConfigError, match=r"input\.encoding"):
        read_all(write("a.txt", "a"), encoding=encoding)
