"""Usage: with_datatrove.py CORPUS TOKENIZER OUTPUT PROCESSES"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

if __name__ == "__main__":
    corpus, tokenizer, output, processes = sys.argv[1:]
    # The default batch of 10,000 documents runs out of memory on the large corpus.
    step = DocumentTokenizer(output, f"{tokenizer}/tokenizer.json", eos_token="<|endoftext|>", batch_size=200)
    count = int(processes)
    LocalPipelineExecutor([JsonlReader(corpus), step], tasks=count, workers=count, logging_dir=f"{output}/logs").run()
