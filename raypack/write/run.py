"""`raypack.run`: every run surveys its folders, plans each chunk, executes the plan and commits the result."""

import contextlib
import errno
import fcntl
import logging
import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from raypack import files
from raypack.config import Config
from raypack.core.chunk import finding_lines
from raypack.core.wording import amount
from raypack.errors import ConfigError, MissingInputError, OutputError
from raypack.job.announce import announce
from raypack.job.prepare import InputPlan, Job, prepare
from raypack.read import Inputs
from raypack.runners.choose import choose_runner
from raypack.runners.environment import shared_path
from raypack.shards.folder import Folder
from raypack.shards.shard import Shard, find_faults
from raypack.store.manifest import CLAIM, MANIFEST, StoredDataset, is_current_format, read_manifest
from raypack.tokenize import hub_commits
from raypack.write.append import GrowingDataset, new_files_error
from raypack.write.commit import commit
from raypack.write.execute import execute
from raypack.write.output import VALIDATION_SUFFIX, asks_for_the_same_rows, folders_of, outputs_of
from raypack.write.plan import Plan, make_plans, without_other_append
from raypack.write.records import LABEL, as_input, is_ray_dataset, with_paths
from raypack.write.survey import Found, earlier_tokenizers, survey, survey_unused_validation

log = logging.getLogger(__name__)

MOST_BYTES_CHECKED_BY_DRIVER = 16 * 2**30


def run(config: Config, *, records: Any = None, overwrite: bool = False, append: bool = False) -> dict[str, Any]:
    """Write the job's dataset, or finish or repair it, and return its manifest.

    `records` take the place of the input's paths: a list of dicts, a `datasets.Dataset`, an Arrow table, a DataFrame
    or a Ray Dataset. `overwrite` replaces the folder's dataset, which stays whole until the new one is. `append` adds
    the input's new files to it, as a further commit.
    """
    check_output_path(config)
    if append and (overwrite or records is not None):
        raise ConfigError("append adds the input's new files, so it goes with neither overwrite nor records.")
    if is_ray_dataset(records) or (records is None and not append and config.reads_ray):
        return _run_from_ray(config, records, overwrite)
    if records is None:
        return _run(config, None, overwrite, append)
    with as_input(config, records) as (config, inputs):
        return _run(config, inputs, overwrite, append)


def _run_from_ray(config: Config, records: Any, overwrite: bool) -> dict[str, Any]:
    from raypack.runners.ray.blocks import records_of, refuse_whole_input_settings
    from raypack.runners.ray.session import quiet_ray
    from raypack.write.from_ray import write_ray_dataset

    refuse_whole_input_settings(config)
    with quiet_ray(), locked_folders(config):
        if records is None:
            manifest = write_ray_dataset(config, records_of(config), overwrite)
        else:
            manifest = write_ray_dataset(with_paths(config, LABEL), records, overwrite)
    for line in finding_lines(manifest):
        log.info("%s", line)
    return manifest


def _run(config: Config, inputs: Inputs | None, overwrite: bool, append: bool) -> dict[str, Any]:
    if inputs is None and has_grown_or_will(config, overwrite, append):
        with locked_folders(config):
            return _append(config) if append else _check_commits(config)
    try:
        job, input_plan = prepare_run(config, inputs, overwrite)
    except MissingInputError as error:
        if overwrite or not (manifest := _whole_without_input(config, error)):
            raise
        return manifest
    announce(job, input_plan)
    with locked_folders(config):
        plans, unused_validation = survey_and_plan(job, input_plan, overwrite, append)
        manifest = commit(execute(job, input_plan, plans), unused_validation)
    if not any(plan.commits for plan in plans):
        log.info("%s is complete, and its shards match their checksums.", plans[0].output.folder)
        return manifest
    for line in finding_lines(manifest):
        log.info("%s", line)
    return manifest


def has_grown_or_will(config: Config, overwrite: bool, append: bool) -> bool:
    """Whether the run is one of append.py. The first append of all is an ordinary run."""
    folder = folders_of(config)[0]
    manifest = None if overwrite else folder.read_json(MANIFEST)
    if not manifest or "format_version" not in manifest or (folder.read_json(CLAIM) or {}).get("overwrite"):
        return False
    return append or (isinstance(commits := manifest.get("commits"), list) and len(commits) > 1)


def growing_dataset(config: Config) -> GrowingDataset:
    return GrowingDataset(config, partial(_find_faults, config))


def _append(config: Config) -> dict[str, Any]:
    dataset, folder = growing_dataset(config), folders_of(config)[0]
    job, input_plan, plans = dataset.plan_append(new := dataset.new_files())
    if not new and dataset.is_validation_ahead:
        raise OutputError(f"An append to {folder} was interrupted, and its files are gone. Put them back.")
    if not new:
        log.info("The input has no new file, so %s stays as it is.", folder)
        return dataset.manifest
    manifest = commit(execute(job, input_plan, plans), None)
    log.info("Commit %s adds %s.", manifest["commit"], amount(len(new), "file"))
    return _append(config) if dataset.is_validation_ahead else manifest


def _check_commits(config: Config) -> dict[str, Any]:
    """A rerun on a dataset of several commits, which repairs them one by one."""
    while True:
        dataset = growing_dataset(config)
        if new := dataset.new_files():
            raise new_files_error(folders_of(config)[0], new)
        job, input_plan, plans = dataset.plan_repair()
        if not any(plan.commits for plan in plans):
            log.info("%s is complete, and its shards match their checksums.", plans[0].output.folder)
            return dataset.manifest
        commit(execute(job, input_plan, plans), None)


@contextlib.contextmanager
def locked_folders(config: Config) -> Iterator[None]:
    with contextlib.ExitStack() as locks:
        for folder in folders_of(config):
            locks.enter_context(locked(folder))
        yield


def prepare_run(config: Config, inputs: Inputs | None, overwrite: bool) -> tuple[Job, InputPlan]:
    """Resolves the job. Unless it overwrites, a tokenizer from the hub stays at the commit that the job began with."""
    earlier = {} if overwrite else earlier_tokenizers(Folder(str(config.output.path)))
    return prepare(config, inputs, hub_commits(earlier))


def survey_and_plan(
    job: Job, input_plan: InputPlan, overwrite: bool, append: bool
) -> tuple[list[Plan], tuple[Folder, Found] | None]:
    """Gives a plan for each of the job's folders, and an earlier job's validation folder if that has to go."""
    outputs = outputs_of(job, input_plan)
    found = [survey(output, overwrite, partial(_find_faults, job.config)) for output in outputs]
    if append:
        found = list(map(without_other_append, outputs, found))
    sibling = outputs[0].folder.sibling(VALIDATION_SUFFIX)
    unused = None if job.config.output.validation else survey_unused_validation(sibling)
    return make_plans(outputs, found, unused, overwrite), (sibling, unused) if unused else None


def check_output_path(config: Config) -> None:
    if not isinstance(config, Config):
        raise ConfigError(f"Expected a Config, from raypack.load_config(path); got {type(config).__name__}.")
    if config.output.path is None:
        raise ConfigError("output.path: give the folder or URI to write the dataset to.")
    if (location := shared_path(config.output.path, "output.path")).startswith(("http://", "https://")):
        raise ConfigError(
            f"Cannot use output.path {files.shown(location)}: raypack only reads over HTTP. Give a folder or a bucket."
        )


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """Keeps other jobs out of a local folder. The kernel frees the lock however the process ends."""
    if not files.is_local(folder.location):
        yield  # each worker checks the run's claim instead
        return
    try:
        os.makedirs(folder.location, exist_ok=True)
        handle = os.open(folder.location, os.O_RDONLY)
    except OSError as error:
        reason = "it is a file" if error.errno == errno.EEXIST else error.strerror
        raise OutputError(f"Cannot use output.path {folder}: {reason}.") from None
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            message = f"Another job is writing to {folder}. Wait for it, or change output.path."
            raise OutputError(message, temporary=True) from None
        except OSError:
            pass  # some network filesystems cannot lock a folder
        yield
    finally:
        os.close(handle)


def _whole_without_input(config: Config, error: MissingInputError) -> dict[str, Any] | None:
    """Gives the manifest if this config's dataset is whole, although its input has been removed since."""
    manifests = []
    for folder in folders_of(config):
        manifest = read_manifest(folder)
        if not manifest or not asks_for_the_same_rows(config, manifest.get("config", {})):
            return None
        dataset = StoredDataset(folder.location)
        if dataset.damaged_files() or any(_find_faults(config, folder, dataset.shards)):
            return None
        manifests.append(manifest)
    log.warning("%s\nThe dataset is whole and has these settings, so it is kept as it is.", error)
    if any(source.map and source.map_version is None for source in config.sources.values()):
        log.warning("Without the input, nothing shows that its map still gives the same records.")
    if not is_current_format(manifests[0]):
        log.warning("Without the input, nothing shows that this release would give the same rows.")
    return manifests[0]


def _find_faults(config: Config, folder: Folder, shards: Sequence[Shard]) -> list[str | None]:
    """Checks shards against their checksums: in this process or, if they are many and a Ray is used, in Ray tasks."""
    size = sum(entry.bytes for entry in shards)
    if size <= MOST_BYTES_CHECKED_BY_DRIVER or choose_runner(config, size)[0] != "ray":
        return find_faults(folder, shards)
    import ray

    from raypack.runners.ray.session import quiet_ray

    with quiet_ray():
        check = ray.remote(find_faults)
        parts = ray.get([check.remote(folder, shards[start : start + 16]) for start in range(0, len(shards), 16)])
    return [fault for part in parts for fault in part]
