"""Whole commands, timed from start to exit, with the peak memory of their processes."""

import compileall
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import psutil

PEERS = Path(__file__).resolve().parent / "peers"


class Measured(NamedTuple):
    seconds: float
    driver_mb: float
    worker_mb: float  # the largest of the other processes
    output: str


def measure(*command: object, environment: dict[str, str] | None = None) -> Measured:
    peaks: dict[int, float] = {}
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        line, variables = list(map(str, command)), os.environ | (environment or {})
        with subprocess.Popen(line, stdout=log, stderr=log, env=variables) as process:
            while True:
                try:
                    process.wait(0.5)
                    break
                except subprocess.TimeoutExpired:
                    peaks |= _peaks(process.pid)
        seconds = time.perf_counter() - started
        log.seek(0)
        output = log.read()
    if process.returncode:
        sys.exit(f"{' '.join(line)} failed:\n{output[-3000:]}")
    return Measured(seconds, peaks.pop(process.pid, 0), max(peaks.values(), default=0), output)


def _peaks(root: int) -> dict[int, float]:
    """The kernel's high-water mark of each process, in MB. Linux only."""
    peaks = {}
    with contextlib.suppress(psutil.Error):
        for pid in [root, *(child.pid for child in psutil.Process(root).children(recursive=True))]:
            with contextlib.suppress(OSError, IndexError):
                peaks[pid] = int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
    return peaks


def peer(script: object, *arguments: object, environment: dict[str, str] | None = None) -> Measured:
    return measure(sys.executable, PEERS / str(script), *arguments, environment=environment)


def checkout(commit: str, scratch: Path) -> dict[str, str]:
    """Unpacks an earlier raypack from this clone's history, and gives the variables with which Python imports it.

    Python and Ray's workers look in the working directory first, so that must hold no raypack.
    """
    line = ["git", "-C", str(PEERS.parents[1]), "archive", commit, "raypack"]
    (folder := scratch / commit).mkdir()
    subprocess.run(["tar", "-x", "-C", folder], input=subprocess.check_output(line), check=True)
    compileall.compile_dir(folder, quiet=1)
    return {"PYTHONPATH": str(folder)}


def raypack_run(
    settings: dict[str, Any],
    folder: Path,
    cpus: str | None = None,
    flags: Sequence[str] = (),
    release: dict[str, str] | None = None,
) -> Measured:
    """`raypack run` without a cluster, into `folder`. `release` is from `checkout`."""
    compileall.compile_dir(PEERS.parents[1] / "raypack", quiet=1)  # as pip does when it installs
    config = folder.with_suffix(".yaml")
    config.write_text(json.dumps(settings | {"output": {"path": str(folder)}}))
    pinned = ["taskset", "-c", cpus] if cpus else []
    line = *pinned, sys.executable, "-P", "-m", "raypack", "run", config, *flags
    return measure(*line, environment={"RAY_ADDRESS": "local"} | (release or {}))


def against(commit: str, settings: dict[str, Any], scratch: Path, runs: int = 1) -> str:
    """Runs a job with this raypack and with an earlier one in turns, and compares their best times and their rows."""
    seconds: dict[str, list[float]] = {"now": [], commit: []}
    rows, releases = {}, {"now": None, commit: checkout(commit, scratch)}
    for name in list(seconds) * runs:
        seconds[name].append(raypack_run(settings, out := scratch / "out", release=releases[name]).seconds)
        rows[name] = [shard["rows_checksum"] for shard in json.loads((out / "_manifest.json").read_text())["shards"]]
        shutil.rmtree(out)
    shutil.rmtree(scratch / commit)
    now, then = map(min, seconds.values())
    same = "the same rows" if rows["now"] == rows[commit] else "OTHER ROWS"
    return f"{now:.1f} s, and {then:.1f} s at {commit} ({then / now:.2f}x), with {same}"


def tokenizer_folder(name: str, scratch: Path) -> Path:
    """A local copy, so that no contestant waits for the hub."""
    from huggingface_hub import hf_hub_download

    folder = scratch / name.replace("/", "--")
    for file in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        hf_hub_download(name, file, local_dir=folder)
    return folder


def cores() -> int:
    return len(os.sched_getaffinity(0))


def warm(corpus: Path) -> None:
    """Into the page cache, so that the first contestant does not pay for the disk."""
    for path in filter(Path.is_file, corpus.iterdir()):
        path.read_bytes()
