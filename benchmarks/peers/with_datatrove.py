"""Usage: with_datatrove.py CORPUS TOKENIZER OUTPUT PROCESSES"""

import sys
from types import SimpleNamespace
from typing import Any

import tokenizers_1
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

END_OF_TEXT, VOCABULARY = 50256, 50257  # GPT-2's


class WithTokenizers1(DocumentTokenizer):
    """datatrove's step, with `tokenizers` 1.x behind the two methods that it calls."""

    @property
    def tokenizer(self) -> Any:
        def encode_batch(texts: list[str]) -> list[Any]:
            return [
                SimpleNamespace(ids=ids) for ids in tokenizers_1.encode(self.tokenizer_name_or_path, texts, END_OF_TEXT)
            ]

        return SimpleNamespace(encode_batch=encode_batch, get_vocab_size=lambda: VOCABULARY)


if __name__ == "__main__":
    corpus, tokenizer, output, processes = sys.argv[1:]
    # The default batch of 10,000 documents runs out of memory on the large corpus.
    kind = WithTokenizers1 if tokenizers_1.FOLDER else DocumentTokenizer
    step = kind(output, f"{tokenizer}/tokenizer.json", eos_token="<|endoftext|>", batch_size=200)
    count = int(processes)
    LocalPipelineExecutor([JsonlReader(corpus), step], tasks=count, workers=count, logging_dir=f"{output}/logs").run()
