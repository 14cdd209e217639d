"""Lets the peers encode with `tokenizers` 1.x, which is several times as fast as the 0.2x that they require.

The variable TOKENIZERS_1 names a folder in which 1.x is installed. The peers' own imports keep 0.2x.
"""

import importlib
import os
import sys
from functools import cache
from typing import Any

FOLDER = os.environ.get("TOKENIZERS_1")


@cache
def compiled(definition: str) -> Any:
    """The tokenizer in a tokenizer.json. Each of a peer's processes gives it one thread."""
    older = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "tokenizers"}
    sys.path.insert(0, str(FOLDER))
    tokenizers = importlib.import_module("tokenizers")
    sys.path.pop(0)
    sys.modules.update(older)
    tokenizers.set_max_threads(1)
    return tokenizers.Tokenizer.from_file(definition).compile()


def encode(definition: str, texts: list[str], end: int) -> list[list[int]]:
    encodings = compiled(definition).encode_batch(texts, add_special_tokens=False)
    return [[*encoding.ids, end] for encoding in encodings]
