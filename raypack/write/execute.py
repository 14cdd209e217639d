"""The third step of a run: verifying and writing chunks on a runner. Readers of the dataset see none of it."""

import contextlib
import logging
import uuid
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from raypack.core.checksums import table_checksum
from raypack.core.chunk import ChunkSet, Key, Records, RowTable
from raypack.core.field import Shape
from raypack.core.findings import refuse_losses
from raypack.core.wording import amount
from raypack.errors import FindingError, InputError, OutputError
from raypack.job.dedup import Duplicates
from raypack.job.messages import naming_skipped, nothing_to_write
from raypack.job.prepare import InputPlan, Job
from raypack.job.shares import MOST_SHARES, frequent_losses, uneven_split
from raypack.job.stages import Stage, Task, split_after, stages_of
from raypack.read import Inputs, WorkItem, changed_since_listed, check_bad_share, locate
from raypack.read.reader import changed_while_running
from raypack.runners.choose import Runner, open_runner
from raypack.runners.metrics import dataset_label
from raypack.runners.progress import progress
from raypack.select.checksums import difference
from raypack.shards.folder import Folder, MissingFileError
from raypack.store.manifest import DEDUP, MANIFEST, PROGRESS
from raypack.write.commit import Results, claim_folder, mark_stopped, release_folder
from raypack.write.dedup import found_duplicates
from raypack.write.plan import NO_CHUNKS, Plan
from raypack.write.reporting import reporting
from raypack.write.staging import Receipt, WritePermit, encode_chunk, read_receipts, receipt_name

log = logging.getLogger(__name__)

GetRunner = Callable[[], Runner]  # starts the runner when it is first needed


class OtherRowsError(OutputError):
    """The error for a job that does not give the rows which its folder holds, or held."""


def execute(job: Job, input_plan: InputPlan, plans: list[Plan]) -> list[Results]:
    """Carries out the plans, one for each folder. The kept chunks are verified before anything is written."""
    work = input_plan.work
    with contextlib.ExitStack() as stack:
        all_tasks = _tasks_to_make(work, plans) + _tasks_for(work, {key for plan in plans for key in plan.reread})
        runner = cache(lambda: stack.enter_context(open_runner(job.config, input_plan, all_tasks)))
        plans = _verify_inputs(runner, job, work, plans)
        if job.config.dedup and (_tasks_to_make(work, plans) or any(plan.resumes for plan in plans)):
            duplicates = stack.enter_context(found_duplicates(runner(), job, input_plan, plans[0].output.folder))
            job, plans = replace(job, duplicates=duplicates), _verify_duplicates(runner(), duplicates, plans)
        if tasks := _tasks_to_make(work, plans):
            runner()  # a cluster that cannot take the job is refused before the folder is claimed
        results = [_start(plan, run=uuid.uuid4().hex) for plan in plans]
        if job.duplicates and results[0].plan.commits and results[0].plan.manifest is None:
            _stage_hashes(job.duplicates, results[0])
        try:
            if tasks:
                _make_chunks(runner(), job, work, tasks, results)
        except OtherRowsError:
            for result in results:
                if result.plan.commits and result.plan.expected is not None:
                    release_folder(result.plan.output.folder)
            raise
        except FindingError:
            mark_stopped(results)
            raise
        _check_for_changed_inputs(runner, job, input_plan, results)
    try:
        check_account(job, input_plan.inputs, results)
    except InputError:
        mark_stopped(results)
        raise
    return results


def _tasks_to_make(work: list[WorkItem], plans: list[Plan]) -> list[Task]:
    if any(plan.remake for plan in plans):
        return list(map(Task, work))
    first, last = plans[0].write, plans[-1].write
    indices = sorted(first.keys() | last.keys())
    return [Task(work[index], first.get(index, NO_CHUNKS) | last.get(index, NO_CHUNKS)) for index in indices]


def _tasks_for(work: list[WorkItem], keys: Iterable[Key]) -> list[Task]:
    chunks = defaultdict(set)
    for index, chunk in keys:
        chunks[index].add(chunk)
    return [Task(work[index], ChunkSet(frozenset(chunks[index]), None)) for index in sorted(chunks)]


def _verify_inputs(runner: GetRunner, job: Job, work: list[WorkItem], plans: list[Plan]) -> list[Plan]:
    """Reads the doubted chunks again, with their maps, and compares checksums."""
    if not (keys := {key for plan in plans for key in plan.reread}):
        return plans
    log.info("Reading %s again, to see that their records are the same.", amount(len(keys), "finished chunk"))
    versions, overwrite = plans[0].output.map_versions, plans[0].overwrite
    mapped = {name for name, version in versions.items() if version is None or overwrite}
    if not overwrite:
        for name in sorted(mapped):
            log.info("Running %s.map again. A job that sets %s.map_version from its start skips this.", name, name)
    changed: list[set[int]] = [set() for _ in plans]
    with contextlib.closing(_read_again(runner(), job, work, keys, mapped)) as readings:
        for key, checksum in readings:
            for plan, works in zip(plans, changed, strict=True):
                stored = plan.found.staged if plan.resumes else plan.found.commit
                if stored and key in plan.reread and (what := difference(stored.chunks[key].input_checksum, checksum)):
                    if not plan.overwrite:
                        raise plan.output.other_job_error([what], stored.header)
                    works.add(key[0])
    return list(map(Plan.rewriting, plans, changed))


def _read_again(
    runner: Runner, job: Job, work: list[WorkItem], keys: set[Key], mapped: set[str]
) -> Generator[tuple[Key, str | None], None, None]:
    """Gives each chunk's checksum, or None if the input has no such chunk. Only `mapped` sources call their map."""
    selections = {name: replace(chosen, checksum_only=name not in mapped) for name, chosen in job.selections.items()}
    stages = split_after(stages_of(replace(job, selections=selections), tensors=False), "read")[0]
    tasks, unseen = _tasks_for(work, keys), set(keys)
    with (
        contextlib.closing(runner.results(tasks, [*stages, Stage("compare", _reading)])) as readings,
        progress(sum(task.work.stored_bytes for task in tasks), 0, "replayed record") as advance,
    ):
        for key, checksum, stored_bytes, records in readings:
            unseen.discard(key)
            yield key, checksum
            advance(stored_bytes, records)
    yield from ((key, None) for key in unseen)


def _reading(records: Records) -> list[tuple[Key, str | None, int, int]]:
    return [(records.origin.key, records.origin.checksum, records.origin.stored_bytes, len(records.ids))]


def _verify_duplicates(runner: Runner, duplicates: Duplicates, plans: list[Plan]) -> list[Plan]:
    """Checks that the staged chunks lose the records that they lost, which also depends on all earlier chunks."""
    keys = sorted({key for plan in plans if plan.resumes for key in plan.kept})
    stage = Stage("compare", partial(_duplicates_checksum, duplicates=duplicates))
    now = dict(runner.results(keys, [stage])) if keys else {}
    verified = []
    for plan in plans:
        changed = {key[0] for key, chunk in plan.kept.items() if plan.resumes and chunk.duplicates_checksum != now[key]}
        if changed and not plan.overwrite:
            raise plan.output.other_job_error(["duplicates"], plan.output.header)
        verified.append(plan.rewriting(changed))
    return verified


def _duplicates_checksum(key: Key, duplicates: Duplicates) -> list[tuple[Key, str]]:
    return [(key, duplicates.found_in(key).checksum)]


def _stage_hashes(duplicates: Duplicates, results: Results) -> None:
    folder, commit = results.permit.folder, results.plan.output.header["commit"]
    for part in duplicates.all_parts:
        results.hash_files[f"{DEDUP}/{commit}-{part}"] = waiting = f"{PROGRESS}/hashes-{part}"
        folder.move(f"{duplicates.scratch.prefix}kept-{part}", waiting)


def _start(plan: Plan, run: str) -> Results:
    """Claims the folder if it is to change, and takes over the account of the staged chunks that are kept."""
    folder = plan.output.folder
    results = Results(plan, WritePermit(folder, run, plan.found.has_dataset, plan.appends))
    if plan.found.commit and not plan.overwrite:
        for key, fault in plan.found.commit.damaged.items():
            log.warning("Repairing %s, which %s.", folder.name(min((plan.expected or {})[key])), fault)
    elif plan.expected:
        log.warning("Mending %s, which is missing or damaged.", folder.name(MANIFEST))
    if strays := [name for name in plan.found.others if name.endswith(".parquet")]:
        log.warning("%s is not raypack's; other readers will take it for a shard.", folder.name(strays[0]))
    if plan.commits:
        claim_folder(plan, results.permit)
    if plan.resumes and plan.kept:
        log.info("Resuming: keeping %s in %s.", amount(len(plan.kept), "finished chunk"), folder)
        for receipt in read_receipts(folder, list(map(receipt_name, plan.kept))):
            results.add(receipt)
    return results


class _Destination(NamedTuple):
    """What a worker does with the rows that go to one folder."""

    permit: WritePermit
    remake: bool
    # Every worker gets this, so it names only the work items of which the folder needs less than the task makes.
    write: Mapping[int, ChunkSet]


def _make_chunks(runner: Runner, job: Job, work: list[WorkItem], tasks: list[Task], results: list[Results]) -> None:
    destinations = []
    for result in results:
        plan = result.plan
        wanted = ((task, plan.write.get(task.work.index, NO_CHUNKS)) for task in tasks)
        fewer = {task.work.index: chunks for task, chunks in wanted if chunks != task.chunks}
        destinations.append(_Destination(result.permit, plan.remake, fewer))
    stages = stages_of(job, tensors=job.config.output.form == "tensors")
    stages.append(Stage("write", partial(_write_rows, shape=job.shape, destinations=destinations)))
    if writing := next((result for result in results if result.plan.write), None):
        runner.require_visible({f"output.path {writing.permit.folder}": writing.permit.check})
    comparisons = [_RowComparison(result.plan) for result in results]
    name = dataset_label(job.config.output.path)
    with (
        contextlib.closing(runner.results(tasks, stages)) as receipts,
        reporting(name, sum(item.stored_bytes for item in work), results[0].stored_bytes) as report,
    ):
        for receipt in receipts:
            results[receipt.held_out].add(comparisons[receipt.held_out].compare(receipt))
            report(receipt)
    for comparison in comparisons:
        comparison.finish()


def _write_rows(rows: RowTable, shape: Shape, destinations: list[_Destination]) -> list[Receipt]:
    permit, remake, write = destinations[rows.origin.held_out]
    work, chunk = rows.origin.key
    if work not in write or chunk in write[work]:
        return [permit.write(rows, shape)]
    return [encode_chunk(rows, shape)[0]] if remake else []


class _RowComparison:
    """Compares the chunks that a run makes with the rows that its folder holds, or held before they were damaged."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._expected = plan, plan.expected or {}
        self._unseen = {key for key in self._expected if plan.remake or key[1] in plan.write.get(key[0], NO_CHUNKS)}
        self._needs_proof = bool(self._expected) and not plan.found.commit

    def compare(self, receipt: Receipt) -> Receipt:
        """Raises if the chunk has other rows. Gives its receipt, with the stored shard if the plan keeps that."""
        plan, key, made = self._plan, receipt.key, receipt.shard
        self._unseen.discard(key)
        if plan.expected is None:
            return receipt
        if made and key not in self._expected and plan.found.commit:
            raise self._error(f"it gives {made.path}, which the dataset lacks")
        if stored := self._expected.get(key):
            if not made:
                raise self._error(f"it gives no {min(stored)}")
            if made.path in stored or made.rows_checksum in (checksums := self._checksums(stored)):
                self._needs_proof = False
            elif checksums:
                raise self._error(f"it gives other rows than those in {min(stored)}")
        return replace(receipt, shard=plan.kept[key].shard) if key in plan.kept else receipt

    def finish(self) -> None:
        if self._unseen:
            raise self._error(f"it gives no {min(self._expected[min(self._unseen)])}")
        if self._needs_proof:
            raise self._error("no shard can be read to show that they are its own")

    def _checksums(self, stored: dict[str, str | None]) -> set[str]:
        """The checksums of the shards' rows, from the manifest or else from those shards that can be read."""
        folder = self._plan.output.folder
        return set(filter(None, (checksum or _rows_checksum(folder, name) for name, checksum in stored.items())))

    def _error(self, reason: str) -> OtherRowsError:
        output, commit = self._plan.output, self._plan.found.commit
        if commit is None:
            return OtherRowsError(
                f"{output.folder.name(MANIFEST)} is missing or damaged, and this job cannot mend it: {reason}. Run the "
                "job that wrote the dataset, or replace it with `raypack run --overwrite`."
            )
        return OtherRowsError(
            f"This job no longer gives the rows in {output.folder}: {reason}. The input or its map has changed, or "
            f"this release of raypack or HiGHS makes other rows of it.{output.note_on_corrections(commit.header)}\n"
            "The dataset is left as it is. For the new rows, change output.path or pass --overwrite; saved Loader "
            "states do not resume on them."
            + (" A damaged shard can also be copied from a backup." if commit.damaged else "")
        )


def _rows_checksum(folder: Folder, name: str) -> str | None:
    try:
        file = pq.ParquetFile(pa.BufferReader(folder.read(name)), page_checksum_verification=True)
        return table_checksum(file.read(use_threads=False))
    except (MissingFileError, OSError, pa.ArrowException):
        return None


def _check_for_changed_inputs(runner: GetRunner, job: Job, input_plan: InputPlan, results: list[Results]) -> None:
    """Reads the files that were touched during the run again, and fails if any chunk of theirs has changed."""
    made = {key: checksum for result in results for key, checksum in result.input_checksums.items()}
    if not made or not (touched := set(changed_since_listed(input_plan.inputs.files))):
        return
    changed = {work.index: file for work in input_plan.work for file in work.files[::-1] if file in touched}
    if not (keys := {key for key in made if key[0] in changed}):
        return
    with contextlib.closing(_read_again(runner(), job, input_plan.work, keys, set())) as readings:
        for key, checksum in readings:
            if difference(made[key], checksum):
                raise changed_while_running(changed[key[0]].name)


def check_account(job: Job, inputs: Inputs, results: list[Results]) -> None:
    main, counts = results[0], results[0].counts
    if main.plan.manifest is None:
        with naming_skipped(main.bad_records):
            for name, source in job.config.sources.items():
                check_bad_share(main.sources[name], source, name)
        notices = {kind: notice for kind, notice in main.notices.items() if kind in MOST_SHARES}
        places = locate(inputs, [notice.example_id for notice in notices.values()])
        messages = {kind: f"{place}: {notices[kind].message}" for kind, place in zip(notices, places, strict=True)}
        found = uneven_split(counts, job.config)
        for source_counts in main.sources.values():
            found |= frequent_losses(source_counts, messages)
        refuse_losses(found, job.config.allow)
        if not counts.rows and not main.plan.appends:
            with naming_skipped(main.bad_records):
                raise nothing_to_write(counts)
    for held_out in results[1:]:
        if held_out.plan.manifest is None and not held_out.plan.appends and not held_out.counts.rows:
            log.info("No record was held out, so %s is empty. Raise output.validation.", held_out.permit.folder)
