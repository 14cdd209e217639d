"""Logs a job's engines at its start, and warns of input that looks unintended."""

import logging
import os
import re
from collections.abc import Iterator

from raypack.errors import on_one_line
from raypack.job.prepare import InputPlan, Job
from raypack.read import InputFile
from raypack.read.formats.base import format_of
from raypack.shards.shard import NAME

_HELD_OUT = {"test", "tests", "testing", "valid", "validation", "val", "dev", "eval"}

log = logging.getLogger(__name__)

MOST_FILES = 50_000  # whose names are looked at; of more, an even sample is


def announce(job: Job, plan: InputPlan) -> None:
    if passed := plan.inputs.passed_over:
        more = f" and {len(passed) - 3:,} more" if len(passed) > 3 else ""
        log.info("Passed over as not data: %s%s", ", ".join(map(on_one_line, passed[:3])), more)
    for key, tokenizer in job.tokenizing.tokenizers.items():
        log.info("Engine for the %s: %s", key, tokenizer.engine)
    for hint in _hints(job, plan):
        log.warning("%s", hint)


def _hints(job: Job, plan: InputPlan) -> Iterator[str]:
    for source in plan.inputs.sources:
        name, file_sets = source.name, plan.inputs.file_sets[source.name]
        listed = [file for file, *_ in file_sets[:: 1 + len(file_sets) // MOST_FILES] if format_of(file).divisible]
        if merged := _merged_splits(listed):
            yield f"Warning: {name} reads both {merged[0]} and {merged[1]}. To hold one out, narrow its paths."
        if shard := next((file for file in listed if NAME.search(file.name)), None):
            yield (
                f"Warning: {shard.name} is a raypack shard. Read through paths, each row becomes one example, and its "
                "boundaries and masks are lost. Name its folder in input.dataset."
            )
        firsts = {format_of(file): file for file in reversed(listed)} if _packs_prose(job) else {}
        yield from (f"Hint: {hint}" for own, file in firsts.items() if (hint := own.prose_hint(file, source)))


def _merged_splits(listed: list[InputFile]) -> tuple[str, str] | None:
    """A training file and a held-out one, by the words in which their paths differ."""
    names = [file.name for file in listed]
    shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 - they may be URIs
    found = {}
    for name in reversed(names):
        words = set(re.findall(r"[a-z]+", name[shared:].lower()))
        found["train" if words & {"train", "training"} else "held out" if words & _HELD_OUT else None] = name
    return (found["train"], found["held out"]) if found.keys() >= {"train", "held out"} else None


def _packs_prose(job: Job) -> bool:
    field, *others = job.shape.fields
    tokenizer = job.tokenizing.tokenizers.get(field.tokenizer or "")
    return job.shape.mode == "pack" and not others and field.kind == "text" and bool(tokenizer and not tokenizer.split)
