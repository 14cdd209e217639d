"""What a job says where a file is replaced, a store stalls, or a name is odd."""

from pathlib import Path

import pytest

import raypack
from raypack import files
from raypack.errors import DatasetError
from raypack.files import retries
from tests.samples import id_lists, ids_job, run, save, text_job, write_jsonl


def test_vocab_keeps_each_earlier_file_that_differs(tmp_path, cli):
    vocab, said, versions = tmp_path / "vocab.txt", [], []
    for text in ("a a b", "a a b", "a b b", "c"):
        settings = text_job(tmp_path, "", [text], runner="local") | {"tokenizer": {"vocab": str(vocab)}}
        said.append(cli("vocab", save(tmp_path, settings))[2])
        versions.append(vocab.read_text())
    assert ["The old file is kept as" in log for log in said] == [False, False, True, True]
    kept = [Path(log.partition("kept as ")[2].splitlines()[0][:-1]) for log in said[2:]]
    assert [path.read_text() for path in kept] == versions[1:3] and len(list(tmp_path.glob("vocab.txt*"))) == 3


@pytest.mark.parametrize("change", ["other ids", "fewer shards", "unfinished", "damage"])
def test_a_dataset_that_is_overwritten_under_a_loader_is_told_from_a_damaged_one(tmp_path, change):
    examples, out = id_lists(200), tmp_path / "out"
    run(ids_job(tmp_path, examples))
    loader = raypack.Loader(out, global_batch_size=8)
    if change in ("other ids", "fewer shards"):
        run(ids_job(tmp_path, [ids[::-1] for ids in examples[: 200 if change == "other ids" else 9]]), overwrite=True)
    else:
        max(out.glob("part-*")).unlink()
    if change == "unfinished":
        (out / "_manifest.json").rename(out / "_job.json")
    with pytest.raises(DatasetError) as error:
        list(loader)
    assert ("was overwritten after it was opened" in str(error.value)) == (change != "damage")


def test_a_store_that_stops_answering_gets_one_round_of_tries_and_its_first_error_is_shown(tmp_path, monkeypatch):
    tries = []

    def stalled(verb):
        def request(*arguments, **keys):
            tries.append(verb)
            raise TimeoutError

        return request

    def writing(filesystem, path, data):
        if "-chunk-" not in path:
            return write(filesystem, path, data)
        monkeypatch.setattr("pyarrow.fs.FileSelector", stalled("listing"))
        stalled("write")()

    write = files.write_whole
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
    monkeypatch.setattr(files, "write_whole", writing)
    with pytest.raises(DatasetError, match=r"Cannot write .*timed out"):
        run(ids_job(tmp_path, [[1, 2]], dedup=True))
    assert tries == ["write"] * retries.ATTEMPTS + ["listing"]


@pytest.mark.parametrize("case", ["bad record", "skipped", "no column", "passed over", "not data", "in the output"])
def test_a_line_break_in_a_files_name_starts_no_line(tmp_path, cli, case):
    name, data = "a\nError: b", tmp_path / "data"
    settings = ids_job(tmp_path, [], runner="local", input={"paths": str(data), "on_bad_record": "fail"})
    for folder in (data, tmp_path / "out"):
        folder.mkdir()
    if case in ("bad record", "skipped", "no column"):
        write_jsonl(data / f"{name}.jsonl", [{"other": 1}] if case == "no column" else [{"ids": [1, 2]}, {"ids": "x"}])
    else:
        (tmp_path / "out" / name if case == "in the output" else data / name).touch()
        if case != "not data":
            write_jsonl(data / "good.jsonl", [{"ids": [1, 2]}])
    _, shown, said = cli(
        "run", save(tmp_path, settings), f"input.on_bad_record={'skip' if case == 'skipped' else 'fail'}"
    )
    assert r"a\nError: b" in shown + said and name not in shown + said
    if case == "skipped":  # what is stored still opens the file
        assert (
            raypack.locate(tmp_path / "out", [0])[0] | {"file": str(data / f"{name}.jsonl"), "place": "line 1"}
            == (raypack.locate(tmp_path / "out", [0])[0])
        )


def test_an_export_of_repeated_documents_stops_and_gives_blend_weights(tmp_path, cli):
    source = ids_job(tmp_path, [[1, 2], [3, 4]])["input"]
    run(ids_job(tmp_path, [[1, 2], [3, 4]], input=[source | {"name": "web"}, source | {"name": "books", "repeat": 3}]))
    run({"input": {"dataset": tmp_path / "out"}, "output": {"path": tmp_path / "again"}})
    for name in ("out", "again"):
        status, _, said = cli("export", tmp_path / name, tmp_path / f"m-{name}")
        assert status and "books holds copies" in said and "blend weights: 0.25 for web, 0.75 for books" in said
        assert not list(tmp_path.glob("m-*"))
    run(ids_job(tmp_path, id_lists(20), input=source | {"repeat": 0.5}), overwrite=True)
    assert cli("export", tmp_path / "out", tmp_path / "sample")[2] == ""
