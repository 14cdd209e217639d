"""Builds small jobs from literal token lists, and reads their rows back."""

import pickle

import numpy as np

from raypack.config import Config
from raypack.core.account import Counts, TokenCounts
from raypack.core.chunk import LOSS_MASK, Examples, Origin
from raypack.core.field import Field
from raypack.core.ragged import Ragged
from raypack.layout import bucket, lay_out, resolve_shape


def job(*fields, values=(), **settings):
    kinds = {field.name: {"kind": "chat" if field.masked else "tokens"} for field in fields}
    config = Config(fields=kinds, tokenizer="unused", **{"shuffle": False} | settings)
    return resolve_shape(config, fields, values), config


def examples_of(tokens, trained=None, values=None, key=(0, 0)):
    count = len(next(iter(tokens.values())))
    made = {name: TokenCounts(tokens_in=sum(map(len, lists))) for name, lists in tokens.items()}
    return Examples(
        Origin(key=key, counts=Counts(records_read=count, fields=made)),
        np.arange(count, dtype=np.int64),
        {name: Ragged.from_lists(lists) for name, lists in tokens.items()},
        {(name, LOSS_MASK): Ragged.from_lists(lists, bool) for name, lists in (trained or {}).items()},
        values or {},
    )


def run(examples, shape, config):
    rows = lay_out(pickle.loads(pickle.dumps(bucket(examples, shape, config))), shape, config)
    assert rows.origin.counts.imbalances() == []
    return rows.table, rows.origin.counts


def pair(length, **settings):
    return (
        Field("source", length, prefix="source_", role="encoder", **settings),
        Field("target", length, prefix="target_", role="decoder", **settings),
    )


def numbered(lengths):
    """Sequences of these lengths in which no token occurs twice."""
    tokens = iter(range(sum(lengths)))
    return [[next(tokens) for _ in range(length)] for length in lengths]


def batches_of(table):
    batches = {}
    for row in table.to_pylist():
        batches.setdefault(row["batch_id"], []).append(row)
    return list(batches.values())
