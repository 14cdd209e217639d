import gzip
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypack import files
from raypack.errors import InputError
from raypack.files import retries
from raypack.read import list_inputs
from tests.read.job import config_of, read_all, work_of

TEXTS = [f"record {number:030}" for number in range(60)]
JSONL = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()


@pytest.fixture(scope="module")
def s3(s3_options):
    """Turns a key into a URI with credentials, on a server on loopback."""

    def uri(key):
        return f"s3://someone:hunter2@corpus/{key}{s3_options}"

    filesystem, bucket = files.open_location(uri(""))
    filesystem.create_dir(bucket)
    pq.write_table(pa.table({"text": TEXTS}), parquet := io.BytesIO(), 10, compression="none")
    objects = {"my data/a[1].jsonl": JSONL, "my data/b.jsonl.gz": gzip.compress(JSONL), "my data/_SUCCESS": b""}
    objects |= {"my data/deep/c.parquet": parquet.getvalue(), "bad.jsonl": JSONL + b"oops\n"}
    objects |= {f"small/{number:02}.txt": text.encode() for number, text in enumerate(TEXTS[:20])}
    for key, content in objects.items():
        with filesystem.open_output_stream(f"{bucket}/{key}", compression=None) as file:
            file.write(content)
    return uri


@pytest.mark.parametrize("chunk_mb", ["auto", 0.001])
def test_a_folder_of_every_kind(s3, chunk_mb):
    assert read_all(s3("my data/"), chunk_mb=chunk_mb).text == TEXTS * 3


def test_globs_and_runs_of_small_objects(s3):
    result = read_all(s3("sm*/??.txt"))
    assert (result.text, result.chunks) == (TEXTS[:20], 1)
    assert read_all([s3("my data/**/*.parquet"), s3("my data/a[1].jsonl")]).text == TEXTS * 2


def test_no_credential_is_shown_or_stored(s3):
    config = config_of(s3("my data"))
    inputs = list_inputs(config)
    assert inputs.passed_over == ["s3://corpus/my data/_SUCCESS"]
    shown = [json.dumps(inputs.to_json()), repr(inputs), *(work.describe() + repr(work) for work in work_of(config))]
    for key, message in (("bad.jsonl", "line 61"), ("missing.jsonl", "no file matches")):
        with pytest.raises(InputError, match=message) as error:
            read_all(s3(key), chunk_mb=0.001)
        shown.append(str(error.value))
    assert not [text for text in shown if "hunter2" in text or "someone" in text]
    assert list_inputs(config_of(s3("my data").replace("hunter2", "rotated"))).fingerprint == inputs.fingerprint


def test_a_dropped_connection_is_tried_again(monkeypatch):
    from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

    MemoryFileSystem().pipe("/flaky/a.jsonl.gz", gzip.compress(JSONL))
    failures = [ConnectionResetError(), ConnectionResetError()]

    def flaky_read(self, size=-1):
        if failures:
            raise failures.pop()
        return io.BytesIO.read(self, size)

    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(MemoryFile, "read", flaky_read, raising=False)
    assert read_all("memory://flaky/*.gz", on_bad_record="skip").text == TEXTS
    assert not failures
    failures += [ConnectionResetError()] * retries.ATTEMPTS
    with pytest.raises(InputError, match="Cannot read memory://flaky/a"):  # and never skipped as a bad record
        read_all("memory://flaky/*.gz", on_bad_record="skip")
