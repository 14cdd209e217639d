"""Computes the fingerprint that tells one job from another. It stays the same from release to release."""

import re
from typing import Any

from pydantic import BaseModel

from raypack.config.schema import KEYS_OFF, FieldConfig, ObjectiveConfig
from raypack.core.checksums import digest, hashed_settings
from raypack.job.prepare import InputPlan, Job

# Raise this whenever the same config and input would give other rows. Unfinished datasets and loader states over
# raw text are then refused, and never continued onto different rows.
PLAN_VERSION = 1

# The keys that are always hashed, by section. Never add to these: a later key enters a fingerprint only when
# it is not at its default, so that stored fingerprints stay valid.
_FIRST_KEYS = {
    "": "bucket layout transform output chunk_mb shuffle seed",
    "input": "name format encoding on_bad_record rename repeat",
    "fields": "kind role column template prompt train_on tools bos eos length too_long pad_value shift dropout dtype",
    "fields.prompt": "template",
    "bucket": "boundaries max_tokens batch_size longest_first",
    "layout": "mode length algorithm max_segments too_long pad_to pad_side pad_multiple",
    "transform": "shift dropout dropout_unit dropout_token",
    "output": "form validation",
}
# Keys go by their whole path, without the name of a source or field.
# These decide where and how fast a job runs, or whether it fails, but no row.
OPERATIONAL = {"runner", "train", "allow", "output.path", "input.max_bad_share"}
OPERATIONAL |= {"transform.device", "transform.actors", "transform.gpus_per_actor", "transform.wait_for_gpus"}
# These are in the fingerprint by the content that they name.
_BY_CONTENT = {"input.paths", "input.aligned", "input.dataset", "tokenizer", "fields.tokenizer"}


def fingerprint_parts(job: Job, plan: InputPlan) -> dict[str, Any]:
    config = job.config
    sections = [(key, value) for key, value in _hashed(config, "").items() if key not in ("input", "fields")]
    sections += [(name, _hashed(source, "input")) for name, source in config.sources.items()]
    sections += [(name, _hashed(_auto_as_off(field), "fields")) for name, field in config.fields.items()]
    value_types = {name: str(kind) for name, kind in job.tokenizing.value_types.items()}
    value_types |= {
        per_token.name: f"{per_token.dtype} {per_token.size}"
        for field in job.shape.fields
        for per_token in field.per_token
    }
    return {
        "plan_version": PLAN_VERSION,
        "inputs": plan.inputs.fingerprint,
        "tokenizers": digest({key: tokenizer.fingerprint for key, tokenizer in job.tokenizing.tokenizers.items()}),
        "settings": digest([sections, plan.chunk_bytes, value_types, *job.shape.classes]),
    }


def is_operational(key: str) -> bool:
    """Whether a key of the config says only where things are, or how the job runs."""
    return re.sub(r"^input\.\d+", "input", key) in OPERATIONAL | {"input.paths", "input.aligned", "input.dataset"}


def _auto_as_off(field: FieldConfig) -> FieldConfig:
    """These keys were off by default when fingerprints were first stored. A correction tells `auto` from off."""
    return field.model_copy(update={key: off for key, off in KEYS_OFF.items() if getattr(field, key) == "auto"})


def _hashed(section: BaseModel, path: str) -> dict[str, Any]:
    """The keys of a section that enter the fingerprint, as JSON values, in a fixed order."""
    first = [key for key in _FIRST_KEYS.get(path, "").split() if key in type(section).model_fields]
    defaults = {key: info.get_default(call_default_factory=True) for key, info in type(section).model_fields.items()}
    # These had other defaults when fingerprints were first stored.
    defaults |= KEYS_OFF if path == "fields" else {}
    defaults |= {"anywhere": False} if isinstance(section, ObjectiveConfig) and section.name == "spans" else {}
    chosen = hashed_settings(dict(section), defaults, first)
    settings = {}
    for key in [*first, *sorted(chosen.keys() - first)]:
        whole, value = f"{path}.{key}".lstrip("."), chosen[key]
        if whole in OPERATIONAL or whole in _BY_CONTENT:
            continue
        is_section = isinstance(value, BaseModel)
        settings[key] = _hashed(value, whole) if is_section else section.model_dump(mode="json", include={key})[key]
    return settings
