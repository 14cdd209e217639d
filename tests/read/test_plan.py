import gzip
import lzma
import os
import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import feather

from raypack.config.schema import Config
from raypack.read import InputFile, Inputs, chunk_bytes, cut, plan_work
from raypack.read.inputs import InputSource
from tests.read.job import config_of, read_all, work_of

MIB = 1 << 20


def synthetic(sizes, length=2048):
    config = Config(input={"paths": "/corpus"}, tokenizer="unused", layout={"length": length})
    files = [InputFile("input", f"/corpus/{number}.jsonl", size, 0, "jsonl") for number, size in enumerate(sizes)]
    return config, Inputs(files, [InputSource("input")])


def test_chunks_grow_with_input_and_row_length_between_bounds():
    assert [chunk_bytes(*synthetic([10**power])) // MIB for power in (3, 8, 9, 10, 12)] == [8, 10, 20, 44, 64]
    assert chunk_bytes(*synthetic([10**9], length=16384)) == 40 * MIB


def test_a_large_file_is_cut_evenly_and_small_ones_make_runs():
    config, inputs = synthetic([1000 * MIB] + [1000] * 10_000)
    work = plan_work(config, inputs, 20 * MIB, look=lambda file, source: True)
    assert [item.stored_bytes for item in work] == [20 * MIB] * 50 + [2_000_000] * 5
    assert [item.index for item in work] == list(range(55))
    assert work[1].describe() == "/corpus/0.jsonl, bytes 20,971,520 to 41,943,039"
    assert work[50].describe() == "/corpus/1.jsonl to /corpus/2000.jsonl (2,000 files)"


def test_cutting_plain_work_opens_no_file(write):
    path = write("a.txt", "line\n" * 1000)
    work = work_of(config_of(path, chunk_mb=0.001))
    os.remove(path)
    chunks = [(chunk.origin.key, chunk.origin.last) for item in work for chunk in cut(item)]
    assert chunks == [((index, 0), True) for index in range(5)]


def test_streamed_chunks_are_numbered_and_share_the_stored_bytes(write):
    path = write("a.txt.gz", gzip.compress(b"fifteen letters\n" * 64 * 5 + b"a short tail"))
    (work,) = work_of(config_of(path, chunk_mb=1 / 1024))
    chunks = list(cut(work))
    assert [(chunk.origin.key, chunk.origin.last) for chunk in chunks] == [
        ((0, number), number == 4) for number in range(5)
    ]
    assert sum(chunk.origin.stored_bytes for chunk in chunks) == work.stored_bytes == os.path.getsize(path)


def test_a_repeat_of_two_and_a_half(write):
    path = write("a.txt", "".join(f"{number}\n" for number in range(1000)))
    result = read_all(path, repeat=2.5)
    times = Counter(Counter(result.text).values())
    assert set(times) == {2, 3}
    assert times[3] == pytest.approx(500, abs=3)
    assert (result.counts.records_read, result.counts.records_repeated) == (1000, 1000 + times[3])
    assert not result.counts.records_dropped
    assert result.ids == sorted(set(result.ids))
    assert read_all(path, repeat=2.5, chunk_mb=0.0003).ids == result.ids
    assert read_all(path, repeat=2.5, seed=1).ids != result.ids


def test_a_sample_is_close_to_exact_across_one_record_files(write, tmp_path):
    for number in range(300):
        write(f"{number}.txt", "a")
    result = read_all(tmp_path, repeat=0.3)
    assert len(result.ids) == pytest.approx(90, abs=3)
    assert result.counts.records_dropped == {"sampled_out": 300 - len(result.ids)}


def test_slots_count_sources_then_passes_then_files(write):
    first = {"paths": [write("a.txt", "a"), write("b.txt", "b")], "repeat": 2}
    second = {"paths": write("c.jsonl", '{"body": "c"}\nbad'), "rename": {"body": "text"}, "on_bad_record": "skip"}
    result = read_all(sources=[first, second | {"repeat": 2}])
    assert (result.text, result.ids) == (list("ababcc"), [slot << 40 for slot in range(6)])
    assert (result.counts.records_dropped, len(result.bad)) == ({"bad_record": 2}, 1)


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.jsonl.zst", "a.jsonl.xz", "a.csv", "a.parquet", "a.arrow"])
def test_a_streamed_chunks_stored_bytes_follow_its_records_however_well_they_compress(name, tmp_path):
    rng, path = random.Random(0), tmp_path / name
    texts = [f"{rng.getrandbits(64):020}" + "a" * 180 for _ in range(20_000)]
    if name.endswith(("parquet", "arrow")):
        (pq.write_table if name.endswith("parquet") else feather.write_feather)(pa.table({"text": texts}), path)
    else:
        data = "\n".join(["text", *texts] if name == "a.csv" else (f'{{"text": "{text}"}}' for text in texts)).encode()
        path.write_bytes(
            {".gz": gzip.compress, ".xz": lzma.compress, ".zst": pa.Codec("zstd").compress}.get(path.suffix, bytes)(
                data
            )
        )
    (work,) = work_of(config_of(path, chunk_mb=0.25))
    chunks = list(cut(work))
    stored = np.cumsum([chunk.origin.stored_bytes for chunk in chunks]) / path.stat().st_size
    records = np.cumsum([sum(len(fragment.places) for fragment in chunk.content) for chunk in chunks]) / len(texts)
    assert len(chunks) > 8 and stored == pytest.approx(records, abs=0.04)
