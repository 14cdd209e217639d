"""`raypack run`, as an entry point for `ray job submit`.

ray job submit --working-dir . -- python jobs/preprocess.py job.yaml output.path=s3://bucket/corpus
"""

import sys

from raypack.cli import main

if __name__ == "__main__":
    main(["run", *sys.argv[1:]])
