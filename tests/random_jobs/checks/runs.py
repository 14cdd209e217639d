"""Writes a job's dataset: into an empty folder, over another job's output, twice, or by an append."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq

import raypack
from raypack.examine.diff.compare import compare

USUAL_COLUMNS = ["system", "labels", "response_mask", "attention_mask"]


def fresh(job, overwrite=False, append=False, **changes):
    """A key that names one of the usual columns is left out, since raypack must find those by itself."""
    fields = {
        name: {key: value for key, value in keys.items() if value not in USUAL_COLUMNS}
        for name, keys in job.settings["fields"].items()
    }
    return raypack.run(
        raypack.Config(**job.settings | {"fields": fields} | changes), overwrite=overwrite, append=append
    )


def over_other_chunks(job):
    """The example ids must not depend on the chunk size, and `diff` must find no other records."""
    before = _example_ids(job, fresh(job, chunk_mb=job.other_chunk_mb))
    copy = shutil.copytree(job.output, job.output + "-before")
    manifest = fresh(job, overwrite=True)
    assert _example_ids(job, manifest) == before, f"chunk_mb={job.other_chunk_mb} gives other example ids"
    differences = compare(copy, job.output, "local")
    assert not differences.differs, differences.to_json()
    return manifest


def over_another_job(job):
    fresh(job, output={"path": job.output, "validation": 0.2}, chunk_mb=job.other_chunk_mb, seed=3)
    manifest = fresh(job, overwrite=True)
    if "validation" not in job.settings["output"]:
        assert not list(Path(job.output + "-validation").glob("*.parquet")), "the old validation records are left"
    return manifest


def rerun(job):
    """A rerun makes a lost shard again, byte for byte."""
    shards = _shard_bytes(job, fresh(job))
    for path in list(shards)[-1:]:
        Path(job.output, path).unlink()
    manifest = fresh(job)
    assert _shard_bytes(job, manifest) == shards, "the rerun gave other shards"
    return manifest


def appended(job):
    """The second file comes in a commit of its own. More sources or passes would number the examples otherwise."""
    source, *others = job.settings["input"]
    if not others and "repeat" not in source:
        try:
            fresh(job, input=[source | {"paths": job.inputs[source["name"]][0].path}])
        except raypack.RaypackError as error:
            if "no rows" not in str(error):
                raise
    return fresh(job, append=True)


def _example_ids(job, manifest):
    tables = [pq.read_table(Path(job.output, shard["path"]), columns=["example_ids"]) for shard in manifest["shards"]]
    return {number for table in tables for row in table["example_ids"].to_pylist() for number in row}


def _shard_bytes(job, manifest):
    return {shard["path"]: Path(job.output, shard["path"]).read_bytes() for shard in manifest["shards"]}


# Each gives the manifest of the job's dataset.
HISTORIES = {
    "fresh": fresh,
    "over other chunks": over_other_chunks,
    "over another job": over_another_job,
    "rerun": rerun,
    "appended": appended,
}
