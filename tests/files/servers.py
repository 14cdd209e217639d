"""A web server on loopback that can fail in several ways, and can pass for S3 or for the hub."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

REPOSITORY = "datasets/someone/stories"


class Server(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files, self.requests, self.closing = {}, [], threading.Event()
        self.fault = lambda method, path: None  # or a status, the arguments of an answer, "stall", "cut" or "whole"
        self.host = f"127.0.0.1:{self.server_port}"

    def fails(self, fault, times, methods=("GET", "HEAD")):
        left = [fault] * times
        self.fault = lambda method, path: left.pop() if left and method in methods else None

    def handle_error(self, request, address):
        """Clients hang up."""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        server, path = self.server, unquote(self.path.partition("?")[0]).strip("/")
        server.requests.append((self.command, path, self.headers.get("Authorization")))
        fault = server.fault(self.command, path)
        if fault == "stall":
            return server.closing.wait(60)
        if isinstance(fault, int):
            return self.answer(fault)
        if isinstance(fault, tuple):
            return self.answer(*fault)
        if "/paths-info/" in path:
            (name,) = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            found = [own for own in self.hub(f"/tree/main/{name.rpartition('/')[0]}") if own["path"] == name]
            return self.answer(200, json.dumps(found).encode())
        if path.startswith(f"api/{REPOSITORY}"):
            return self.answer(200, json.dumps(self.hub(path.removeprefix(f"api/{REPOSITORY}"))).encode())
        if (data := server.files.get(path.removeprefix(f"{REPOSITORY}/resolve/main/"))) is None:
            return self.answer(404)
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        if "Range" not in self.headers or fault == "whole":
            return self.answer(200, data, headers, fault == "cut")
        start, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {start}-{min(last, len(data) - 1)}/{len(data)}"
        return self.answer(206, data[start : last + 1], headers, fault == "cut")

    do_HEAD = do_PUT = do_POST = do_GET

    def hub(self, path):
        if not path.startswith("/tree/"):
            return {"id": "someone/stories", "sha": "0" * 40}
        folder = path.removeprefix("/tree/main").strip("/")
        inside = {name: data for name, data in self.server.files.items() if name.rpartition("/")[0] == folder}
        below = {name.partition("/")[0] for name in self.server.files if "/" in name and not folder}
        return [{"type": "directory", "path": name, "oid": "0"} for name in below] + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in inside.items()
        ]

    def answer(self, status, body=b"", headers=None, cut=False):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body[: len(body) // 2] if cut else body)
