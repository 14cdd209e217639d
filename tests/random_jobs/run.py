"""Runs one case. Any exception means that it failed."""

from pathlib import Path

import yaml

import raypack
from tests.random_jobs.checks.dataset import check_account, check_datasets
from tests.random_jobs.checks.examining import check_find
from tests.random_jobs.checks.layout import check_layout
from tests.random_jobs.checks.loading import check_loading
from tests.random_jobs.checks.runs import HISTORIES
from tests.random_jobs.draw.cases import draw_case
from tests.random_jobs.reference.records import outcomes


def run_case(seed, folder):
    """Gives False if a job was left without examples, so that there was nothing to load."""
    case = draw_case(seed, folder)
    try:
        datasets = [_check_job(job) for job in case.jobs]
        if all(datasets):
            check_loading(case, datasets)
    except Exception as error:
        error.add_note(_how_to_reproduce(case))
        raise
    return all(datasets)


def _check_job(job):
    expected = outcomes(job)
    try:
        manifest = HISTORIES[job.history](job)
    except raypack.RaypackError as error:
        if "no rows" in str(error) and _may_be_empty(job, expected):
            return None
        raise
    datasets = check_datasets(job, expected)
    check_account(manifest, expected, datasets)
    for dataset in datasets:
        check_layout(dataset)
    if datasets[0].rows:
        check_find(datasets[0])
    return datasets[0] if datasets[0].rows else None


def _may_be_empty(job, expected):
    """Sampling and the validation split may leave nothing of a few records."""
    certain = [outcome for outcome in expected if outcome.examples and outcome.source.get("repeat", 1) >= 1]
    return not certain or "validation" in job.settings["output"] or job.history == "over another job"


def _how_to_reproduce(case):
    lines = [
        f"\nThe case with the seed {case.seed} failed. To run it again: make test-random FIRST={case.seed} CASES=1"
    ]
    for job in case.jobs:
        file = Path(job.output).with_name("job.yaml")
        text = yaml.safe_dump(job.settings, allow_unicode=True, sort_keys=False, default_flow_style=None)
        file.write_text(text, "utf-8")
        lines += [f"\n# raypack run '{file}'  (its history: {job.history})", text]
    return "\n".join([*lines, f"Loader arguments: {case.options}", *map(str, case.phases)])
