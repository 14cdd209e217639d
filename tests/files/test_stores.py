"""Stores that are slow, busy or odd. Every server is the tests' own, on loopback."""

import errno
import io
import itertools
import os
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypack import files
from raypack.errors import DatasetError, InputError, RaypackError
from raypack.files import retries
from raypack.read import changed_since_listed, list_inputs
from raypack.store.folder import Folder
from raypack.store.manifest import StoredDataset
from raypack.store.reader import ShardReader
from raypack.store.shard import fault
from tests.files.servers import REPOSITORY, Server
from tests.read.job import config_of, read_all
from tests.samples import command, examples_of, id_lists, ids_job, jsonl, run, save, shard_bytes, stored_rows

TEXTS = [f"record {number:030}" for number in range(60)]
JSONL = jsonl({"text": text} for text in TEXTS)


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_WAIT_SECONDS", 0)
    with Server() as server:
        server.files["bucket/a.jsonl"] = JSONL
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def uri(server, scheme, path="bucket/a.jsonl"):
    if scheme == "s3":
        return f"s3://me:hunter2@{path}?endpoint_override={server.host}&scheme=http&region=us-east-1"
    return f"http://{server.host}/{path}?signature=hunter2"


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("problem", [503, 429, "cut"])
def test_a_passing_fault_is_logged_and_tried_again(server, caplog, scheme, problem):
    server.fails(problem, 4, ["GET"] if problem == "cut" else ["GET", "HEAD"])
    assert read_all(uri(server, scheme)).text == TEXTS
    assert "Trying again (2 of 6)" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(("scheme", "requests_a_try"), [("s3", 1), ("http", 2)])
def test_a_server_that_stays_busy_gets_one_layer_of_tries(server, scheme, requests_a_try):
    server.fails(503, 1000)
    for call in (lambda: read_all(uri(server, scheme)), lambda: StoredDataset(uri(server, scheme, "bucket/out"))):
        server.requests.clear()
        with pytest.raises(RaypackError, match=r"Cannot read .*503") as error:
            call()
        assert len(server.requests) == retries.ATTEMPTS * requests_a_try and "hunter2" not in str(error.value)


@pytest.mark.parametrize("scheme", ["s3", "http"])
def test_a_server_that_stalls_is_given_up_on(server, monkeypatch, scheme):
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 1)
    monkeypatch.setattr(retries, "ATTEMPTS", 2)
    server.fails("stall", 1000)
    with pytest.raises(InputError, match=r"Cannot read .*(timed out|Timeout)"):
        read_all(uri(server, scheme))


@pytest.mark.parametrize(("status", "words"), [(403, "403. Check"), (404, "no file matches")])
def test_a_lasting_answer_is_named_and_not_asked_for_again(server, status, words):
    server.fails(status, 1000)
    with pytest.raises(InputError, match=words):
        read_all(uri(server, "http"))
    assert len(server.requests) == 2


def test_a_server_without_ranges_is_named(server):
    server.files["big.txt"] = b"a line of text\n" * 1_000_000
    server.fault = lambda *_: "whole"
    assert read_all(uri(server, "http")).text == TEXTS
    with pytest.raises(InputError, match="does not send parts"):
        read_all(uri(server, "http", "big.txt"), chunk_mb=4)


def test_an_etag_shows_a_change_of_the_same_size(server, tmp_path):
    server.files["in.jsonl"] = jsonl([{"ids": [1, 2]}])
    settings = ids_job(tmp_path, [], input=uri(server, "http", "in.jsonl"))
    listed = list_inputs(config_of(settings["input"])).files
    assert run(settings) == run(settings) and changed_since_listed(listed) == []
    server.files["in.jsonl"] = jsonl([{"ids": [1, 3]}])
    assert changed_since_listed(listed) == listed
    with pytest.raises(DatasetError, match="other input files"):
        run(settings)
    with pytest.raises(DatasetError, match="only reads over HTTP"):
        run(settings | {"output": {"path": uri(server, "http", "out")}})


@pytest.mark.parametrize("problem", [403, 503, "cut"])
def test_a_failed_request_is_no_damaged_shard(server, tmp_path, problem):
    run(ids_job(tmp_path, id_lists(20)))
    (shard,) = StoredDataset(tmp_path / "out").shards
    server.files[f"bucket/out/{shard.path}"] = shard_bytes(tmp_path / "out")[shard.path]
    reader = ShardReader(Folder(uri(server, "s3", "bucket/out")), shard)
    server.fails(problem, 1000, ["GET"])
    for call in (reader.read, lambda: fault(reader.folder, shard)):
        server.requests.clear()
        with pytest.raises(DatasetError, match=r"^Cannot read"):
            call()
        assert len(server.requests) <= 2 * retries.ATTEMPTS


def test_a_dataset_on_the_hub(server, tmp_path):
    examples = id_lists(40)
    pq.write_table(pa.table({"ids": examples[:30]}), parquet := io.BytesIO(), 10)
    server.files = {"README.md": b"Stories", "data/a.parquet": parquet.getvalue()}
    server.files["data/b.jsonl"] = jsonl({"ids": ids} for ids in examples[30:])
    config = save(tmp_path, ids_job(tmp_path, [], input=f"hf://{REPOSITORY}/data"))
    environment = {"HF_ENDPOINT": f"http://{server.host}", "HF_TOKEN": "hf_made_up", "HF_HUB_OFFLINE": "0"}
    seen = set()
    server.fault = lambda how, path: (
        None if how != "GET" or path in seen or "b.jsonl" not in path else seen.add(path) or 503
    )
    status, _, message = command("run", config, environment=environment)
    assert status == 0 and "Trying again" in message, message
    assert list(examples_of(stored_rows(tmp_path / "out")).values()) == examples
    assert {token for _, _, token in server.requests} == {"Bearer hf_made_up"}
    assert sum("/tree/" in path for _, path, _ in server.requests) == 1 and "Comparing" not in message

    server.files["data/b.jsonl"] = jsonl({"ids": ids[::-1]} for ids in examples[30:])
    status, _, message = command("run", config, environment=environment)
    assert status == 1 and "other input files" in message


@pytest.mark.parametrize(
    "root", ["abfs://box@account.dfs.core.windows.net", "abfss://account.blob.core.windows.net/box"]
)
def test_an_azure_path_starts_with_its_container(root):
    assert files.open_location(f"{root}/a b/c.jsonl")[1] == "box/a b/c.jsonl"  # which sends no request


def test_a_crash_at_any_write_is_survived_where_files_start_empty(tmp_path, monkeypatch):
    settings, write_whole = ids_job(tmp_path, id_lists(60)), files.write_whole
    run(settings)
    monkeypatch.setattr(files, "empties_first", lambda location: True)

    def crashing(after):
        writes = itertools.count()

        def write(filesystem, path, *parts):
            write_whole(filesystem, path, b"")
            if next(writes) == after:
                raise KeyboardInterrupt
            write_whole(filesystem, path, *parts)

        return write

    for number in itertools.count():
        own, crashes = settings | {"output": {"path": str(tmp_path / str(number))}}, 0
        for after in (number, number % 3, -1):  # the second crash is in a resume
            monkeypatch.setattr(files, "write_whole", crashing(after))
            try:
                run(own)
            except KeyboardInterrupt:
                crashes += 1
        assert shard_bytes(tmp_path / str(number)) == shard_bytes(tmp_path / "out")
        assert StoredDataset(tmp_path / str(number)).counts.records_written == 60
        if not crashes:
            break
    assert number > 6


def test_a_mount_that_cannot_rename_is_refused_before_any_work(tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(DatasetError, match=r"_job\.json.*cannot rename.*bucket's own URI"):
        run(ids_job(tmp_path, id_lists(20)))
    assert list((tmp_path / "out").iterdir()) == []


@pytest.mark.parametrize("headers", [{"Retry-After": "120"}, {"RateLimit": '"resolvers";r=0;t=120'}])
def test_a_server_that_says_when_to_come_back_is_obeyed_up_to_a_limit(server, caplog, monkeypatch, headers):
    monkeypatch.setattr(retries.time, "sleep", (waits := []).append)
    server.fails((429, b"", headers), 7, ["GET"])
    assert read_all(uri(server, "http")).text == TEXTS
    assert waits.count(120) == caplog.text.count("Waiting 120 s, as the server asks") == 7
    server.fails((429, b"", headers), 99, ["GET"])
    with pytest.raises(InputError, match="more than 900 s of waiting"):
        read_all(uri(server, "http"))


@pytest.mark.parametrize(
    "problem", [408, (409, b"<Error><Code>OperationAborted</Code><Message>Try again.</Message></Error>")]
)
def test_more_of_s3s_passing_faults_are_tried_again(server, problem):
    server.fails(problem, 2, ["GET"])
    assert read_all(uri(server, "s3")).text == TEXTS


def test_a_gateway_time_out_at_gcs_is_tried_again(server, monkeypatch):
    monkeypatch.setattr(retries, "ATTEMPTS", 2)
    server.fails(504, 999)
    location = f"gs://anonymous@bucket/a.jsonl?endpoint_override={server.host}&scheme=http&retry_limit_seconds=0.01"
    filesystem, path = files.open_location(location)
    with pytest.raises(OSError) as raised:
        files.status(filesystem, path)
    assert files.is_passing(raised.value), raised.value
