"""`raypack run --dry-run`: a job's plan, and an estimate of its dataset from a sample of chunks. It writes nothing."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from typing import Any, get_args

import numpy as np

from raypack.config import Config
from raypack.core.chunk import ChunkSet
from raypack.job.announce import announce
from raypack.job.prepare import Job
from raypack.job.stages import Task, stages_of
from raypack.read import WorkItem
from raypack.runners.local import in_process
from raypack.write.append import new_files_error
from raypack.write.output import folders_of
from raypack.write.plan import Action, Plan
from raypack.write.run import check_output_path, growing_dataset, has_grown_or_will, prepare_run, survey_and_plan
from raypack.write.staging import encode_chunk

# Places in a source's bytes whose chunks are sampled. However many are taken, they are spread over the whole source.
SAMPLE_PLACES = (1 / 2, 1 / 4, 3 / 4, 1 / 8, 5 / 8, 3 / 8, 7 / 8, 1 / 16, 9 / 16, 5 / 16, 13 / 16, 15 / 16)
LEAST_SAMPLES = 3
SAMPLE_SECONDS = 10  # of CPU time, after which a source gives no further sample
_ESTIMATED = ("records", "tokens", "rows", "bytes")


def dry_run(config: Config, overwrite: bool = False, append: bool = False) -> dict[str, Any]:
    """Gives the number of chunks for each action, and the estimated size and cost of the training dataset.

    For a dataset that grows, they are those of the commit that the run would add or repair.
    """
    check_output_path(config)
    if has_grown_or_will(config, overwrite, append):
        dataset = growing_dataset(config)
        if (new := dataset.new_files()) and not append:
            raise new_files_error(folders_of(config)[0], new)
        job, input_plan, plans = dataset.plan_append(new) if append else dataset.plan_repair()
    else:
        job, input_plan = prepare_run(config, None, overwrite)
        announce(job, input_plan)
        plans, _ = survey_and_plan(job, input_plan, overwrite, append)
    actions = Counter(_actions(input_plan.work, plans))
    passes = groupby(input_plan.work, lambda work: (work.source, work.reading.share, work.repeat > 0))
    *sizes, seconds = sum((_estimate(job, list(work)) for _, work in passes), np.zeros(len(_ESTIMATED) + 1)).tolist()
    return {
        "chunks": {action: actions[action] for action in get_args(Action)},
        "estimate": dict(zip(_ESTIMATED, map(round, sizes), strict=True)) | {"cpu_seconds": round(seconds, 3)},
    }


def _actions(work: list[WorkItem], plans: list[Plan]) -> Iterator[Action]:
    """Gives each chunk's action, which is the costlier of its two folders'. An archive's chunks are estimated."""
    stored = [found for plan in plans if (found := plan.found.staged if plan.resumes else plan.found.commit)]
    known = {key[0]: key[1] + 1 for found in stored for key, chunk in found.chunks.items() if chunk.last}
    for item in work:
        for chunk in range(known.get(item.index) or item.estimated_chunks):
            yield max((plan.action((item.index, chunk)) for plan in plans), key=get_args(Action).index)


def _estimate(job: Job, work: list[WorkItem]) -> np.ndarray:
    """Estimates the records, tokens, rows, bytes and CPU seconds of some work items, in proportion to their bytes."""
    ends = np.cumsum([item.stored_bytes for item in work])
    chosen = np.searchsorted(ends, np.array(SAMPLE_PLACES) * ends[-1]).tolist()
    chosen = list(dict.fromkeys(chosen + list(range(min(len(work), len(SAMPLE_PLACES))))))[: len(SAMPLE_PLACES)]
    stages = stages_of(job, tensors=job.config.output.form == "tensors")
    samples: list[np.ndarray] = []  # for each chunk: the figures above, and then its bytes of input
    started = last = time.process_time()
    for index in chosen:
        # Of an archive, only the start can be read without unpacking all before it.
        chunks = ChunkSet(frozenset(range(len(SAMPLE_PLACES) // len(chosen))), None)
        for rows in in_process([Task(work[index], chunks)], stages):
            receipt = encode_chunk(rows, job.shape)[0]
            if not receipt.held_out:
                counts, now = receipt.counts, time.process_time()
                sizes = counts.records_written, counts.to_json()["tokens_written"], counts.rows
                size = receipt.shard.bytes if receipt.shard else 0
                samples.append(np.array([*sizes, size, now - last, receipt.stored_bytes]))
                last = now
                if len(samples) >= LEAST_SAMPLES and now - started > SAMPLE_SECONDS:
                    return _scaled(samples, int(ends[-1]))
    return _scaled(samples, int(ends[-1]))


def _scaled(samples: list[np.ndarray], stored_bytes: int) -> np.ndarray:
    total = np.sum(samples, axis=0)
    estimate = total[:-1] * stored_bytes / max(total[-1], 1)
    if len(samples) > 1:  # the first chunk also pays for the tokenizer's start, which the others do not
        later = np.sum(samples[1:], axis=0)
        estimate[-1] = total[-2] + later[-2] * max(stored_bytes - total[-1], 0) / max(later[-1], 1)
    return estimate
