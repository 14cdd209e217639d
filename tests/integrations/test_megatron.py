import struct

import numpy as np
import pytest

from tests.samples import id_lists, ids_job, run, text_job


def test_a_small_vocabulary_gives_the_documented_bytes(tmp_path, cli):
    (tmp_path / "vocab.txt").write_text("<pad>\na\nb\nc\nd\ne\n")
    settings = text_job(tmp_path, "", ["a b c", "d e"], fields={"text": {"bos": False, "eos": False}})
    run(settings | {"tokenizer": {"vocab": str(tmp_path / "vocab.txt")}})
    assert cli("export", tmp_path / "out", tmp_path / "m", "--format", "megatron")[0] == 0
    assert (tmp_path / "m.bin").read_bytes() == struct.pack("<5H", 1, 2, 3, 4, 5)
    index = (tmp_path / "m.idx").read_bytes()
    assert index == b"MMIDIDX\0\0" + struct.pack("<QBQQ2i2q3q", 1, 8, 2, 3, 3, 2, 0, 6, 0, 1, 2) and len(index) == 82
    status, _, message = cli("export", tmp_path / "out", tmp_path / "m")
    assert status == 1 and "--overwrite" in message


@pytest.mark.parametrize("algorithm", ["auto", "concat"])
def test_split_documents_come_out_whole_with_large_ids(tmp_path, cli, algorithm):
    examples = [[70_000, 0, *ids] for ids in id_lists(60, longest=100)]
    run(ids_job(tmp_path, examples, layout={"length": 32, "too_long": "split", "algorithm": algorithm}))
    assert cli("export", tmp_path / "out", tmp_path / "m")[0] == 0
    index, tokens = (tmp_path / "m.idx").read_bytes(), np.fromfile(tmp_path / "m.bin", "<i4")
    assert struct.unpack_from("<QBQQ", index, 9) == (1, 4, 60, 61)
    lengths, offsets = np.frombuffer(index, "<i4", 60, 34), np.frombuffer(index, "<i8", 60, 34 + 240) // 4
    assert [tokens[start : start + length].tolist() for start, length in zip(offsets, lengths, strict=True)] == examples
