"""A file format that this file alone defines: binary records of four 16-bit ids, cut by byte range."""

import numpy as np
import pytest

import raypack
from raypack.config.formats import FORMATS, FormatEntry
from raypack.errors import ConfigError, InputError
from raypack.read import list_inputs, locate
from raypack.read.formats.base import FileFormat, Fragment
from raypack.read.formats.columns import Parsed
from tests.samples import examples_of, run, stored_rows

RECORD_BYTES = 8
RECORDS = np.arange(1, 1201, dtype="<u2").reshape(-1, 4)


class QuadsFormat(FileFormat):
    compressible, cuttable, wording = False, True, "quad {number}"

    def cut_points(self, reader, source):
        return True

    def fragments(self, reader, request):
        part = request.part or range(reader.file.size)
        first, stop = (-(-edge // RECORD_BYTES) for edge in (part.start, part.stop))
        data = reader.at(first * RECORD_BYTES, (stop - first) * RECORD_BYTES)
        yield Fragment(np.arange(first, stop), data, len(data), self.wording)

    def parse(self, fragment, wanted):
        records = np.frombuffer(fragment.content, "<u2").reshape(-1, 4).tolist()
        faults = {index: "it holds the id 0" for index, ids in enumerate(records) if 0 in ids}
        return Parsed(dict.fromkeys(wanted, records), faults)

    def hash(self, hasher, fragment, columns):
        hasher.update(fragment.content)


@pytest.fixture
def job(tmp_path, monkeypatch):
    monkeypatch.setitem(FORMATS, "quads", FormatEntry(f"{__name__}:QuadsFormat", ("quad",)))
    RECORDS.tofile(tmp_path / "in.quad")
    settings = {"input": {"paths": str(tmp_path / "in.quad")}, "fields": {"ids": {"kind": "tokens"}}}
    return settings | {"layout": {"length": 32}, "chunk_mb": 0.0005, "output": {"path": str(tmp_path / "out")}}


def test_it_is_found_by_its_extension_cut_written_and_traced(job, tmp_path):
    assert len(run(job)["shards"]) == 5
    assert examples_of(stored_rows(tmp_path / "out")) == dict(enumerate(RECORDS.tolist()))
    assert locate(list_inputs(raypack.Config(**job)), [299]) == [(str(tmp_path / "in.quad"), "quad 300")]


def test_a_rerun_sees_its_changed_content_and_a_bad_record_is_named(job, tmp_path):
    run(job)
    np.where(RECORDS == 1000, 7, RECORDS).tofile(tmp_path / "in.quad")
    with pytest.raises(raypack.RaypackError, match="other input files"):
        run(job)
    np.where(RECORDS == 1000, 0, RECORDS).tofile(tmp_path / "in.quad")
    with pytest.raises(InputError, match=r"in\.quad, quad 250: it holds the id 0"):
        run(job, overwrite=True)


def test_the_config_and_the_messages_know_it(job, tmp_path):
    unnamed = str((tmp_path / "in.quad").rename(tmp_path / "in.bin"))
    with pytest.raises(InputError, match="ids or quads"):
        run(job | {"input": unnamed})
    with pytest.raises(ConfigError, match=r"input\.format: expected 'auto', 'jsonl', .* or 'quads'; got 'shard'"):
        run(job | {"input": {"paths": unnamed, "format": "shard"}})
    assert run(job | {"input": {"paths": unnamed, "format": "quads"}})["counts"]["records_written"] == 300
