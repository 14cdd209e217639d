import pytest

from raypack.errors import InputError
from tests.read.job import read_all


@pytest.mark.parametrize(
    "content",
    [
        "id,text\n1,a\n2,b\n",
        " ID , Text \n1,a\n2,b",
        'id, text\n1, a\n2, "b"\n',
        'id, text\n1, a\n2,"b"\n',
        "Quarterly export\n\nid,text\n1,a\n2,b\n",
        "Quarterly export,\n,\nid,text\n1,a\n,\n2,b\n,\n",
        "Text\nid;text\n1,5;a\n2,5;b\n",
        "Quarterly export\nMade by,Ann\n\nid,text\n1,a\n2,b\n",
        "Quarterly export\nFirst draft\nid,text\n1,a\n2,b\n",
        "Quarterly export\n\ntext\na\nb\n",
        "sep=;\nid;text\n1;a\n2;b\n",
        "id,text,\n1,a\n2,b,,\n",
        "text\na\nb\n",
        '"text"\r\n"a"\r\n"b"\r\n',
        "id|text\n1|a\n2|b\n",
    ],
)
def test_spreadsheet_habits_change_nothing(content, write):
    result = read_all(write("a.csv", content))
    assert (result.text, result.ids) == (["a", "b"], [0, 1])


def test_text_stays_text(write):
    values = ["NA", "null", "007", "2024-01-01", "1e3", " spaced ", "a\rb", '5" disk', ""]
    path = write("a.csv", "id,text\n" + "".join(f"1,{value}\n" for value in values))
    assert read_all(path).text == values
    assert read_all(path, {"text": "any"}).text == values


def test_quoted_newlines_cross_chunk_edges(write, chunk_mb):
    path = write("a.csv", "id,text\r\n" + '1,"a,\r\n\r\n""b""\n2,c"\r\n' * 40)
    result = read_all(path, chunk_mb=chunk_mb)
    assert result.text == ['a,\n\n"b"\n2,c'] * 40
    assert result.places[-1].place == "line 158"


def test_a_bare_quote_in_a_tsv_swallows_no_lines(write, chunk_mb):
    texts = ['"Well', "plain", 'I never"', '"Hi"', '"Hi," she said', '"', "last"] * 5
    path = write("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    assert read_all(path, chunk_mb=chunk_mb).text == texts


def test_bare_quotes_in_a_tsv_swallow_no_tab(write):
    assert read_all(write("a.tsv", 'text\tother\n"a\tb"\n')).text == ['"a']


def test_a_tsv_may_quote_a_newline_or_a_tab(write):
    assert read_all(write("a.tsv", 'id\ttext\n1\t"a\nb"\n2\t"c\td"\n')).text == ["a\nb", "c\td"]


def test_a_single_column_is_the_whole_line(write):
    assert read_all(write("a.csv", 'text\na, b; c\n"d, e"\n')).text == ["a, b; c", "d, e"]


@pytest.mark.parametrize(
    ("row", "reason"), [("2,b,c", "3 values, but the header on line 1 has 2"), ("2", "1 value"), ('2,"b', "not closed")]
)
def test_a_bad_row_keeps_its_neighbours(row, reason, write, chunk_mb):
    path = write("a.csv", f"id,text\n1,a\n{row}\n" + "3,c\n" * 50 + '4,"d"\n')
    with pytest.raises(InputError, match=f"line 3: .*{reason}"):
        read_all(path, chunk_mb=chunk_mb)
    assert read_all(path, on_bad_record="skip", chunk_mb=chunk_mb).text == ["a", *"c" * 50, "d"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id;body\n1;a\n", "Its columns are: 'id', 'body'"),
        ("id,body\n", "Its columns are: 'id', 'body'"),
        ("id,kind\n1,image\n2,text\n3,sound\n", "Its columns are: 'id', 'kind'"),
        ("text,text\na,b\n", "2 columns are called 'text'"),
        ("text,id\ra,1\r", "CR alone"),
        ("text,id\ra,1\n", "CR alone"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(content, message, write):
    with pytest.raises(InputError, match=message):
        read_all(write("a.csv", content), on_bad_record="skip")


@pytest.mark.parametrize(("content", "columns"), [("a\rb\r", ["text"]), ("a,1\rb,2\r", ["text", "id"])])
def test_lines_that_end_in_cr_alone_are_refused_without_a_header_too(content, columns, write):
    with pytest.raises(InputError, match="CR alone"):
        read_all(write("a.csv", content), columns=columns, on_bad_record="skip")


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("sentence\nfirst\nsecond\n\nText\nthird\n", 5),
        ("sentence\nfirst\nText, and more\nthird\n", 3),
        ("sentence\nfirst\nText, and more\n", 3),
        ("id,kind\n1,image\n\n2,text\n3,sound\n", 4),
        ("id,kind\n1,\n2,text\n3,sound\n", 3),
        ("id;kind\n1;image\ntext\n3;sound\n", 3),
        (",kind\n0,image\n1,text\n", 3),
    ],
)
def test_a_row_below_records_is_not_taken_for_the_header(content, line, write):
    with pytest.raises(InputError, match=f"has no column 'text'.* Line {line} may be a header"):
        read_all(write("a.csv", content), on_bad_record="skip")


def test_a_row_that_spells_more_columns_than_the_header_stays_a_record(write):
    path = write("a.csv", "text,kind\na,b\ntext,note\nc,d\n")
    assert read_all(path, {"text": "text", "note": "optional"}).text == ["a", "text", "c"]
