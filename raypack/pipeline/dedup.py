"""The two passes that find a job's duplicates, on any runner. The driver holds a few numbers for each chunk."""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

from raypack.files import TEMPORARY_PREFIX
from raypack.job.dedup import GROUP_BITS, Duplicates, Scratch, search_part, write_hashes
from raypack.job.prepare import InputPlan, Job
from raypack.job.stages import Stage, Task, split_after, stages_of
from raypack.pipeline.runner import Runner
from raypack.pipeline.scratch import scratch_files
from raypack.store.folder import Folder

log = logging.getLogger(__name__)

RECORDS_A_PART = 2**20  # about 100 MB while it is sorted


@contextlib.contextmanager
def knowing_duplicates(runner: Runner, job: Job, plan: InputPlan, folder: Folder) -> Iterator[Job]:
    """The job, with its duplicates in temporary files of the output folder."""
    scratch = Scratch(folder, f"{TEMPORARY_PREFIX}dedup-{uuid.uuid4().hex[:8]}-")
    with scratch_files(runner, folder, scratch.prefix):
        reading = split_after(stages_of(job, tensors=False), "read")[0]
        firsts = [Task(work) for work in plan.work if not work.repeat]
        sizes = dict(runner.results(firsts, [*reading, Stage("hash", partial(write_hashes, scratch=scratch))]))
        chunks, count = sorted(sizes), min(-(-sum(sizes.values()) // RECORDS_A_PART) or 1, 2**GROUP_BITS)
        parts = [range(*edges) for edges in pairwise(2**GROUP_BITS * part // count for part in range(count + 1))]
        found = dict(runner.results(parts, [Stage("search", partial(search_part, scratch=scratch, chunks=chunks))]))
        log.info("Duplicates: %s of %s records.", f"{sum(found.values()):,}", f"{sum(sizes.values()):,}")

        numbers = {work: number for number, (work, chunk) in enumerate(chunks) if not chunk}
        twins = {(work.source, work.extent.number, work.extent.part): work for work in reversed(plan.work)}
        pairs = [(work, twins[work.source, work.extent.number, work.extent.part]) for work in plan.work]
        duplicates = Duplicates(
            scratch,
            sorted(part for part in found if found[part]),
            [numbers[first.index] for _, first in pairs],
            [work.reading.first_slot - first.reading.first_slot for work, first in pairs],
        )
        yield replace(job, duplicates=duplicates)
