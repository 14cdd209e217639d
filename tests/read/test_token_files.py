import numpy as np
import pytest
import torch

import raypack
from raypack.errors import ConfigError, InputError
from tests.samples import documents, examples_of, id_lists, run, stored_rows, text_job

END = 99
DOCUMENTS = [[*ids, END] for ids in id_lists(300, longest=70)]
STREAM = [own for ids in DOCUMENTS for own in ids]


def job(folder, path, chunk_mb=0.002, **keys):
    settings = {"input": {"paths": str(path), **keys}, "layout": {"length": 32, "algorithm": "best_fit"}}
    return settings | {"output": {"path": str(folder / "out")}, "chunk_mb": chunk_mb}


def written(settings):
    run(settings, overwrite=True)
    return examples_of(stored_rows(settings["output"]["path"]))


def megatron_pair(folder, lists=DOCUMENTS, dtype=np.uint16):
    """From megatron-core's own builder. Every third document has two sequences."""
    builder = pytest.importorskip("megatron.core.datasets.indexed_dataset").IndexedDatasetBuilder
    pair = builder(str(folder / "web.bin"), dtype=dtype)
    for number, ids in enumerate(lists):
        for part in [ids[:1], ids[1:]] if number % 3 == 0 else [ids]:
            pair.add_item(torch.tensor(part))
        pair.end_document()
    pair.finalize(str(folder / "web.idx"))
    return folder / "web.idx"


@pytest.mark.filterwarnings("ignore")
class TestMegatron:
    @pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int16, np.uint16, np.int32, np.int64])
    def test_every_integer_type_gives_the_documents_at_any_chunk_size(self, tmp_path, dtype):
        index = megatron_pair(tmp_path, dtype=dtype)
        for chunk_mb in (0.002, "auto"):
            assert written(job(tmp_path, index, chunk_mb, format="megatron")) == dict(enumerate(DOCUMENTS))
        (place,) = raypack.locate(tmp_path / "out", [17])
        assert (place["file"], place["place"]) == (str(index), "document 17")

    @pytest.mark.parametrize("name", ["web", "web.bin", "", "web.*"])
    def test_a_pair_can_be_named_in_any_usual_way(self, tmp_path, name):
        (folder := tmp_path / "in").mkdir()
        megatron_pair(folder, [[], *DOCUMENTS[:40], [], []])
        assert list(written(job(tmp_path, folder / name, format="megatron")).values()) == DOCUMENTS[:40]

    @pytest.mark.parametrize(
        ("name", "change", "words"),
        [
            ("web.bin", lambda data: data[:-2], "does not match.*cut short"),
            ("web.bin", lambda data: data + b"\0\0", "does not match"),
            ("web.idx", lambda data: data[:-8], "cut short or damaged"),
            ("web.idx", lambda data: data[:20], "not a Megatron index"),
            ("web.idx", lambda data: data[:17] + b"\7" + data[18:], "with integers"),
            ("web.idx", lambda data: data[:17] + b"\4" + data[18:], "does not match"),
            ("web.idx", lambda data: data[:434] + b"\xff" + data[435:], "do not follow each other"),
        ],
    )
    def test_damage_is_named(self, tmp_path, name, change, words):
        index = megatron_pair(tmp_path)
        (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
        with pytest.raises(InputError, match=words):
            run(job(tmp_path, index, format="megatron"))

    def test_a_missing_half_and_a_changed_index_are_noticed(self, tmp_path):
        settings = job(tmp_path, megatron_pair(tmp_path, [[1, 2], [3, 4, 5]]), format="megatron")
        run(settings)
        megatron_pair(tmp_path, [[1, 2, 3], [4, 5]])
        with pytest.raises(raypack.RaypackError, match="--overwrite"):
            run(settings)
        (tmp_path / "web.bin").unlink()
        with pytest.raises(InputError, match=r"web\.bin is missing"):
            run(settings)


def test_an_export_comes_back_and_mixes_with_the_text_that_it_came_from(tmp_path, gpt2, cli):
    run(text := text_job(tmp_path, gpt2, documents(40)) | {"output": {"path": str(tmp_path / "text")}})
    assert cli("export", tmp_path / "text", tmp_path / "pair")[0] == 0
    settings = job(tmp_path, tmp_path / "pair.idx", format="megatron") | {
        key: text[key] for key in ("tokenizer", "layout")
    }
    assert list(written(settings).values()) == list(examples_of(stored_rows(tmp_path / "text")).values())
    mixture = raypack.Mixture(sources={name: tmp_path / name for name in ("text", "out")})
    assert {int(own) for batch in raypack.Loader(mixture, global_batch_size=8) for own in batch["source_ids"]} >= {0, 1}
    shorter = {"input": {"dataset": str(tmp_path / "out")}, "layout": {"length": 16}}
    assert written(shorter | {"output": {"path": str(tmp_path / "short")}}) == written(settings)


def save(path, kind):
    """Gives the keys that the file needs."""
    ids = np.array(STREAM, "<u2")
    if kind == "npy":
        np.save(path, ids.astype(">i4"))
        return {}
    header = np.array([20240520, 1, len(ids), *[0] * 253], "<i4").tobytes() * (kind == "llm.c")
    path.write_bytes(header + ids.tobytes())
    return {"dtype": "uint16", "header_bytes": len(header)}


@pytest.mark.parametrize("kind", ["npy", "bare", "llm.c"])
@pytest.mark.parametrize("chunk_mb", [0.0003, 0.003, "auto"])
def test_an_array_is_cut_after_its_separator_or_into_rows(tmp_path, kind, chunk_mb):
    keys = save(path := tmp_path / "train.npy", kind) | {"format": "ids"}
    starts = np.cumsum([0, *map(len, DOCUMENTS[:-1])]).tolist()
    assert written(job(tmp_path, path, chunk_mb, separator=END, **keys)) == dict(zip(starts, DOCUMENTS, strict=True))
    assert raypack.locate(tmp_path / "out", [starts[5]])[0]["place"] == f"token {starts[5]}"
    pieces = {start: STREAM[start : start + 32] for start in range(0, len(STREAM), 32)}
    assert written(job(tmp_path, path, chunk_mb, **keys)) == pieces


def test_rows_of_an_npy_a_last_document_without_its_end_and_a_folder_with_metadata(tmp_path):
    (folder := tmp_path / "in").mkdir()
    np.save(folder / "rows.npy", np.arange(12).reshape(3, 4))
    (folder / "meta.pkl").write_bytes(b"abcd")
    assert list(written(job(tmp_path, folder, format="ids")).values()) == np.arange(12).reshape(3, 4).tolist()
    assert written(job(tmp_path, folder, format="ids", separator=0, separator_at="end")) == {
        0: [0],
        1: list(range(1, 12)),
    }


@pytest.mark.parametrize("chunk_mb", [0.0003, "auto"])
def test_a_separator_may_begin_each_document(tmp_path, chunk_mb):
    documents = [[END, *document[:-1]] for document in DOCUMENTS[:60]]
    np.save(path := tmp_path / "train.npy", np.concatenate(documents))
    with pytest.raises(InputError, match="separator_at: start"):
        written(job(tmp_path, path, chunk_mb, format="ids", separator=END))
    found = written(job(tmp_path, path, chunk_mb, format="ids", separator=END, separator_at="start"))
    assert list(found.values()) == documents


def test_a_file_behind_a_uri_is_read_by_range(tmp_path):
    import fsspec

    fsspec.filesystem("memory").pipe("/tokens/train.bin", np.array(STREAM, "<u4").tobytes())
    settings = job(tmp_path, "memory://tokens/train.bin", format="ids", dtype="uint32", separator=END)
    assert list(written(settings).values()) == DOCUMENTS and len(list((tmp_path / "out").glob("part-*"))) > 10


@pytest.mark.parametrize(
    ("data", "keys", "words"),
    [
        (np.arange(999, 2999, dtype="<u2"), {"dtype": "uint32"}, "does not seem to hold uint32"),
        (np.arange(999, 2999, dtype="<u4"), {"dtype": "uint16"}, "every second id"),
        (np.arange(999, 2999, dtype="<i8"), {"dtype": "int32"}, "every second id"),
        (np.arange(7, dtype="u1"), {"dtype": "uint16"}, "cut short"),
        (np.arange(8, dtype="<u2"), {}, "set input.dtype"),
        (np.array([20240520, 1, 9, *[0] * 255], "<i4"), {"dtype": "uint16"}, "header_bytes: 1024"),
        (np.array([20240520, 1, 9, *[0] * 255], "<i4"), {"dtype": "uint16", "header_bytes": 1024}, "cut short"),
        (np.full(70_000, 7, "<u2"), {"dtype": "uint16", "separator": 2}, "separator 2 is not among"),
    ],
)
def test_a_wrong_setting_for_an_array_is_named(tmp_path, data, keys, words):
    data.tofile(tmp_path / "train.bin")
    with pytest.raises(InputError, match=words):
        run(job(tmp_path, tmp_path / "train.bin", format="ids", **keys))


def test_what_else_can_be_wrong_with_an_npy(tmp_path, gpt2):
    np.save(path := tmp_path / "train.npy", np.array([5, 60_000, 7]))
    settings = job(tmp_path, path, format="ids")
    with pytest.raises(InputError, match=r"token 0: .*the id 60000"):
        run(settings | {"tokenizer": gpt2})
    with pytest.raises(InputError, match="which says int64"):
        run(job(tmp_path, path, format="ids", dtype="uint16"), overwrite=True)
    with pytest.raises(InputError, match="holds only token ids"):
        run(settings | {"tokenizer": gpt2, "fields": {"text": {}}}, overwrite=True)
    with pytest.raises(ConfigError, match="separator is a token id"):
        run(job(tmp_path, path, format="ids", separator="<eos>"))
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(InputError, match="cut short"):
        run(settings, overwrite=True)
