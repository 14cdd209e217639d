"""Writes records in each input format. A new format is one entry in WRITERS."""

import csv
import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tests.random_jobs.maps import CHANGES

FLAT = ("csv", "tsv", "lines")  # the formats that hold only text, and so have no null and no nested key


def spell(record, format_, renamed, chats):
    """A record as its file holds it. `renamed` gives the file's name for a column, and `chats` is a chat's spelling."""
    spelled = {}
    for name, value in record.items():
        if name == CHANGES:
            parts = [spell(part, format_, {}, chats) for part in (value if isinstance(value, list) else [value or {}])]
            value = json.dumps(parts if isinstance(value, list) else None if value is None else parts[0])
        elif isinstance(value, list) and isinstance(value[0], dict) and chats != "plain":
            speakers = {"user": "human", "assistant": "gpt", "system": "system"}
            share_gpt = [{"from": speakers[message["role"]], "value": message["content"]} for message in value]
            value = share_gpt if chats == "sharegpt" else json.dumps(value)
        if format_ in FLAT:
            spelled[renamed.get(name, name)] = value if isinstance(value, str) else json.dumps(value)
        elif name.endswith(".inner"):
            spelled[name.removesuffix(".inner")] = {"inner": value}
        else:
            spelled[renamed.get(name, name)] = value
    return spelled


def _save(chance, path, text):
    data = (chance.one_of("", "", "", "\ufeff") + text.replace("\n", chance.one_of("\n", "\n", "\r\n"))).encode()
    suffix = chance.one_of("", "", "", "", ".gz", ".zst")
    packed = {"": data, ".gz": gzip.compress(data), ".zst": pa.compress(data, "zstd", asbytes=True)}[suffix]
    Path(path + suffix).write_bytes(packed)
    return path + suffix


def _save_lines(chance, path, lines):
    text, places = "", []
    for line in lines:
        text += "\n" * chance.happens(0.05)
        places.append(text.count("\n") + 1)
        text += line + "\n"
    return _save(chance, path, text if chance.happens(0.8) else text[:-1]), places


def _jsonl(chance, stem, records):
    escaped = chance.happens(0.3)
    return _save_lines(chance, stem + ".jsonl", [json.dumps(record, ensure_ascii=escaped) for record in records])


def _lines(chance, stem, records):
    return _save_lines(chance, stem + ".txt", [record["text"] for record in records])


def _json(chance, stem, records):
    text = json.dumps(records, ensure_ascii=chance.happens(0.3), indent=chance.one_of(None, 1))
    return _save(chance, stem + ".json", text), list(range(1, len(records) + 1))


def _table(records):
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: [record.get(name) for record in records] for name in names})


def _parquet(chance, stem, records):
    pq.write_table(_table(records), stem + ".parquet", row_group_size=chance.one_of(2, 5, 100))
    return stem + ".parquet", list(range(1, len(records) + 1))


def _arrow(chance, stem, records):
    table = _table(records)
    with chance.one_of(pa.ipc.new_file, pa.ipc.new_stream)(stem + ".arrow", table.schema) as writer:
        writer.write_table(table, max_chunksize=chance.one_of(3, 100))
    return stem + ".arrow", list(range(1, len(records) + 1))


def _csv(chance, stem, records):
    text = io.StringIO()
    quoting = chance.one_of(csv.QUOTE_MINIMAL, csv.QUOTE_ALL)
    writer = csv.DictWriter(text, records[0], delimiter=chance.one_of(*",,;|"), lineterminator="\n", quoting=quoting)
    writer.writeheader()
    writer.writerows(records)
    return _save(chance, stem + ".csv", text.getvalue()), list(range(2, len(records) + 2))


def _tsv(chance, stem, records):
    rows = [list(records[0]), *([record[name] for name in records[0]] for record in records)]
    text = "".join("\t".join(row) + "\n" for row in rows)
    return _save(chance, stem + ".tsv", text), list(range(2, len(records) + 2))


# Each takes the path without its extension, and gives the file's path and each record's place.
WRITERS = {
    "jsonl": _jsonl,
    "json": _json,
    "parquet": _parquet,
    "arrow": _arrow,
    "csv": _csv,
    "tsv": _tsv,
    "lines": _lines,
}
