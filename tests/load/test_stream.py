import gzip
import json
import shutil
from collections import Counter
from itertools import islice

import numpy as np
import pytest

import raypack
from raypack.errors import DatasetError, InputError
from tests.load.steps import global_steps, ranks, rows_of, through_checkpoint
from tests.samples import id_lists, ids_job, jsonl, run, stored_rows

pytestmark = pytest.mark.usefixtures("cluster")

EXAMPLES = id_lists(600)


def test_every_row_comes_once_in_an_order_that_ranks_do_not_change(tmp_path):
    settings = ids_job(tmp_path, EXAMPLES)
    (loader,) = ranks(raypack.Config(**settings), 1, global_batch_size=7)
    first = global_steps([loader])
    counts, second = loader.counts, global_steps([loader])
    assert not (tmp_path / "out").exists()
    manifest = run(settings)
    stored = Counter((tuple(row["example_ids"]), tuple(row["input_ids"])) for row in stored_rows(tmp_path / "out"))
    assert len(manifest["shards"]) > 16 and counts["tokens_written"] == manifest["counts"]["tokens_written"]
    assert Counter(row for step in first for row in step) == stored == Counter(row for step in second for row in step)
    assert first != second and {len(step) for step in first[:-1]} == {7}
    assert global_steps(ranks(raypack.Config(**settings), 2, global_batch_size=7)) == first
    with pytest.raises(TypeError, match="no len"):
        len(loader)


def test_a_resume_inside_an_archive_skips_earlier_windows(tmp_path):
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(jsonl({"ids": ids} for ids in EXAMPLES)))
    layout = {"layout": {"mode": "pad", "length": 32}, "bucket": {"max_tokens": 96}}
    config = raypack.Config(**ids_job(tmp_path, [], input={"paths": str(tmp_path / "in.jsonl.gz")}, **layout))
    (loader,) = ranks(config, 1, batches_per_step=3)
    expected = global_steps([loader])
    assert sorted(ids for step in expected for ids, _ in step) == [(number,) for number in range(600)]
    loader.set_epoch(0)
    states = [loader.state_dict() for batch in loader if batch["last_in_step"]]

    (resumed,) = ranks(config, 1, batches_per_step=3)
    for taken in (len(states) * 2 // 3, len(states)):
        resumed.load_state_dict(through_checkpoint(states[taken - 1], resumed))
        assert global_steps([resumed]) == expected[taken:]
        assert 0 < resumed.counts["records_read"] < 400
    with pytest.raises(DatasetError, match="plan version 0"):
        resumed.load_state_dict(states[0] | {"plan_version": 0})


def test_actors_give_the_same_tensors_as_the_trainers_device(tmp_path):
    noise = {"dropout": 0.3, "dropout_token": 99}
    draws = []
    for transform in (noise, noise | {"actors": 1}):
        (loader,) = ranks(
            raypack.Config(**ids_job(tmp_path, EXAMPLES[:100], transform=transform)), 1, global_batch_size=8, seed=3
        )
        loader.set_epoch(2)
        draws.append(global_steps([loader], "noised_input_ids"))
    assert draws[0] == draws[1] and 99 in draws[0][0][0][1]


def test_a_bad_record_reaches_the_trainer_with_its_place(tmp_path):
    settings = ids_job(tmp_path, [])
    (tmp_path / "in.jsonl").write_bytes(b'{"ids": [1, 2]}\n{oops\n')
    with pytest.raises(InputError, match="line 2"):
        list(islice(raypack.Loader(raypack.Config(**settings), global_batch_size=2), 1))


def test_archives_of_several_sources_are_interleaved_and_resume_from_a_copy(tmp_path):
    rng, sources = np.random.default_rng(0), []
    for number, (rows, archives) in enumerate([(3000, 3), (1500, 1), (500, 1)]):
        (folder := tmp_path / f"in/{number}").mkdir(parents=True)
        for part in range(archives):  # the first source's ids compress much better
            ids = rng.integers(10, 12 if number == 0 else 99, (rows // archives, 14)).tolist()
            (folder / f"{part}.jsonl.gz").write_bytes(gzip.compress(jsonl({"ids": [part, *own]} for own in ids)))
        sources.append({"name": f"s{number}", "paths": str(folder)})
    settings = ids_job(tmp_path, [], input=sources, layout={"mode": "pad", "length": 16}, chunk_mb=0.015)
    loader = raypack.Loader(raypack.Config(**settings), global_batch_size=100)
    batches, states = zip(*((batch, loader.state_dict()) for batch in loader), strict=True)
    ids = np.array([batch["source_ids"].tolist() for batch in batches])
    assert all(len(set(step)) == 3 for step in ids)
    for tenth in ids.reshape(10, -1):
        assert np.bincount(tenth) / len(tenth) == pytest.approx([0.6, 0.3, 0.1], abs=0.05)
    assert set(batches[0]["input_ids"][ids[0] == 0, 0].tolist()) == {0, 1, 2}
    assert loader.seen["s2"] == {"rows": 500, "tokens": 7500, "passes": 1.0}
    with pytest.raises(DatasetError, match="cannot seek"):
        loader.step = 5

    shutil.copytree(tmp_path / "in", tmp_path / "copy")
    moved = [source | {"paths": source["paths"].replace("/in/", "/copy/")} for source in sources]
    (resumed,) = ranks(
        raypack.Config(**settings | {"input": moved}), 1, global_batch_size={0: 100, 35: 64}, balance=True
    )
    resumed.load_state_dict(through_checkpoint(json.loads(json.dumps(states[30])), resumed))
    rest = global_steps([resumed])
    assert [row for step in rest for row in step] == [row for batch in batches[31:] for row in rows_of(batch)]
    assert [len(step) for step in rest[3:5]] == [100, 64] and resumed.seen == loader.seen


def test_an_input_of_the_same_size_is_told_apart_while_streaming_and_on_resume(tmp_path):
    config = raypack.Config(**ids_job(tmp_path, [[1, 2]] * 50))
    loader = raypack.Loader(config, global_batch_size=2)
    ids_job(tmp_path, [[1, 2]] * 49 + [[1, 3]])
    with pytest.raises(InputError, match=r"in\.jsonl changed while it was being streamed"):
        list(loader)
    with pytest.raises(DatasetError, match="other data"):
        raypack.Loader(config, global_batch_size=2).load_state_dict(loader.state_dict())
