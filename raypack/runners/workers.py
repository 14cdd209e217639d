"""The worker processes of `runner: processes`, which are forked where that is safe, and else spawned."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from raypack.core.memory import keep_freed
from raypack.errors import ClusterError
from raypack.job.stages import Stage, chunk_name
from raypack.runners.local import in_process

_PR_SET_PDEATHSIG = 1
# `multiprocessing` would spawn by running the user's script again, which needs a guard that notebooks cannot have.
_SPAWNED_PROGRAM = """
import gc, signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
gc.set_threshold(50_000)  # as the command does, for faster imports
pipe, parent, *sys.path[:] = sys.argv[1:]
from raypack.runners.workers import Connection, serve
serve(Connection(int(pipe)), int(parent), [])
"""


def can_fork() -> bool:
    """A lock that another thread holds would stay locked in the copy. No stage needs that of tqdm's."""
    threads = sum(thread.name not in ("tqdm_monitor", "raypack-idle") for thread in threading.enumerate())
    return sys.platform == "linux" and threads == 1 and not multiprocessing.current_process().daemon


def pickled(value: Any) -> bytes:
    """Pickles as Ray does, so that a lambda or a notebook's function travels with its code."""
    import cloudpickle

    return cloudpickle.dumps(value)


class Worker:
    """The parent's handle on a process that takes one chunk at a time through some stages."""

    pipe: Connection
    process: Any
    _stages: list[Stage] | None = None  # that the process has

    def give(self, payload: Any, stages: list[Stage]) -> None:
        self._chunk = chunk_name(payload)
        with contextlib.suppress(ConnectionError):  # its death shows when its answer is read
            self.pipe.send((payload, None if stages is self._stages else pickled(stages)))
        self._stages = stages

    def answer(self) -> list[Any] | Exception:
        try:
            return self.pipe.recv()
        except (EOFError, OSError):
            return ClusterError(
                f"{self._chunk} killed its worker. If the machine ran out of memory, lower chunk_mb or set runner: "
                "local. A rerun keeps the finished chunks.",
                temporary=True,
            )

    def reap(self) -> None:
        """Waits for the process to end."""
        raise NotImplementedError


class ForkedWorker(Worker):
    """A copy of this process, which starts with its imports and tokenizers already loaded."""

    def __init__(self, stages: list[Stage]) -> None:
        self.pipe, worker_end = multiprocessing.Pipe()
        self._stages, context = stages, multiprocessing.get_context("fork")
        self.process = context.Process(target=serve, args=(worker_end, os.getpid(), stages), daemon=True)
        self.process.start()
        worker_end.close()

    def reap(self) -> None:
        self.process.join()


class SpawnedWorker(Worker):
    """A new interpreter, which shares no thread, lock or open file with this process."""

    def __init__(self) -> None:
        self.pipe, worker_end = multiprocessing.Pipe()
        line = [sys.executable, "-c", _SPAWNED_PROGRAM, *map(str, [worker_end.fileno(), os.getpid(), *sys.path])]
        self.process = subprocess.Popen(line, stdin=subprocess.DEVNULL, pass_fds=[worker_end.fileno()])
        worker_end.close()

    def reap(self) -> None:
        self.process.wait()


def serve(pipe: Connection, parent: int, stages: list[Stage]) -> None:
    """The worker's own loop."""
    # The parent ends its workers. Where it is killed itself the kernel does, so that none keeps the output's lock.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    # A fork has none of the parent's threads, and `tokenizers` would wait for them. Each CPU has a worker anyway.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    keep_freed()
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # not through the parent's progress bar
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            payload, other_stages = pipe.recv()
            answer: list[Any] | Exception
            try:
                stages = pickle.loads(other_stages) if other_stages else stages
                answer = list(in_process([payload], stages))
            except Exception as error:
                error.add_note(f"In a worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
                answer = error
            if sys.stdout:
                sys.stdout.flush()  # what a map has printed
            pipe.send(answer)
