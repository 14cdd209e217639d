"""Chooses a layout in which no example is lost, from the lengths of examples from all over the input."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from raypack.config import Config
from raypack.core.chunk import Records
from raypack.core.ragged import Int64Array
from raypack.core.wording import amount
from raypack.errors import InputError
from raypack.examine.preview import record_sizes
from raypack.init.sample import RECORDS_OF_A_FILE, SAMPLED_FILES, spread
from raypack.job.prepare import InputPlan, Job, plan_input, prepare
from raypack.job.stages import Task, split_after, stages_of, tokenize_records
from raypack.runners.local import in_process

SHORTEST_ROW, LONGEST_SPLIT_ROW, LONGEST_ENCODER_ROW = 128, 2048, 512
ROOM = 1.5  # a row's length over that of the longest example that was seen
CHUNKS_OF_A_FILE, LONGEST_OF_A_CHUNK, MOST_SAMPLED_BYTES = 3, 20, 2**19

Layout = tuple[dict[str, Any], str]  # the section, and the reason for it


def measured_layout(settings: dict[str, Any], task: str) -> Layout:
    job, plan = prepare(Config(**settings))
    field = job.shape.fields[0]
    is_molecule = (
        str(job.config.fields[field.name].column or field.name).strip().lower() == "smiles"
    )  # a part of one is not valid
    is_document = (field.too_long == "split" and not is_molecule) or (field.kind == "tokens" and not field.masked)
    lengths = np.concatenate([_lengths(records, job) for records in _sampled_records(job, plan)])
    if not len(lengths):
        raise InputError("The sampled records give no token. Name another column with --text.")
    seen = f"A sample of {amount(len(lengths), 'example')} has up to {lengths.max():,} tokens."
    if is_document and task == "language model" and not job.shape.values:
        length = min(_with_room(int(lengths.max())), LONGEST_SPLIT_ROW)
        return {"length": length, "too_long": "split"}, f"{seen} One that is longer than a row is split."
    return whole_examples(int(lengths.max()), task, seen)


def whole_examples(longest: int, task: str, seen: str) -> Layout:
    """The layout for examples that must not be cut."""
    length = _with_room(longest)
    if task == "encoder" and longest <= LONGEST_ENCODER_ROW:
        length = min(length, LONGEST_ENCODER_ROW)
    padded = {} if task == "language model" else {"mode": "pad", "pad_to": "longest"}
    padded |= {"pad_side": "left"} if task == "prompts" else {}
    reason = f"{seen} One that is longer than a row stops the job, so that none is lost."
    return padded | {"length": length, "too_long": "fail"}, reason


def _with_room(longest: int) -> int:
    return max(SHORTEST_ROW, 1 << (int(ROOM * longest) - 1).bit_length())


def _sampled_records(job: Job, plan: InputPlan) -> Iterator[Records]:
    """The first and the longest records of a few chunks of each sampled file."""
    reading = split_after(stages_of(job, tensors=False), "read")[0]
    file_sets = spread(next(iter(plan.inputs.file_sets.values())), SAMPLED_FILES)
    for file_set in file_sets:
        work = plan_input(job.config, replace(plan.inputs, files=list(file_set))).work
        sampled_work = spread(work, CHUNKS_OF_A_FILE) if len(file_sets) <= CHUNKS_OF_A_FILE else work[:1]
        for item in sampled_work:
            records = next(in_process([Task(item)], reading))
            sizes = record_sizes(records)
            chosen = np.r_[np.argsort(-sizes)[:LONGEST_OF_A_CHUNK], np.arange(min(len(sizes), RECORDS_OF_A_FILE))]
            yield records.take(np.unique(chosen[np.cumsum(sizes[chosen]) - sizes[chosen] < MOST_SAMPLED_BYTES]))


def _lengths(records: Records, job: Job) -> Int64Array:
    examples = tokenize_records(records, job)[0]
    return np.max([tokens.lengths for tokens in examples.tokens.values()], axis=0)
