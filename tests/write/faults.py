"""A job of many chunks to break, and the check that follows every fault."""

import pytest

from raypack.errors import DatasetError
from raypack.store.manifest import StoredDataset
from tests.samples import id_lists, ids_job, run, shard_bytes, wait_until


def long_job(folder, records=3000, **settings):
    return ids_job(folder, id_lists(records), **{"runner": "ray"} | settings)


def unbroken(settings, folder):
    run(settings | {"runner": "local", "output": settings["output"] | {"path": str(folder / "unbroken")}})
    return shard_bytes(folder / "unbroken")


def finished_shards(out):
    """Those with a receipt, each with its modification time."""
    keys = [tuple(map(int, path.stem.split("-"))) for path in out.glob("_progress/*.json")]
    return {path: path.stat().st_mtime_ns for key in keys for path in out.glob("part-{:08}-{:06}-*".format(*key))}


def wait_for_shards(out, job):
    wait_until(lambda: len(finished_shards(out)) >= 3 or job.poll() is not None, 120)
    assert job.poll() is None, job.communicate()


def check_rerun(settings, folder, runner="local"):
    """The folder is not taken for finished; a rerun keeps the finished chunks, and ends as an unbroken run does."""
    out = folder / "out"
    with pytest.raises(DatasetError, match="unfinished"):
        StoredDataset(out)
    expected = unbroken(settings, folder)
    kept = finished_shards(out)
    assert 0 < len(kept) < len(expected)
    run(settings | {"runner": runner})
    assert shard_bytes(out) == expected
    assert {path: path.stat().st_mtime_ns for path in kept} == kept
    assert {path.name for path in out.iterdir()} == {path.name for path in (folder / "unbroken").iterdir()}
    assert StoredDataset(out).counts == StoredDataset(folder / "unbroken").counts
