"""Runs the stage on columns given in place, and gives the reference's ids under either `tokenizers`."""

from functools import cache

import numpy as np
import pyarrow as pa
import pytest
import tokenizers

from raypack.config.columns import wanted_columns
from raypack.config.schema import Config, TokenizerConfig
from raypack.core.chunk import OTHERS, Origin, Records
from raypack.core.findings import LOSSES
from raypack.tokenize import load_tokenizer, resolve_fields, tokenize

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROBERTA = "FacebookAI/roberta-base"
T5 = "google-t5/t5-small"
BERT = "google-bert/bert-base-uncased"

IS_1X = not tokenizers.__version__.startswith("0.")
needs_transformers = pytest.mark.skipif(IS_1X, reason="transformers does not run on tokenizers 1.x")


@cache
def loaded(name, **settings):
    return load_tokenizer(TokenizerConfig(name=name, **settings))


def reference_ids(name, texts, markers=False, specials_as_text=True):
    """Straight from the library, one whole text at a time."""
    tokenizer = _library(name)
    if IS_1X:
        options = {"add_special_tokens": markers, "encode_special_tokens": specials_as_text}
        return [tokenizer.encode(text, **options).ids for text in texts]
    tokenizer.encode_special_tokens = specials_as_text
    return [tokenizer.encode(text, add_special_tokens=markers).ids for text in texts]


def without_forgeries(name, texts):
    """For the library, a Unigram model finds special tokens in any text. raypack differs there on purpose."""
    return [text for text in texts if name != T5 or not any(token in text for token in loaded(name).special_tokens)]


@cache
def _library(name):
    tokenizer = tokenizers.Tokenizer.from_str(loaded(name).files["tokenizer.json"].decode())
    return tokenizer.compile() if IS_1X else tokenizer


def records_of(config, columns, skip_bad=False):
    count = len(next(iter(columns.values())))
    wanted = wanted_columns(config)
    others = [{name: columns[name][index] for name in columns.keys() - wanted.keys()} for index in range(count)]
    handed = {
        name: pa.array(columns[name], pa.large_string()) if how == "text" else columns.get(name, [None] * count)
        for name, how in wanted.items()
    } | ({OTHERS: others} if OTHERS in wanted else {})
    watched = {name: handed.pop(name) for name, how in wanted.items() if how in ("watched", "usual")}
    origin = Origin(skip_bad=skip_bad, untyped=bool(config.input) and config.input.format == "csv")
    return Records(origin, np.arange(count), handed, watched)


class Stage:
    def __init__(self, sample=None, **settings):
        """It allows every loss, so that a test can count the findings. tests/write/test_findings.py has the stops."""
        self.config = Config(**{"allow": list(LOSSES)} | settings)
        self.tokenizing = resolve_fields(self.config, lambda: [records_of(self.config, sample)])
        self.fields = {field.name: field for field in self.tokenizing.fields}

    def __call__(self, skip_bad=False, **columns):
        return tokenize(records_of(self.config, columns, skip_bad), self.tokenizing)

    def decode(self, name, ids):
        return self.tokenizing.tokenizers[self.fields[name].tokenizer].decode(ids)

    def trained(self, examples, name, index=0):
        """The text of each run of trained tokens."""
        ids, mask = examples.tokens[name][index], examples.trained[name][index]
        edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
        return [self.decode(name, ids[start:stop]) for start, stop in edges.reshape(-1, 2)]
