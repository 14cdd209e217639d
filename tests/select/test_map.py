"""A rerun keeps what a map made only if the map still makes it."""

import json
import logging
import os
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import raypack
from raypack.errors import ConfigError, DatasetError, InputError
from tests.samples import ONLY_IDS, run, save
from tests.select import jobs
from tests.select.jobs import job, killed_after, numbered, written
from tests.store.released import contents

RELEASED = Path(__file__).parent / "released"  # as 413ce51 stored it; never write it again
OTHER_RECORDS = "another job, made with an input.map that gave other records"


@pytest.mark.parametrize("finished", [True, False])
def test_a_change_to_a_file_that_the_map_opens_is_refused_and_other_code_for_the_same_records_is_not(place, finished):
    (place / "last").write_text("1")
    settings = job(numbered(60), {"map": lambda record: {"ids": [record["ids"][0], int(Path("last").read_text())]}})
    if finished:
        run(settings)
    else:
        with killed_after(2):
            run(settings)
    before = contents("out")
    (place / "last").write_text("2")
    with pytest.raises(DatasetError, match=OTHER_RECORDS):
        run(settings)
    assert contents("out") == before
    run(job(source={"map": lambda record: record}))
    assert written() == [record["ids"] for record in numbered(60)]


def test_a_module_that_the_map_imports_is_seen_to_change(place, cli):
    (place / "outer.py").write_text("def clean(record):\n    import inner\n    return {'ids': inner.IDS}\n")
    config = save(place, job(numbered(3), {"map": "outer:clean"}, runner="local"))
    for ids, status in (([1, 2], 0), ([1, 2], 0), ([1, 3], 4)):
        (place / "inner.py").write_text(f"IDS = {ids}")
        sys.modules.pop("inner", None)
        assert cli("run", config)[0] == status


@pytest.mark.parametrize(
    "values",
    [([0.5], [float("nan")]), ([None], [float("nan")]), (np.arange(2000), np.r_[:1000, 0, 1001:2000]), (2**70, 2**71)],
    ids=["number", "null", "array", "huge"],
)
def test_any_change_to_a_value_changes_the_checksum(values):
    from raypack.select.checksums import with_results

    first, again, second = (with_results("", np.zeros(1, np.int64), {"a": [[own]]}) for own in (values[0], *values))
    assert first == again != second


def test_a_replay_says_so_calls_the_map_once_a_record_and_neither_tokenizes_nor_writes(
    place, caplog, capsys, monkeypatch
):
    calls = []
    settings = job(numbered(60), {"map": lambda record: calls.append(record["ids"][0]) or record}, fields=ONLY_IDS)
    manifest, before = run(settings), {path: path.stat().st_mtime_ns for path in place.glob("out/*")}
    monkeypatch.setattr("raypack.tokenize.tokenize", None)
    calls.clear()
    with caplog.at_level(logging.INFO, "raypack"):
        assert run(settings) == manifest
    assert calls == list(range(100, 160)) and {path: path.stat().st_mtime_ns for path in before} == before
    assert "input.map_version" in caplog.text and "100% of the input: 60 replayed records" in capsys.readouterr().err


def test_map_version_is_in_the_fingerprint_and_skips_the_replay_but_not_the_check_of_the_input(place):
    job = partial(jobs.job, fields=ONLY_IDS)
    run(job(numbered(60), {"map": lambda record: record, "map_version": 3}))
    unused = {"map": lambda record: 1 / 0, "map_version": "3"}
    run(job(source=unused))
    run(job(numbered(60), unused))
    with pytest.raises(DatasetError, match=r'other settings \(input\.map_version: "3" there, and "4" here'):
        run(job(source=unused | {"map_version": "4"}))
    with pytest.raises(DatasetError, match="other input files"):
        run(job(numbered(60)[::-1], unused))
    with pytest.raises(ConfigError, match="needs map"):
        run(job(source={"map_version": "3"}))


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"dedup": True}, "for dedup"), ({"fields": {"ids": {"kind": "tokens"}, "n": {"kind": "value"}}}, "value fields")],
)
def test_a_map_with_a_memory_stops_a_job_that_has_to_read_twice(place, settings, words):
    seen = set()

    def first_time(record):
        return None if record["ids"][0] in seen else seen.add(record["ids"][0]) or record | {"n": 1}

    with pytest.raises(InputError, match=rf"input\.map gave two answers .*{words}"):
        run(job(numbered(60), {"map": first_time}, **settings))


@pytest.mark.parametrize(
    ("code", "words"),
    [("def clean(record): sys.exit()", "line 1: input.map raised SystemExit"), ("sys.exit(0)", "cannot load")],
)
def test_a_map_that_exits_fails_the_job(place, cli, code, words):
    (place / "leaving.py").write_text(f"import sys\n{code}\n")
    source = {"map": "leaving:clean", "on_bad_record": "skip"}
    status, _, said = cli("run", save(place, job(numbered(3), source, runner="local")))
    assert status in (2, 3) and words in said and "leaving.py, line 2" in said


def test_a_signal_during_a_map_keeps_its_status(place, cli):
    (place / "waiting.py").write_text(f"import os\ndef clean(record): os.kill({os.getpid()}, {int(signal.SIGTERM)})\n")
    assert cli("run", save(place, job(numbered(3), {"map": "waiting:clean"}, runner="local")))[0] == 143


def test_a_dedup_job_resumes_on_ray_after_a_replay(place, cluster):
    settings = job(numbered(30) * 2, {"map": lambda record: [record, {"ids": [record["ids"][0], 2]}]}, dedup=True)
    with killed_after(3):
        run(settings)
    run(settings | {"runner": "ray"})
    assert written() == [[first, last] for first in range(100, 130) for last in (1, 2)]


def released(place, *overrides):
    shutil.copytree(RELEASED, place, dirs_exist_ok=True)
    return raypack.load_config("job.yaml", overrides)


def rest_after(source, name):
    saved, loader = (
        json.loads((RELEASED / "states.json").read_text())[name],
        raypack.Loader(source, global_batch_size=2),
    )
    loader.load_state_dict(saved["state"])
    return [batch["input_ids"].tolist() for batch in loader], saved["rest"]


def test_a_released_dataset_with_a_map_is_read_whole(place):
    released(place)
    rest, expected = rest_after("finished", "finished")
    assert rest == expected


def test_a_released_dataset_with_other_example_ids_is_not_called_complete(place):
    with pytest.raises(DatasetError, match="predates a correction of example ids under a map"):
        raypack.run(released(place, "output.path=finished", "dedup=true"))


def test_a_released_state_over_raw_text_with_a_map_is_refused_by_its_correction(place, cluster):
    with pytest.raises(DatasetError, match="predates a correction of example ids under a map"):
        rest_after(released(place), "raw")


def test_a_state_over_raw_text_resumes_while_its_map_gives_the_same_records(place, cluster, monkeypatch):
    monkeypatch.setattr("raypack.load.stream.feed._require_corrections", lambda *_: None)

    def trimming(change):
        return released(place).model_copy(update={"input": source.model_copy(update={"map": change})})

    source = released(place).input
    rest, expected = rest_after(released(place), "raw")
    assert rest == expected
    with pytest.raises(DatasetError, match="now gives other rows"):
        rest_after(trimming(lambda record: {"ids": record["ids"][:2]}), "raw")

    loader = raypack.Loader(trimming(lambda record: record), global_batch_size=2)
    next(iter(loader))
    reversed_ids = raypack.Loader(trimming(lambda record: {"ids": record["ids"][::-1]}), global_batch_size=2)
    reversed_ids.load_state_dict(loader.state_dict())
    with pytest.raises(DatasetError, match="or its map, now gives other rows"):
        next(iter(reversed_ids))
