"""A web server on loopback that can fail in several ways, and can pass for S3, GCS, Azure or the hub."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

REPOSITORY, MODEL = "datasets/someone/stories", "someone/model"
TIME = "2024-05-06T07:08:09.123Z"


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.closing = {}, [], threading.Event()
        self.fault = lambda method, path: None  # or a status, the arguments of an answer, "stall", "cut" or "whole"
        self.host = f"127.0.0.1:{self.server_port}"
        self.targets = []  # the requests' paths and queries, as they were spelt
        self.commits = {}  # the files of each commit that the hub has named
        self.metadata = {}  # of every object in GCS

    def fails(self, fault, times, methods=("GET", "HEAD")):
        left = [fault] * times
        self.fault = lambda method, path: left.pop() if left and method in methods else None

    def commit(self, revision="main"):
        """The hub's commit for a revision. Its branch always holds `files`."""
        if revision != "main":
            return revision
        commit = hashlib.sha1(repr(self.files).encode()).hexdigest()
        self.commits[commit] = dict(self.files)
        return commit

    def handle_error(self, request, address):
        """Clients hang up."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0]).strip("/")
        server.requests.append((self.command, path, self.headers.get("Authorization")))
        server.targets.append(self.path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = server.fault(self.command, path)
        if fault == "stall":
            return server.closing.wait(60)
        if isinstance(fault, int):
            return self.answer(fault)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        if path.startswith("storage/v1/b/bucket/o"):
            return self.gcs(path.removeprefix("storage/v1/b/bucket/o").strip("/"))
        if match := re.fullmatch(rf"api/(?:{REPOSITORY}|models/{MODEL})/?([\w-]*)/?(\w*)/?(.*)", path):
            return self.answer(200, json.dumps(self.hub(*match.groups(), body)).encode())
        files, headers = server.files, {}
        if match := re.fullmatch(rf"(?:{REPOSITORY}|{MODEL})/resolve/(\w+)/(.*)", path):
            headers = {"X-Repo-Commit": (commit := server.commit(match[1]))}
            files, path = server.commits[commit], match[2]
        if (data := files.get(path)) is None:
            return self.answer(404, b"", headers | {"X-Error-Code": "EntryNotFound"})
        headers["ETag"] = f'"{hashlib.sha1(data).hexdigest()}"'
        if "Range" not in self.headers or fault == "whole":
            return self.answer(200, data, headers, fault == "cut")
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {start}-{min(last, len(data) - 1)}/{len(data)}"
        return self.answer(206, data[start : last + 1], headers, fault == "cut")

    do_HEAD = do_PUT = do_POST = do_GET

    def gcs(self, name):
        """Objects without any marker for their folders, as most tools upload them."""
        objects = {path.removeprefix("bucket/"): data for path, data in self.server.files.items()}
        query = {key: value for key, (value,) in parse_qs(self.path.partition("?")[2]).items()}

        def resource(name):
            return {
                "bucket": "bucket",
                "name": name,
                "size": len(objects[name]),
                "updated": TIME,
            } | self.server.metadata

        if not name:
            prefix = query.get("prefix", "")
            names = [name for name in sorted(objects) if name.startswith(prefix)]
            deeper = [name for name in names if "delimiter" in query and "/" in name[len(prefix) :]]
            folders = sorted({name[: name.index("/", len(prefix)) + 1] for name in deeper})
            items = [resource(name) for name in names if name not in deeper]
            return self.answer(200, json.dumps({"items": items, "prefixes": folders}).encode())
        if name not in objects:
            return self.answer(404)
        return self.answer(200, objects[name] if query.get("alt") == "media" else json.dumps(resource(name)).encode())

    def hub(self, action, revision, folder, body):
        files = self.server.commits[commit := self.server.commit(revision or "main")]
        if action == "paths-info":
            (name,) = parse_qs(body.decode())["paths"]
            return [entry for entry in self.hub("tree", commit, name.rpartition("/")[0], b"") if entry["path"] == name]
        if action != "tree":
            return {"id": "someone/stories", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
        inside = {name: data for name, data in files.items() if name.rpartition("/")[0] == folder}
        below = {name.partition("/")[0] for name in files if "/" in name and not folder}
        return [{"type": "directory", "path": name, "oid": "0"} for name in below] + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in inside.items()
        ]

    def answer(self, status, body=b"", headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            if value is not None:
                self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)


def uri(server, scheme, path="bucket/a.jsonl"):
    """A location on the server, with made-up or anonymous credentials."""
    if scheme == "s3":
        return f"s3://me:hunter2@{path}?endpoint_override={server.host}&scheme=http&region=us-east-1"
    if scheme == "gs":
        return f"gs://anonymous@{path}?endpoint_override={server.host}&scheme=http"
    return f"http://{server.host}/{path}?signature=hunter2"
