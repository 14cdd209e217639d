import bz2
import gzip
import lzma
import os
import tracemalloc

import pyarrow as pa
import pytest

from raypack.config.schema import SourceConfig
from raypack.core.account import Counts
from raypack.errors import InputError
from raypack.read import Selection, check_bad_share, cut, limits, read
from tests.read.job import config_of, read_all, work_of

COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
COMPRESS["zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)
LINES = [f"line {number}" for number in range(200)]


@pytest.mark.parametrize("damage", ["cut short", "cut in the header", "bad header"])
@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_damaged_archive_keeps_what_came_before(suffix, damage, write, chunk_mb):
    second = COMPRESS[suffix](b"x" * 1000 + b"\n")
    second = {"cut short": second[: len(second) // 2], "cut in the header": second[:2], "bad header": b"?" + second}
    path = write(f"a.txt.{suffix}", COMPRESS[suffix]("\n".join(LINES).encode() + b"\nhalf a li") + second[damage])
    with pytest.raises(InputError, match=r"line 201: the \w+ archive is cut short or damaged"):
        read_all(path, chunk_mb=chunk_mb)
    result = read_all(path, on_bad_record="skip", chunk_mb=chunk_mb)
    assert (result.text, len(result.bad)) == (LINES, 1)


def test_no_sample_hides_a_damaged_archive(write):
    with pytest.raises(InputError, match="damaged"):
        read_all(write("a.txt.gz", gzip.compress(b"a\n")[:-3]), repeat=0.001)


def test_an_archive_without_its_extension_is_not_read_as_text(write):
    with pytest.raises(InputError, match=r"Add \.gz"):
        read_all(write("a.txt", gzip.compress(b"a")), on_bad_record="skip")


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.arrow", *(f"a.jsonl.{suffix}" for suffix in COMPRESS)])
def test_a_git_lfs_pointer_is_named_as_one(name, write):
    with pytest.raises(InputError, match="git lfs pull"):
        read_all(write(name, b"version https://git-lfs.github.com/spec/v1\noid sha256:abc\nsize 12\n"))


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.csv"])
@pytest.mark.parametrize("chunk_mb", ["auto", 0.002])
def test_a_record_over_the_limit_keeps_its_neighbours(name, chunk_mb, write, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 1000)
    content = f"text\n{'a' * 1000}\n{'b' * 9000}\nlast\n".encode()
    path = write(name, gzip.compress(content) if name.endswith("gz") else content)
    result = read_all(path, on_bad_record="skip", chunk_mb=chunk_mb)
    assert result.text[-2:] == ["a" * 1000, "last"]
    assert [(bad.place, "over the limit" in bad.reason) for bad in result.bad] == [("line 3", True)]


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_huge_line_in_a_small_archive_is_refused_under_a_memory_cap(suffix, write, monkeypatch):
    monkeypatch.setattr(limits, "MAX_RECORD_BYTES", 4 << 20)
    path = write(f"a.jsonl.{suffix}", COMPRESS[suffix](b"a" * (1 << 20)) * 4000)

    def refuse():
        with pytest.raises(InputError, match="line 1: the record is over the limit of 4 MiB"):
            read_all(path)

    assert peak_bytes(refuse) < 32 << 20


def test_a_small_archive_that_expands_hugely_streams_in_chunks(write):
    (work,) = work_of(config_of(write("a.txt.gz", gzip.compress((b"a" * 1023 + b"\n") * 1024) * 100), chunk_mb=1))
    sizes = []
    assert (
        peak_bytes(lambda: sizes.extend(len(read(chunk, Selection({"text": "text"})).ids) for chunk in cut(work)))
        < 10 << 20
    )
    assert sizes == [1024] * 100


def test_a_file_that_changes_or_goes_after_listing_is_named(write):
    path = write("a.txt", "a\n")
    (work,) = work_of(config_of(path))
    write("a.txt", "a\nb\n")
    with pytest.raises(InputError, match=r"a\.txt changed"):
        read(next(cut(work)), Selection({"text": "text"}))
    os.remove(path)
    with pytest.raises(InputError, match=r"a\.txt: it does not exist"):
        read(next(cut(work)), Selection({"text": "text"}))


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow", "a.txt.zst", "a.txt.gz"])
def test_a_storage_error_is_never_skipped_as_damage(name, write):
    path = write(name, "x" * 100)
    (work,) = work_of(config_of(path, on_bad_record="skip"))
    os.remove(path)
    with pytest.raises(InputError, match="does not exist"):
        read(next(cut(work)), Selection({"text": "text"}))


def test_damage_after_the_last_aligned_line_is_named(write):
    aligned = {"text": write("a.en", "a\n"), "de": write("a.de.gz", gzip.compress(b"x\n")[:-2])}
    with pytest.raises(InputError, match=r"a\.de\.gz, line 2: the gzip archive is cut short"):
        read_all(aligned=aligned)


def test_too_many_bad_records_fail_a_large_input_only():
    def check(records, bad):
        counts = Counts(records_read=records)
        counts.drop("bad_record", bad)
        check_bad_share(counts, SourceConfig(paths="a"))

    check(999, 500)
    check(1000, 10)
    with pytest.raises(InputError, match=r"11 of 1,000 records \(1\.10%\) are bad"):
        check(1000, 11)
