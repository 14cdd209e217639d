"""The last step of a run, and the only one that changes what a reader of the dataset sees.

A shard's name holds its checksum, so new shards can be published beside the old ones. Replacing the manifest then
switches from one dataset to the other, and only after that are the old files removed. The small files have fixed names,
so their new content waits among the staged files until then, where readers find it. Each part can be repeated, which is
how a rerun finishes a commit that was interrupted.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from raypack import files
from raypack.core.account import Counts
from raypack.core.checksums import digest
from raypack.core.chunk import BadRecord, Key, Notice
from raypack.core.values import VectorShapes
from raypack.core.wording import amount
from raypack.errors import OutputError
from raypack.read import locate
from raypack.shards.folder import Folder
from raypack.shards.shard import NAME, Shard, size_fault
from raypack.store.manifest import (
    BAD_RECORDS,
    CLAIM,
    DEDUP,
    INPUTS,
    MANIFEST,
    PROGRESS,
    TIMINGS,
    StoredDataset,
    encode_manifest,
    file_checksum,
    has_manifest,
    side_files,
    staged_name,
    summed_counts,
)
from raypack.write.plan import Plan
from raypack.write.staging import STAGED_INPUTS, Receipt, WritePermit, receipt_name
from raypack.write.survey import Found

FILE_CHECKSUM_DIGITS = 16
LISTED_BAD_RECORDS = 100  # in the manifest; BAD_RECORDS has them all

Content = Callable[[], Iterable[bytes]]  # gives a file's bytes in parts, since a list of inputs can be large


@dataclass
class Results:
    """The sum of the receipts for one folder."""

    plan: Plan
    permit: WritePermit
    shards: dict[Key, Shard] = field(default_factory=dict)
    input_checksums: dict[Key, str | None] = field(default_factory=dict)
    chunk_counts: dict[int, int] = field(default_factory=dict)  # of the work items whose last chunk is done
    sources: dict[str, Counts] = field(default_factory=lambda: defaultdict(Counts))
    stored_bytes: int = 0
    bad: dict[Key, list[BadRecord]] = field(default_factory=dict)
    notices: dict[str, Notice] = field(default_factory=dict)  # the first in the input, of each kind
    vectors: VectorShapes = field(default_factory=VectorShapes)
    seconds: Counter[str] = field(default_factory=Counter)
    largest_ids: Counter[str] = field(default_factory=Counter)
    file_checksums: Counter[tuple[str, int]] = field(default_factory=Counter)  # by source and number
    hash_files: dict[str, str] = field(default_factory=dict)  # for dedup: each one's name, and where it waits

    def add(self, receipt: Receipt) -> None:
        if receipt.shard:
            self.shards[receipt.key] = receipt.shard
        if receipt.key in self.input_checksums:  # Ray has repeated a task
            return
        self.input_checksums[receipt.key] = receipt.input_checksum
        if receipt.last:
            self.chunk_counts[receipt.key[0]] = receipt.key[1] + 1
        if receipt.bad:
            self.bad[receipt.key] = receipt.bad
        for kind, notice in receipt.notices.items():
            self.notices[kind] = min(notice, self.notices.get(kind, notice))
        self.vectors.add(receipt.vector_shapes)
        self.sources[receipt.source].add(receipt.counts)
        self.stored_bytes += receipt.stored_bytes
        self.seconds.update(receipt.seconds)
        self.file_checksums.update({(receipt.source, number): value for number, value in receipt.file_checksums})
        self.largest_ids |= Counter(receipt.largest_ids)

    @property
    def counts(self) -> Counts:
        total = Counts()
        for counts in self.sources.values():
            total.add(counts)
        return total

    @property
    def bad_records(self) -> list[BadRecord]:
        return [record for key in sorted(self.bad) for record in self.bad[key]]


def claim_folder(plan: Plan, permit: WritePermit) -> None:
    """Takes a folder for this run, and removes what earlier runs left there that the plan does not use."""
    folder, found = permit.folder, plan.found
    if PROGRESS in found.links:
        folder.remove(PROGRESS)
    needed = {CLAIM}
    if found.commit:
        manifest = found.commit.header
        for name, expected in manifest.get("files", {}).items():  # its commit may have been interrupted
            if staged_name(name) in found.files and file_checksum(name, [folder.read(staged_name(name))]) == expected:
                folder.move(staged_name(name), name)
        needed |= {MANIFEST, *_listed_files(manifest)}
    elif found.has_dataset:
        needed |= {name for name in found.files if not name.startswith(f"{PROGRESS}/")}
    if plan.resumes:
        shards = [shard.path for shard, *_ in plan.kept.values() if shard]
        needed |= {*map(receipt_name, plan.kept), *shards, *map(staged_name, shards)}
    if plan.appends:  # another append may be about to commit the shards that it has published
        needed |= set(found.shard_names)
    _remove(folder, found.files - needed)
    claim: dict[str, Any] = {"run": permit.run, "overwrite": plan.overwrite, "beside_dataset": permit.beside_dataset}
    # Once the manifest is replaced, only this shows that the old tokenizer files were raypack's.
    claim["replaces"] = sorted(name for name in found.files & needed if name.startswith(("_tokenizer", DEDUP)))
    folder.write_json(CLAIM, plan.output.header | claim)
    folder.write_parts(STAGED_INPUTS, plan.output.inputs.json_parts)


def mark_stopped(results: list[Results]) -> None:
    """Notes in the claims that the job stopped for its user to change it, so that the changed job may take over."""
    for result in results:
        folder = result.permit.folder
        if (claim := folder.read_json(CLAIM)) and claim.get("run") == result.permit.run:
            folder.write_json(CLAIM, claim | {"stopped": True})


def release_folder(folder: Folder) -> None:
    """Removes a run's claim and staged work."""
    folder.remove(CLAIM)
    folder.remove_subfolder(PROGRESS)


def commit(results: list[Results], unused_validation: tuple[Folder, Found] | None) -> dict[str, Any]:
    """Makes the staged work the dataset, and gives the training dataset's manifest."""
    prepared = [_prepare(result) for result in results if result.plan.commits]
    if unused_validation:  # it goes first, so that no record is ever on both sides
        folder, found = unused_validation
        _remove(folder, found.shard_names)
        _remove(folder, found.files - {*found.shard_names, MANIFEST})
        folder.remove(MANIFEST)
        folder.remove_if_empty()
    for folder_commit in reversed(prepared):  # the training dataset comes last, and says that the whole job is done
        _switch(folder_commit)
    return prepared[0].manifest if results[0].plan.commits else results[0].plan.manifest or {}


class _Prepared(NamedTuple):
    """One folder's commit, once all that readers cannot see is done."""

    results: Results
    manifest: dict[str, Any]
    encoded_manifest: bytes | None  # None if the folder has this manifest already
    before_manifest: list[str]  # the staged files that are published before it
    after_manifest: list[str]
    unused: set[str]


def _prepare(results: Results) -> _Prepared:
    plan, folder = results.plan, results.permit.folder
    results.permit.check()
    contents: dict[str, Content] = {INPUTS: (plan.output.history or plan.output.inputs).json_parts}
    contents |= {name: _content(data) for name, data in plan.output.tokenizer_files.items()}
    manifest = _updated_manifest(results, contents) if plan.manifest else _new_manifest(results, contents)
    if plan.appends:
        manifest = _appended_manifest(results, manifest, contents)
    encoded = None if manifest == plan.manifest else encode_manifest(manifest)

    sizes = folder.sizes()
    shards = {
        staged_name(shard.path) if staged_name(shard.path) in sizes else shard.path: shard
        for shard in results.shards.values()
    }
    for name, shard in shards.items():
        if fault := size_fault(shard, sizes.get(name)):
            raise OutputError(f"The shard {folder.name(name)} {fault}. Run the job again.", temporary=True)
    if results.permit.beside_dataset:  # the old shards go only once the new ones would survive a power cut
        folder.sync(shards)
    for name, content in contents.items():
        folder.write_parts(staged_name(name), content)
    folder.sync(map(staged_name, contents))

    replacing = [name for name in contents if name in sizes and plan.found.commit]
    new = [shard.path for name, shard in shards.items() if name != shard.path]
    new += [name for name in contents if name not in replacing]
    unused = {
        name
        for name in sizes.keys() - {MANIFEST, CLAIM, *_listed_files(manifest)}
        if (name in plan.found.files or NAME.fullmatch(name) or name.startswith(files.TEMPORARY_PREFIX))
        and not name.startswith(f"{PROGRESS}/")
    }
    return _Prepared(results, json.loads(encoded) if encoded else manifest, encoded, new, replacing, unused)


def _switch(prepared: _Prepared) -> None:
    permit = prepared.results.permit
    permit.check()
    plan = prepared.results.plan
    if plan.appends and plan.found.commit and not has_manifest(permit.folder, plan.found.commit.header):
        message = f"Another run has changed {permit.folder} since this append began. Run the append again."
        raise OutputError(message, temporary=True)
    _remove(permit.folder, plan.found.links - {PROGRESS})
    try:
        _publish(permit.folder, prepared.before_manifest)
    except OutputError:
        permit.check()  # a run that took over has removed the staged files, which is the better explanation
        raise
    if prepared.encoded_manifest:
        permit.folder.write_durably(MANIFEST, prepared.encoded_manifest)
    if plan.appends and (permit.folder.read_json(CLAIM) or {}).get("run") != permit.run:
        # An object store cannot replace a file only if it is unchanged, so a race can only be seen afterwards.
        raise OutputError(
            f"Another run wrote to {permit.folder} while this append committed, and one may have replaced the other's "
            "commit. Run both again. That adds only the files which the dataset lacks.",
            temporary=True,
        )
    _remove(permit.folder, prepared.unused)
    _publish(permit.folder, prepared.after_manifest)
    release_folder(permit.folder)


def _listed_files(manifest: dict[str, Any]) -> set[str]:
    return side_files(manifest) | {entry["path"] for entry in manifest["shards"]}


def _content(data: bytes) -> Content:
    return lambda: [data]


def _read(folder: Folder, name: str) -> list[bytes]:
    return [folder.read(name).to_pybytes()]


def _publish(folder: Folder, names: list[str]) -> None:
    list(files.side_by_side(folder.location, lambda name: folder.move(staged_name(name), name), names))
    folder.sync({name.rpartition("/")[0] for name in names})


def _remove(folder: Folder, names: Collection[str]) -> None:
    list(files.side_by_side(folder.location, folder.remove, sorted(names)))


def _updated_manifest(results: Results, contents: dict[str, Content]) -> dict[str, Any]:
    """The committed manifest, with the shards that were repaired and the checksums of today's small files."""
    manifest = dict(results.plan.manifest or {})
    expected, kept = results.plan.expected or {}, results.plan.kept
    repaired = {
        path: shard.to_json()
        for key, shard in results.shards.items()
        if key not in kept
        for path in expected.get(key, ())
    }
    manifest["shards"] = [entry | repaired.get(entry["path"], {}) for entry in manifest["shards"]]
    for name in contents.keys() - side_files(manifest):
        del contents[name]
    if "files" in manifest:
        manifest["files"] = manifest["files"] | {
            name: file_checksum(name, content()) for name, content in contents.items()
        }
    return manifest


def _new_manifest(results: Results, contents: dict[str, Content]) -> dict[str, Any]:
    """The manifest of the receipts. It adds the files that only they can give to `contents`."""
    output, counts = results.plan.output, results.counts
    keys = [[(work, chunk) for chunk in range(results.chunk_counts.get(work, 0))] for work in range(len(output.work))]
    keys = keys or [[key] for key in sorted(results.input_checksums)]  # a Ray Dataset's chunks are not planned
    if unfinished := sum(not chunks or not all(key in results.input_checksums for key in chunks) for chunks in keys):
        message = f"{amount(unfinished, 'part')} of the input did not reach {output.folder}. Run the job again."
        raise OutputError(message, temporary=True)
    if problems := counts.imbalances():
        raise AssertionError(f"The account does not balance: {'; '.join(problems)}")
    if bad := [record._asdict() for record in results.bad_records]:
        contents[BAD_RECORDS] = _content("".join(json.dumps(record) + "\n" for record in bad).encode())
    contents |= {name: partial(_read, output.folder, waiting) for name, waiting in results.hash_files.items()}
    file_checksums = {name: file_checksum(name, content()) for name, content in contents.items()}
    # The timings have no checksum, so that the manifest is the same after every run.
    timings = {stage: round(seconds, 3) for stage, seconds in results.seconds.items()}
    contents[TIMINGS] = _content(json.dumps(timings).encode() + b"\n")

    notices = sorted(results.notices.items())
    places = locate(output.inputs, [notice.example_id for _, notice in notices])
    input_checksums = [[results.input_checksums[key] for key in chunks] for chunks in keys]
    by_source = {name: Counts() for name in output.header["sources"]}
    for source in output.inputs.sources:
        by_source[source.merged_as or source.name].add(results.sources[source.name])
    account = counts.to_json() | {"sources": {name: of_source.to_json() for name, of_source in by_source.items()}}
    sums = (
        results.file_checksums[name, number] % 2**64
        for name, file_sets in output.inputs.file_sets.items()
        for number in range(len(file_sets))
    )
    return output.header | {
        "fingerprint": digest([output.header["fingerprint"], input_checksums]),
        "shape": output.header["shape"] | {"list_values": results.vectors.list_values},
        "counts": account,
        "commits": [{"shards": len(results.shards), "counts": _brief(account)}],
        "bad_records": bad[:LISTED_BAD_RECORDS],
        "warnings": {
            kind: place._asdict() | {"message": notice.message}
            for (kind, notice), place in zip(notices, places, strict=True)
        },
        "largest_ids": dict(sorted(results.largest_ids.items())),
        "files": file_checksums,
        "input_checksums": input_checksums,
        "file_checksums": ["".join(f"{value:0{FILE_CHECKSUM_DIGITS}x}" for value in sums)],
        "shards": [results.shards[key].to_json() for key in sorted(results.shards)],
    }


def _brief(account: dict[str, Any]) -> dict[str, Any]:
    """One commit's account without its histograms and its sources' zeros, since a dataset may have many commits."""

    def nonzero(counts: dict[str, Any], of_tokens: bool) -> dict[str, Any]:
        return {key: value for key, value in counts.items() if value and key.startswith("tokens_") == of_tokens}

    def of_source(counts: dict[str, Any]) -> dict[str, Any]:
        fields = {name: nonzero(tokens, of_tokens=True) for name, tokens in counts["fields"].items()}
        return nonzero(counts, of_tokens=False) | {"fields": fields}

    totals = {key: value for key, value in account.items() if key != "fields"}
    return totals | {"sources": {name: of_source(counts) for name, counts in account["sources"].items()}}


def _appended_manifest(results: Results, new: dict[str, Any], contents: dict[str, Content]) -> dict[str, Any]:
    """The dataset's manifest with the commit that `new` describes alone."""
    assert results.plan.found.commit
    old = results.plan.found.commit.header
    if old["bad_records"] and new["bad_records"]:
        both = [StoredDataset(results.permit.folder.location).read_file(BAD_RECORDS), *contents[BAD_RECORDS]()]
        contents[BAD_RECORDS] = _content(b"".join(both))
        new["files"][BAD_RECORDS] = file_checksum(BAD_RECORDS, both)
    return {
        **new,
        **{key: old[key] + new[key] for key in ("commits", "file_checksums", "shards")},
        "fingerprint": digest([old["fingerprint"], new["fingerprint"]]),
        "fingerprint_parts": old["fingerprint_parts"],
        "input_checksums": old["input_checksums"],
        "corrections": sorted({*old["corrections"], *new["corrections"]}),
        "shape": new["shape"] | {"list_values": sorted({*old["shape"]["list_values"], *new["shape"]["list_values"]})},
        "counts": summed_counts([old["counts"], new["counts"]]),
        "bad_records": (old["bad_records"] + new["bad_records"])[:LISTED_BAD_RECORDS],
        "warnings": new["warnings"] | old["warnings"],
        "largest_ids": dict(Counter(old["largest_ids"]) | Counter(new["largest_ids"])),
        "files": old["files"] | new["files"],
    }
