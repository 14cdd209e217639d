"""Stores that are slow, busy or odd. Every server is the tests' own, on loopback."""

import contextlib
import errno
import io
import itertools
import multiprocessing
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypack import files
from raypack.errors import ConfigError, DatasetError, InputError, RaypackError
from raypack.files import retries
from raypack.read import changed_since_listed, list_inputs
from raypack.shards.folder import Folder
from raypack.shards.reader import ShardReader
from raypack.shards.shard import fault
from raypack.store.manifest import StoredDataset
from tests.files.servers import REPOSITORY, TIME, Server, uri
from tests.read.job import config_of, read_all
from tests.samples import command, examples_of, id_lists, ids_job, jsonl, run, save, shard_bytes, stored_rows

TEXTS = [f"record {number:030}" for number in range(60)]
JSONL = jsonl({"text": text} for text in TEXTS)


@pytest.fixture(autouse=True)
def a_file(server):
    server.files["bucket/a.jsonl"] = JSONL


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
        assert error.value.temporary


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
    with pytest.raises(InputError, match=words) as error:
        read_all(uri(server, "http"))
    assert len(server.requests) == 2 and not error.value.temporary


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
    with pytest.raises(ConfigError, match="only reads over HTTP"):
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
    assert status == 4 and "other input files" in message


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
    with pytest.raises(InputError, match="more than 900 s of waiting") as error:
        read_all(uri(server, "http"))
    assert error.value.temporary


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


@contextlib.contextmanager
def gcs(objects, **metadata):
    """A server in another process, since pyarrow holds the GIL while it starts a download from GCS."""
    with Server() as server:
        server.files, server.metadata = objects, metadata
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield server
        finally:
            process.kill()
            process.join()


def test_subfolders_in_gcs_need_no_marker():
    with gcs({f"bucket/data/{name}.jsonl": JSONL for name in ("a", "b/c", "b/d/e", "_hidden/f")}) as server:
        assert read_all(uri(server, "gs", "bucket/data")).text == TEXTS * 3
        assert read_all(uri(server, "gs", "bucket/data/*/d/*.jsonl")).text == TEXTS


def test_an_object_that_gcs_would_unpack_is_refused():
    with (
        gcs({"bucket/a.jsonl": JSONL}, contentEncoding="gzip", size=100) as server,
        pytest.raises(InputError, match=r"a\.jsonl.*Content-Encoding: gzip.*Upload it again"),
    ):
        read_all(uri(server, "gs"))


def test_an_object_that_a_web_server_unpacks_is_refused(server):
    server.fails((200, JSONL, {"Content-Length": None, "x-goog-stored-content-encoding": "gzip"}), 99)
    with pytest.raises(InputError, match="Content-Encoding: gzip"):
        read_all(uri(server, "http"))
    with pytest.raises(OSError, match="Content-Encoding: gzip"):
        files.read_bytes(uri(server, "http"))


def s3_page(keys, more=False):
    entries = "".join(
        f"<Contents><Key>{key}</Key><Size>{len(JSONL)}</Size><LastModified>{TIME}</LastModified></Contents>"
        for key in keys
    )
    rest = "<IsTruncated>true</IsTruncated><NextContinuationToken>next</NextContinuationToken>" if more else ""
    return 200, f"<ListBucketResult><KeyCount>{len(keys)}</KeyCount>{entries}{rest}</ListBucketResult>".encode()


@pytest.mark.parametrize(("second", "changes"), [("09", 0), ("10", 1)])
def test_a_time_in_milliseconds_is_compared_with_one_in_seconds(server, second, changes):
    answers = {"bucket": s3_page(["corpus/a.jsonl"])}
    answers["bucket/corpus/a.jsonl"] = 200, JSONL, {"Last-Modified": f"Mon, 06 May 2024 07:08:{second} GMT"}
    server.fault = lambda method, path: answers.get(path)
    listed = list_inputs(config_of(uri(server, "s3", "bucket/corpus"))).files
    if not listed[0].mtime % 10**9:
        pytest.skip("this release of pyarrow lists times in whole seconds")
    assert len(changed_since_listed(listed)) == changes


def test_an_empty_first_page_is_no_missing_folder(server):
    def listing(method, path):
        if path == "bucket":
            return s3_page(["corpus/a.jsonl"]) if "continuation-token" in server.targets[-1] else s3_page([], more=True)

    server.files["bucket/corpus/a.jsonl"], server.fault = JSONL, listing
    assert read_all(uri(server, "s3", "bucket/corpus")).text == TEXTS
    assert Folder(uri(server, "s3", "bucket/corpus")).sizes() == {"a.jsonl": len(JSONL)}


def test_an_expired_token_is_named(server):
    server.fails((400, b"<Error><Code>ExpiredToken</Code><Message>The token has expired.</Message></Error>"), 99)
    folder = Folder(uri(server, "s3", "bucket/out"))
    for call in (lambda: read_all(uri(server, "s3")), folder.sizes, lambda: folder.read_ranges("a", [(0, 1)])):
        with pytest.raises(RaypackError, match="ExpiredToken"):
            call()


@pytest.mark.parametrize("redirected", [False, True])
def test_a_signed_url_is_sent_as_it_is_spelt(server, redirected):
    signed = "/bucket%2Fa.jsonl?credential=me%2F2024%2Fs3&signature=a%2Bb%3D%7E"
    server.fault = lambda method, path: (302, b"", {"Location": signed}) if path == "moved.jsonl" else None
    assert read_all(f"http://{server.host}{'/moved.jsonl' if redirected else signed}").text == TEXTS
    assert set(server.targets) - {"/moved.jsonl"} == {signed}


def test_a_url_may_be_typed_with_spaces_and_accents(server):
    server.files["100% café.jsonl"] = JSONL
    assert read_all(uri(server, "http", "100% café.jsonl")).text == TEXTS


def test_a_job_stays_with_the_commit_that_it_listed(hub):
    (file,) = list_inputs(config_of(f"hf://{REPOSITORY}/bucket")).files
    hub.files["bucket/a.jsonl"] = JSONL.upper()
    assert files.read_bytes(file.location).to_pybytes() == JSONL and changed_since_listed([file]) == []


def test_a_commit_to_other_files_changes_no_input(hub):
    (before,) = list_inputs(config_of(f"hf://{REPOSITORY}/bucket/*.jsonl")).files
    hub.files["README.md"] = b"Stories"
    (after,) = list_inputs(config_of(f"hf://{REPOSITORY}/bucket/*.jsonl")).files
    assert after.looks_like(before) and after.path == f"hf://{REPOSITORY}/bucket/a.jsonl"


@pytest.mark.parametrize("request_kind", ["/tree/", "/paths-info/"])
def test_a_listing_on_the_hub_that_stalls_is_given_up_on(hub, monkeypatch, request_kind):
    monkeypatch.setattr(retries, "SILENCE_SECONDS", 0.5)
    monkeypatch.setattr(retries, "ATTEMPTS", 1)
    hub.fault = lambda method, path: "stall" if request_kind in path else None
    with pytest.raises(InputError, match="timed out") as error:
        read_all(f"hf://{REPOSITORY}/bucket")
    assert error.value.temporary
