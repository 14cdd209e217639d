"""Usage: datatrove_dedup.py CORPUS OUTPUT PROCESSES

datatrove's three steps of exact deduplication. They write JSON Lines, and tokenize nothing.
"""

import sys
from typing import Any

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import ExactDedupConfig, ExactDedupFilter, ExactDedupSignature, ExactFindDedups
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter


def text_of(document: Any) -> bytes:
    return document.text.encode()


if __name__ == "__main__":
    corpus, output, processes = sys.argv[1], sys.argv[2], int(sys.argv[3])
    config = ExactDedupConfig(content_getter=text_of)
    steps = [
        [JsonlReader(corpus), ExactDedupSignature(f"{output}/hashes", config, finder_workers=processes)],
        [ExactFindDedups(f"{output}/hashes", f"{output}/copies", config)],
        [
            JsonlReader(corpus),
            ExactDedupFilter(f"{output}/copies", config),
            JsonlWriter(f"{output}/kept", compression=None),
        ],
    ]
    for number, step in enumerate(steps):
        LocalPipelineExecutor(step, tasks=processes, workers=processes, logging_dir=f"{output}/logs{number}").run()
