"""Writing over an earlier job's files, which stay until each source's first chunk has passed every stage.

The job runs as a fresh one does. Until the folder is claimed, workers write their shards under temporary names.
"""

from collections.abc import Iterator

from raypack import files
from raypack.core.account import Counts
from raypack.core.chunk import ChunkSet
from raypack.job.messages import naming_skipped, nothing_to_write
from raypack.job.prepare import InputPlan, Job
from raypack.job.stages import Task
from raypack.read import check_bad_share
from raypack.write.receipt import Receipt
from raypack.write.writer import Output


def first_chunks_ahead(plan: InputPlan) -> list[Task]:
    """All the job's chunks, with each source's first in front."""
    *earlier, last = plan.first_work
    # A later source need not wait for the whole of an archive.
    tasks = [Task(work, ChunkSet(frozenset([0]), None)) for work in earlier] + [Task(last)]
    tasks += [Task(work, ChunkSet(start=1)) for work in earlier if work.streamed]
    firsts = {work.index for work in [*earlier, last]}
    return tasks + [Task(work) for work in plan.work if work.index not in firsts]


def claiming_when_safe(
    receipts: Iterator[Receipt], job: Job, plan: InputPlan, outputs: list[Output]
) -> Iterator[Receipt]:
    """The same receipts, each once its shard has its real name."""

    def settled(receipt: Receipt) -> Receipt:
        return outputs[receipt.held_out].permit.settle(receipt)

    early = _trial(receipts, job, plan, outputs)
    for output in outputs:
        output.claim()
    yield from files.side_by_side(outputs[0].folder.location, settled, early)
    yield from map(settled, receipts)


def _trial(receipts: Iterator[Receipt], job: Job, plan: InputPlan, outputs: list[Output]) -> list[Receipt]:
    """Takes receipts until each source's first chunk is done and some chunk has rows. Fails as the job would."""
    awaited = {(side, (work.index, 0)) for side, own in enumerate(outputs) if own.to_remove for work in plan.first_work}
    taken, has_rows = [], bool(outputs[0].shards)
    for receipt in receipts:
        taken.append(receipt)
        awaited.discard((receipt.held_out, receipt.key))
        if not receipt.held_out:
            has_rows |= receipt.shard is not None
            if receipt.last and not receipt.key[1] and _is_its_sources_only_work(receipt.key[0], plan):
                with naming_skipped(receipt.bad):
                    check_bad_share(receipt.counts, job.config.sources[receipt.source], receipt.source)
        if has_rows and not awaited:
            return taken
    total, own = Counts(), sorted((own for own in taken if not own.held_out), key=lambda own: own.key)
    for receipt in own:
        total.add(receipt.counts)
    with naming_skipped([record for receipt in own for record in receipt.bad]):
        raise nothing_to_write(total)


def _is_its_sources_only_work(index: int, plan: InputPlan) -> bool:
    return sum(work.source == plan.work[index].source for work in plan.work[max(index - 1, 0) : index + 2]) == 1
