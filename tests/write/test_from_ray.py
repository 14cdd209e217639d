"""A Ray Dataset as a job's input."""

import json
import os
import re
from pathlib import Path
from urllib.request import Request, urlopen

import pyarrow as pa
import pytest
import ray.data

import raypack
from raypack.errors import ConfigError, InputError, OutputError
from tests.samples import examples_of, id_lists, ids_job, run, save, stored_rows, wait_until

pytestmark = pytest.mark.usefixtures("cluster")

EXAMPLES = id_lists(200, longest=20)
RECORDS = [{"ids": ids, "url": f"https://example.com/{number}"} for number, ids in enumerate(EXAMPLES)]


@pytest.fixture
def job(tmp_path):
    return {"fields": {"ids": {"kind": "tokens"}}, "layout": {"length": 32}, "output": {"path": str(tmp_path / "out")}}


def stored(folder):
    return sorted(examples_of(stored_rows(Path(folder))).values())


def test_blocks_are_written_with_an_account_and_a_rerun_needs_overwrite(job, tmp_path, cli):
    job |= {"input": {"id_column": "url"}, "chunk_mb": 0.002}
    job["output"]["validation"] = 0.2
    manifest = run(job, records=ray.data.from_items(RECORDS, override_num_blocks=3))
    assert sorted(stored(tmp_path / "out") + stored(tmp_path / "out-validation")) == sorted(EXAMPLES)
    counts = manifest["counts"]
    assert counts["records_read"] == 200 == counts["records_written"] + counts["records_held_out"]
    assert len(manifest["shards"]) > 3 and cli("verify", tmp_path / "out")[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "out-validation"]
    examples = examples_of(stored_rows(tmp_path / "out"))
    for found in raypack.locate(tmp_path / "out", list(examples)):
        assert EXAMPLES[int(found["place"].rpartition("/")[2])] == examples[found["example_id"]]

    before = stored(tmp_path / "out")
    with pytest.raises(OutputError, match="--overwrite"):
        run(job, records=ray.data.from_items(RECORDS))
    bad = ray.data.from_items([*RECORDS[:5], {"ids": [-5], "url": "the bad one"}], override_num_blocks=2)
    with pytest.raises(InputError, match="<Ray Dataset>, the bad one: field ids"):
        run(job, records=bad, overwrite=True)
    assert stored(tmp_path / "out") == before
    run(job | {"output": {"path": str(tmp_path / "out")}}, records=ray.data.from_items(RECORDS[:9]), overwrite=True)
    assert stored(tmp_path / "out") == sorted(EXAMPLES[:9]) and not (tmp_path / "out-validation").exists()


def test_text_runs_through_the_users_stages_once_and_can_be_packed_again(gpt2, tmp_path):
    def noted(batch, folder=tmp_path):
        with open(folder / "seen", "a") as file:
            file.write("x" * len(batch["id"]))
        return {"text": [f"Number {number % 30}" for number in batch["id"]]}

    job = {"tokenizer": gpt2, "layout": {"length": 16}, "output": {"path": str(tmp_path / "out")}}
    assert (
        run(job, records=ray.data.range(50, override_num_blocks=2).map_batches(noted))["counts"]["records_read"] == 50
    )
    assert len((tmp_path / "seen").read_text()) == 50
    second = {"input": {"dataset": str(tmp_path / "out")}, "dedup": True, "output": {"path": str(tmp_path / "second")}}
    assert run(second | {"layout": {"length": 16}})["counts"]["records_written"] == 30
    assert raypack.locate(tmp_path / "second", [3])[0]["file"] == "<Ray Dataset> block 0"


def test_a_yaml_job_reads_a_delta_table_without_its_deleted_row(job, tmp_path, cli, monkeypatch):
    import deltalake

    deltalake.write_deltalake(tmp_path / "table", pa.Table.from_pylist(RECORDS[:20]))
    deltalake.DeltaTable(tmp_path / "table").delete("url = 'https://example.com/7'")
    source = f"import ray.data\n\ndef table():\n    return ray.data.read_delta({str(tmp_path / 'table')!r})\n"
    (tmp_path / "delta_pipeline.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    file = save(tmp_path, job | {"input": {"ray": "delta_pipeline:table", "id_column": "url"}})
    assert cli("preview", file)[0] == 0
    status, out, _ = cli("run", file, "--json")
    assert status == 0 and json.loads(out)["counts"]["records_written"] == 19
    assert stored(tmp_path / "out") == sorted(EXAMPLES[:7] + EXAMPLES[8:20])
    assert "https://example.com/" in cli("inspect", "out", "--row", 0)[1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"dedup": True}, "second job"),
        ({"input": {"ray": list, "repeat": 2}}, "second job"),
        ({"fields": {"ids": {"kind": "tokens"}, "url": {"kind": "value", "classes": "auto"}}}, "second job"),
        ({}, "must return a Ray Dataset, and returned list"),
    ],
)
def test_what_cannot_be_done_in_one_pass_is_refused(job, change, words):
    with pytest.raises(ConfigError, match=words):
        run(job | {"input": {"ray": list}} | change)


@pytest.mark.long
def test_a_job_and_a_loader_export_their_counts_to_prometheus(tmp_path):
    settings = ids_job(tmp_path, [*EXAMPLES, []], output={"path": str(tmp_path / "exported")}, runner="ray")
    counts = run(settings)["counts"]
    list(raypack.Loader(tmp_path / "exported", global_batch_size=4))
    expected = {"records_read": 201, "records_dropped": 1, "tokens_written": counts["tokens_written"]}
    expected["loader_tokens"] = counts["tokens_written"]

    def exported():
        token = Path(os.environ["RAY_AUTH_TOKEN_PATH"]).read_text().strip()
        address = f"http://127.0.0.1:{ray.nodes()[0]['MetricsExportPort']}/metrics"
        page = urlopen(Request(address, headers={"Authorization": f"Bearer {token}"})).read().decode()
        found = re.findall(r'^ray_raypack_(\w+)_total{.*dataset="exported".*} (\S+)', page, re.M)
        return {name: float(value) for name, value in found}

    wait_until(lambda: expected.items() <= exported().items())
    assert exported()["chunks_done"] > 1
