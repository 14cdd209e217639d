"""`raypack run`, as an entry point for `ray job submit`.

ray job submit --working-dir . -- python jobs/preprocess.py job.yaml output.path=s3://bucket/corpus
"""

import runpy
import sys

if __name__ == "__main__":
    sys.argv.insert(1, "run")
    runpy.run_module("raypack", run_name="__main__")  # as `python -m raypack`
