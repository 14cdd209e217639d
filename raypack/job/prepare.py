"""What the driver settles once: the input's chunks, the tokenizers, the rows' shape and the fingerprint."""

import json
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import xxhash

from raypack import files
from raypack.config import Config
from raypack.core.chunk import Records, Wanted
from raypack.core.field import Shape
from raypack.errors import ConfigError
from raypack.layout import resolve_shape
from raypack.read import Inputs, Work, chunk_bytes, cut, list_inputs, plan_work, read
from raypack.store.manifest import INPUTS, tokenizer_file
from raypack.tokenize import Tokenizing, resolve_fields, wanted_columns

log = logging.getLogger(__name__)

# Raise this whenever the same config and input would give other rows. Unfinished datasets and loader states over
# raw text are then refused, and never continued onto different rows.
PLAN_VERSION = 1

# These decide where and how fast a job runs, or are in the fingerprint by their content.
_OUTSIDE_FINGERPRINT = {"paths", "aligned", "max_bad_share", "device", "actors", "gpus_per_actor", "wait_for_gpus"}
_OUTSIDE_FINGERPRINT |= {"path", "tokenizer"}


@dataclass(frozen=True)
class Job:
    """All that a worker needs beside its chunk."""

    config: Config
    wanted: Wanted
    tokenizing: Tokenizing
    shape: Shape


@dataclass(frozen=True)
class InputPlan:
    inputs: Inputs
    chunk_bytes: int
    work: list[Work]

    def first_records(self, wanted: Wanted) -> Iterator[Records]:
        """The first chunk of each source."""
        firsts = {work.source: work for work in reversed(self.work)}
        for work in sorted(firsts.values(), key=lambda work: work.index):
            yield read(next(iter(cut(work))), wanted)


def plan_input(config: Config) -> InputPlan:
    if not config.sources:
        raise ConfigError("input: the job has none. Give input.paths a file, folder, glob or URI.")
    inputs = list_inputs(config)
    size = chunk_bytes(config, inputs)
    return InputPlan(inputs, size, plan_work(config, inputs, size))


def resolve_job(config: Config, sample: Callable[[Wanted], Iterator[Records]]) -> Job:
    wanted = wanted_columns(config)
    tokenizing = resolve_fields(config, lambda: list(sample(wanted)))
    return Job(config, wanted, tokenizing, resolve_shape(config, tokenizing.fields, tuple(tokenizing.value_types)))


def prepare(config: Config) -> tuple[Job, InputPlan]:
    if not isinstance(config, Config):
        raise ConfigError(f"Expected a Config, from raypack.load_config(path); got {type(config).__name__}.")
    plan = plan_input(config)
    return resolve_job(config, plan.first_records), plan


def announce(job: Job, plan: InputPlan) -> None:
    if passed := plan.inputs.passed_over:
        more = f" and {len(passed) - 3:,} more" if len(passed) > 3 else ""
        log.info("Passed over as not data: %s%s", ", ".join(passed[:3]), more)
    for key, tokenizer in job.tokenizing.tokenizers.items():
        log.info("Engine for the %s: %s", key, tokenizer.engine)


def fingerprint_parts(job: Job, plan: InputPlan) -> dict[str, Any]:
    settings = job.config.model_dump(mode="json", exclude={"train", "tokenizer", "input", "fields"})
    sections = [*settings.items(), *((name, part.model_dump()) for name, part in job.config.sources.items())]
    sections += [(name, field.model_dump()) for name, field in job.config.fields.items()]
    shaping = [
        (name, {key: value[key] for key in value.keys() - _OUTSIDE_FINGERPRINT} if isinstance(value, dict) else value)
        for name, value in sections
    ]
    return {
        "plan_version": PLAN_VERSION,
        "inputs": plan.inputs.fingerprint,
        "tokenizers": digest({key: tokenizer.fingerprint for key, tokenizer in job.tokenizing.tokenizers.items()}),
        "settings": digest(
            [shaping, plan.chunk_bytes, {name: str(kind) for name, kind in job.tokenizing.value_types.items()}]
        ),
    }


def digest(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def manifest_header(job: Job, plan: InputPlan) -> dict[str, Any]:
    """The manifest, but for what only the finished job can say."""
    parts = fingerprint_parts(job, plan)
    tokenizers = job.tokenizing.tokenizers
    return {
        "raypack_version": version("raypack"),
        "plan_version": PLAN_VERSION,
        "fingerprint": digest(parts),
        "fingerprint_parts": parts,
        "config": _redacted(job.config.model_dump(mode="json", exclude={"train"})),  # `train` may hold anyone's keys
        "chunk_bytes": plan.chunk_bytes,
        "shape": job.shape.to_json(),
        "engine": ", ".join(dict.fromkeys(tokenizer.engine for tokenizer in tokenizers.values())) or None,
        "tokenizers": {key: tokenizer.describe() for key, tokenizer in tokenizers.items()},
        "sources": list(job.config.sources),
    }


def saved_files(job: Job, plan: InputPlan) -> dict[str, bytes]:
    """What lets a dataset be decoded offline, and its examples be traced to their records."""
    return {INPUTS: json.dumps(plan.inputs.to_json()).encode()} | {
        tokenizer_file(key, name): data
        for key, tokenizer in job.tokenizing.tokenizers.items()
        for name, data in tokenizer.files.items()
    }


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return files.redact(value) if isinstance(value, str) else value
