"""Records to examples: tokenizers, fields, prompts and chats."""

from raypack.tokenize.build import count_tokens, vocabularies_to_build, write_vocabulary
from raypack.tokenize.examples import one_for_each_example, tokenize
from raypack.tokenize.load import hub_commits, load_tokenizer
from raypack.tokenize.resolve import Tokenizing, resolve_fields
from raypack.tokenize.tokenizer import Tokenizer

__all__ = [
    "Tokenizer",
    "Tokenizing",
    "count_tokens",
    "hub_commits",
    "load_tokenizer",
    "one_for_each_example",
    "resolve_fields",
    "tokenize",
    "vocabularies_to_build",
    "write_vocabulary",
]
