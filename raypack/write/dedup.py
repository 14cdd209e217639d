"""The two passes that find a job's duplicates, on any runner. The driver holds a few numbers for each chunk."""

import contextlib
import logging
import uuid
from collections.abc import Iterator
from functools import partial
from itertools import pairwise

from raypack import files
from raypack.core.chunk import Key, Records
from raypack.files import TEMPORARY_PREFIX
from raypack.job.dedup import GROUP_BITS, Duplicates, Scratch, search_part, write_hashes
from raypack.job.identity import compared
from raypack.job.prepare import InputPlan, Job
from raypack.job.stages import Stage, Task, split_after, stages_of
from raypack.runners.choose import Runner
from raypack.shards.folder import Folder

log = logging.getLogger(__name__)

HASH_BYTES = 16
RECORDS_A_PART = 2**20  # about 100 MB while it is sorted


@contextlib.contextmanager
def found_duplicates(runner: Runner, job: Job, plan: InputPlan, folder: Folder) -> Iterator[Duplicates]:
    """The job's duplicates, which are in temporary files of the output folder until the block ends."""
    scratch = Scratch(folder, f"{TEMPORARY_PREFIX}dedup-{uuid.uuid4().hex[:8]}-")

    def remove_scratch() -> None:
        for name in folder.sizes():
            if name.startswith(scratch.prefix):
                folder.remove(name)

    with files.cleaning_up(remove_scratch):
        folder.write(f"{scratch.prefix}probe", b"")
        runner.require_visible({f"output.path {folder}": partial(folder.read, f"{scratch.prefix}probe")})
        reading = split_after(stages_of(job, tensors=False), "read")[0]
        firsts = [Task(work) for work in plan.work if not work.repeat]
        hashing = Stage("hash", partial(_hash_records, job=job, scratch=scratch))
        chunks, sizes, checksums = zip(*sorted(runner.results(firsts, [*reading, hashing])), strict=True)
        stored = folder.sizes() if plan.earlier_hashes else {}
        earlier = sum(stored[name] for name in plan.earlier_hashes) // HASH_BYTES
        count = min(-(-(sum(sizes) + earlier) // RECORDS_A_PART) or 1, 2**GROUP_BITS)
        parts = [range(*edges) for edges in pairwise(2**GROUP_BITS * part // count for part in range(count + 1))]
        search = partial(search_part, scratch=scratch, chunks=chunks, earlier=plan.earlier_hashes)
        found = sorted(runner.results(parts, [Stage("search", search)]))
        log.info("Duplicates: %s of %s records.", f"{sum(result.copies for result in found):,}", f"{sum(sizes):,}")

        numbers = {work: number for number, (work, chunk) in enumerate(chunks) if not chunk}
        twins = {(work.source, work.extent.number, work.extent.part): work for work in reversed(plan.work)}
        pairs = [(work, twins[work.source, work.extent.number, work.extent.part]) for work in plan.work]
        yield Duplicates(
            scratch,
            [result.part for result in found if result.copies or result.near_copies],
            [numbers[first.index] for _, first in pairs],
            [work.reading.first_slot - first.reading.first_slot for work, first in pairs],
            checksums,
            [part.start for part in parts],
        )


def _hash_records(records: Records, job: Job, scratch: Scratch) -> list[tuple[Key, int, str | None]]:
    write_hashes(records, compared(records, job, job.config.dedup_by, as_rendered=True).hashes(), scratch)
    return [(records.origin.key, len(records.ids), records.origin.checksum)]
