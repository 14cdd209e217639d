"""The stages in forked copies of this process, which start with its imports and tokenizers already loaded."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

from raypack.errors import ClusterError
from raypack.job.stages import Stage, chunk_name
from raypack.pipeline.local_runner import LocalRunner, in_process

_PR_SET_PDEATHSIG = 1


def can_fork() -> bool:
    """A lock that another thread holds would stay locked in the copy. No stage needs that of tqdm's."""
    threads = sum(thread.name != "tqdm_monitor" for thread in threading.enumerate())
    return sys.platform == "linux" and threads == 1 and not multiprocessing.current_process().daemon


class ForkRunner(LocalRunner):
    def __init__(self, processes: int) -> None:
        self._processes = processes

    def results(self, tasks: Sequence[Any], stages: list[Stage]) -> Iterator[Any]:
        """This process cuts, so that one archive's chunks reach all the others."""
        here = int(stages[0].name == "cut")
        with contextlib.closing(_Workers(stages[here:])) as workers:
            for payload in in_process(tasks, stages[:here]):
                results = workers.next_results() if len(workers.busy) == self._processes else []
                workers.give(payload)
                yield from results
            while workers.busy:
                yield from workers.next_results()


class _Workers:
    """Each has one chunk at a time, so a death names its chunk. The standard pools can neither tell that nor stop."""

    def __init__(self, stages: list[Stage]) -> None:
        self.busy: dict[Connection, str] = {}  # with their chunks' names, in input order
        self._idle: list[Connection] = []
        self._stages = stages
        self._processes: list[Any] = []

    def give(self, payload: Any) -> None:
        pipe = self._idle.pop() if self._idle else self._fork()
        self.busy[pipe] = chunk_name(payload)
        with contextlib.suppress(ConnectionError):  # its death shows when its answer is read
            pipe.send(payload)

    def _fork(self) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=_serve, args=(theirs, self._stages), daemon=True)
        process.start()
        self._processes.append(process)
        theirs.close()
        return ours

    def next_results(self) -> list[Any]:
        """Of several errors, the one that comes first in the input is raised."""
        order, ready = list(self.busy), wait(list(self.busy))
        pipe = next(own for own in order if own in ready)
        if isinstance(answer := self._answer(pipe), list):
            return answer
        earlier = map(self._answer, order[: order.index(pipe)])
        raise next((own for own in earlier if not isinstance(own, list)), answer)

    def _answer(self, pipe: Connection) -> list[Any] | Exception:
        chunk = self.busy.pop(pipe)
        self._idle.append(pipe)
        try:
            return pipe.recv()
        except (EOFError, OSError):
            return ClusterError(
                f"{chunk} killed its worker. If the machine ran out of memory, lower chunk_mb or set runner: local. A "
                "rerun keeps the finished chunks."
            )

    def close(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()


def _serve(pipe: Connection, stages: list[Stage]) -> None:
    # The parent ends its workers. Where it is killed itself the kernel does, so that none keeps the output's lock.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if (parent := multiprocessing.parent_process()) and os.getppid() != parent.pid:
        return
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # not through the parent's progress bar
    while True:
        payload = pipe.recv()
        try:
            pipe.send(list(in_process([payload], stages)))
        except Exception as error:
            error.add_note(f"In a worker:\n{''.join(traceback.format_tb(error.__traceback__))}")
            pipe.send(error)
