"""The second step of a run: deciding, for each chunk, whether to keep, verify or write it. It does no I/O.

| The folder holds                              | The plan                                                           |
|-----------------------------------------------|--------------------------------------------------------------------|
| Nothing                                       | Write every chunk.                                                 |
| This job, unfinished                          | Keep the finished chunks, and write the rest.                      |
| This job's dataset                            | Keep every chunk, and write those whose shard is damaged.          |
| The same, from an earlier release             | Verify the rows of every chunk.                                    |
| The same, with an `allow` that bears on it    | Verify the rows of every chunk.                                    |
| Another job, stopped by a finding             | Write every chunk.                                                 |
| A dataset that has lost its manifest          | Write every chunk that is not there, and compare the others' rows. |
| Another job's work, or other files            | Refuse.                                                            |
| A dataset, with `append`                      | Keep this append's staged chunks, and write the new files' others. |
| Anything, with `overwrite`                    | Keep this job's staged chunks, and write the rest.                 |

A chunk is verified, and not just kept, if its input file was touched or if it passed through a map.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, Literal

from raypack import files
from raypack.core.chunk import ChunkSet, Key
from raypack.errors import OutputError
from raypack.read import InputFile, Inputs
from raypack.shards.shard import Shard, key_of
from raypack.store.manifest import BAD_RECORDS, CLAIM, DEDUP, INPUTS, MANIFEST, PROGRESS, side_files
from raypack.upgrade.manifests import has_current_shards
from raypack.write.output import Output
from raypack.write.survey import Found, StoredChunk, StoredWork, is_reserved

Action = Literal["keep", "verify", "write"]

NO_CHUNKS = ChunkSet(start=None)


@dataclass(frozen=True)
class Plan:
    """What a run does in one output folder."""

    output: Output
    found: Found
    write: dict[int, ChunkSet]  # by work item
    kept: dict[Key, StoredChunk] = field(default_factory=dict)  # those that are verified, too
    reread: frozenset[Key] = frozenset()  # verified by reading them again, and comparing checksums
    remake: bool = False  # every chunk that is not written is verified by making its rows again
    # For a run that must give the rows that the folder had: the shards of each chunk, with their rows' checksum.
    expected: dict[Key, dict[str, str | None]] | None = None
    manifest: dict[str, Any] | None = None  # of the committed dataset, if it only needs to be brought up to date
    resumes: bool = False  # the kept chunks are staged ones
    overwrite: bool = False
    commits: bool = True  # false if the folder needs no change
    appends: bool = False  # its chunks make a commit after those of `found.commit`

    def action(self, key: Key) -> Action:
        if key[1] in self.write.get(key[0], NO_CHUNKS):
            # A shard that has no manifest is made again, but is written only if it turns out to be damaged.
            return "verify" if not self.found.commit and key in (self.expected or ()) else "write"
        return "verify" if self.remake or key in self.reread else "keep"

    def rewriting(self, works: Collection[int]) -> "Plan":
        """The plan that writes these work items in place of keeping their chunks."""
        kept = {key: chunk for key, chunk in self.kept.items() if key[0] not in works}
        return replace(self, kept=kept, write=self.write | dict.fromkeys(works, ChunkSet()))


def make_plans(
    outputs: Sequence[Output], found: Sequence[Found], unused_validation: Found | None, overwrite: bool
) -> list[Plan]:
    """Gives a plan for each of a job's folders, or raises the reason why the job cannot write there."""
    overwrite = overwrite or any(map(_is_overwriting, outputs, found))
    plans = [make_plan(output, contents, overwrite) for output, contents in zip(outputs, found, strict=True)]
    if len(plans) > 1 and plans[0].resumes and plans[1].resumes:
        # Only the training side's account has the skipped records, and `allow` may now keep them on either side.
        redone = {key[0] for key in found[0].staged.chunks.keys() - plans[0].kept.keys()} if found[0].staged else set()
        plans[1] = plans[1].rewriting(redone) if _allows_more(outputs[0], found[0]) else plans[1]
    if unused_validation and not overwrite:
        raise OutputError(
            f"The validation dataset beside {outputs[0].folder} holds records that this job would train on. Set "
            "output.validation as it was, change output.path, or pass --overwrite to remove it."
        )
    return plans


def make_plan(output: Output, found: Found, overwrite: bool) -> Plan:
    _check_other_files(output, found, overwrite)
    if overwrite:
        plan = _resume(output, found, overwrite)
    elif found.commit:
        plan = _keep_dataset(output, found, found.commit)
    elif found.has_dataset:
        expected: dict[Key, dict[str, str | None]] = defaultdict(dict)
        for name in found.shard_names:
            expected[key_of(name)][name] = None
        plan = Plan(output, found, _missing(output, {}), expected=dict(expected))
    else:
        plan = _resume(output, found, overwrite)
    if found.links and plan.commits and not overwrite:
        raise OutputError(
            f"{output.folder.name(min(found.links))} is a symbolic link, and raypack writes nothing outside its "
            "folder. Put a copy of what it points to in its place, or pass --overwrite."
        )
    return plan


def plan_append(output: Output, found: Found) -> Plan:
    """Writes the chunks of the new files, but keeps those that the same append has staged."""
    assert found.commit
    number, staged = output.header["commit"], found.staged
    if not output.work or found.commit.header["commit"] >= number:
        return Plan(output, found, {}, manifest=found.commit.header, commits=False)
    is_same_job = (
        staged and staged.header.get("commit") == number and not output.differences(staged.header, staged.inputs)
    )
    if staged and (not is_same_job or _touched(output, staged.inputs)):
        found = replace(found, staged=None)
    return replace(_resume(output, found, overwrite=False), appends=True)


def without_other_append(output: Output, found: Found) -> Found:
    """Lets a first append replace an unfinished one, after which more files have arrived."""
    staged = found.staged
    if staged and not found.has_dataset and set(output.differences(staged.header, staged.inputs)) == {"inputs"}:
        return replace(found, staged=replace(staged, chunks={}))
    return found


def plan_repair(output: Output, found: Found, damaged: dict[Shard, str], damaged_files: Collection[str]) -> Plan:
    """Writes the damaged shards of one commit among several, and the small files that need no input."""
    assert found.commit
    if lost := sorted(set(damaged_files) - {INPUTS, *output.tokenizer_files}):
        raise OutputError(f"{output.folder.name(lost[0])} is missing or damaged. Copy it from a backup.")
    manifest, faults = found.commit.header, {shard.key: fault for shard, fault in damaged.items()}
    found = replace(found, commit=replace(found.commit, damaged=faults))
    expected = {shard.key: {shard.path: shard.rows_checksum} for shard in damaged}
    commits = bool(damaged or damaged_files)
    return Plan(output, found, _chunk_sets(expected), expected=expected, manifest=manifest, commits=commits)


def _chunk_sets(keys: Iterable[Key]) -> dict[int, ChunkSet]:
    chunks: dict[int, ChunkSet] = {}
    for work, chunk in keys:
        chunks[work] = chunks.get(work, NO_CHUNKS) | ChunkSet(frozenset([chunk]), None)
    return chunks


def _allows_more(output: Output, found: Found) -> bool:
    return bool(found.staged and output.allow_changes_rows(found.staged.header, True, ()))


def _is_overwriting(output: Output, found: Found) -> bool:
    """Whether this very job began an overwrite here, which a rerun finishes without being told again."""
    staged = found.staged
    return bool(staged and staged.header.get("overwrite") and not output.differences(staged.header, staged.inputs))


def _check_other_files(output: Output, found: Found, overwrite: bool) -> None:
    folder, others = output.folder, found.others
    if found.manifest_error and not overwrite:
        raise OutputError(str(found.manifest_error))
    if found.input_inside:
        raise OutputError(f"{folder.name(found.input_inside)} is both input and output. Choose another output.path.")
    if in_the_way := [name for name in others if is_reserved(name) or name in output.tokenizer_files]:
        raise OutputError(
            f"{folder} holds {files.shown(in_the_way[0])}, and no readable manifest or claim shows that raypack wrote "
            "it. Remove the folder yourself, or change output.path."
        )
    if others and not (overwrite or found.has_dataset or found.staged):
        more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
        raise OutputError(
            f"{folder} holds other files ({files.shown(others[0])}{more}). Change output.path, or pass --overwrite to "
            "write beside them; they are not removed."
        )


def _resume(output: Output, found: Found, overwrite: bool) -> Plan:
    """Keeps the staged chunks that are this job's. Those of an earlier release are written again."""
    staged = found.staged
    if not staged or not staged.chunks or output.is_newer_than(staged.header):
        return Plan(output, found, _missing(output, {}), overwrite=overwrite)
    differences = output.differences(staged.header, staged.inputs)
    if differences and not overwrite:
        if staged.header.get("stopped"):  # it told the user to change the job or its input
            return Plan(output, found, _missing(output, {}))
        raise output.other_job_error(differences, staged.header)
    # An overwrite that failed on a bad record keeps what it made of the files before the one that was mended.
    same_work = 0 if set(differences) - {"inputs"} else _same_work(output, staged.inputs, bool(differences))
    kept = {
        key: chunk
        for key, chunk in staged.chunks.items()
        if key[0] < same_work
        and key not in staged.damaged
        and not output.allow_changes_rows(staged.header, chunk.has_skipped, chunk.findings)
    }
    doubted = _doubted_work(output, staged.inputs, trust_map_version=not overwrite)
    doubted |= {same_work - 1} if differences else set()  # it may have taken in the changed file
    reread = frozenset(key for key in kept if key[0] in doubted)
    return Plan(output, found, _missing(output, kept), kept, reread, resumes=True, overwrite=overwrite)


def _keep_dataset(output: Output, found: Found, commit: StoredWork) -> Plan:
    manifest, damaged = commit.header, commit.damaged
    if differences := output.differences(manifest, commit.inputs):
        raise output.other_job_error(differences, manifest)
    shards = {key: shard for key, (shard, *_) in commit.chunks.items() if shard}
    expected = {key: {shard.path: shard.rows_checksum} for key, shard in shards.items()}
    if damaged and not has_current_shards(manifest):
        return Plan(output, found, _missing(output, {}), expected=expected)

    write = _chunk_sets(damaged)
    kept = {key: chunk for key, chunk in commit.chunks.items() if key not in damaged}
    # Only the chunks themselves can tell which records were skipped, and what their hashes are.
    lost_records_file = any(name == BAD_RECORDS or name.startswith(DEDUP) for name in commit.damaged_files)
    findings = manifest.get("warnings", ())
    other_records = output.allow_changes_rows(manifest, bool(manifest.get("bad_records")), findings)
    remake = output.is_newer_than(manifest) or lost_records_file or other_records
    doubted = set() if remake else _doubted_work(output, commit.inputs, trust_map_version=True)
    reread = frozenset(key for key in commit.chunks if key[0] in doubted)
    commits = bool(
        damaged or commit.damaged_files or _touched(output, commit.inputs) or _leftovers(output, found, commit)
    )
    builds_manifest = lost_records_file or (remake and damaged)
    return Plan(
        output, found, write, kept, reread, remake, expected, None if builds_manifest else manifest, commits=commits
    )


def _leftovers(output: Output, found: Found, commit: StoredWork) -> set[str]:
    """The files that an interrupted run left beside a dataset. Another job's staged work stays for that job."""
    shards = {shard.path for shard, *_ in commit.chunks.values() if shard}
    left = set(found.files - shards - side_files(commit.header) - {MANIFEST})
    if found.staged and output.differences(found.staged.header, found.staged.inputs):
        return {name for name in left if name != CLAIM and not name.startswith(f"{PROGRESS}/")}
    return left


def _missing(output: Output, kept: dict[Key, StoredChunk]) -> dict[int, ChunkSet]:
    """Each work item's chunks that are not kept. An archive's number of chunks is known once its last is done."""
    done: dict[int, set[int]] = defaultdict(set)
    for work, chunk in kept:
        done[work].add(chunk)
    missing = dict.fromkeys(range(len(output.work)), ChunkSet())
    for work, chunks in done.items():
        end = max(chunks) + 1
        missing[work] = ChunkSet(frozenset(range(end)) - chunks, None if kept[work, end - 1].last else end)
    return {work: chunks for work, chunks in missing.items() if chunks}


def _same_work(output: Output, earlier: Inputs | None, inputs_differ: bool) -> int:
    """How many work items, from the first, read files of the sizes and formats that an earlier run found."""
    if not inputs_differ:
        return len(output.work)
    pairs = zip(output.inputs.files, earlier.files if earlier else (), strict=False)
    same = {file for file, _ in takewhile(lambda pair: pair[0].planned_by == pair[1].planned_by, pairs)}
    # A later pass over a source numbers its records after all of the source's files.
    return sum(1 for _ in takewhile(lambda work: not work.repeat and same.issuperset(work.files), output.work))


def _touched(output: Output, earlier: Inputs | None) -> set[InputFile]:
    """The input files that have another path or time than an earlier run found."""
    pairs = zip(output.inputs.files, earlier.files if earlier else (), strict=False)
    return set(output.inputs.files) - {file for file, before in pairs if file.looks_like(before)}


def _doubted_work(output: Output, earlier: Inputs | None, trust_map_version: bool) -> set[int]:
    touched = _touched(output, earlier)
    mapped = {name for name, version in output.map_versions.items() if version is None or not trust_map_version}
    return {
        work.index for work in output.work if work.source in mapped or (touched and not touched.isdisjoint(work.files))
    }
