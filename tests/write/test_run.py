import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from raypack.errors import DatasetError, InputError
from raypack.examine.verify import problems
from raypack.store.manifest import StoredDataset
from tests.samples import (
    documents,
    examples_of,
    id_lists,
    ids_job,
    jsonl,
    run,
    stored_rows,
    text_job,
    write_jsonl,
)

TEXTS = documents(300)


@pytest.fixture(scope="module")
def expected(gpt2):
    reference = Tokenizer.from_file(f"{gpt2}/tokenizer.json")
    reference.encode_special_tokens = True
    return [[*reference.encode(text).ids, 50256] for text in TEXTS]


def balances(counts):
    came = counts["records_read"] + counts["records_repeated"]
    went = counts["records_written"] + counts["records_held_out"] + sum(counts["records_dropped"].values())
    fates = sum(counts[f"tokens_{fate}"] for fate in ("written", "truncated", "dropped", "held_out"))
    return came == went and counts["tokens_in"] == fates


@pytest.mark.parametrize("name", ["in.jsonl", "in.jsonl.gz", "in.jsonl.zst", "in.parquet"])
def test_every_document_comes_back_token_for_token(tmp_path, gpt2, expected, name):
    settings = text_job(tmp_path, gpt2, TEXTS, input={"paths": str(tmp_path / name)})
    if name.endswith(".parquet"):
        pq.write_table(pa.table({"text": TEXTS}), tmp_path / name, row_group_size=40)
    else:
        with pa.output_stream(tmp_path / name) as file:
            file.write(jsonl({"text": text} for text in TEXTS))
    manifest = run(settings)

    rows = stored_rows(tmp_path / "out")
    assert list(examples_of(rows).values()) == expected
    assert max(len(row["input_ids"]) for row in rows) == 128 < max(map(len, expected))
    assert len(manifest["shards"]) > 2
    assert manifest == json.loads((tmp_path / "out/_manifest.json").read_text())
    counts = manifest["counts"]
    assert (counts["rows"], counts["tokens_written"]) == (len(rows), sum(map(len, expected)))
    assert balances(counts) and balances(counts["fields"]["text"])
    assert manifest["engine"] == "gigatoken"
    assert not list(problems(StoredDataset(tmp_path / "out")))


def test_other_readers_take_the_folder_as_it_is(tmp_path, cluster):
    import datasets
    import ray

    run(ids_job(tmp_path, id_lists(100)))
    rows, folder = stored_rows(tmp_path / "out"), str(tmp_path / "out")
    loaded = datasets.load_dataset("parquet", data_dir=folder, split="train", cache_dir=str(tmp_path / "cache"))
    assert loaded.to_list() == rows
    assert ray.data.read_parquet(folder).count() == len(rows)
    schema = pq.read_table(folder).schema
    assert {field.name: field.type.value_type for field in schema} == {
        "input_ids": pa.int32(),
        "seq_lengths": pa.int32(),
        "example_ids": pa.int64(),
    }


def test_many_small_files_make_few_shards(tmp_path):
    examples = id_lists(500)
    (tmp_path / "many").mkdir()
    for number, ids in enumerate(examples):
        write_jsonl(tmp_path / f"many/{number:04}.jsonl", [{"ids": ids}])
    manifest = run(ids_job(tmp_path, [], input={"paths": str(tmp_path / "many")}, chunk_mb="auto"))
    assert len(manifest["shards"]) == 1
    assert list(examples_of(stored_rows(tmp_path / "out")).values()) == examples


def test_tensors_are_stored_as_the_design_shows(tmp_path):
    settings = ids_job(tmp_path, [[5, 6, 7, 2], [8, 9, 2]], layout={"length": 9, "algorithm": "first_fit"})
    settings["output"]["form"] = "tensors"
    run(settings | {"transform": {"shift": True}})
    assert stored_rows(tmp_path / "out") == [
        {
            "seq_lengths": [4, 3],
            "example_ids": [0, 1],
            "input_ids": [5, 6, 7, 2, 8, 9, 2, 0, 0],
            "segment_ids": [1, 1, 1, 1, 2, 2, 2, 0, 0],
            "position_ids": [0, 1, 2, 3, 0, 1, 2, 0, 1],
            "labels": [-100, 6, 7, 2, -100, 9, 2, -100, -100],
            "shift_labels": [6, 7, 2, -100, 9, 2, -100, -100, -100],
        }
    ]
    assert not list(problems(StoredDataset(tmp_path / "out")))


@pytest.mark.long
def test_dropout_does_not_depend_on_actors_devices_or_chunks(tmp_path, cluster):
    draws = []
    for name, transform, chunk_mb in [("a", {"device": "cpu", "actors": 2}, 0.002), ("b", {"device": "auto"}, 1)]:
        output = {"path": str(tmp_path / name), "form": "tensors"}
        transform |= {"dropout": 0.3, "dropout_token": 99}
        run(
            ids_job(
                tmp_path,
                id_lists(200),
                output=output,
                transform=transform,
                chunk_mb=chunk_mb,
                runner="ray" if name == "a" else "local",
            )
        )
        draws.append(
            examples_of([row | {"input_ids": row["noised_input_ids"]} for row in stored_rows(tmp_path / name)])
        )
    assert draws[0] == draws[1]
    assert 0.25 < sum(ids.count(99) for ids in draws[0].values()) / sum(map(len, draws[0].values())) < 0.35


def test_sources_are_mixed_and_counted_apart(tmp_path):
    rare, common = id_lists(100, seed=1), id_lists(200, seed=2)
    sources = [
        {"name": "rare", "paths": write_jsonl(tmp_path / "r.jsonl", [{"ids": ids} for ids in rare]), "repeat": 2.5},
        {
            "paths": write_jsonl(tmp_path / "c.jsonl", [{"x": ids} for ids in common]),
            "rename": {"x": "ids"},
            "repeat": 0.3,
        },
    ]
    counts = run(ids_job(tmp_path, [], input=sources))["counts"]
    written = list(examples_of(stored_rows(tmp_path / "out")).values())
    assert {written.count(ids) for ids in rare} == {2, 3}
    first, second = counts["sources"]["rare"], counts["sources"]["input.1"]
    assert first["records_read"] == 100 and abs(first["records_repeated"] - 150) <= 2
    assert second["records_written"] == sum(ids in written for ids in common) == pytest.approx(60, abs=2)
    assert balances(counts) and balances(first) and balances(second)


def test_validation_is_held_out_by_content_and_never_repeated(tmp_path):
    examples = id_lists(300)
    sides = []
    for name, records, repeat in [("a", examples * 2, 1), ("b", examples[::-1], 2)]:
        settings = ids_job(tmp_path, records, output={"path": str(tmp_path / name), "validation": 0.2}, seed=repeat)
        settings["input"]["repeat"] = repeat
        counts = run(settings)["counts"]
        train, held = (
            list(examples_of(stored_rows(tmp_path / f"{name}{end}")).values()) for end in ("", "-validation")
        )
        assert not any(ids in held for ids in train)
        assert (counts["records_held_out"], counts["tokens_held_out"]) == (len(held), sum(map(len, held)))
        assert len(train) + repeat * len(held) == 600 and balances(counts)
        assert not list(problems(StoredDataset(tmp_path / f"{name}-validation")))
        sides.append({tuple(ids) for ids in held})
    assert sides[0] == sides[1] and 40 < len(sides[0]) < 80


def test_bad_records_stop_the_job_or_are_listed(tmp_path):
    settings = ids_job(tmp_path, [])
    lines = jsonl({"ids": ids} for ids in id_lists(200)).splitlines(keepends=True)
    (tmp_path / "in.jsonl").write_bytes(b"".join([*lines[:150], b"{oops\n", *lines[150:]]))
    with pytest.raises(InputError, match=r"in\.jsonl, line 151"):
        run(settings)
    with pytest.raises(DatasetError, match="unfinished"):
        StoredDataset(tmp_path / "out")

    settings["input"]["on_bad_record"] = "skip"
    manifest = run(settings, overwrite=True)
    assert (manifest["counts"]["records_written"], manifest["counts"]["records_dropped"]) == (200, {"bad_record": 1})
    listed = json.loads((tmp_path / "out/_bad_records.jsonl").read_text())
    assert manifest["bad_records"] == [listed] and listed["place"] == "line 151"


def test_a_job_that_skips_too_much_or_writes_nothing_fails(tmp_path):
    settings = ids_job(tmp_path, [], chunk_mb=1)
    settings["input"]["on_bad_record"] = "skip"
    (tmp_path / "in.jsonl").write_bytes(jsonl({"ids": ids} for ids in id_lists(2000)) + b"{oops\n" * 50)
    with pytest.raises(InputError, match="max_bad_share"):
        run(settings)
    assert not (tmp_path / "out/_manifest.json").exists()
    settings["input"]["max_bad_share"] = 0.05
    assert run(settings)["counts"]["records_written"] == 2000

    with pytest.raises(InputError, match=r"no rows\. Records read: 2; too_long: 2"):
        output = {"path": str(tmp_path / "empty")}
        run(ids_job(tmp_path, [[1] * 40] * 2, layout={"length": 32, "too_long": "drop"}, output=output))
    assert not (tmp_path / "empty/_manifest.json").exists()
