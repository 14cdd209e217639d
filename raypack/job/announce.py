"""Logs a job's engines at its start, and the files that it does not read."""

import logging

from raypack.errors import on_one_line
from raypack.job.prepare import InputPlan, Job

log = logging.getLogger(__name__)


def announce(job: Job, plan: InputPlan) -> None:
    if passed := plan.inputs.passed_over:
        more = f" and {len(passed) - 3:,} more" if len(passed) > 3 else ""
        log.info("Passed over as not data: %s%s", ", ".join(map(on_one_line, passed[:3])), more)
    for kind, message in plan.inputs.findings.items():
        log.info("Allowed (%s): %s", kind, message)
    for key, tokenizer in job.tokenizing.tokenizers.items():
        log.info("Engine for the %s: %s", key, tokenizer.engine)
