"""Fill-in-the-middle. A document that is too long is divided first, so that each piece is whole in its row."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from raypack.core import randomness
from raypack.core.field import Field
from raypack.core.ragged import BoolArray, Int64Array, Ragged, offsets_of
from raypack.objectives.infill import Infill
from raypack.tokenize.engines.engine import Specials, any_of, spellings
from raypack.tokenize.fields.markers import add_markers
from raypack.tokenize.fields.masks import token_widths
from raypack.tokenize.strings import strings
from raypack.tokenize.tokenizer import Tokenizer

SLACK = 8  # tokens left free in a piece, since a cut inside a word makes more


class Piece(NamedTuple):
    """A stretch of a document that is rearranged on its own."""

    record: int
    start: int  # in characters
    stop: int


def infilled(
    texts: pa.Array,
    plain: Ragged,
    example_ids: Int64Array,
    field: Field,
    infill: Infill,
    tokenizer: Tokenizer,
    mode: Specials,
) -> tuple[Ragged, Ragged]:
    """Makes the examples from the texts and their bare ids, and gives the starts of the rearranged ones' pieces."""
    chosen = _drawn(infill, "documents", infill.rate, example_ids) & (plain.lengths > 0)
    documents = _Documents(texts, example_ids, np.flatnonzero(chosen).tolist(), field, infill, tokenizer, mode)
    pending = [piece for record in documents.texts for piece in documents.divided(record, plain[record])]
    done = {}
    while pending:
        made, pending = zip(pending, documents.transformed(pending), strict=True), []
        for piece, ids in made:
            middle = documents.allowed(piece.record, (piece.start + piece.stop) // 2)
            if len(ids) > (infill.limit or len(ids)) and middle > piece.start:
                pending += [piece._replace(stop=middle), piece._replace(start=middle)]
            else:
                done[piece] = ids
    marked = add_markers(plain, None, field.start_marker, field.end_marker)[0]
    done |= {Piece(record, 0, 0): marked[record] for record in np.flatnonzero(~chosen).tolist()}
    order = sorted(done)
    owners, offsets = (
        np.array([piece.record for piece in order], np.int64),
        offsets_of([len(done[piece]) for piece in order]),
    )
    edges = offsets[np.searchsorted(owners, np.arange(len(plain) + 1))]
    cuts = Ragged((offsets[:-1] - edges[owners])[chosen[owners]], offsets_of(np.bincount(owners) * chosen))
    return Ragged(np.concatenate([plain.values[:0], *map(done.get, order)]), edges), cuts


def _drawn(infill: Infill, what: str, share: float, example_ids: Int64Array) -> BoolArray:
    return randomness.hashed(randomness.key("infill", what, infill.seed), example_ids) >> np.uint64(11) < share * 2**53


class _Documents:
    """The documents of a chunk that infill rearranges."""

    def __init__(
        self,
        texts: pa.Array,
        ids: Int64Array,
        records: list[int],
        field: Field,
        infill: Infill,
        tokenizer: Tokenizer,
        mode: Specials,
    ) -> None:
        self.texts: dict[int, str] = {record: texts[record].as_py() for record in records}
        self._ids, self._field, self._infill, self._tokenizer, self._mode = ids, field, infill, tokenizer, mode
        self._suffix_first = _drawn(infill, "order", infill.spm_rate, ids)
        self._continuation = tokenizer.continuation_mark()
        spelled = spellings(tokenizer.special_tokens, mode)
        self._specials, self._reach = any_of(spelled), max(map(len, spelled), default=0)

    def allowed(self, record: int, place: int) -> int:
        """The place, or the start of the special token that it is inside."""
        near = self._specials.finditer(self.texts[record], max(place - self._reach, 0), place + self._reach)
        return next((match.start() for match in near if match.start() < place < match.end()), place)

    def divided(self, record: int, ids: np.ndarray) -> list[Piece]:
        text, limit = self.texts[record], self._infill.limit
        if limit is None or len(ids) <= (room := limit - self._field.markers - len(self._infill.tokens)):
            return [Piece(record, 0, len(text))]
        room -= min(SLACK, room // 4)
        # Exact for a byte-level tokenizer. With others, a piece may come out too long, and is halved.
        ends = np.cumsum(token_widths(self._tokenizer, self._mode == "alias")[ids], dtype=np.int64)
        data = np.frombuffer(text.encode(), np.uint8)
        places = np.searchsorted(
            np.flatnonzero(data & 0xC0 != 0x80), ends[room - 1 : -1 : room] * len(data) // ends[-1]
        )
        edges = sorted({0, *(self.allowed(record, place) for place in places.tolist()), len(text)})
        return [Piece(record, *bounds) for bounds in pairwise(edges)]

    def transformed(self, pieces: list[Piece]) -> list[np.ndarray]:
        parts = self._encode([part for piece in pieces for part in self._parts(piece)])
        own_end = self._infill.end_token
        markers = (
            self._field.start_marker,
            self._field.end_marker if own_end is None else (own_end,),
            *zip(self._infill.tokens),
        )
        start, end, pre, suf, mid = (np.array(ids, np.int32) for ids in markers)
        results = []
        for number, piece in enumerate(pieces):
            prefix, middle, suffix = (parts[3 * number + part] for part in range(3))
            body = (suf, suffix, mid, prefix) if self._suffix_first[piece.record] else (prefix, suf, suffix, mid)
            results.append(np.concatenate([start, pre, *body, middle, end]))
        return results

    def _encode(self, parts: list[str]) -> list[np.ndarray]:
        """Each piece's three parts, of which only the first that has text starts a new word."""
        mark, skipped = self._continuation
        continues = [bool(mark and part and any(parts[at - at % 3 : at])) for at, part in enumerate(parts)]
        texts = [mark + part if marked else part for part, marked in zip(parts, continues, strict=True)]
        ids = self._tokenizer.encode(strings(texts), self._mode)
        encoded = [ids[at][len(skipped) :] if marked else ids[at] for at, marked in enumerate(continues)]
        for at in np.flatnonzero(continues).tolist():
            if ids[at][: len(skipped)].tolist() != skipped:  # the mark has merged with the text
                encoded[at] = self._tokenizer.encode(strings([parts[at]]), self._mode)[0]
        return encoded

    def _parts(self, piece: Piece) -> list[str]:
        record, start, stop = piece
        draws = (randomness.key("infill", self._infill.seed, int(self._ids[record]), start, half) for half in range(2))
        cuts = sorted(max(self.allowed(record, start + draw % (stop - start + 1)), start) for draw in draws)
        if self._continuation[0]:  # such a tokenizer may drop a space that ends a text
            cuts = [start + len(self.texts[record][start:cut].rstrip()) for cut in cuts]
        return [self.texts[record][begin:end] for begin, end in pairwise([start, *cuts, stop])]
