import gzip
import json
import os
import pickle

from raypack.read import Selection, cut, list_inputs, locate, read
from raypack.read.formats import ranges
from tests.read.job import config_of, read_all, work_of

MIB = 1 << 20
LONG_FILE = (b"x" * 1022 + b"\n\n") * 2500  # 1,024 records to a block, on the odd lines


def stored(config):
    return json.loads(json.dumps(list_inputs(config).to_json()))


def test_ids_in_a_long_file_restart_in_each_block(write):
    path = write("a.txt", LONG_FILE)
    for chunk_mb in ("auto", 0.3):
        result = read_all(path, chunk_mb=chunk_mb)
        assert result.ids == [number // 1024 * MIB + number % 1024 for number in range(2500)]
        assert [place.place for place in result.places] == [f"line {2 * number + 1}" for number in range(2500)]


def test_stored_inputs_lead_back_to_every_kind_of_record(write, tmp_path):
    write("a.txt", LONG_FILE)
    write("b.txt.gz", gzip.compress(b"\na\n\n\nb"))
    write("c.csv", 'Title\n\nid,text\n1,"a\nb"\n2,c')
    write("d.json", '[{"text": "a"},\n{"text": "b"}]')
    result = read_all(tmp_path, repeat=2)
    found = locate(stored(config_of(tmp_path, repeat=2)), result.ids[::-1])[::-1]
    assert found == result.places
    lines = ["line 4999", "line 2", "line 5", "line 4", "line 6", "line 1, record 1", "line 2, record 2"]
    assert [place.place for place in found[-7:]] == lines


def test_a_file_that_is_gone_gives_an_approximate_place(write):
    path = write("a.txt", LONG_FILE)
    inputs = stored(config_of(path))
    os.remove(path)
    assert locate(inputs, [4, MIB + 7]) == [(path, "record 5"), (path, "near byte 1048576, 7 records on")]


def test_far_into_a_file_a_place_is_a_byte(write, monkeypatch):
    monkeypatch.setattr(ranges, "COUNT_LOCAL_BYTES", MIB)
    found = locate(stored(config_of(write("a.txt", LONG_FILE))), [1, 2 * MIB + 1])
    assert [place.place for place in found] == ["line 3", f"byte {2 * MIB + 1024}"]


def test_an_origin_stays_small(write):
    (work,) = work_of(config_of(write("a.txt.gz", gzip.compress(b"a\n\n" * 50_000 + b"a\n" * 50_000))))
    assert len(pickle.dumps(read(next(cut(work)), Selection({"text": "text"})).origin)) < 10_000
