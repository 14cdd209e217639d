"""The first step of a run: finding out what the output folder holds. It only reads."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from raypack import files
from raypack.core.chunk import Key
from raypack.errors import DatasetError
from raypack.job.stored import parse_inputs, read_inputs
from raypack.read import Inputs
from raypack.shards.folder import Folder
from raypack.shards.shard import NAME, Shard, find_faults
from raypack.store.manifest import (
    BAD_RECORDS,
    CLAIM,
    DEDUP,
    INPUTS,
    MANIFEST,
    PROGRESS,
    TIMINGS,
    DamagedManifestError,
    NewerFormatError,
    StoredDataset,
    read_manifest,
    side_files,
    staged_name,
)
from raypack.store.schema import CLAIM_TYPE, MANIFEST_TYPE, DamagedJsonError, check
from raypack.write.output import Output
from raypack.write.staging import STAGED_INPUTS, read_receipts

FindFaults = Callable[[Folder, Sequence[Shard]], Iterable[str | None]]

_SUBFOLDER = re.compile(rf"{PROGRESS}|{DEDUP}|_tokenizer(-[^/]*)?")
_RECEIPT = re.compile(rf"{PROGRESS}/\d+-\d+\.json")


class StoredChunk(NamedTuple):
    """What a folder knows of one finished chunk."""

    shard: Shard | None = None
    input_checksum: str | None = None
    last: bool = True  # of its work item
    duplicates_checksum: str | None = None
    has_skipped: bool = False  # some of its records were bad
    findings: frozenset[str] = frozenset()  # the kinds that its kept records have


@dataclass(frozen=True)
class StoredWork:
    """The chunks of a committed dataset, or of a run that has not committed yet."""

    header: dict[str, Any]  # the manifest, or the claim
    inputs: Inputs | None  # None if their list is missing or damaged
    chunks: dict[Key, StoredChunk] = field(default_factory=dict)
    damaged: dict[Key, str] = field(default_factory=dict)  # what is wrong with a chunk's shard
    damaged_files: frozenset[str] = frozenset()  # those of a dataset's small files that are missing or changed


@dataclass(frozen=True)
class Found:
    """What an output folder holds."""

    commit: StoredWork | None = None
    staged: StoredWork | None = None
    files: frozenset[str] = frozenset()  # raypack's, which are the only ones that a run may remove
    others: Sequence[str] = ()
    links: frozenset[str] = frozenset()  # raypack's subfolders that are symbolic links
    manifest_error: Exception | None = None  # why this release cannot read an intact manifest
    input_inside: str | None = None  # one of `files` that the job reads
    sizes: dict[str, int] = field(default_factory=dict)  # of all its files

    @property
    def shard_names(self) -> list[str]:
        return sorted(filter(NAME.fullmatch, self.files))

    @property
    def has_dataset(self) -> bool:
        """Whether the folder holds a dataset, even one whose manifest is lost, and not just a first run's shards."""
        first_run = self.staged is not None and not self.staged.header.get("beside_dataset")
        return self.commit is not None or (bool(self.shard_names) and not first_run)


def survey(output: Output, overwrite: bool, find_faults: FindFaults = find_faults) -> Found:
    """Surveys an output's folder. It reads only those shards that the job might keep."""
    found = survey_files(output.folder)
    commit, staged = found.commit, found.staged
    if commit and not overwrite and not output.differences(commit.header, commit.inputs):
        commit = _with_committed_chunks(commit, output, find_faults)
    if staged and (overwrite or staged.header.get("overwrite") or not found.has_dataset):
        staged = with_staged_chunks(staged, found.files, output, find_faults)
    may_remove = overwrite or not (commit or (staged and staged.chunks))
    return replace(found, commit=commit, staged=staged, input_inside=_input_in(found, output) if may_remove else None)


def survey_files(folder: Folder) -> Found:
    """Reads a folder's manifest and claim, and tells raypack's files from the others."""
    # What lies behind a link is not in the folder, so it is never raypack's to remove or replace.
    links, sizes = folder.links(), folder.sizes()
    linked_subfolders = frozenset(filter(_SUBFOLDER.fullmatch, links))
    names = [name for name in sizes if name.partition("/")[0] not in links] + list(links - linked_subfolders)
    commit = staged = manifest_error = None
    # Without some proof that raypack wrote here, a familiar name means nothing. A crash can leave a file empty.
    has_proof = 0 in (sizes.get(MANIFEST), sizes.get(CLAIM)) or any(map(NAME.fullmatch, names))
    try:
        if manifest := read_manifest(folder):
            check(folder, MANIFEST, manifest, MANIFEST_TYPE)
            commit = StoredWork(manifest, read_inputs(StoredDataset(folder.location)))
    except DamagedManifestError:
        has_proof = True
    except (DamagedJsonError, NewerFormatError) as error:
        has_proof, manifest_error = True, error
    if CLAIM in sizes and _describes_a_job(folder, claim := folder.read_json(CLAIM) or {}):
        staged = StoredWork(claim, parse_inputs(folder, folder.read_json(STAGED_INPUTS)))

    listed = {name for work in (commit, staged) if work for name in side_files(work.header)}
    listed |= set(staged.header.get("replaces", ()) if staged else ())
    has_proof = has_proof or (not listed and parse_inputs(folder, folder.read_json(INPUTS)) is not None)
    temporary = {name for name in names if _is_temporary(name)}
    if commit or staged or has_proof:
        temporary |= {name for name in names if is_reserved(name) or name in listed}
    if has_proof and not listed:  # no manifest says which tokenizer files are raypack's
        temporary |= {name for name in names if _SUBFOLDER.fullmatch(name.partition("/")[0])}
    return Found(
        commit,
        staged,
        frozenset(temporary),
        sorted(set(names) - temporary),
        linked_subfolders,
        manifest_error,
        None,
        sizes,
    )


def earlier_tokenizers(folder: Folder) -> dict[str, Any]:
    """The entries for the tokenizers of the job that last wrote in a folder, if any."""
    headers = (folder.read_json(name) or {} for name in (CLAIM, MANIFEST))
    return next((header["tokenizers"] for header in headers if _describes_a_job(folder, header)), {})


def is_reserved(name: str) -> bool:
    """Whether raypack gives its own files such a name."""
    fixed = (MANIFEST, CLAIM, INPUTS, TIMINGS, BAD_RECORDS)
    return name in fixed or name.startswith((f"{PROGRESS}/", f"{DEDUP}/")) or bool(NAME.fullmatch(name))


def _is_temporary(name: str) -> bool:
    subfolder, _, base = name.rpartition("/")
    return base.startswith(files.TEMPORARY_PREFIX) and (not subfolder or bool(_SUBFOLDER.fullmatch(subfolder)))


def _describes_a_job(folder: Folder, data: dict[str, Any]) -> bool:
    try:
        check(folder, CLAIM, data, CLAIM_TYPE)
    except DamagedJsonError:
        return False
    return True


def _with_committed_chunks(commit: StoredWork, output: Output, find_faults: FindFaults) -> StoredWork:
    folder = output.folder
    dataset = StoredDataset(folder.location)
    chunks = {
        (work, chunk): StoredChunk(None, checksum, chunk == len(checksums) - 1)
        for work, checksums in enumerate(commit.header.get("input_checksums", []))
        for chunk, checksum in enumerate(checksums)
    }
    chunks |= {shard.key: chunks.get(shard.key, StoredChunk())._replace(shard=shard) for shard in dataset.shards}
    faults = zip(dataset.shards, find_faults(folder, dataset.shards), strict=True)
    damaged = {shard.key: fault for shard, fault in faults if fault}
    damaged_files = set(dataset.damaged_files())
    saved = output.tokenizer_files.keys() & side_files(commit.header) - damaged_files
    damaged_files |= {name for name in saved if folder.read(name) != output.tokenizer_files[name]}
    return replace(commit, chunks=chunks, damaged=damaged, damaged_files=frozenset(damaged_files))


def with_staged_chunks(
    staged: StoredWork, names: frozenset[str], output: Output, find_faults: FindFaults
) -> StoredWork:
    chunks = {
        receipt.key: StoredChunk(
            receipt.shard,
            receipt.input_checksum,
            receipt.last,
            receipt.duplicates_checksum,
            bool(receipt.counts.records_dropped["bad_record"]),
            frozenset(receipt.counts.warnings),
        )
        for receipt in read_receipts(output.folder, sorted(filter(_RECEIPT.fullmatch, names)))
    }
    if set(output.differences(staged.header, staged.inputs)) - {"inputs"}:
        return replace(staged, chunks=chunks)
    shards = {
        key: replace(shard, path=staged_name(shard.path)) if staged_name(shard.path) in names else shard
        for key, (shard, *_) in chunks.items()
        if shard
    }
    faults = zip(shards, find_faults(output.folder, list(shards.values())), strict=True)
    return replace(staged, chunks=chunks, damaged={key: fault for key, fault in faults if fault})


def _input_in(found: Found, output: Output) -> str | None:
    location = output.folder.location
    names = {files.canonical(files.join(location, name)): name for name in found.files}
    if names or found.links:
        for file in output.inputs.files:
            link = next((name for name in found.links if file.location.startswith(f"{location}/{name}/")), None)
            if name := link or names.get(files.canonical(file.location)):
                return name
    return None


def survey_unused_validation(folder: Folder) -> Found | None:
    """Surveys the validation folder of a job that has no split. Gives None unless an earlier split is there."""
    try:
        found = survey_files(folder)
    except DatasetError as error:  # it is a file, or in a part of the store that this job may not read
        if error.temporary:
            raise
        return None
    headers = [work.header for work in (found.commit, found.staged) if work]
    is_held_out = any(header["config"]["output"].get("validation") and "validation" not in header for header in headers)
    return found if is_held_out or any(name.endswith("-validation.parquet") for name in found.shard_names) else None
