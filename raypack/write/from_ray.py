"""Writes a dataset from a Ray Dataset, in one pass.

Its chunks are known only once it has run, and need not be the same the next time. So its plan keeps nothing, and the
list of inputs is made from the receipts, just before the commit.
"""

import contextlib
import uuid
from dataclasses import replace
from functools import partial
from typing import Any

from ray.data import Dataset

from raypack.config import Config
from raypack.core.chunk import RowTable
from raypack.core.field import Shape
from raypack.errors import InputError, OutputError
from raypack.job.announce import announce
from raypack.job.prepare import InputPlan, Job
from raypack.job.stages import Stage, split_after, stages_of
from raypack.read import InputFile, Inputs
from raypack.read.inputs import RAY_DATASET, InputSource
from raypack.runners.metrics import dataset_label
from raypack.runners.ray.blocks import chunk_bytes_of, read_blocks, resolve_with_blocks
from raypack.runners.ray.resources import task_options, wait_for_a_cpu
from raypack.runners.ray.runner import RayRunner, chained, results_of
from raypack.write.commit import Results, claim_folder, commit, mark_stopped
from raypack.write.execute import check_account
from raypack.write.output import VALIDATION_SUFFIX, Output, outputs_of
from raypack.write.plan import make_plans
from raypack.write.reporting import reporting
from raypack.write.staging import Receipt, WritePermit
from raypack.write.survey import Found, survey_files, survey_unused_validation


def write_ray_dataset(config: Config, records: Dataset, overwrite: bool) -> dict[str, Any]:
    """Gives the manifest. Ray must be running, and the job's folders must be locked."""
    job = resolve_with_blocks(config, records)
    input_plan = InputPlan(_inputs(job, 0), chunk_bytes_of(config), [])
    announce(job, input_plan)
    outputs = outputs_of(job, input_plan)
    found = [_survey(output, overwrite) for output in outputs]
    sibling = outputs[0].folder.sibling(VALIDATION_SUFFIX)
    unused = None if config.output.validation else survey_unused_validation(sibling)
    results = []
    for plan in make_plans(outputs, found, unused, overwrite):
        results.append(Results(plan, WritePermit(plan.output.folder, uuid.uuid4().hex, plan.found.has_dataset)))
        claim_folder(plan, results[-1].permit)
    try:
        _make_chunks(job, records, results)
        inputs = _list_inputs(job, results)
        check_account(job, inputs, results)
    except InputError:
        mark_stopped(results)
        raise
    return commit(results, (sibling, unused) if unused else None)


def _survey(output: Output, overwrite: bool) -> Found:
    found = survey_files(output.folder)
    if found.has_dataset and not overwrite:
        raise OutputError(
            f"{output.folder} holds a dataset, and nothing can show that a Ray Dataset gives the same records again. "
            "Change output.path, or replace it with `raypack run --overwrite`."
        )
    staged = found.staged
    if staged and staged.inputs and staged.inputs.files and not (overwrite or staged.header.get("stopped")):
        raise output.other_job_error(["inputs"], staged.header)  # a job over files, which could still resume
    return found


def _make_chunks(job: Job, records: Dataset, results: list[Results]) -> None:
    permits = [result.permit for result in results]
    name = dataset_label(permits[0].folder.location)
    RayRunner(name).require_visible({f"output.path {permits[0].folder}": permits[0].check})
    wait_for_a_cpu()
    stages = split_after(stages_of(job, tensors=job.config.output.form == "tensors"), "read")[1]
    stages.append(Stage("write", partial(_write_rows, shape=job.shape, permits=permits)))
    options = task_options(beside_trainers=False)
    written = chained(read_blocks(records, job, options), stages, options)
    with contextlib.closing(results_of(written, name)) as receipts, reporting(name, None, 0) as report:
        for receipt in receipts:
            results[receipt.held_out].add(receipt)
            report(receipt)


def _write_rows(rows: RowTable, shape: Shape, permits: list[WritePermit]) -> list[Receipt]:
    receipt = permits[rows.origin.held_out].write(rows, shape, resumable=False)
    return [replace(receipt, input_checksum=receipt.shard.rows_checksum if receipt.shard else None)]


def _list_inputs(job: Job, results: list[Results]) -> Inputs:
    """Gives each of Ray's tasks the place that a file has in other jobs, and tells the results which chunks exist."""
    inputs = _inputs(job, max((task + 1 for task, _ in results[0].input_checksums), default=0))
    for result in results:
        result.plan = replace(result.plan, output=replace(result.plan.output, inputs=inputs))
    return inputs


def _inputs(job: Job, tasks: int) -> Inputs:
    (source,) = job.selections
    blocks = [f"{RAY_DATASET} block {task}" for task in range(tasks)]
    return Inputs([InputFile(source, block, 0, 0, "ray", label=block) for block in blocks], [InputSource(source)])
