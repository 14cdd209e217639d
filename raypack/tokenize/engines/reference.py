"""The `tokenizers` library, 0.2x or 1.x. Its ids are the reference for every other engine."""

import os
import re
from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from raypack.core.ragged import Ragged, offsets_of
from raypack.tokenize.engines.engine import Specials, alias
from raypack.tokenize.strings import slices

# 0.2x holds some 200 bytes for each byte that it is given, so it gets little at a time.
MOST_BYTES_A_CALL = 1 << 18
MOST_TEXTS_A_CALL = 64  # so that their encodings are made and freed within the CPU's cache
CONTEXT = 200
CUT_TRIES = 20
_WORD_END = re.compile(r"(?<=[^\W\d_])(?:\s|[,;，。、])|(?<=\d)[\s,]")


class Reference:
    """The engine that runs a tokenizer on the `tokenizers` library."""

    def __init__(self, definition: bytes, specials: Specials) -> None:
        import tokenizers

        tokenizer: Any = tokenizers.Tokenizer.from_str(definition.decode())
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None  # BPE dropout draws from an unseeded generator
        twins = _add_aliases(tokenizer, definition) if specials == "alias" else {}
        self._compiled = hasattr(tokenizer, "compile")
        if self._compiled:
            getattr(tokenizers, "set_max_threads")(1)  # noqa: B009 - 0.2x has no such name
            self._tokenizer = tokenizer.compile()
            self._options = {"encode_special_tokens": specials != "token", "padding": None, "truncation": None}
        else:
            os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
            tokenizer.no_padding()
            tokenizer.no_truncation()
            tokenizer.encode_special_tokens = specials != "token"
            self._tokenizer, self._options = tokenizer, {}
        id_of = self._tokenizer.token_to_id
        self._aliased = {id_of(twin): id_of(token) for twin, token in twins.items()}

    def encode(self, texts: pa.Array) -> Ragged:
        parts = [Ragged.from_lists([])]
        for part in slices(texts, MOST_BYTES_A_CALL):
            batch = part.to_pylist()
            parts.append(self._encode_long(batch[0]) if len(batch[0]) > MOST_BYTES_A_CALL else self._encode(batch))
        ids = Ragged.concat(parts)
        values = ids.values
        if self._aliased:
            for alias_id in np.intersect1d(values, list(self._aliased)).tolist():
                values[values == alias_id] = self._aliased[alias_id]
        return ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def markers(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The ids that the tokenizer puts before and after a text."""
        for text in self._trial_texts():
            bare = self._encode([text])[0].tolist()
            marked = self._tokenizer.encode(text, add_special_tokens=True, **self._options).ids
            for start in range(len(marked) if bare else 0):
                if marked[start : start + len(bare)] == bare:
                    return tuple(marked[:start]), tuple(marked[start + len(bare) :])
        return (), ()

    def _trial_texts(self) -> Iterator[str]:
        yield from ("a b", "0")
        yield from sorted(self.vocabulary())[:1000]

    def pair(self) -> tuple[tuple[int, ...], list[int], list[int]]:
        """The ids that the tokenizer puts between two texts, the token types up to the second, and those from it on.

        Each text has one type among these.
        """
        start, end = self.markers()
        size = len(self._encode(["a"])[0])
        texts = [("a", "a")] if self._compiled else ["a", "a"]
        both = self._tokenizer.encode(*texts, add_special_tokens=True, **self._options)
        ids, types, first = list(both.ids), list(both.type_ids), len(start) + size
        second = len(ids) - len(end) - size
        return tuple(ids[first:second]), types[: len(start) + 1] + types[first:second], types[second + size - 1 :]

    def _encode(self, texts: list[str]) -> Ragged:
        if self._compiled:
            encodings = self._tokenizer.encode_batch(texts, add_special_tokens=False, **self._options)
            arrays = [np.from_dlpack(encoding.ids_dlpack) for encoding in encodings]
            return Ragged(np.concatenate(arrays).astype(np.int32), offsets_of(list(map(len, arrays))))
        encode = partial(self._tokenizer.encode_batch_fast, add_special_tokens=False)
        batches = (texts[start : start + MOST_TEXTS_A_CALL] for start in range(0, len(texts), MOST_TEXTS_A_CALL))
        return Ragged.from_lists([encoding.ids for batch in batches for encoding in encode(batch)])

    def _encode_long(self, text: str) -> Ragged:
        """Encodes a long text in pieces, with the same ids as for the whole.

        Each piece is read after some of the text before it, whose ids are then left off, because many tokenizers
        treat the start of a text differently.
        """
        parts, start, known = [], 0, 0
        for cut, context_ids in [*self._cuts(text), (len(text), 0)]:
            parts.append(self._encode([text[max(start - CONTEXT, 0) : cut]])[0][known:])
            start, known = cut, context_ids
        return Ragged(np.concatenate(parts), offsets_of([sum(map(len, parts))]))

    def _cuts(self, text: str) -> Iterator[tuple[int, int]]:
        """Ends of words that no token crosses, each with the number of ids in the context before it."""
        position, tries = MOST_BYTES_A_CALL, 0
        while match := _WORD_END.search(text, position):
            cut = match.start()
            before, across = self._encode([text[cut - CONTEXT : cut], text[cut - CONTEXT : cut + CONTEXT]]).tolist()
            clean = before == across[: len(before)]
            if clean:
                yield cut, len(before)
            tries = 0 if clean else (tries + 1) % CUT_TRIES
            position = cut + (1 if tries else MOST_BYTES_A_CALL)


def with_aliased_specials(definition: bytes, special_tokens: Collection[str]) -> bytes:
    """A Unigram or word-level tokenizer.json with the same ids, in which each special token is spelt as its alias."""
    spec, aliases = msgspec.json.decode(definition), {token: alias(token) for token in special_tokens}
    model = spec["model"]
    if isinstance(model["vocab"], dict):
        model["vocab"] = {aliases.get(token, token): token_id for token, token_id in model["vocab"].items()}
        model["unk_token"] = aliases.get(model["unk_token"], model["unk_token"])
    else:
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in model["vocab"]]
    for token in spec.get("added_tokens") or ():
        token["content"] = aliases.get(token["content"], token["content"])
    return msgspec.json.encode(spec)


def _add_aliases(tokenizer: Any, definition: bytes) -> dict[str, str]:
    """Gives each special token a twin that is not special. Returns the real tokens by their twins."""
    from tokenizers import AddedToken

    special = [token for token in msgspec.json.decode(definition).get("added_tokens") or [] if token["special"]]
    twins = {alias(token["content"]): token for token in special}
    flags = ("lstrip", "rstrip", "normalized")
    tokenizer.add_tokens([AddedToken(twin, **{flag: token[flag] for flag in flags}) for twin, token in twins.items()])
    return {twin: token["content"] for twin, token in twins.items()}
