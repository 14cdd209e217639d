"""No credential in a URI is shown. Every server is the tests' own, on loopback."""

import gc
import traceback
from pathlib import Path

import pytest

import raypack
from raypack import files
from raypack.config.schema import OutputConfig
from raypack.job.prepare import prepare
from raypack.shards.folder import Folder
from tests.files.servers import uri
from tests.samples import id_lists, ids_job, run

SECRET = "hunter2"
S3 = f"s3://me:{SECRET}@bucket/a?region=eu-west-1&session_token={SECRET}"


@pytest.mark.parametrize(
    ("location", "expected"),
    [
        (S3, "s3://bucket/a?region=eu-west-1"),
        ("s3://me:12/hunter2+a=@bucket/me@work", "s3://bucket/me@work"),
        ("s3://me:a@hunter2@bucket/a", "s3://bucket/a"),
        ("s3://bucket?endpoint_override=me:hunter2@host", "s3://bucket"),
        ("https://me:a/hunter2@host:8080/a", "https://host:8080/a"),
        ("https://me:hunter2?a=b@host/a", "https://host/a"),
        ("https://me@work:hunter2@host/a", "https://host/a"),
        ("https://host/a?hunter2", "https://host/a"),
        ("https://host:8080/me@work?by=me@work&key=hunter2", "https://host:8080/me@work"),
        ("https://[::1]:80/me@work", "https://[::1]:80/me@work"),
        ("abfs://box:a/hunter2==@account/a", "abfs://account/a"),
        ("abfs://box@account/a?sig=hunter2", "abfs://box@account/a"),
        ("hf://datasets/me/data@v2/a?.txt", "hf://datasets/me/data@v2/a?.txt"),
        (f" {S3}", " s3://bucket/a?region=eu-west-1"),
        (str(Path(S3)), "s3:/bucket/a?region=eu-west-1"),
        ("data/me:you@work?a=b", "data/me:you@work?a=b"),
    ],
)
def test_a_location_is_shown_without_credentials(location, expected):
    assert files.shown(location) == expected


def reachable(*roots):
    """Every object of one of raypack's classes that these hold."""
    seen, waiting = {}, list(roots)
    while waiting:
        item = waiting.pop()
        if id(item) not in seen and (type(item).__module__.startswith("raypack") or type(item) in (dict, list, tuple)):
            seen[id(item)] = item
            waiting += gc.get_referents(item)
    return [item for item in seen.values() if type(item) not in (dict, list, tuple)]


def test_no_object_shows_a_credential(tmp_path, s3_options):
    raw, out = (f"s3://me:{SECRET}@reprs/{key}{s3_options}" for key in ("raw", "out"))
    filesystem, _ = files.open_location(raw)
    filesystem.create_dir("reprs")
    settings = ids_job(tmp_path, id_lists(20)) | {"input": raw, "output": {"path": out}, "train": {"logs": [S3]}}
    Folder(raw).write("in.jsonl", (tmp_path / "in.jsonl").read_bytes())
    run(settings)
    mixture = raypack.Mixture(sources={"a": out})
    objects = reachable(
        mixture,
        prepare(raypack.Config(**settings)),
        prepare(raypack.Config(input={"dataset": out})),
        raypack.Config(input={"aligned": {"text": [S3]}}, tokenizer={"name": S3, "chat_template": S3}),
        *(raypack.Loader(data, global_batch_size=1) for data in (out, mixture)),
        raypack.Rows(out),
    )
    assert {"Config", "Folder", "InputFile", "Loader", "Rows"} <= {type(item).__name__ for item in objects}
    assert [type(item) for item in objects if SECRET in f"{item} {item!r}"] == []


def printed(call):
    """The error that a call raises, as Python prints it with its causes."""
    with pytest.raises((ValueError, OSError)) as raised:
        call()
    return "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize(
    ("text", "override"),
    [
        (f"input: {S3}: more", "seed=1"),
        (f'input: "{S3}', "seed=1"),
        (f"input: !!int {S3}", "seed=1"),
        (f"{S3}: 1\n{S3}: 2", "seed=1"),
        (f"{S3}: 1", "seed=1"),
        (f"input: {{paths: a, format: '{S3}'}}", "seed=1"),
        (f"input: {{paths: a, where: [['{S3}']]}}", "seed=1"),
        ("input: a", f"seed={S3}"),
        ("input: a", f"input.paths=[{S3}"),
        ("input: a", f"input.paths {S3}"),
        ("input: a", f"https://me:{SECRET}.a=b@host/a"),
    ],
)
def test_a_mistake_in_a_config_shows_no_credential(tmp_path, text, override):
    (tmp_path / "job.yaml").write_text(text)
    assert SECRET not in printed(lambda: raypack.load_config(tmp_path / "job.yaml", [override]))


def test_a_mistake_in_a_section_shows_no_credential():
    assert SECRET not in printed(lambda: OutputConfig(path=(S3,), form=S3))


def test_a_uri_given_as_a_path_shows_no_credential():
    assert SECRET not in printed(lambda: prepare(raypack.Config(input=Path(S3), tokenizer="unused")))
    assert SECRET not in printed(lambda: raypack.Loader(Path(S3), global_batch_size=1))
    assert SECRET not in printed(lambda: raypack.read_state(S3))


@pytest.mark.parametrize("scheme", ["s3", "http"])
@pytest.mark.parametrize("status", [403, 404, 503])
def test_a_failed_request_shows_no_credential(server, caplog, scheme, status):
    server.fails(status, 999)
    location = uri(server, scheme, "bucket/job.yaml")
    shown = [
        printed(lambda: files.read_bytes(location)),
        printed(lambda: raypack.load_config(location)),
        printed(lambda: prepare(raypack.Config(input=location, tokenizer="unused"))),
        printed(lambda: raypack.Loader(uri(server, scheme, "bucket/out"), global_batch_size=1)),
    ]
    assert SECRET not in f"{shown} {caplog.text}"


def test_init_writes_variables_in_place_of_credentials(server, tmp_path, cli, monkeypatch):
    server.files["ids.jsonl"] = b'{"input_ids": [1, 2, 3]}\n'
    location = f"http://me:{SECRET}@{server.host}/ids.jsonl?signature={SECRET}"
    status, *output = cli("init", location, "--output", tmp_path / "job.yaml")
    assert status == 0 and SECRET not in f"{output} {(tmp_path / 'job.yaml').read_text()}"
    assert "Set the environment variable INPUT_LOGIN" in (tmp_path / "job.yaml").read_text()
    monkeypatch.setenv("INPUT_LOGIN", f"me:{SECRET}")
    monkeypatch.setenv("INPUT_QUERY", f"signature={SECRET}")
    assert raypack.load_config(tmp_path / "job.yaml").sources["input"].paths == location
