import gzip
from collections import Counter
from itertools import islice

import pytest

import raypack
from raypack.errors import DatasetError, InputError
from tests.samples import id_lists, ids_job, jsonl, run, stored_rows
from tests.train.steps import global_steps, ranks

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
        resumed.load_state_dict(states[taken - 1])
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
