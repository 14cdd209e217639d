"""`raypack.run`: write the chunks that the output lacks, then the manifest."""

import contextlib
import logging
from functools import partial
from typing import Any

import ray.data

from raypack import files
from raypack.cluster.resources import plan_actors, task_options, total_cpus, warn_if_no_cpu_is_free
from raypack.cluster.visibility import refuse_relative, require_on_every_node
from raypack.config import Config
from raypack.core.chunk import RowTable
from raypack.core.field import Shape
from raypack.errors import ConfigError
from raypack.job.messages import naming_skipped, nothing_to_write
from raypack.job.prepare import InputPlan, Job, announce, manifest_header, prepare, saved_files
from raypack.pipeline import actors, chain
from raypack.pipeline.session import quiet_ray, results
from raypack.read import check_bad_share
from raypack.report.progress import progress
from raypack.store import shard
from raypack.store.folder import Folder
from raypack.store.manifest import MANIFEST
from raypack.store.output.ownership import locked
from raypack.store.output.receipt import Permit, Receipt
from raypack.store.output.writer import Output, find_faults

log = logging.getLogger(__name__)

VALIDATION_SUFFIX = "-validation"
QUEUED_TASKS = 256
MOST_BYTES_CHECKED_BY_DRIVER = 16 * 2**30


def run(config: Config, *, overwrite: bool = False) -> dict[str, Any]:
    """Write the job's dataset, or finish or repair it, and return its manifest.

    `overwrite` starts afresh, and removes only the files that raypack wrote.
    """
    if isinstance(config, Config):
        if config.output.path is None:
            raise ConfigError("output.path: give the folder or URI to write the dataset to.")
        refuse_relative("output.path", config.output.path)
    job, plan = prepare(config)
    outputs = _outputs(job, plan)
    announce(job, plan)
    with contextlib.ExitStack() as held:
        for output in outputs:
            held.enter_context(locked(output.folder))
            output.survey(overwrite, _find_faults)
            output.spare(file.location for file in plan.inputs.files)
        manifests = [output.untouched_manifest() for output in outputs]
        if manifests[0] and all(manifests):
            log.info("%s is complete, and its shards match their checksums.", outputs[0].folder)
            return manifests[0]
        if done := outputs[0].chunks_done:
            log.info("Resuming: %s finished chunks are kept.", f"{done:,}")
        if tasks := _tasks(plan, outputs):
            with quiet_ray():
                _write(job, plan, tasks, outputs)
        else:
            for output in outputs:
                output.claim()
        if not outputs[0].was_finished:
            _check_result(config, outputs)
        # The main manifest is the very last write.
        return [output.finish(len(plan.work)) for output in reversed(outputs)][-1]


def _outputs(job: Job, plan: InputPlan) -> list[Output]:
    assert job.config.output.path
    folder, header, saved = Folder(job.config.output.path), manifest_header(job, plan), saved_files(job, plan)
    sibling = folder.sibling(VALIDATION_SUFFIX)
    if not job.config.output.validation:
        if sibling.read_json(MANIFEST):
            log.warning("%s is from another job: its records are not held out of this one.", sibling)
        return [Output(folder, header, saved)]
    return [Output(folder, header | {"validation": str(sibling)}, saved), Output(sibling, header, saved)]


def _tasks(plan: InputPlan, outputs: list[Output]) -> list[chain.Task]:
    tasks = []
    for work in plan.work:
        missing = [output.missing(work.index) for output in outputs]
        listed = set().union(*(chunks for chunks, _ in missing))
        start = min((start for _, start in missing if start is not None), default=None)
        if listed or start is not None:
            tasks.append(chain.Task(work, listed, start))
    return tasks


def _write(job: Job, plan: InputPlan, tasks: list[chain.Task], outputs: list[Output]) -> None:
    config, main, options = job.config, outputs[0], task_options(beside_trainers=False)
    pool = plan_actors(config.transform, len(tasks)) if config.output.form == "tensors" else None
    self_contained = not pool and not any(task.work.streamed for task in tasks)
    if self_contained:
        options |= {"compute": ray.data.TaskPoolStrategy(size=max(2 * total_cpus(), QUEUED_TASKS))}
    require_on_every_node(input_checks(plan))
    for output in outputs:
        output.claim()
    require_on_every_node({f"output.path {main.folder}": main.permit.check})
    warn_if_no_cpu_is_free()

    ds = chain.chunks(tasks, options, main.permit)
    # Ray Data sends the next task up to 0.1 s after one ends. Where tasks leave nothing in the object store, they can
    # wait in Ray's own queue instead.
    ds.context.op_resource_reservation_enabled = not self_contained
    ds = chain.records(ds, job, options, main.permit)
    ds = chain.rows(ds, job, options)
    if pool:
        log.info("Transform actors: %d, %s", pool.count, f"with {pool.gpus:g} GPU each" if pool.gpus else "on the CPU")
        settings = {"shape": job.shape, "seed": config.seed, "epoch": 0, "device": config.transform.device}
        ds = actors.tensors(ds, pool, settings | {"permit": main.permit})
    write = partial(_write_rows, shape=job.shape, permits=[output.permit for output in outputs], fused=not pool)
    ds = chain.stage(ds, "write", write, options)

    with progress(sum(work.stored_bytes for work in plan.work), main.stored_bytes) as advance:
        for receipt in results(ds):
            outputs[receipt.held_out].record(receipt)
            advance(receipt.stored_bytes, sum(field.tokens_written for field in receipt.counts.fields.values()))


def _write_rows(rows: RowTable, shape: Shape, permits: list[Permit], fused: bool) -> list[Receipt]:
    permit = permits[rows.origin.held_out]
    if not fused:
        permit.begin("write", rows.origin.key, rows.origin.label)
    return [permit.write(rows, shape)]


def input_checks(plan: InputPlan) -> dict[str, Any]:
    """For each source, a read of one file that another node may lack."""
    locations = {file.source: file.location for file in plan.inputs.files}
    return {f"the input {files.redact(path)}": partial(files.read_bytes, path, 0, 0) for path in locations.values()}


def _check_result(config: Config, outputs: list[Output]) -> None:
    main, counts = outputs[0], outputs[0].counts
    with naming_skipped(main.bad_records()):
        for name, source in config.sources.items():
            check_bad_share(main.sources[name], source, name)
        if not counts.rows:
            raise nothing_to_write(counts)
    if outputs[1:] and not outputs[1].was_finished and not outputs[1].counts.rows:
        log.warning("No record was held out, so %s is empty. Raise output.validation.", outputs[1].folder)


def _find_faults(folder: Folder, shards: list[shard.Shard]) -> list[str | None]:
    if sum(entry.bytes for entry in shards) <= MOST_BYTES_CHECKED_BY_DRIVER:
        return find_faults(folder, shards)
    with quiet_ray():
        check = ray.remote(find_faults)
        parts = ray.get([check.remote(folder, shards[start : start + 16]) for start in range(0, len(shards), 16)])
    return [fault for part in parts for fault in part]
