"""The same records, saved in every way, read the same and get the same ids."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.read.job import read_all

TEXTS = [f"{text} {number}" for number in range(8) for text in ("é😀", 'a "b", c; d', "\u2028\x85", "\\ ]} \0", "NA")]
OBJECTS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in OBJECTS).encode()
LINES = "\n".join(TEXTS) + "\n"
TABLE = pa.Table.from_pylist(OBJECTS)


def zstd(data):
    return pa.compress(data, "zstd", asbytes=True)


def in_two(compress):
    return compress(JSONL[:333]) + compress(JSONL[333:])


def parquet(table=TABLE, **options):
    pq.write_table(table, sink := io.BytesIO(), **options)
    return sink.getvalue()


def arrow(new):
    with new(sink := io.BytesIO(), TABLE.schema) as writer:
        writer.write_table(TABLE, max_chunksize=30)
    return sink.getvalue()


def delimited(**options):
    csv.writer(sink := io.StringIO(), **options).writerows([("id", "text"), *enumerate(TEXTS)])
    return sink.getvalue()


def typed(type):
    return parquet(pa.table({"text": TABLE["text"].cast(type)}))


TWINS = {
    "plain.jsonl": JSONL,
    "escaped.ndjson": "\n".join(map(json.dumps, OBJECTS)),
    "UPPER.JSONL.GZ": gzip.compress(JSONL),
    "lines named.json": JSONL,
    "bom.jsonl": codecs.BOM_UTF8 + JSONL,
    "two boms.jsonl": codecs.BOM_UTF8 + JSONL.replace(b"\n", b"\n" + codecs.BOM_UTF8, 1),
    "crlf.jsonl": JSONL.replace(b"\n", b"\r\n"),
    "blank lines.jsonl": b"\n" + JSONL.replace(b"\n", b"\n \t\r\n\n"),
    "indented.jsonl": b"  " + JSONL.replace(b"\n", b" \n "),
    "utf-16.jsonl": JSONL.decode().encode("utf-16"),
    "utf-16-be.jsonl.gz": gzip.compress(codecs.BOM_UTF16_BE + JSONL.decode().encode("utf-16-be")),
    "utf-32.txt": LINES.encode("utf-32"),
    "members.jsonl.gz": in_two(gzip.compress),
    "frames.jsonl.zst": in_two(zstd),
    "streams.jsonl.bz2": in_two(bz2.compress),
    "streams.jsonl.xz": in_two(lzma.compress),
    "array.json": json.dumps(OBJECTS),
    "array named.jsonl": json.dumps(OBJECTS, indent=2),
    "array by line.json": "[" + ",\n".join(map(json.dumps, OBJECTS)) + "]\n",
    "objects.json": "\n".join(json.dumps(record, indent=1) for record in OBJECTS),
    "plain.txt": LINES,
    "crlf and blanks.txt": codecs.BOM_UTF8 + LINES.replace("\n", "\r\n\r\n").encode(),
    "commas.csv": delimited(),
    "semicolons.csv": delimited(delimiter=";"),
    "all quoted.csv.gz": gzip.compress(delimited(quoting=csv.QUOTE_ALL).encode()),
    "tabs.tsv": delimited(delimiter="\t"),
    "tabs named.csv": delimited(delimiter="\t").encode("utf-16"),
    "plain.parquet": parquet(),
    "row groups.parquet": parquet(row_group_size=3, use_dictionary=False),
    "large.parquet": typed(pa.large_string()),
    "binary.parquet": typed(pa.binary()),
    "view.parquet": typed(pa.string_view()),
    "dictionary.parquet": parquet(pa.table({"text": TABLE["text"].dictionary_encode()})),
    "stream.arrow": arrow(pa.ipc.new_stream),
    "file.feather": arrow(pa.ipc.new_file),
}


@pytest.mark.parametrize("name", TWINS)
def test_twins_give_the_same_records(name, write, chunk_mb):
    result = read_all(write(name, TWINS[name]), chunk_mb=chunk_mb)
    assert result.text == TEXTS
    assert result.ids == list(range(len(TEXTS)))
    assert result.chunks == 1 if chunk_mb == "auto" else result.chunks > 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.txt", "a.txt.gz", "a.jsonl.zst", "a.parquet"])
def test_an_empty_file_is_one_chunk_of_no_records(name, write):
    result = read_all(write(name, b""))
    assert (result.text, result.chunks) == ([], 1)


def test_formats_mix_in_one_folder(write, tmp_path, chunk_mb):
    names = sorted(["plain.jsonl", "commas.csv", "plain.parquet", "members.jsonl.gz", "array.json"])
    for name in names:
        write(name, TWINS[name])
    result = read_all(tmp_path, chunk_mb=chunk_mb)
    assert result.text == TEXTS * 5
    assert result.ids == [slot << 40 | place for slot in range(5) for place in range(len(TEXTS))]
