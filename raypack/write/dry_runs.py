"""Chunks that are made without being written, to see whether it is safe to change the output folder."""

import logging
from collections.abc import Callable, Iterator
from functools import partial

from raypack.core.chunk import RowTable
from raypack.core.field import Shape
from raypack.job.prepare import InputPlan, Job
from raypack.job.stages import Stage, Task, stages_of
from raypack.read import WorkItem
from raypack.runners.choose import Runner
from raypack.store.manifest import MANIFEST
from raypack.write.receipt import Receipt, encoded
from raypack.write.writer import Output

log = logging.getLogger(__name__)


def try_repairs(runner: Runner, job: Job, tasks: list[Task], outputs: list[Output]) -> None:
    """Fail unless every damaged shard would come back with the rows that it had."""
    damaged = {work for output in outputs for work, _ in output.to_repair}
    for receipt in _remade(runner, job, [task for task in tasks if task.work.index in damaged], outputs):
        if receipt.key in outputs[receipt.held_out].to_repair:
            outputs[receipt.held_out].require_same_rows(receipt)


def recover_manifests(runner: Runner, job: Job, plan: InputPlan, outputs: list[Output]) -> None:
    """Makes every chunk again, and records those that a folder with a damaged manifest turns out to hold."""
    for receipt in _remade(runner, job, list(map(Task, plan.work)), outputs):
        output = outputs[receipt.held_out]
        if output.recovery and (receipt.shard is None or output.recovery.can_keep(receipt.shard)):
            output.record(receipt)
    for output in outputs:
        if output.recovery:
            output.recovery.finish()
            log.warning("Mending %s, which was damaged.", output.folder.name(MANIFEST))


def first_other_rows(
    runner: Runner,
    job: Job,
    plan: InputPlan,
    outputs: list[Output],
    tasks: list[Task],
    advance: Callable[[int, int], None],
) -> WorkItem | None:
    """Makes finished chunks again, and gives the first work item whose rows are not those that the folder holds."""
    works = {task.work.index for task in tasks}
    unseen = {(side, key) for side, output in enumerate(outputs) for key in output.shards if key[0] in works}
    for receipt in _remade(runner, job, tasks, outputs) if tasks else ():
        output, (work, chunk) = outputs[receipt.held_out], receipt.key
        if chunk in output.done(work) and not output.has_the_rows_of(receipt):
            return plan.work[work]
        unseen.discard((receipt.held_out, receipt.key))
        advance(receipt.stored_bytes, receipt.counts.records_written)
    return plan.work[min(unseen)[1][0]] if unseen else None


def _remade(runner: Runner, job: Job, tasks: list[Task], outputs: list[Output]) -> Iterator[Receipt]:
    formats = [output.permit.format_version for output in outputs]
    stages = stages_of(job, tensors=job.config.output.form == "tensors")
    return runner.results(tasks, [*stages, Stage("encode", partial(_receipt, shape=job.shape, formats=formats))])


def _receipt(rows: RowTable, shape: Shape, formats: list[int]) -> list[Receipt]:
    return [encoded(rows, shape, formats[rows.origin.held_out])[0]]
