"""What a job says at its start: its engines, and what the input's names and first lines suggest was not meant."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress

from raypack.errors import RaypackError
from raypack.job.prepare import InputPlan, Job
from raypack.read import InputFile
from raypack.read.formats.encoding import open_text
from raypack.read.reader import FileReader
from raypack.store.shard import NAME

SHORT_LINE = 120
_HELD_OUT = {"test", "tests", "testing", "valid", "validation", "val", "dev", "eval"}

log = logging.getLogger(__name__)


def announce(job: Job, plan: InputPlan) -> None:
    if passed := plan.inputs.passed_over:
        more = f" and {len(passed) - 3:,} more" if len(passed) > 3 else ""
        log.info("Passed over as not data: %s%s", ", ".join(passed[:3]), more)
    for key, tokenizer in job.tokenizing.tokenizers.items():
        log.info("Engine for the %s: %s", key, tokenizer.engine)
    for hint in _hints(job, plan):
        log.warning("%s", hint)


def _hints(job: Job, plan: InputPlan) -> Iterator[str]:
    for name, file_sets in plan.inputs.file_sets.items():
        listed = [file for file, *_ in file_sets if file.format not in ("documents", "shard")]
        if merged := _merged_splits(listed):
            yield f"Warning: {name} reads both {merged[0]} and {merged[1]}. To hold one out, narrow its paths."
        if shard := next((file for file in listed if file.format == "parquet" and NAME.search(file.name)), None):
            yield (
                f"Warning: {shard.name} is a raypack shard. Read through paths, each row becomes one example, and its "
                "boundaries and masks are lost. Name its folder in input.dataset."
            )
        lines = next((file for file in listed if file.format == "lines" and not file.column), None)
        if lines and _packs_prose(job) and _is_running_text(lines, job.config.sources[name].encoding):
            yield (
                f"Hint: each line of {lines.name} becomes an example, without its newline. If documents span lines, "
                "set input.separator to blank_line or to the line between them, or set input.format: documents."
            )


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


def _is_running_text(file: InputFile, encoding: str) -> bool:
    """Short lines, with blank ones among them or with few that end a sentence."""
    with suppress(RaypackError), FileReader(file) as reader:
        reader.wanted_end = 0
        lines = [line.strip() for line in open_text(reader, encoding).head.decode(errors="ignore").strip().split("\n")]
        filled = sorted(filter(None, lines), key=len)
        ended = sum(line.rstrip("\"')]”’»")[-1:] in ".!?。！？…" for line in filled)
        short = len(filled) > 1 and len(filled[len(filled) // 2]) < SHORT_LINE and any(" " in line for line in filled)
        return short and (len(filled) < len(lines) or 2 * ended < len(filled) or "<|endoftext|>" in filled)
    return False
