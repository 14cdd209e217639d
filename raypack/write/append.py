"""Runs over a dataset that has several commits, or is to get another.

Each commit is a job of its own over the files that were new then, with the settings that the first one resolved. Its
example ids follow those of the commits before it. So an append plans and executes as a first run does, and only its
commit differs. A repair does the same for the damaged chunks of one earlier commit.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from raypack import files
from raypack.config import Config
from raypack.core.wording import amount
from raypack.errors import ConfigError, OutputError
from raypack.job.announce import announce
from raypack.job.corrections import corrections
from raypack.job.prepare import FirstCommit, InputPlan, Job, plan_input, prepare, selections_of
from raypack.job.stored import read_inputs
from raypack.read import InputFile, Inputs, Selection, WorkItem, cut, list_inputs, read
from raypack.read.inputs import FileSet, name_of
from raypack.shards.folder import Folder
from raypack.shards.shard import size_fault
from raypack.store.manifest import INPUTS, StoredDataset, is_current_format
from raypack.tokenize import hub_commits
from raypack.write.commit import FILE_CHECKSUM_DIGITS
from raypack.write.output import Output, folders_of, outputs_of
from raypack.write.plan import Plan, plan_append, plan_repair
from raypack.write.survey import FindFaults, Found, survey_files, with_staged_chunks

log = logging.getLogger(__name__)


class GrowingDataset:
    """A job's committed dataset, and how the input's files compare with those that it was made from."""

    def __init__(self, config: Config, find_faults: FindFaults) -> None:
        if any(source.dataset or source.ray for source in config.sources.values()):
            raise ConfigError("--append adds the new files of input.paths, so it takes neither input.dataset nor ray.")
        self._config, self._find_faults, self._folders = config, find_faults, folders_of(config)
        self._dataset = dataset = StoredDataset(self._folders[0].location)
        if not is_current_format(dataset.header):
            raise OutputError(
                f"{dataset.folder} has format {dataset.header['format_version']}, which takes no append. To convert "
                "it, run its job once with --overwrite, while all of its input is there."
            )
        if (stored := read_inputs(dataset)) is None:
            raise OutputError(f"{dataset.folder.name(INPUTS)} is missing or damaged. Run the job without --append.")
        self._stored, self._first = stored, FirstCommit.of(dataset)
        self._listed = list_inputs(config, earlier=stored)
        self._found = [survey_files(folder) for folder in self._folders]
        self._now: dict[tuple[int, str, int], FileSet] = {}  # by commit, source and number: the old files that are left
        self._has_same_settings = False  # as far as is known

    @property
    def manifest(self) -> dict[str, Any]:
        assert self._found[0].commit
        return self._found[0].commit.header

    @property
    def is_validation_ahead(self) -> bool:
        """Whether an append was interrupted between its two commits."""
        last = self._found[-1].commit
        return bool(last and last.header["commit"] > self.manifest["commit"])

    def new_files(self) -> list[InputFile]:
        """The files that no commit has. It refuses other settings, and an old file whose bytes have changed."""
        old = {
            (source, file_set[0].path): (commit, source, number)
            for commit, inputs in enumerate(self._stored.commits)
            for source, file_sets in inputs.file_sets.items()
            for number, file_set in enumerate(file_sets)
        }
        listed = [file_set for file_sets in self._listed.file_sets.values() for file_set in file_sets]
        present = {(file_set[0].source, file_set[0].path) for file_set in listed}
        gone = {_likeness(self._stored_set(place)): place for key, place in old.items() if key not in present}
        new: list[InputFile] = []
        touched: list[tuple[tuple[int, str, int], FileSet]] = []
        for file_set in listed:
            if place := old.get((file_set[0].source, file_set[0].path)):
                self._now[place] = file_set
                if not all(map(InputFile.looks_like, file_set, self._stored_set(place))):
                    touched.append((place, file_set))
            elif (place := gone.get(_likeness(file_set))) and self._has_same_bytes(place, file_set):  # it has moved
                self._now[place] = file_set
            else:
                new += file_set
        for place, file_set in touched:
            if not self._has_same_bytes(place, file_set):
                raise OutputError(
                    f"{name_of(file_set)} has changed since commit {place[0] + 1} of {self._folders[0]} read it. An "
                    "append only adds files. Put new records into a new file, or write the dataset with --overwrite."
                )
        if self.is_validation_ahead and (ahead := self._found[-1].commit) and ahead.inputs:
            committed = {(file.source, file.path) for file in ahead.inputs.commits[-1].files}
            new = [file for file in new if (file.source, file.path) in committed]
        return new

    def plan_append(self, new: Sequence[InputFile]) -> tuple[Job, InputPlan, list[Plan]]:
        """The job of the next commit. With no new file, its plans write nothing."""
        inputs = replace(self._listed, files=list(new), first_slot=self._stored.all_slots)
        job, input_plan, outputs = self._prepared(inputs, len(self._stored.commits))
        announce(job, input_plan)
        history = replace(self._stored, later=[*self._stored.later, replace(inputs, passed_over=[])])
        plans = []
        for output, found in zip(outputs, self._found, strict=True):
            output = replace(output, history=history, header=output.header | {"commit": self.manifest["commit"] + 1})
            self._require_shards(output, found)
            staged = found.staged and with_staged_chunks(found.staged, found.files, output, self._find_faults)
            plans.append(plan_append(output, replace(found, staged=staged)))
        return job, input_plan, plans

    def plan_repair(self) -> tuple[Job, InputPlan, list[Plan]]:
        """The job of the first commit that has a damaged shard. If none has, it only mends the small files."""
        datasets = [StoredDataset(folder.location) for folder in self._folders]
        faults = [list(self._find_faults(dataset.folder, dataset.shards)) for dataset in datasets]
        for number in range(len(self._stored.commits)):
            damaged = [
                {dataset.shards[index]: fault for index in dataset.shards_of(number + 1) if (fault := found[index])}
                for dataset, found in zip(datasets, faults, strict=True)
            ]
            if any(damaged):
                break
        inputs = replace(self._stored.commits[number], later=[], files=self._files_of(number) if any(damaged) else [])
        job, input_plan, outputs = self._prepared(inputs, number)
        outputs = [replace(output, history=self._stored) for output in outputs]
        lost = [dataset.damaged_files() for dataset in datasets]
        return job, input_plan, list(map(plan_repair, outputs, self._found, damaged, lost))

    def _files_of(self, commit: int) -> list[InputFile]:
        found: list[InputFile] = []
        for source, file_sets in self._stored.commits[commit].file_sets.items():
            for number, file_set in enumerate(file_sets):
                if (commit, source, number) not in self._now:
                    raise OutputError(
                        f"A shard of commit {commit + 1} of {self._folders[0]} is damaged, and its input "
                        f"{name_of(file_set)} is gone. Put that back, or copy the shard from a backup."
                    )
                found += self._now[commit, source, number]
        return found

    def _prepared(self, inputs: Inputs, earlier_commits: int) -> tuple[Job, InputPlan, list[Output]]:
        job, input_plan = prepare(self._config, inputs, hub_commits(self.manifest["tokenizers"]), self._first)
        outputs = outputs_of(job, input_plan)
        for output, found in zip(outputs, self._found, strict=True):
            header = found.commit.header if found.commit else self.manifest
            if differences := [part for part in output.differences(header, None) if part != "inputs"]:
                raise output.other_job_error(differences, header)
            if not found.commit:
                raise OutputError(f"{output.folder} has lost its manifest. Copy it from a backup, or pass --overwrite.")
        if lacking := sorted(set(corrections(job, self._stored)) - set(self.manifest["corrections"])):
            raise OutputError(
                f"{self._folders[0]} predates a correction of {'; '.join(lacking)}. Write it again with --overwrite."
            )
        self._has_same_settings = True
        hashes = self._dataset.dedup_files(earlier_commits)
        return job, replace(input_plan, earlier_hashes=hashes), outputs

    def _require_same_settings(self) -> None:
        """Other settings would also make an old file look changed."""
        if not self._has_same_settings:
            self._prepared(replace(self._listed, files=[]), 0)

    def _require_shards(self, output: Output, found: Found) -> None:
        """An append reads no old shard, but does not build on one that is plainly lost."""
        dataset = self._dataset if found is self._found[0] else StoredDataset(output.folder.location)
        for shard in dataset.shards:
            if fault := size_fault(shard, found.sizes.get(shard.path)):
                raise OutputError(f"{dataset.folder.name(shard.path)} {fault}. To repair it, run without --append.")
        for name in dataset.dedup_files(dataset.commit):
            dataset.read_file(name)

    def _stored_set(self, place: tuple[int, str, int]) -> FileSet:
        return self._stored.commits[place[0]].file_sets[place[1]][place[2]]

    def _has_same_bytes(self, place: tuple[int, str, int], file_set: FileSet) -> bool:
        """Reads a file again, and compares the checksum of all that the job takes from it."""
        commit, source, number = place
        if [file.planned_by for file in file_set] != [file.planned_by for file in self._stored_set(place)]:
            return False
        self._require_same_settings()
        log.info("Reading %s again, to see that it is the same.", name_of(file_set))
        inputs = self._stored.commits[commit]
        before = sum(map(len, list(inputs.file_sets.values())[: list(inputs.file_sets).index(source)]))
        start = FILE_CHECKSUM_DIGITS * (before + number)
        expected = int(self.manifest["file_checksums"][commit][start : start + FILE_CHECKSUM_DIGITS], 16)
        config = self._first.applied_to(self._config)
        alone = replace(self._listed, files=list(file_set), findings={})
        work = [item for item in plan_input(config, alone, self._first.chunk_bytes).work if not item.repeat]
        checksum = partial(_checksum, replace(selections_of(config)[source], checksum_only=True))
        # A small file is cut into other fragments where it shares its work item with an archive.
        streamed = [item._replace(extent=item.extent._replace(streamed=True)) for item in work]
        return checksum(work) == expected or (len(work) == 1 and checksum(streamed) == expected)


def _checksum(selection: Selection, work: Sequence[WorkItem]) -> int:
    origins = (read(chunk, selection).origin for item in work for chunk in cut(item))
    return sum(checksum for origin in origins for checksum in origin.file_checksums.values()) % 2**64


def _likeness(file_set: FileSet) -> tuple[Any, ...]:
    """What stays the same when a file's folder is moved, or mounted elsewhere."""
    return tuple((*file.planned_by, files.split_options(file.path)[0].rpartition("/")[2]) for file in file_set)


def new_files_error(folder: Folder, new: Sequence[InputFile]) -> OutputError:
    return OutputError(
        f"The input has {amount(len(new), 'file')} that {folder} lacks, such as {new[0].name}. To add them, run the "
        "job with --append."
    )
