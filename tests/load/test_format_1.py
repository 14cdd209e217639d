"""A format 1 dataset, read alone, keeps the order that it was released with."""

import json
from itertools import islice

import pytest
import xxhash

import raypack
from raypack.errors import ConfigError, DatasetError
from tests.load.steps import global_steps, ranks, rows_of
from tests.samples import id_lists, ids_job, run_as_format_1

EXAMPLES = id_lists(9000, longest=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    manifest = run_as_format_1(ids_job(folder, EXAMPLES, layout={"mode": "pad", "length": 32}, chunk_mb=0.08))
    assert max(shard["units"] / shard["units_per_group"] for shard in manifest["shards"]) > 2
    return folder / "out"


@pytest.mark.parametrize(("size", "recorded"), [(50, "5d4250713b290e46"), (130, "4b325bff8e3c6268")])
def test_the_steps_are_those_recorded_from_the_first_release(folder, size, recorded):
    assert (
        xxhash.xxh3_64_hexdigest(json.dumps(global_steps(ranks(folder, 2, global_batch_size=size))).encode())
        == recorded
    )


def test_it_seeks_counts_and_is_looked_up_but_keeps_its_batch_size(folder, cli, tmp_path):
    loader = raypack.Loader(folder, global_batch_size=100)
    batches = list(islice(loader, 12))
    assert loader.seen["input"]["tokens"] == sum(int(batch["seq_lengths"].sum()) for batch in batches)
    loader.seek(7)
    (tmp_path / "state.json").write_text(json.dumps(state := loader.state_dict()))
    assert state["format_version"] == 1 and rows_of(next(iter(loader))) == rows_of(batches[7])
    listed = cli("inspect", folder, "--state", tmp_path / "state.json", "--json")[1].splitlines()
    assert list(map(json.loads, listed)) == raypack.locate(folder, batches[7]["example_ids"])
    with pytest.raises(DatasetError, match="global_batch_size=100"):
        raypack.Loader(folder, global_batch_size=50).load_state_dict(state)
    with pytest.raises(ConfigError, match="Mixture"):
        raypack.Loader(folder, global_batch_size={0: 2, 5: 4})
