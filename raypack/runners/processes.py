"""`runner: processes`: the stages in a worker process for each CPU of this machine, without Ray."""

from collections.abc import Generator, Iterator, Sequence
from multiprocessing.connection import wait
from typing import Any

from raypack.job.stages import Stage, Task, ToTensors
from raypack.runners.local import LocalRunner, in_process, on_local_device
from raypack.runners.workers import ForkedWorker, SpawnedWorker, Worker


class ProcessRunner(LocalRunner):
    """The runner that has a worker process for each CPU.

    A worker has one chunk at a time, so a death names its chunk. Standard pools can neither tell that nor stop.
    """

    def __init__(self, processes: int, fork: bool) -> None:
        self._processes, self._fork = processes, fork
        self._idle: list[Worker] = []
        self._busy: list[Worker] = []  # in input order

    def results(self, tasks: Sequence[Any], stages: list[Stage]) -> Generator[Any, None, None]:
        """This process cuts, so that one archive's chunks reach all workers, and transforms, so that one has torch."""
        first = int(stages[0].name == "cut")
        last = next((index for index, stage in enumerate(stages) if isinstance(stage.function, ToTensors)), len(stages))
        here = list(map(on_local_device, stages[last:]))
        if not self._fork:  # they take a while to start, so all start at once
            streamed = any(isinstance(task, Task) and task.work.streamed for task in tasks)
            wanted = self._processes if streamed else min(self._processes, len(tasks))
            self._idle += [SpawnedWorker() for _ in range(wanted - len(self._idle))]
        try:
            yield from in_process(self._from_workers(in_process(tasks, stages[:first]), stages[first:last]), here)
        finally:
            if self._fork or self._busy:  # otherwise they serve the job's next pass too
                self.close()

    def _from_workers(self, payloads: Iterator[Any], stages: list[Stage]) -> Iterator[Any]:
        for payload in payloads:
            results = self._next_results() if len(self._busy) == self._processes else []
            self._busy.append(
                self._idle.pop() if self._idle else ForkedWorker(stages) if self._fork else SpawnedWorker()
            )
            self._busy[-1].give(payload, stages)
            yield from results
        while self._busy:
            yield from self._next_results()

    def _next_results(self) -> list[Any]:
        """Waits for the next results. Of several errors, it raises the one that comes first in the input."""
        order, ready = list(self._busy), wait([worker.pipe for worker in self._busy])
        worker = next(number for number in order if number.pipe in ready)
        if isinstance(answer := self._answer(worker), list):
            return answer
        earlier = map(self._answer, order[: order.index(worker)])
        raise next((outcome for outcome in earlier if not isinstance(outcome, list)), answer)

    def _answer(self, worker: Worker) -> list[Any] | Exception:
        answer = worker.answer()
        self._busy.remove(worker)
        self._idle.append(worker)
        return answer

    def close(self) -> None:
        workers, self._idle, self._busy = self._idle + self._busy, [], []
        for worker in workers:
            worker.process.kill()
        for worker in workers:
            worker.reap()
