"""Builds the part of a manifest that describes the job."""

from importlib.metadata import version
from typing import Any

from raypack import files
from raypack.config import Config
from raypack.core.checksums import digest
from raypack.errors import ConfigError
from raypack.job.corrections import corrections
from raypack.job.fingerprint import OPERATIONAL, PLAN_VERSION, fingerprint_parts
from raypack.job.prepare import InputPlan, Job
from raypack.store.manifest import tokenizer_file


def manifest_header(job: Job, plan: InputPlan) -> dict[str, Any]:
    """The manifest, but for what only the finished job can say."""
    parts = fingerprint_parts(job, plan)
    tokenizers = job.tokenizing.tokenizers
    return {
        "raypack_version": version("raypack"),
        "plan_version": PLAN_VERSION,
        "fingerprint": digest(parts),
        "fingerprint_parts": parts,
        "config": stored_config(job.config),
        "chunk_bytes": plan.chunk_bytes,
        "shape": job.shape.to_json(),
        "engine": ", ".join(dict.fromkeys(tokenizer.engine for tokenizer in tokenizers.values())) or None,
        "tokenizers": {key: tokenizer.describe() for key, tokenizer in tokenizers.items()},
        "sources": list(job.config.sources),
        "corrections": corrections(job, plan.inputs),
    }


def tokenizer_files(job: Job) -> dict[str, bytes]:
    """What lets a dataset be decoded offline, by its name in the folder."""
    return {
        tokenizer_file(key, name): data
        for key, tokenizer in job.tokenizing.tokenizers.items()
        for name, data in tokenizer.files.items()
    }


def stored_config(config: Config) -> dict[str, Any]:
    """Without credentials, `train`, which may hold anyone's keys, or `runner`, so that both write the same manifest."""
    return _redacted(config.model_dump(mode="json", exclude={"train", "runner"}))


def asks_for_the_same_rows(config: Config, stored: dict[str, Any]) -> bool:
    """Whether a config equals a manifest's in all but operational keys. Needs neither input nor tokenizer."""

    def shaping(value: Any, path: str = "") -> Any:
        if isinstance(value, list):
            return [shaping(item, path) for item in value]
        if not isinstance(value, dict):
            return value
        paths = {key: f"{path}.{key}".lstrip(".") for key in value}
        return {key: shaping(value[key], whole) for key, whole in paths.items() if whole not in OPERATIONAL}

    try:
        earlier = Config(**stored)  # fills in the defaults of keys that were added since
    except ConfigError:
        return False
    return shaping(stored_config(earlier)) == shaping(stored_config(config))


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return files.redact(value) if isinstance(value, str) else value
