"""A written dataset as a job's input."""

import shutil

import numpy as np
import pytest

import raypack
from raypack.errors import ConfigError
from tests.samples import (
    documents,
    examples_of,
    id_lists,
    ids_job,
    run,
    run_as_format_1,
    save,
    shard_bytes,
    stored_rows,
    text_job,
    write_jsonl,
)
from tests.tokenize.support import SMOL, T5


def again(source, out, **settings):
    source = source if isinstance(source, list | dict) else {"dataset": source}
    return run({"input": source, "output": {"path": out}} | settings)


@pytest.fixture
def web(tmp_path, gpt2):
    """Two sources, one of them repeated, with split documents and a value."""
    records = [{"text": text, "score": number % 5} for number, text in enumerate(documents(90))]
    paths = [write_jsonl(tmp_path / f"{name}.jsonl", own) for name, own in (("a", records[:60]), ("b", records[60:]))]
    sources = [{"name": "a", "paths": paths[0], "repeat": 1.5}, {"name": "b", "paths": paths[1]}]
    return text_job(tmp_path, gpt2, [], input=sources, fields={"text": {}, "score": {"kind": "value"}}, chunk_mb=0.005)


@pytest.mark.parametrize(("write", "form"), [(run, "compact"), (run, "tensors"), (run_as_format_1, "compact")])
def test_packing_again_gives_the_examples_of_tokenizing_again(web, tmp_path, write, form):
    assert write(web | {"output": {"path": tmp_path / "out", "form": form}})["counts"]["records_split"] > 10
    layout = {"mode": "pad", "length": 1024}
    run(web | {"layout": layout, "output": {"path": tmp_path / "direct"}})
    manifest = again(tmp_path / "out", tmp_path / "again", layout=layout)
    rows, expected = (
        sorted(stored_rows(tmp_path / name), key=lambda row: row["example_ids"]) for name in ("again", "direct")
    )
    assert rows == expected and manifest["sources"] == ["a", "b"] and manifest["format_version"] == 4
    ids = [row["example_ids"] for row in rows]
    assert raypack.locate(tmp_path / "again", ids) == raypack.locate(tmp_path / "direct", ids)
    assert again(tmp_path / "out", tmp_path / "again", layout=layout) == manifest


def test_merged_rows_lead_back_through_two_generations_without_the_text(web, tmp_path, gpt2, cli):
    run(web)
    run(
        text_job(
            tmp_path, gpt2, ["other words"], fields={"body": {"column": "text"}}, output={"path": tmp_path / "other"}
        )
    )
    sources = [
        {"dataset": tmp_path / "other"},
        {"dataset": tmp_path / "out", "source": "b", "where": ["score", "==", 1]},
    ]
    again(sources, tmp_path / "merged", fields={"text": {}})
    shutil.rmtree(tmp_path / "out")
    manifest = again({"dataset": tmp_path / "merged", "repeat": 2}, tmp_path / "last", layout={"length": 64})
    places = raypack.locate(tmp_path / "last", list(examples_of(stored_rows(tmp_path / "last"))))
    own = [("b", "b.jsonl", f"line {line}") for line in range(2, 30, 5)]
    expected = [("input", "in.jsonl", "line 1")] * 2 + own * 2
    assert [(place["source"], place["file"].rpartition("/")[2], place["place"]) for place in places] == expected
    assert manifest["counts"]["records_repeated"] == 7 and cli("verify", tmp_path / "last")[0] == 0
    assert "other words" in cli("preview", save(tmp_path, {"input": {"dataset": str(tmp_path / "last")}}))[1].replace(
        "⟦", ""
    )


def test_masks_are_kept_and_text_joins_chats(tmp_path):
    records = [
        {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]} for text in "abb"
    ]
    chats = {"input": write_jsonl(tmp_path / "chats.jsonl", records), "fields": {"messages": {"kind": "chat"}}}
    run(chats | {"tokenizer": SMOL, "output": {"path": tmp_path / "chats"}})
    run(text_job(tmp_path, SMOL, ["plain words"]))
    again(
        [{"dataset": tmp_path / name} for name in ("out", "chats")],
        tmp_path / "both",
        layout={"mode": "pad"},
        dedup=True,
    )
    rows = sorted(stored_rows(tmp_path / "both"), key=lambda row: row["example_ids"])
    assert [np.count_nonzero(np.array(row["labels"]) >= 0) for row in rows] == [3, 2, 2]


def test_what_the_tokens_cannot_become_is_refused(web, tmp_path):
    run(web)
    for settings, message in [
        ({"tokenizer": T5}, "use one tokenizer"),
        ({"fields": {"text": {"bos": True}}}, "not tokenized again"),
        ({"fields": {"text": {}, "topic": {"kind": "value"}}}, "no such field"),
    ]:
        with pytest.raises(ConfigError, match=message):
            again(tmp_path / "out", tmp_path / "again", **settings)
    with pytest.raises(raypack.RaypackError, match="both input and output"):
        run({"input": {"dataset": tmp_path / "out"}, "output": {"path": tmp_path / "out"}}, overwrite=True)


def test_ray_and_the_stream_read_a_dataset_too(tmp_path, cluster):
    examples = id_lists(200)
    run(ids_job(tmp_path, examples))
    for runner in ("local", "ray"):
        again(tmp_path / "out", tmp_path / runner, runner=runner, layout={"length": 64}, chunk_mb=0.01)
    assert shard_bytes(tmp_path / "ray") == shard_bytes(tmp_path / "local")
    loader = raypack.Loader(raypack.Config(input={"dataset": tmp_path / "out"}), global_batch_size=1)
    assert sum(int(batch["seq_lengths"].sum()) for batch in loader) == sum(map(len, examples))


def test_reading_shards_through_paths_stops(tmp_path):
    run(ids_job(tmp_path, id_lists(9)))
    with pytest.raises(raypack.RaypackError, match=r"input\.dataset"):
        run(
            {"input": tmp_path / "out", "fields": {"input_ids": {"kind": "tokens"}}, "output": {"path": tmp_path / "x"}}
        )


def test_megatron_gets_a_prefix_for_each_source(web, tmp_path, cli):
    counts = run(web | {"input": [source | {"repeat": 1} for source in web["input"]]})["counts"]["sources"]
    assert (
        cli("export", tmp_path / "out", tmp_path / "m", "--by-source")[0]
        == cli("export", tmp_path / "out", tmp_path / "m")[0]
        == 0
    )
    parts = [(tmp_path / f"m-{name}.bin").read_bytes() for name in "ab"]
    assert b"".join(parts) == (tmp_path / "m.bin").read_bytes() and len(parts[1]) == 2 * counts["b"]["tokens_written"]
