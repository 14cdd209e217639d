"""What `diff` compares of a record, whatever rows it was packed into: its examples' tokens, masks and values."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64

from raypack.core.compact import as_compact
from raypack.core.field import IGNORE, Field, Shape
from raypack.core.ragged import BoolArray, Int64Array, Ragged
from raypack.read.fan_out import record_ids
from raypack.shards.folder import Folder
from raypack.shards.reader import ShardReader
from raypack.shards.shard import Shard
from raypack.store.examples import StoredExamples


class Tokens(NamedTuple):
    """One field of one example."""

    ids: np.ndarray
    trained: BoolArray


class Example(NamedTuple):
    """One example, by the names of its fields."""

    id: int
    tokens: dict[Field, Tokens]
    values: dict[str, Any]


class ShardToHash(NamedTuple):
    """The input of the stage. `side` is 0 for the first dataset and 1 for the second."""

    side: int
    number: int
    shard: Shard


class Hashed(NamedTuple):
    """What the stage gives for one shard: an entry for each record."""

    task: ShardToHash
    record_ids: Int64Array
    hashes: np.ndarray
    tokens: int
    stored_bytes: int


@dataclass(frozen=True)
class Side:
    """One of the two datasets, as a worker needs it."""

    folder: Folder
    shape: Shape
    spellings: dict[str, list[bytes]]  # each token's bytes, for the fields that have a tokenizer
    by_text: bool  # the other dataset has other tokenizers, so ids cannot be compared

    @cached_property
    def fields(self) -> list[Field]:
        return sorted(self.shape.fields, key=lambda field: field.name)

    def examples(self, shard: Shard) -> Iterator[Example]:
        """Yields a shard's examples in input order."""
        stored = StoredExamples(as_compact(ShardReader(self.folder, shard).read(), self.shape), self.shape)
        ids = {field: stored.cells(field) for field in self.fields}
        masks = {field: _trained(stored, field, ids[field]) for field in self.fields}
        values = {name: stored.values(name).to_pylist() for name in sorted(self.shape.values)}
        values |= {
            spec.name: stored.per_token(field, spec).to_pylist() for field in self.fields for spec in field.per_token
        }
        for index, example_id in enumerate(stored.ids.tolist()):
            tokens = {field: Tokens(ids[field][index], masks[field][index]) for field in self.fields}
            yield Example(example_id, tokens, {name: column[index] for name, column in values.items()})

    def comparable(self, field: Field, tokens: Tokens) -> Tokens:
        """The tokens that count. Two tokenizers' markers differ, whatever the text is."""
        if not self.by_text:
            return tokens
        head, tail = [*field.start_marker, *field.language_marker], list(field.end_marker)
        start = len(head) if tokens.ids[: len(head)].tolist() == head else 0
        stop = len(tokens.ids) - (len(tail) if tail and tokens.ids[-len(tail) :].tolist() == tail else 0)
        return Tokens(tokens.ids[start:stop], tokens.trained[start:stop])

    def spelled(self, field: Field, ids: np.ndarray) -> list[bytes]:
        spellings = self.spellings.get(field.name, ())
        return [spellings[token] if 0 <= token < len(spellings) else b" %d" % token for token in ids.tolist()]

    def hash_of(self, example: Example) -> bytes:
        hasher = xxh3_64(repr(example.values).encode(errors="replace"))
        for field, stored in example.tokens.items():
            ids, trained = self.comparable(field, stored)
            if self.by_text:
                # Tokenizers differ in the space that they put before a text, and in the side to which they join one.
                text = b"".join(self.spelled(field, ids)).strip()
                parts: list[bytes | memoryview] = [
                    text,
                    b"".join((b"".join(self.spelled(field, ids[trained])) if field.masked else text).split()),
                ]
            else:
                parts = [ids.astype(np.int32, copy=False).data, np.packbits(trained[field.role == "causal" :]).data]
            for part in parts:
                hasher.update(xxh3_64(part).digest())
        return hasher.digest()


def _trained(stored: StoredExamples, field: Field, ids: Ragged) -> Ragged:
    mask = stored.cells(field, "labels").values != IGNORE if field.masked else np.full(len(ids.values), field.labelled)
    return Ragged(mask, ids.offsets)


def hash_shard(task: ShardToHash, sides: Sequence[Side]) -> list[Hashed]:
    """A record's examples are always in one shard."""
    side = sides[task.side]
    ids, digests, tokens = [], [], 0
    for example in side.examples(task.shard):
        ids.append(example.id)
        digests.append(side.hash_of(example))
        tokens += sum(len(field.ids) for field in example.tokens.values())
    records = record_ids(np.array(ids, np.int64))
    order = np.argsort(records, kind="stable")
    unique, firsts = np.unique(records[order], return_index=True)
    hashes = [xxh3_64(b"".join(digests[index] for index in part)).intdigest() for part in np.split(order, firsts[1:])]
    return [Hashed(task, unique, np.array(hashes, np.uint64), tokens, task.shard.bytes)]
