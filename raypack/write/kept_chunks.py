"""Checks that the chunks which a folder holds are those that the job would make now, by their results."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from raypack.core.chunk import Key, Records
from raypack.core.wording import amount
from raypack.errors import RaypackError
from raypack.job.dedup import Duplicates
from raypack.job.prepare import InputPlan, Job
from raypack.job.stages import Stage, Task, split_after, stages_of
from raypack.read import InputFile, WorkItem
from raypack.read.reader import changed_while_running
from raypack.runners.choose import Runner
from raypack.runners.progress import progress
from raypack.select.checksums import Difference, difference, has_results
from raypack.write.dry_runs import first_other_rows
from raypack.write.ownership import other_job
from raypack.write.writer import Output

log = logging.getLogger(__name__)


class Reading(NamedTuple):
    """What a worker reports of a chunk that it has read again."""

    key: Key
    checksum: str | None
    stored_bytes: int
    records: int


class KeptChunks:
    """The finished chunks that are in doubt: their files are `touched`, a map made them, or a correction came since.

    They are read again and their checksums compared. Those of a release that kept no such checksum are made again, and
    their rows compared. Unless `at_start`, the chunks are this run's own, and only touched files are in doubt.
    """

    def __init__(
        self, job: Job, plan: InputPlan, outputs: list[Output], touched: set[InputFile], at_start: bool
    ) -> None:
        self._plan, self._outputs, self._touched, self._at_start = plan, outputs, touched, at_start
        sources = job.config.sources if at_start else {}
        self._replayed = {name for name, source in sources.items() if source.map and source.map_version is None}
        predates = at_start and any(output.predates and not output.was_finished for output in outputs)
        self.to_read: list[Task] = []
        self.to_make: list[Task] = []
        stored: dict[int, list[str]] = {}
        for output in outputs if touched or self._replayed else ():
            for (index, _), checksum in output.input_checksums.items():
                stored.setdefault(index, []).append(checksum or "")
        for work in plan.work if touched or self._replayed or predates else ():
            if not (chunks := outputs[0].done(work.index) | outputs[-1].done(work.index)):
                continue
            checksums, is_mapped = stored.get(work.index, [""]), work.source in self._replayed
            of_input, of_map = all(checksums), all(map(has_results, checksums))
            if (of_input and self._is_touched(work)) or (of_map and is_mapped):
                self.to_read.append(Task(work, chunks))
            if predates or (not of_input and self._is_touched(work)) or (not of_map and is_mapped):
                self.to_make.append(Task(work, chunks))

    def _is_touched(self, work: WorkItem) -> bool:
        return bool(self._touched) and not self._touched.isdisjoint(work.files)

    def announce(self) -> None:
        tasks = self.to_read + self.to_make
        if any(self._is_touched(task.work) for task in tasks):
            log.info(
                "Comparing %s of another path or time with what was read.", amount(len(self._touched), "input file")
            )
        for name in sorted(self._replayed & {task.work.source for task in tasks}):
            log.info(
                "Running %s.map over the finished chunks again, to see that it gives the same records. A job that sets "
                "%s.map_version from its start skips this.",
                name,
                name,
            )

    def read_again(self, runner: Callable[[], Runner], job: Job) -> None:
        """Fail unless they read as they did. No map is called but those that are replayed."""
        if not self.to_read:
            return
        selections = {
            name: replace(selection, checksum_only=name not in self._replayed)
            for name, selection in job.selections.items()
        }
        stages = split_after(stages_of(replace(job, selections=selections), tensors=False), "read")[0]
        readings = runner().results(self.to_read, [*stages, Stage("compare", _reading)])
        with contextlib.closing(readings), self._progress(self.to_read) as advance:
            for (work, chunk), checksum, stored_bytes, records in readings:
                for output in (own for own in self._outputs if chunk in own.done(work)):
                    if changed := difference(output.input_checksums.get((work, chunk)), checksum):
                        raise self._refusal(self._plan.work[work], changed)
                advance(stored_bytes, records)

    def make_again(self, runner: Callable[[], Runner], job: Job) -> None:
        """Fail unless they give the rows that they gave."""
        if not self.to_make:
            return
        with self._progress(self.to_make) as advance:
            if work := first_other_rows(runner(), job, self._plan, self._outputs, self.to_make, advance):
                if self._at_start and self._outputs[0].predates and not self._outputs[0].was_finished:
                    raise self._outputs[0].predates_error()
                raise self._refusal(work, "map" if work.source in self._replayed else "inputs")

    def compare_duplicates(self, runner: Callable[[], Runner], known: Duplicates) -> None:
        """Fail unless they lose the records that they lost, which also depends on chunks that are not finished."""
        keys = sorted({key for output in self._outputs for key in output.duplicates_checksums})
        stage = Stage("compare", partial(_duplicates_checksum, known=known))
        for key, checksum in runner().results(keys, [stage]) if keys else ():
            if any(output.duplicates_checksums.get(key, checksum) != checksum for output in self._outputs):
                raise other_job(self._outputs[0].folder, ["duplicates"], {}, {})

    def _refusal(self, work: WorkItem, changed: Difference) -> RaypackError:
        if self._at_start:
            return other_job(self._outputs[0].folder, [changed], {}, {})
        return changed_while_running(next(file.name for file in work.files if file in self._touched))

    @contextlib.contextmanager
    def _progress(self, tasks: list[Task]) -> Iterator[Callable[[int, int], None]]:
        if self._replayed.isdisjoint(task.work.source for task in tasks):
            yield lambda stored_bytes, records: None
            return
        with progress(sum(task.work.stored_bytes for task in tasks), 0, "replayed record") as advance:
            yield advance


def _reading(records: Records) -> list[Reading]:
    return [Reading(records.origin.key, records.origin.checksum, records.origin.stored_bytes, len(records.ids))]


def _duplicates_checksum(key: Key, known: Duplicates) -> list[tuple[Key, str]]:
    return [(key, known.found_in(key).checksum)]
