"""Usage: slow_s3.py DATASET SHARDS LATENCY

A read-only S3 server on loopback that answers after LATENCY seconds. It prints its port. The bucket `real` holds the
dataset, and `huge` one of SHARDS shards, which are the same files under other names. `/requests` counts by method.
"""

import asyncio
import json
import os
import sys
from bisect import bisect_right
from collections import Counter
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from raypack.store.manifest import encode_manifest

LISTED = 1000  # keys in one answer, as on S3


def enlarged(manifest: dict[str, Any], count: int) -> tuple[dict[str, Any], dict[str, str]]:
    """A manifest of so many shards, and the real name of each."""
    real = [manifest["shards"][number % len(manifest["shards"])] for number in range(count)]
    shards = [entry | {"path": f"part-{number:08}-000000-train.parquet"} for number, entry in enumerate(real)]
    growth = sum(entry["rows"] for entry in shards) / manifest["counts"]["rows"]

    def grown(counts: Any) -> Any:
        return (
            {key: grown(value) for key, value in counts.items()} if isinstance(counts, dict) else round(counts * growth)
        )

    checksums = [manifest["input_checksums"][0]] * count
    names = {entry["path"]: source["path"] for entry, source in zip(shards, real, strict=True)}
    return manifest | {"shards": shards, "counts": grown(manifest["counts"]), "input_checksums": checksums}, names


class Server:
    def __init__(self, dataset: Path, shards: int, latency: float) -> None:
        self.latency, self.requests = latency, Counter[str]()
        contents = {path.name: path.read_bytes() for path in dataset.iterdir() if path.is_file()}
        manifest, names = enlarged(json.loads(contents["_manifest.json"]), shards)
        self.objects = {f"real/data/{name}": data for name, data in contents.items()}
        self.objects |= {f"huge/data/{name}": contents[real] for name, real in names.items()}
        self.objects["huge/data/_manifest.json"] = encode_manifest(manifest)
        self.keys = sorted(self.objects)

    async def serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while not reader.at_eof():
            try:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
            except (asyncio.IncompleteReadError, ConnectionError):
                break
            method, target, _ = first.split()
            headers = {name.lower(): value for name, _, value in (line.partition(": ") for line in lines)}
            status, body = self.answer(method, target, headers.get("range"))
            await asyncio.sleep(self.latency)
            writer.write(
                f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body * (method != "HEAD")
            )
        writer.close()

    def answer(self, method: str, target: str, span: str | None) -> tuple[str, bytes]:
        url = urlsplit(target)
        path, query = unquote(url.path).strip("/"), dict(parse_qsl(url.query))
        if path == "requests":
            return "200 OK", json.dumps(self.requests).encode()
        self.requests[method] += 1
        if "list-type" in query:
            return "200 OK", self.listing(path, query)
        if path not in self.objects:
            return "404 Not Found", b""
        data = self.objects[path]
        if not span:
            return "200 OK", data
        start, last = map(int, span.removeprefix("bytes=").split("-"))
        self.requests["bytes"] += last + 1 - start
        return f"206 Partial Content\r\nContent-Range: bytes {start}-{last}/{len(data)}", data[start : last + 1]

    def listing(self, bucket: str, query: dict[str, str]) -> bytes:
        prefix, most = f"{bucket}/{query.get('prefix', '')}", int(query.get("max-keys", LISTED))
        start = bisect_right(self.keys, query.get("continuation-token", prefix))
        keys = [key for key in self.keys[start : start + min(most, LISTED)] if key.startswith(prefix)]
        entries = [
            f"<Contents><Key>{key.partition('/')[2]}</Key><Size>{len(self.objects[key])}</Size></Contents>"
            for key in keys
        ]
        more = (
            f"<IsTruncated>true</IsTruncated><NextContinuationToken>{keys[-1]}</NextContinuationToken>"
            if len(keys) == LISTED
            else ""
        )
        return f"<ListBucketResult><KeyCount>{len(keys)}</KeyCount>{more}{''.join(entries)}</ListBucketResult>".encode()


async def main() -> None:
    server = Server(Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
    listening = await asyncio.start_server(server.serve, "127.0.0.1", 0)
    print(listening.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)  # until whoever started it is gone
    os._exit(0)


if __name__ == "__main__":
    asyncio.run(main())
