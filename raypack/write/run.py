"""`raypack.run`: write the chunks that the output lacks, then the manifest."""

import contextlib
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from raypack import files
from raypack.config import Config
from raypack.core.chunk import ChunkSet, RowTable, warning_lines
from raypack.core.field import Shape
from raypack.core.wording import amount
from raypack.errors import ConfigError, MissingInputError
from raypack.job.announce import announce
from raypack.job.header import asks_for_the_same_rows, manifest_header, tokenizer_files
from raypack.job.messages import naming_skipped, nothing_to_write
from raypack.job.prepare import InputPlan, Job, prepare
from raypack.job.stages import Stage, Task, stages_of
from raypack.read import Inputs, changed_since_listed, check_bad_share
from raypack.runners.choose import Runner, choose_runner, open_runner
from raypack.runners.environment import shared_path
from raypack.runners.progress import progress
from raypack.store.folder import Folder
from raypack.store.manifest import MANIFEST, StoredDataset, read_manifest
from raypack.store.shard import Shard, find_faults
from raypack.write import dry_runs
from raypack.write.dedup import found_duplicates
from raypack.write.kept_chunks import KeptChunks
from raypack.write.ownership import locked
from raypack.write.receipt import Receipt, WritePermit
from raypack.write.records import as_input
from raypack.write.replacing import claiming_when_safe, first_chunks_ahead
from raypack.write.scratch import scratch_files
from raypack.write.writer import Output

log = logging.getLogger(__name__)

VALIDATION_SUFFIX = "-validation"
MOST_BYTES_CHECKED_BY_DRIVER = 16 * 2**30


def run(config: Config, *, records: Any = None, overwrite: bool = False) -> dict[str, Any]:
    """Write the job's dataset, or finish or repair it, and return its manifest.

    `records` take the place of the input's paths: a list of dicts, a `datasets.Dataset`, an Arrow table, a DataFrame
    or a Ray Dataset. `overwrite` starts afresh, and removes only the files that raypack wrote.
    """
    if isinstance(config, Config):
        if config.output.path is None:
            raise ConfigError("output.path: give the folder or URI to write the dataset to.")
        shared_path(config.output.path, "output.path")
        if records is not None:
            with as_input(config, records) as (config, inputs):
                return _run(config, inputs, overwrite)
    return _run(config, None, overwrite)


def _run(config: Config, inputs: Inputs | None, overwrite: bool) -> dict[str, Any]:
    try:
        job, plan = prepare(config, inputs)
    except MissingInputError as error:
        if overwrite or not (manifest := _finished_without_input(config)):
            raise
        log.warning("%s\nThe dataset is complete and has these settings, so it is kept as it is.", error)
        if any(source.map and source.map_version is None for source in config.sources.values()):
            log.warning("Without the input, nothing shows that its map still gives the same records.")
        return manifest
    config, outputs = job.config, _outputs(job, plan)
    announce(job, plan)
    with contextlib.ExitStack() as held:
        for output in outputs:
            held.enter_context(locked(output.folder))
            output.scan(overwrite, partial(_find_faults, config))
        if outputs[0].predates and outputs[0].was_finished:
            log.warning(
                "%s predates a correction of %s, which may change its rows. It is kept; --overwrite makes it anew.",
                outputs[0].folder,
                "; ".join(outputs[0].predates),
            )
        tasks = _tasks(plan, outputs)
        kept = KeptChunks(job, plan, outputs, set().union(*(own.unconfirmed for own in outputs)), at_start=True)
        runner = cache(lambda: held.enter_context(open_runner(config, plan, tasks + kept.to_read + kept.to_make)))
        manifests = [output.untouched_manifest() for output in outputs]
        kept.announce()
        kept.read_again(runner, job)
        if config.dedup and (tasks or kept.to_make):
            duplicates = held.enter_context(found_duplicates(runner(), job, plan, outputs[0].folder))
            kept.compare_duplicates(runner, duplicates)
            job = replace(job, duplicates=duplicates)
        kept.make_again(runner, job)
        if manifests[0] and all(manifests):
            log.info("%s is complete, and its shards match their checksums.", outputs[0].folder)
            return manifests[0]

        if any(output.recovery for output in outputs):
            dry_runs.recover_manifests(runner(), job, plan, outputs)
            tasks = _tasks(plan, outputs)
        _write(runner, job, plan, tasks, outputs)
        written = KeptChunks(job, plan, outputs, set(changed_since_listed(plan.inputs.files)), at_start=False)
        written.announce()
        written.read_again(runner, job)
        written.make_again(runner, job)
        if not outputs[0].was_finished:
            _check_result(config, outputs)
        # The main manifest is the very last write.
        manifest = [output.finish(len(plan.work)) for output in reversed(outputs)][-1]
    for line in warning_lines(manifest):
        log.warning("%s", line)
    return manifest


def _outputs(job: Job, plan: InputPlan) -> list[Output]:
    assert job.config.output.path
    folder, header, saved = Folder(job.config.output.path), manifest_header(job, plan), tokenizer_files(job)
    sibling = folder.sibling(VALIDATION_SUFFIX)
    if not job.config.output.validation:
        if sibling.read_json(MANIFEST):
            log.warning("%s is from another job: its records are not held out of this one.", sibling)
        return [Output(folder, header, plan.inputs, saved)]
    main = Output(folder, header | {"validation": files.redact(sibling.location)}, plan.inputs, saved)
    return [main, Output(sibling, header, plan.inputs, saved)]


def _tasks(plan: InputPlan, outputs: list[Output]) -> list[Task]:
    """The chunks that either output lacks."""
    tasks = (Task(work, outputs[0].missing(work.index) | outputs[-1].missing(work.index)) for work in plan.work)
    return [task for task in tasks if task.chunks]


def _write(runner: Callable[[], Runner], job: Job, plan: InputPlan, tasks: list[Task], outputs: list[Output]) -> None:
    main, replacing = outputs[0], any(output.to_remove for output in outputs)
    if any(output.to_repair for output in outputs):
        dry_runs.try_repairs(runner(), job, tasks, outputs)
    if done := main.chunks_done:
        log.info("Resuming: keeping %s.", amount(done, "finished chunk"))
    if tasks:
        runner()  # a cluster that cannot take the job is refused before the folder is claimed
    for output in () if replacing else outputs:
        output.claim()
    if not tasks:
        return
    # Every worker gets these, so they name only the work items of which a side has some of the wanted chunks.
    targets = [
        (
            replace(output.permit, early=replacing),
            {task.work.index: own for task in tasks if (own := output.missing(task.work.index)) != task.chunks},
        )
        for output in outputs
    ]
    stages = stages_of(job, tensors=job.config.output.form == "tensors")
    stages.append(Stage("write", partial(_write_rows, shape=job.shape, targets=targets)))
    with contextlib.ExitStack() as held:
        if replacing:
            for output in outputs:
                held.enter_context(scratch_files(runner(), output.folder, output.permit.early_prefix))
        else:
            runner().require_visible({f"output.path {main.folder}": main.permit.check})
        advance = held.enter_context(progress(sum(work.stored_bytes for work in plan.work), main.stored_bytes))
        results = runner().results(first_chunks_ahead(plan) if replacing else tasks, stages)
        held.callback(results.close)
        for receipt in claiming_when_safe(results, job, plan, outputs) if replacing else results:
            outputs[receipt.held_out].record(receipt)
            advance(receipt.stored_bytes, sum(field.tokens_written for field in receipt.counts.fields.values()))


def _write_rows(rows: RowTable, shape: Shape, targets: list[tuple[WritePermit, dict[int, ChunkSet]]]) -> list[Receipt]:
    """A chunk that only one side of a validation split lacks leaves the other side's shard alone."""
    permit, missing = targets[rows.origin.held_out]
    work, chunk = rows.origin.key
    return [permit.write(rows, shape)] if work not in missing or chunk in missing[work] else []


def _check_result(config: Config, outputs: list[Output]) -> None:
    main, counts = outputs[0], outputs[0].counts
    with naming_skipped(main.bad_records()):
        for name, source in config.sources.items():
            check_bad_share(main.sources[name], source, name)
        if not counts.rows:
            raise nothing_to_write(counts)
    if outputs[1:] and not outputs[1].was_finished and not outputs[1].counts.rows:
        log.warning("No record was held out, so %s is empty. Raise output.validation.", outputs[1].folder)


def _finished_without_input(config: Config) -> dict[str, Any] | None:
    """The manifest, if this config's dataset is whole although its input has been removed since."""
    main = Folder(str(config.output.path))
    manifests = []
    for folder in [main, main.sibling(VALIDATION_SUFFIX)] if config.output.validation else [main]:
        manifest = read_manifest(folder)
        if not manifest or not asks_for_the_same_rows(config, manifest.get("config", {})):
            return None
        if any(_find_faults(config, folder, StoredDataset(folder.location).shards)):
            return None
        manifests.append(manifest)
    return manifests[0]


def _find_faults(config: Config, folder: Folder, shards: Sequence[Shard]) -> list[str | None]:
    size = sum(entry.bytes for entry in shards)
    if size <= MOST_BYTES_CHECKED_BY_DRIVER or choose_runner(config, size)[0] != "ray":
        return find_faults(folder, shards)
    import ray

    from raypack.runners.ray.session import quiet_ray

    with quiet_ray():
        check = ray.remote(find_faults)
        parts = ray.get([check.remote(folder, shards[start : start + 16]) for start in range(0, len(shards), 16)])
    return [fault for part in parts for fault in part]
