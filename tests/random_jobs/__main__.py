"""Runs many cases, and goes on after a failure. A failed case's folder is kept."""

import argparse
import contextlib
import gc
import io
import logging
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.random_jobs.run import run_case

parser = argparse.ArgumentParser(prog="python -m tests.random_jobs", description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--cases", type=int, default=1000)
arguments = parser.parse_args()
logging.disable(logging.WARNING)

failed, loaded = [], 0
for done, seed in enumerate(range(arguments.first, arguments.first + arguments.cases), 1):
    folder = Path(tempfile.mkdtemp(prefix=f"raypack-case-{seed}-"))
    try:
        with contextlib.redirect_stderr(io.StringIO()):  # the jobs' progress
            loaded += run_case(seed, folder)
    except Exception:
        failed.append(seed)
        print(traceback.format_exc(), flush=True)
    else:
        shutil.rmtree(folder)
    if done == 1:
        gc.freeze()  # or each collection would walk through all of torch
    if done % 100 == 0 or done == arguments.cases:
        seconds = time.process_time()
        print(f"{done} cases took {seconds:.0f} CPU seconds. {loaded} were loaded. Failed: {failed}", flush=True)
sys.exit(bool(failed))
