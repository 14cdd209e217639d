import json
import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raypack
from raypack.errors import DatasetError
from raypack.layout import arrange
from raypack.shards import encoding
from raypack.shards.footer import empty_footer
from tests.load.steps import global_steps
from tests.samples import id_lists, ids_job, run, shard_bytes
from tests.store.released import contents, copy_of

EXAMPLES = id_lists(200)


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "deleted": Path.unlink,
    "cut short": lambda path: os.truncate(path, path.stat().st_size - 9),
    "a bit in the rows": lambda path: flip(path, pq.read_metadata(path).row_group(0).column(1).data_page_offset - 20),
    "a bit in a page header": lambda path: flip(path, 5),
    "a bit in the footer": lambda path: flip(path, -60),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_refused_and_repaired(tmp_path, cli, damage):
    settings, out = ids_job(tmp_path, EXAMPLES), tmp_path / "out"
    manifest, expected = run(settings), shard_bytes(out)
    victim, *others = sorted(out.glob("part-*"), reverse=True)
    times = [path.stat().st_mtime_ns for path in others]
    steps = global_steps([raypack.Loader(out, global_batch_size=4)])
    DAMAGE[damage](victim)

    status, _, message = cli("verify", out)
    assert status == 1 and victim.name in message and others[0].name not in message
    if damage == "a bit in a page header":  # which the Loader does not read
        assert global_steps([raypack.Loader(out, global_batch_size=4)]) == steps
    else:
        with pytest.raises(DatasetError, match=victim.name):
            list(raypack.Loader(out, global_batch_size=4))
    assert run(settings) == manifest == json.loads((out / "_manifest.json").read_text())
    assert shard_bytes(out) == expected and [path.stat().st_mtime_ns for path in others] == times
    assert cli("verify", out)[0] == 0


def upgrade_pyarrow(monkeypatch):
    """The same rows in other bytes."""
    add = pq.ParquetWriter.add_key_value_metadata
    monkeypatch.setattr(pq.ParquetWriter, "add_key_value_metadata", lambda self, keys: add(self, keys | {"new": "1"}))
    monkeypatch.setattr(encoding, "empty_footer", lambda schema: empty_footer(schema.with_metadata({"new": "1"})))


def upgrade_the_packer(monkeypatch, from_chunk=0):
    """Other rows from the same input."""
    order = arrange._order

    def reversed_order(purpose, count, segments, config):
        return order(purpose, count, segments, config)[:: -1 if segments.pieces.origin.key[0] >= from_chunk else 1]

    monkeypatch.setattr(arrange, "_order", reversed_order)


def test_a_repair_in_other_bytes_keeps_states_valid(tmp_path, cli, monkeypatch):
    settings, out = ids_job(tmp_path, EXAMPLES), tmp_path / "out"
    before, bytes_before = run(settings), shard_bytes(out)
    loader = raypack.Loader(out, global_batch_size=4)
    next(iter(loader))
    state, rest = loader.state_dict(), global_steps([loader])

    min(out.glob("part-*")).unlink()
    upgrade_pyarrow(monkeypatch)
    assert run(settings)["counts"] == before["counts"] and cli("verify", out)[0] == 0
    assert len(shard_bytes(out).items() ^ bytes_before.items()) == 2
    resumed = raypack.Loader(out, global_batch_size=4)
    resumed.load_state_dict(state)
    assert global_steps([resumed]) == rest


def test_a_repair_that_would_give_other_rows_changes_nothing(tmp_path, monkeypatch):
    settings, out = ids_job(tmp_path, EXAMPLES), tmp_path / "out"
    run(settings)
    first, *_, last = sorted(out.glob("part-*"))
    first.unlink()
    flip(last, 100)
    before = contents(out)
    upgrade_the_packer(monkeypatch, from_chunk=1)
    with pytest.raises(DatasetError, match=rf"it gives other rows than those in {last.name}"):
        run(settings)
    assert contents(out) == before


def test_remaking_one_side_of_a_split_leaves_the_other_alone(tmp_path, monkeypatch, cli):
    settings = ids_job(tmp_path, EXAMPLES, output={"path": str(tmp_path / "out"), "validation": 0.3})
    run(settings)
    before = contents(tmp_path / "out")
    for path in (tmp_path / "out-validation").iterdir():
        path.unlink()
    upgrade_the_packer(monkeypatch)
    run(settings)
    assert contents(tmp_path / "out") == before and cli("verify", tmp_path / "out-validation")[0] == 0


@pytest.mark.parametrize("name", ["chats", "buckets", "tensors", "split"])
def test_a_damaged_dataset_of_format_1_is_written_anew_if_its_other_rows_are_the_same(tmp_path, monkeypatch, cli, name):
    config = copy_of(name, tmp_path, "runner=local")
    rows = pq.read_table(tmp_path / name)
    max(tmp_path.glob(f"{name}/part-*")).unlink()
    damaged = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(DatasetError, match="other rows"):
        upgrade_the_packer(patch)
        raypack.run(config)
    assert contents(tmp_path) == damaged
    assert raypack.run(config)["format_version"] == 4 and cli("verify", tmp_path / name)[0] == 0
    assert pq.read_table(tmp_path / name).to_pylist() == rows.to_pylist()
