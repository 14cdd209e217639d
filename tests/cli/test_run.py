"""`raypack run` as an orchestrator uses it: JSON, exit statuses and dry runs."""

import json
import re

import pytest

from raypack.runners import progress
from raypack.shards.folder import Folder
from raypack.write.run import locked
from tests.samples import command, id_lists, ids_job, save, shard_bytes
from tests.store.released import contents


@pytest.fixture
def job(tmp_path):
    return save(tmp_path, ids_job(tmp_path, id_lists(1000), runner="local"))


def test_json_is_the_only_output_even_if_a_map_prints(job, tmp_path):
    (tmp_path / "noisy.py").write_text(
        "import os\ndef talk(record):\n    print('a'), os.write(1, b'b')\n    return record"
    )
    status, out, _ = command("run", job, "input.map=noisy:talk", "--json", cwd=tmp_path)
    manifest = json.loads((tmp_path / "out/_manifest.json").read_text())
    assert status == 0 and json.loads(out) == {"path": str(tmp_path / "out"), "commit": 1, "counts": manifest["counts"]}


@pytest.mark.parametrize(
    ("argument", "status", "kind", "words"),
    [
        ("layout.lenght=8", 2, "config", "lenght"),
        ("--no-such-option", 2, "config", "--no-such-option"),
        ("input.paths=missing.jsonl", 3, "input", "missing.jsonl"),
        ("seed=1", 4, "output", "another job"),
    ],
)
def test_a_failure_has_its_status_and_kind(job, cli, argument, status, kind, words):
    assert cli("run", job)[0] == 0
    got, out, _ = cli("run", job, argument, "--json")
    error = json.loads(out)["error"]
    assert (got, error["kind"]) == (status, kind) and words in error["message"]
    assert cli("run", job, argument)[0] == status


def test_a_folder_that_is_in_use_is_worth_another_try(job, cli, tmp_path):
    with locked(Folder(tmp_path / "out")):
        status, out, _ = cli("run", job, "--json")
    assert status == 75 and json.loads(out)["error"]["kind"] == "temporary"


def test_a_dry_run_writes_nothing_and_estimates_the_dataset(job, cli, tmp_path):
    before = sorted(tmp_path.rglob("*"))
    plan = json.loads(cli("run", job, "--dry-run", "--json")[1])
    assert sorted(tmp_path.rglob("*")) == before
    counts, shards = json.loads(cli("run", job, "--json")[1])["counts"], shard_bytes(tmp_path / "out")
    assert plan["chunks"] == {"keep": 0, "verify": 0, "write": len(shards)}
    real = {"records": 1000, "tokens": counts["tokens_written"], "rows": counts["rows"]}
    assert plan["estimate"].pop("cpu_seconds") > 0
    assert plan["estimate"] == pytest.approx(real | {"bytes": sum(map(len, shards.values()))}, rel=0.1)


def test_a_dry_run_shows_a_repair_or_a_refusal_and_leaves_it_undone(job, cli, tmp_path):
    cli("run", job)
    first, *others = sorted(tmp_path.glob("out/part-*"))
    first.unlink()
    before = contents(tmp_path / "out")
    assert f"{len(others)} to keep, 0 to verify, 1 to write" in cli("run", job, "--dry-run")[1]
    assert f"0 to keep, 0 to verify, {len(others) + 1} to write" in cli("run", job, "--dry-run", "--overwrite")[1]
    assert cli("run", job, "seed=1", "--dry-run")[0] == 4
    assert contents(tmp_path / "out") == before


def test_progress_lines_give_the_time_left(capsys, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.progress(1000, 200) as advance:
        now[0] = 30
        advance(200, 5)
    assert re.match(r" 40% of the input: 5 tokens, .*, about 0:01:30 left\n100%", capsys.readouterr().err)
