"""The driver's side of an output folder: claim it, find what is done, and write the manifest last."""

import json
import logging
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from typing import Any

from raypack import files
from raypack.core.account import Counts
from raypack.core.chunk import BadRecord
from raypack.errors import DatasetError
from raypack.read.find.search import identity
from raypack.store.folder import Folder
from raypack.store.manifest import BAD_RECORDS, CLAIM, FORMAT_VERSION, MANIFEST, TIMINGS, read_manifest
from raypack.store.output import ownership
from raypack.store.output.receipt import PROGRESS, Permit, Receipt, read_receipt
from raypack.store.shard import NAME, Shard, damaged, fault, size_fault

log = logging.getLogger(__name__)

Key = tuple[int, int]
FindFaults = Callable[[Folder, list[Shard]], Iterable[str | None]]

THREADS = 8
LISTED_BAD_RECORDS = 100  # in the manifest; BAD_RECORDS has them all


def find_faults(folder: Folder, shards: list[Shard]) -> list[str | None]:
    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(partial(fault, folder), shards))


class Output:
    """`header` is the manifest without its shards and counts, and `saved` the small files to keep beside it."""

    def __init__(self, folder: Folder, header: dict[str, Any], saved: dict[str, bytes]) -> None:
        self.folder, self.header, self.saved = folder, header, saved
        self.permit = Permit(folder, uuid.uuid4().hex)
        self.sources: dict[str, Counts] = defaultdict(Counts)
        self.stored_bytes = 0
        self._manifest: dict[str, Any] | None = None  # of this job, when it had finished before
        self._doomed: list[str] = []
        self._to_repair: set[Key] = set()
        self._shards: dict[Key, Shard] = {}
        self._done: dict[int, set[int]] = defaultdict(set)
        self._chunk_counts: dict[int, int] = {}
        self._bad: dict[Key, list[BadRecord]] = {}
        self._seconds: Counter[str] = Counter()

    def survey(self, overwrite: bool, find_faults: FindFaults = find_faults) -> None:
        """Refuse the folder, or learn which chunks it holds. Changes nothing."""
        names = sorted(self.folder.sizes())
        manifest, claim = read_manifest(self.folder), self.folder.read_json(CLAIM)
        earlier = next((found for found in (manifest, claim) if found and "fingerprint_parts" in found), None)
        own = ownership.own_files(names, earlier)
        receipts = [name for name in own if name.startswith(f"{PROGRESS}/") and name.endswith(".json")]
        if overwrite or earlier is None or not (manifest or receipts):
            self._check_others(sorted(set(names) - set(own)), allowed=overwrite or earlier is not None)
            self._doomed = own
        elif earlier["fingerprint"] != self.header["fingerprint"]:
            raise ownership.other_job(self.folder, earlier, self.header)
        elif manifest:
            self._manifest = manifest
            shards = [Shard(**entry) for entry in manifest["shards"]]
            self._shards = {shard.key: shard for shard in shards}
            for shard, problem in zip(shards, find_faults(self.folder, shards), strict=True):
                if problem:
                    log.warning("Repairing %s, which %s.", self.folder.name(shard.path), problem)
                    self._to_repair.add(shard.key)
        else:
            self._resume(receipts, find_faults)

    def _check_others(self, others: list[str], allowed: bool) -> None:
        if in_the_way := [name for name in others if ownership.is_reserved(name) or name in self.saved]:
            raise DatasetError(
                f"{self.folder} holds {in_the_way[0]}, and no readable manifest or claim shows that raypack wrote it. "
                "Remove the folder yourself, or change output.path."
            )
        if others and not allowed:
            more = f" and {len(others) - 1:,} more" if len(others) > 1 else ""
            raise DatasetError(
                f"{self.folder} holds other files ({others[0]}{more}). Change output.path, or pass --overwrite to "
                "write beside them; they are not removed."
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

    def spare(self, inputs: Iterable[str]) -> None:
        """Refuse to start afresh where that would remove one of the job's own inputs."""
        names = set(self._doomed)
        for location in inputs:
            parent, _, name = files.split_options(location)[0].rpartition("/")
            if name in names and identity(parent) == identity(self.folder.location):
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

    def missing(self, work: int) -> tuple[set[int], int | None]:
        """A work item's chunks that remain: those in the set, and all from that number on (None: no more)."""
        if self._manifest is not None:
            return {chunk for index, chunk in self._to_repair if index == work}, None
        done = self._done.get(work, set())
        end = max(done, default=-1) + 1
        return set(range(end)) - done, None if work in self._chunk_counts else end

    def claim(self) -> None:
        # The manifest goes first and the claim last, so that a crash here leaves a folder known to be unfinished.
        if self._doomed:
            earlier = read_manifest(self.folder)
            if earlier and MANIFEST in self._doomed:
                self.folder.write_json(CLAIM, {key: earlier.get(key) for key in self.header} | {"fingerprint": None})
            for name in sorted(set(self._doomed) - {CLAIM}, key=lambda name: name != MANIFEST):
                self.folder.remove(name)
        self.folder.write_json(CLAIM, self.header | {"run": self.permit.run})
        for name, data in self.saved.items():
            self.folder.write(name, data)

    def record(self, receipt: Receipt) -> None:
        work, chunk = receipt.key
        if receipt.shard:
            self._shards[receipt.key] = receipt.shard
        self._to_repair.discard(receipt.key)
        if chunk in self._done[work]:
            return
        self._done[work].add(chunk)
        if receipt.last:
            self._chunk_counts[work] = chunk + 1
        if receipt.bad:
            self._bad[receipt.key] = receipt.bad
        self.sources[receipt.source].add(receipt.counts)
        self.stored_bytes += receipt.stored_bytes
        self._seconds.update(receipt.seconds)

    def bad_records(self) -> list[BadRecord]:
        return [record for key in sorted(self._bad) for record in self._bad[key]]

    def finish(self, work_items: int) -> dict[str, Any]:
        self.permit.check()
        if unfinished := [work for work in range(work_items) if self.missing(work) != (set(), None)]:
            raise DatasetError(
                f"{len(unfinished):,} parts of the input did not reach {self.folder}. Run the job again."
            )
        sizes = self.folder.sizes()
        shards = [self._shards[key] for key in sorted(self._shards)]
        for shard in shards:
            if problem := size_fault(shard, sizes.get(shard.path)):
                raise damaged(self.folder, shard, problem)
        manifest = (self._manifest or self._new_manifest()) | {"shards": [asdict(shard) for shard in shards]}
        listed = {shard.path for shard in shards}
        for name in sizes:
            if ownership.is_temporary(name) or (NAME.fullmatch(name) and name not in listed and not self._manifest):
                self.folder.remove(name)
        self.folder.write_json(MANIFEST, manifest, indent=1)
        self.folder.remove_subfolder(PROGRESS)
        self.folder.remove(CLAIM)
        return json.loads(json.dumps(manifest, default=str))

    def untouched_manifest(self) -> dict[str, Any] | None:
        """The manifest, where the folder is this job's finished dataset and needs no write at all."""
        if self._manifest is None or self._to_repair:
            return None
        sizes = self.folder.sizes()
        intact = all(name in sizes and self.folder.read(name) == data for name, data in self.saved.items())
        return self._manifest if intact and CLAIM not in sizes else None

    def _new_manifest(self) -> dict[str, Any]:
        counts, bad = self.counts, [record._asdict() for record in self.bad_records()]
        if problems := counts.imbalances():
            raise AssertionError(f"The account does not balance: {'; '.join(problems)}")
        if bad:
            self.folder.write(BAD_RECORDS, "".join(json.dumps(record) + "\n" for record in bad).encode())
        # Apart from the manifest, which is then the same after every run.
        self.folder.write_json(TIMINGS, {stage: round(seconds, 3) for stage, seconds in self._seconds.items()})
        sources = {name: self.sources[name].to_json() for name in self.header["sources"]}
        return {
            "format_version": FORMAT_VERSION,
            "counts": counts.to_json() | {"sources": sources},
            "bad_records": bad[:LISTED_BAD_RECORDS],
        } | self.header
