"""What a job wants an output folder to hold, and how that differs from what an earlier job wrote there."""

from base64 import b64encode
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import pyarrow as pa

from raypack import files
from raypack.config import Config
from raypack.config.changes import changed_settings
from raypack.config.schema import KEYS_OFF
from raypack.core.checksums import digest
from raypack.core.findings import RECORD_LOSSES
from raypack.errors import ConfigError, OutputError
from raypack.job.corrections import corrections
from raypack.job.fingerprint import OPERATIONAL, PLAN_VERSION, fingerprint_parts, is_operational
from raypack.job.prepare import InputPlan, Job
from raypack.read import Inputs, WorkItem
from raypack.shards.folder import Folder
from raypack.store.manifest import FORMAT_VERSION, is_current_format, tokenizer_file

VALIDATION_SUFFIX = "-validation"

_CHANGES = {
    "plan_version": "another plan version (a raypack release that lays out rows differently)",
    "inputs": "other input files (or the same files, changed since)",
    "tokenizers": "another tokenizer or chat template",
    "map": "an input.map that gave other records",
    "duplicates": "other duplicates (the input, or what input.map gives, has changed since)",
    "settings": "other settings",
}


@dataclass(frozen=True)
class Output:
    """The dataset that a job wants in one folder. A job with a validation split has two."""

    folder: Folder
    header: dict[str, Any]  # the manifest, without what only the finished job can say
    inputs: Inputs
    work: Sequence[WorkItem]
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)  # by their names in the folder
    map_versions: dict[str, Any] = field(default_factory=dict)  # for each source with a map: its version, or None
    history: Inputs | None = None  # the inputs of all commits, where `inputs` are those of one among several

    def differences(self, earlier: dict[str, Any], earlier_inputs: Inputs | None) -> list[str]:
        """The parts of the fingerprint in which an earlier manifest or claim differs from this job."""
        before = earlier["fingerprint_parts"] | ({"inputs": earlier_inputs.fingerprint} if earlier_inputs else {})
        return [part for part, now in self.header["fingerprint_parts"].items() if before.get(part) != now]

    def missing_corrections(self, earlier: dict[str, Any]) -> list[str]:
        return [name for name in self.header["corrections"] if name not in (earlier.get("corrections") or ())]

    def allow_changes_rows(self, earlier: dict[str, Any], has_skipped: bool, findings: Collection[str]) -> bool:
        """Whether work that skipped bad records, or kept these kinds of finding, would now keep other records."""
        before, now = (set(header["config"].get("allow") or ()) for header in (earlier, self.header))
        return (has_skipped and bool(now - before)) or any(kind in RECORD_LOSSES for kind in set(findings) - now)

    def is_newer_than(self, earlier: dict[str, Any]) -> bool:
        """Whether the release that wrote a manifest or claim may have made other rows for the same job."""
        return not is_current_format(earlier) or bool(self.missing_corrections(earlier))

    def other_job_error(self, differences: list[str], earlier: dict[str, Any]) -> OutputError:
        changes = [words for part, words in _CHANGES.items() if part in differences]
        changed = changed_settings(earlier.get("config"), self.header["config"])
        if "settings" in differences and (
            shaping := [setting for setting in changed if not is_operational(setting.key)]
        ):
            changes[-1] += f" ({'; '.join(map(str, shaping[:4]))})"
        could_grow = differences == ["inputs"] and "commits" in earlier
        append = "To add new files to it, pass --append.\n" if could_grow else ""
        return OutputError(
            f"{self.folder} holds the output of another job, made with {' and '.join(changes)}."
            f"{self.note_on_corrections(earlier)}\n{append}Change output.path, or replace it with "
            "`raypack run --overwrite`."
        )

    def note_on_corrections(self, earlier: dict[str, Any]) -> str:
        missing = self.missing_corrections(earlier)
        return f" It predates a correction of {'; '.join(missing)}." if missing else ""


def outputs_of(job: Job, plan: InputPlan) -> list[Output]:
    """The training dataset and, if the job has a split, the validation dataset."""
    config, tokenizers, parts = job.config, job.tokenizing.tokenizers, fingerprint_parts(job, plan)
    header = {
        "format_version": FORMAT_VERSION,
        "raypack_version": version("raypack"),
        "plan_version": PLAN_VERSION,
        "fingerprint": digest(parts),
        "fingerprint_parts": parts,
        "config": stored_config(config),
        "chunk_bytes": plan.chunk_bytes,
        "shape": job.shape.to_json(),
        "value_types": b64encode(pa.schema(job.tokenizing.value_types).serialize()).decode(),
        "commit": 1,
        "engine": ", ".join(dict.fromkeys(tokenizer.engine for tokenizer in tokenizers.values())) or None,
        "tokenizers": {key: tokenizer.describe() for key, tokenizer in tokenizers.items()},
        "sources": list(dict.fromkeys(source.merged_as or source.name for source in plan.inputs.sources)),
        "corrections": corrections(job, plan.inputs),
    }
    saved = {
        tokenizer_file(key, name): data
        for key, tokenizer in tokenizers.items()
        for name, data in tokenizer.files.items()
    }
    map_versions = {name: source.map_version for name, source in config.sources.items() if source.map}
    folders = folders_of(config)
    headers = [header | {"validation": files.redact(folder.location)} for folder in folders[1:]] + [header]
    return [
        Output(folder, header, plan.inputs, plan.work, saved, map_versions)
        for folder, header in zip(folders, headers, strict=True)
    ]


def folders_of(config: Config) -> list[Folder]:
    main = Folder(str(config.output.path))
    return [main, main.sibling(VALIDATION_SUFFIX)] if config.output.validation else [main]


def stored_config(config: Config) -> dict[str, Any]:
    """The config as a manifest holds it.

    It has no credentials and no `train`, which may hold anyone's keys. It has no `runner`, so that all runners write
    the same manifest.
    """
    return _redacted(config.model_dump(mode="json", exclude={"train", "runner"}))


def asks_for_the_same_rows(config: Config, stored: dict[str, Any]) -> bool:
    """Whether a config equals a manifest's in all but operational keys. This needs neither input nor tokenizer."""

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
    before, now = stored_config(earlier), stored_config(config)
    for name in before["fields"].keys() & now["fields"].keys():  # without the input, `auto` means what was found then
        before["fields"][name] |= {key: "auto" for key in KEYS_OFF if now["fields"][name][key] == "auto"}
    return shaping(before) == shaping(now)


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return files.redact(value) if isinstance(value, str) else value
