"""The driver's side of an output folder: claim it, find what is done, and write the manifest last."""

import json
import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

from raypack import files
from raypack.core.account import Counts
from raypack.core.checksums import digest
from raypack.core.chunk import BadRecord, ChunkSet, Key, Notice
from raypack.core.values import VectorShapes
from raypack.core.wording import amount
from raypack.errors import DatasetError
from raypack.job.stored import read_inputs
from raypack.read import InputFile, Inputs, locate
from raypack.store.folder import Folder
from raypack.store.manifest import (
    BAD_RECORDS,
    CLAIM,
    FORMAT_VERSION,
    INPUTS,
    MANIFEST,
    TIMINGS,
    DamagedManifestError,
    StoredDataset,
    encode_manifest,
    is_known_format,
    read_manifest,
)
from raypack.store.schema import CLAIM_TYPE, DamagedJsonError, check, check_manifest
from raypack.store.shard import NAME, THREADS, Shard, damaged, find_faults, size_fault
from raypack.write import ownership
from raypack.write.receipt import PROGRESS, Receipt, WritePermit, read_receipt
from raypack.write.recovery import Recovery

log = logging.getLogger(__name__)

FindFaults = Callable[[Folder, Sequence[Shard]], Iterable[str | None]]

SPARE_CLAIM = f"{PROGRESS}/job"
LISTED_BAD_RECORDS = 100  # in the manifest; BAD_RECORDS has them all


class Output:
    """The driver's view of one output folder.

    `header` is the manifest without its shards and counts, and `tokenizer_files` are kept beside it.
    """

    def __init__(
        self, folder: Folder, header: dict[str, Any], inputs: Inputs, tokenizer_files: dict[str, bytes]
    ) -> None:
        self.folder, self.header, self._inputs, self._tokenizer_files = folder, header, inputs, tokenizer_files
        self.permit = WritePermit(folder, uuid.uuid4().hex, FORMAT_VERSION)
        self.sources: dict[str, Counts] = defaultdict(Counts)
        self.stored_bytes = 0
        self.to_remove: list[str] = []  # an earlier job's files
        self.to_repair: set[Key] = set()
        self.unconfirmed: set[InputFile] = set()  # inputs of kept chunks that have another path or time than they had
        self.shards: dict[Key, Shard] = {}
        self.input_checksums: dict[Key, str | None] = {}
        self.recovery: Recovery | None = None  # where the manifest is damaged
        self._vectors: VectorShapes | None = VectorShapes()  # None once a kept chunk does not say
        self.duplicates_checksums: dict[Key, str] = {}  # of an unfinished job's chunks
        self._manifest: dict[str, Any] | None = None  # of this job, when it had finished before
        self._links: set[str] = set()
        self._done: dict[int, set[int]] = defaultdict(set)
        self._chunk_counts: dict[int, int] = {}
        self._bad: dict[Key, list[BadRecord]] = {}
        self._notices: dict[str, Notice] = {}  # the first in the input, of each kind
        self.predates: list[str] = []  # corrections that may touch the kept chunks
        self._seconds: Counter[str] = Counter()

    def scan(self, overwrite: bool, find_faults: FindFaults = find_faults) -> None:
        """Refuse the folder, or learn which chunks it holds. Changes nothing."""
        # What lies behind a link is not in the folder, so it is never raypack's to remove or replace.
        links = self.folder.links()
        sizes = self.folder.sizes()
        names = [name for name in sorted(sizes) if name.partition("/")[0] not in links]
        self._links = set(filter(ownership.is_own_subfolder, links))
        names += sorted(links - self._links)
        manifest, lost = self._find_manifest(MANIFEST in names)
        claim = self.folder.read_json(CLAIM) or self.folder.read_json(SPARE_CLAIM)
        if lost and not claim and not overwrite:
            self.recovery = Recovery(self.folder, names)
            return
        earlier = next((found for found in (manifest, claim) if found and "fingerprint_parts" in found), None)
        try:
            if earlier and earlier is manifest:
                check_manifest(self.folder, MANIFEST, earlier)
            elif earlier:
                check(self.folder, CLAIM, earlier, CLAIM_TYPE)
            own = ownership.own_files(names, earlier)
        except DamagedJsonError:
            if not overwrite:
                raise
            lost = True
        if lost and overwrite:
            saved = [name for name in names if ownership.is_own_subfolder(name.partition("/")[0])]
            own = sorted({*ownership.own_files(names, {}), *saved})
        if earlier is None and sizes.get(SPARE_CLAIM) == 0:
            own.append(SPARE_CLAIM)
        receipts = [name for name in own if name.startswith(f"{PROGRESS}/") and name.endswith(".json")]
        if overwrite or earlier is None or not (manifest or receipts or self._links):
            self._check_others(sorted(set(names) - set(own)), overwrite or earlier is not None)
            self.to_remove = own + sorted(self._links if overwrite else ())
            self._refuse_to_remove_inputs()
            return
        self._compare(earlier)
        # A job that began in format 1, whose claim names no format, ends in it. Shards of later formats can be mixed.
        version = earlier.get("format_version", 1)
        if is_known_format(self.folder, version) and version == 1:
            self.permit = replace(self.permit, format_version=version)
        if not manifest:
            return self._resume(receipts, find_faults)
        self._manifest, shards = manifest, StoredDataset(self.folder.location).shards
        self.shards = {shard.key: shard for shard in shards}
        for work, checksums in enumerate(manifest.get("input_checksums", [])):
            self.input_checksums |= {(work, chunk): checksum for chunk, checksum in enumerate(checksums)}
        for shard, problem in zip(shards, find_faults(self.folder, shards), strict=True):
            if problem:
                log.warning("Repairing %s, which %s.", self.folder.name(shard.path), problem)
                self.to_repair.add(shard.key)

    def _find_manifest(self, listed: bool) -> tuple[dict[str, Any] | None, bool]:
        """The manifest if it is intact, and whether the folder has one of raypack's that is damaged."""
        try:
            manifest = read_manifest(self.folder)
        except DamagedManifestError:
            return None, True
        # Beside raypack's list of inputs, a manifest that is no longer JSON is raypack's too.
        return manifest, listed and not manifest and read_inputs(self.folder) is not None

    def _compare(self, earlier: dict[str, Any]) -> None:
        """Refuse another job's output, and note the inputs whose content has yet to be compared."""
        before, now, listed = earlier["fingerprint_parts"], self.header["fingerprint_parts"], read_inputs(self.folder)
        as_stamped = before.get("inputs") == self._inputs.stamp  # format 1's fingerprint of an input
        same_inputs = as_stamped or now["inputs"] in (before.get("inputs"), listed and listed.fingerprint)
        differing = [part for part in now if (not same_inputs if part == "inputs" else before.get(part) != now[part])]
        self.predates = [name for name in self.header["corrections"] if name not in earlier.get("corrections", ())]
        if (
            self.predates
            and differing == ["tokenizers"]
            and any(entry["amended"] for entry in self.header["tokenizers"].values())
        ):
            raise self.predates_error()
        if differing or earlier.get("fingerprint") is None:
            raise ownership.other_job(self.folder, differing, earlier, self.header)
        if listed and listed.fingerprint == now["inputs"]:
            pairs = zip(self._inputs.files, listed.files, strict=True)
            self.unconfirmed = {file for file, then in pairs if not file.looks_like(then)}
        elif not as_stamped:
            self.unconfirmed = set(self._inputs.files)

    def predates_error(self) -> DatasetError:
        return DatasetError(
            f"{self.folder} predates a correction of {'; '.join(self.predates)}, and this job now gives other rows. "
            "What is finished still opens. For the corrected rows, change output.path or pass --overwrite."
        )

    def _check_others(self, others: list[str], allowed: bool) -> None:
        if in_the_way := [name for name in others if ownership.is_reserved(name) or name in self._tokenizer_files]:
            raise DatasetError(
                f"{self.folder} holds {files.shown(in_the_way[0])}, and no readable manifest or claim shows that "
                "raypack wrote it. Remove the folder yourself, or change output.path."
            )
        if others and not allowed:
            more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
            raise DatasetError(
                f"{self.folder} holds other files ({files.shown(others[0])}{more}). Change output.path, or pass "
                "--overwrite to write beside them; they are not removed."
            )
        if stray := [name for name in others if name.endswith(".parquet")]:
            log.warning("%s is not raypack's; other readers will take it for a shard.", self.folder.name(stray[0]))

    def _resume(self, names: list[str], find_faults: FindFaults) -> None:
        for start in range(0, len(names), 4096):  # receipts are too large to hold all at once
            with ThreadPoolExecutor(THREADS) as pool:
                found = list(filter(None, pool.map(partial(read_receipt, self.folder), names[start : start + 4096])))
            shards = [receipt.shard for receipt in found if receipt.shard]
            broken = {shard for shard, problem in zip(shards, find_faults(self.folder, shards), strict=True) if problem}
            for receipt in found:
                if receipt.shard not in broken:
                    self.record(receipt)

    def _refuse_to_remove_inputs(self) -> None:
        removed = {files.canonical(files.join(self.folder.location, name)): name for name in self.to_remove}
        for file in self._inputs.files if removed else ():
            link = next(
                (name for name in self._links if file.location.startswith(f"{self.folder.location}/{name}/")), None
            )
            if name := link or removed.get(files.canonical(file.location)):
                raise DatasetError(f"{self.folder.name(name)} is both input and output. Choose another output.path.")

    @property
    def was_finished(self) -> bool:
        return self._manifest is not None

    @property
    def chunks_done(self) -> int:
        return sum(map(len, self._done.values()))

    @property
    def counts(self) -> Counts:
        total = Counts()
        for counts in self.sources.values():
            total.add(counts)
        return total

    def done(self, work: int) -> ChunkSet:
        """A work item's chunks that the folder holds, or held before they were damaged."""
        if self._manifest is not None or (work in self._chunk_counts and not self.missing(work)):
            return ChunkSet()
        return ChunkSet(frozenset(self._done.get(work, ())), None)

    def missing(self, work: int) -> ChunkSet:
        """A work item's chunks that remain to be written."""
        if self._manifest is not None:
            return ChunkSet(frozenset(chunk for index, chunk in self.to_repair if index == work), None)
        done = self._done.get(work, set())
        end = max(done, default=-1) + 1
        return ChunkSet(frozenset(range(end)) - done, None if work in self._chunk_counts else end)

    def has_the_rows_of(self, receipt: Receipt) -> bool:
        """Whether a chunk that was made again is what the folder holds, or held."""
        earlier, shard = self.shards.get(receipt.key), receipt.shard
        return shard.has_the_rows_of(earlier) if shard and earlier else shard is earlier

    def claim(self) -> None:
        if linked := sorted(self._links - set(self.to_remove)):
            raise DatasetError(
                f"{self.folder.name(linked[0])} is a symbolic link, and raypack writes nothing outside its folder. "
                "Put a copy of what it points to in its place, or pass --overwrite."
            )
        # The manifest goes first and the claim last, so that a crash here leaves a folder known to be unfinished.
        if self.to_remove:
            if MANIFEST in self.to_remove:
                earlier = self._find_manifest(True)[0] or self.header
                self._write_claim({key: earlier.get(key) for key in self.header} | {"fingerprint": None})
            for name in sorted(set(self.to_remove) - {CLAIM, SPARE_CLAIM}, key=lambda name: name != MANIFEST):
                self.folder.remove(name)
        self._write_claim(self.header | {"run": self.permit.run, "format_version": self.permit.format_version})
        self.folder.write_parts(INPUTS, self._inputs.json_parts)
        for name, data in self._tokenizer_files.items():
            self.folder.write(name, data)

    def _write_claim(self, claim: dict[str, Any]) -> None:
        """On Azure, a crash can leave the file that was being written empty. Only the claim cannot be made again."""
        for name in [SPARE_CLAIM, CLAIM] if files.empties_first(self.folder.location) else [CLAIM]:
            self.folder.write_json(name, claim)

    def require_same_rows(self, receipt: Receipt) -> None:
        """For a chunk that was made again to repair its shard."""
        if self.has_the_rows_of(receipt):
            return
        earlier = self.shards[receipt.key]
        what = "rows" if earlier.rows_checksum else "bytes, and the manifest has no checksum of the rows alone"
        raise DatasetError(
            f"Cannot repair {self.folder.name(earlier.path)}: the same input now gives other {what}. Copy the shard "
            "from a backup, or run the job with the releases of raypack, pyarrow and HiGHS that wrote it. --overwrite "
            "writes a new dataset, on which saved Loader states may not resume."
            + (f" This one predates a correction of {'; '.join(self.predates)}." if self.predates else "")
        )

    def record(self, receipt: Receipt) -> None:
        work, chunk = receipt.key
        if self._manifest is not None:
            return self._record_repair(receipt)
        if receipt.shard:
            self.shards[receipt.key] = receipt.shard
        if chunk in self._done[work]:
            return
        self._done[work].add(chunk)
        self.input_checksums[receipt.key] = receipt.input_checksum
        if receipt.duplicates_checksum:
            self.duplicates_checksums[receipt.key] = receipt.duplicates_checksum
        if receipt.last:
            self._chunk_counts[work] = chunk + 1
        if receipt.bad:
            self._bad[receipt.key] = receipt.bad
        for kind, notice in receipt.notices.items():
            self._notices[kind] = min(notice, self._notices.get(kind, notice))
        if receipt.vector_shapes is None:
            self._vectors = None
        elif self._vectors is not None:
            self._vectors.add(receipt.vector_shapes)
        self.sources[receipt.source].add(receipt.counts)
        self.stored_bytes += receipt.stored_bytes
        self._seconds.update(receipt.seconds)

    def _record_repair(self, receipt: Receipt) -> None:
        self.require_same_rows(receipt)
        if receipt.shard and self.shards[receipt.key].checksum != receipt.shard.checksum:
            self.shards[receipt.key] = receipt.shard
        self.to_repair.discard(receipt.key)

    def bad_records(self) -> list[BadRecord]:
        return [record for key in sorted(self._bad) for record in self._bad[key]]

    def finish(self, work_items: int) -> dict[str, Any]:
        self.permit.check()
        if unfinished := [work for work in range(work_items) if self.missing(work)]:
            raise DatasetError(
                f"{amount(len(unfinished), 'part')} of the input did not reach {self.folder}. Run the job again."
            )
        sizes = self.folder.sizes()
        shards = [self.shards[key] for key in sorted(self.shards)]
        for shard in shards:
            if problem := size_fault(shard, sizes.get(shard.path)):
                raise damaged(self.folder, shard, problem)
        if self._manifest is None:
            manifest = self._new_manifest(work_items) | {"shards": [shard.to_json() for shard in shards]}
        else:  # a later release may have added keys to an entry
            entries = zip(self._manifest["shards"], shards, strict=True)
            manifest = self._manifest | {"shards": [entry | shard.to_json() for entry, shard in entries]}
            manifest["format_version"] = max([manifest["format_version"], *(own.format_version for own in shards)])
        listed = {shard.path for shard in shards}
        for name in sizes:
            if ownership.is_temporary(name) or (NAME.fullmatch(name) and name not in listed and not self._manifest):
                self.folder.remove(name)
        self.folder.write(MANIFEST, data := encode_manifest(manifest))
        self.folder.remove_subfolder(PROGRESS)
        self.folder.remove(CLAIM)
        return json.loads(data)

    def untouched_manifest(self) -> dict[str, Any] | None:
        """The manifest, where the folder is this job's finished dataset and needs no write at all."""
        if self._manifest is None or self.to_repair or self.unconfirmed or not read_inputs(self.folder):
            return None
        sizes = self.folder.sizes()
        intact = all(name in sizes and self.folder.read(name) == data for name, data in self._tokenizer_files.items())
        return self._manifest if intact and CLAIM not in sizes else None

    def _warnings(self) -> dict[str, dict[str, str]]:
        notices = sorted(self._notices.items())
        places = locate(self._inputs, [notice.example_id for _, notice in notices])
        return {
            kind: place._asdict() | {"message": notice.message}
            for (kind, notice), place in zip(notices, places, strict=True)
        }

    def _new_manifest(self, work_items: int) -> dict[str, Any]:
        counts, bad = self.counts, [record._asdict() for record in self.bad_records()]
        if problems := counts.imbalances():
            raise AssertionError(f"The account does not balance: {'; '.join(problems)}")
        if bad:
            self.folder.write(BAD_RECORDS, "".join(json.dumps(record) + "\n" for record in bad).encode())
        # Apart from the manifest, which is then the same after every run.
        self.folder.write_json(TIMINGS, {stage: round(seconds, 3) for stage, seconds in self._seconds.items()})
        sources = {name: self.sources[name].to_json() for name in self.header["sources"]}
        checksums = [
            [self.input_checksums[work, chunk] for chunk in sorted(self._done[work])] for work in range(work_items)
        ]
        return (
            {
                "format_version": self.permit.format_version,
                "counts": counts.to_json() | {"sources": sources},
                "bad_records": bad[:LISTED_BAD_RECORDS],
                "warnings": self._warnings(),
            }
            | self.header
            | {
                "shape": self.header["shape"]
                | {"list_values": None if self._vectors is None else self._vectors.list_values}
            }
            | {"fingerprint": digest([self.header["fingerprint"], checksums]), "input_checksums": checksums}
        )
