"""Writing and moving whole files in object stores. Every server is the tests' own, on loopback."""

import base64
import pickle
import signal
import threading
import time

import pyarrow.fs as pafs
import pytest

from raypack import files
from raypack.errors import DatasetError
from raypack.files import retries, transfer
from raypack.shards.folder import Folder
from tests.files.servers import uri


@pytest.fixture
def bucket(s3_options, request):
    """An S3 filesystem, and the path of an object in it that holds b"good"."""
    filesystem, root = files.open_location(f"s3://me:hunter2@transfers{s3_options}")
    filesystem.create_dir(root)
    files.write_whole(filesystem, path := f"{root}/{request.node.name}", [b"good"])
    return filesystem, path


def content(filesystem, path):
    with filesystem.open_input_file(path) as file:
        return file.read()


def test_an_error_while_the_parts_are_made_leaves_the_old_object(bucket):
    def parts():
        yield b"half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        files.write_whole(*bucket, parts())
    assert content(*bucket) == b"good"


def test_ctrl_c_during_an_upload_leaves_a_whole_object(bucket):
    filesystem, path = bucket

    class Interrupted:
        type_name = "s3"

        def open_output_stream(self, path, compression):
            stream = filesystem.open_output_stream(path, compression=compression)
            time.sleep(0.05)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
            return stream

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores the signal
    try:
        with pytest.raises(KeyboardInterrupt):
            files.write_whole(Interrupted(), path, [b"new ", b"and whole"])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert content(filesystem, path) == b"new and whole"


def test_an_upload_with_a_failed_part_is_not_committed(server):
    def answer(method, path):
        if method == "POST":
            return 200, b"<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>"
        return 503 if "partNumber=2" in server.targets[-1] else (200, b"", {"ETag": '"1"'})

    server.fault = answer
    with pytest.raises(OSError):
        files.write_whole(*files.open_location(uri(server, "s3")), [bytes(10 * 2**20), b"the rest"])
    assert any("partNumber=2" in target for target in server.targets)
    assert [method for method, _, _ in server.requests].count("POST") == 1  # a second one would commit it


def test_an_object_too_large_to_copy_is_uploaded_again(bucket, monkeypatch):
    filesystem, path = bucket
    monkeypatch.setattr(transfer, "MOST_S3_COPY_BYTES", 3)
    monkeypatch.setattr(transfer, "_PART_BYTES", 3)
    monkeypatch.setattr(transfer, "for_copying", lambda filesystem: pytest.fail("S3 would refuse this copy"))
    files.move_whole(filesystem, path, f"{path}.new")
    assert content(filesystem, f"{path}.new") == b"good"


def test_a_slow_copy_may_be_silent_for_longer_than_other_requests(server, monkeypatch):
    def copy(method, path):
        if method == "PUT":
            time.sleep(3)
            server.files[path] = server.files["bucket/old"]
            return 200, b"<CopyObjectResult><ETag>1</ETag></CopyObjectResult>"

    monkeypatch.setattr(retries, "SILENCE_SECONDS", 1)
    server.files["bucket/old"], server.fault = b"good", copy
    files.move_whole(*files.open_location(uri(server, "s3", "bucket/old")), "bucket/new")
    assert server.files["bucket/new"] == b"good"


def azure(server, empty_answers):
    """A client of an Azure that reports its copy as ended, while the new blob is empty for so many more answers."""
    date = "Mon, 06 May 2024 07:08:09 GMT"
    headers = {"ETag": '"1"', "Last-Modified": date, "x-ms-creation-time": date, "x-ms-blob-type": "BlockBlob"}
    headers |= {"x-ms-server-encrypted": "true", "x-ms-copy-id": "1", "x-ms-copy-status": "success"}
    sizes = [0] * empty_answers

    def answer(method, path):
        if method == "PUT":
            return 202, b"", headers
        if "new" in path and sizes:
            return 200, b"", headers | {"Content-Length": sizes.pop()}
        return 200, b"good", headers

    server.fault = answer
    places = {f"{kind}_storage_authority": server.host for kind in ("blob", "dfs")}
    places |= {f"{kind}_storage_scheme": "http" for kind in ("blob", "dfs")}
    return pafs.AzureFileSystem("account", account_key=base64.b64encode(b"made up").decode(), **places), sizes


def test_a_move_in_azure_waits_for_the_content(server, monkeypatch):
    monkeypatch.setattr(transfer, "_POLL_SECONDS", 0)
    filesystem, empty_answers_left = azure(server, 3)
    files.move_whole(filesystem, "box/old", "box/new")
    assert not empty_answers_left


def test_a_copy_in_azure_that_never_arrives_is_an_error(server, monkeypatch):
    monkeypatch.setattr(transfer, "PATIENCE_SECONDS", 0)
    with pytest.raises(TimeoutError, match="did not finish copying"):
        files.move_whole(azure(server, 99)[0], "box/old", "box/new")


@pytest.mark.parametrize(("status", "temporary"), [(503, True), (403, False)])
def test_a_failed_write_says_whether_it_is_temporary(server, status, temporary):
    server.fails(status, 99, ["PUT", "POST"])
    with pytest.raises(DatasetError, match="Cannot write") as error:
        Folder(uri(server, "s3", "bucket/out")).write("a", b"data")
    assert pickle.loads(pickle.dumps(error.value)).temporary == temporary  # as a worker sends it
