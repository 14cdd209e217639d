"""A tokenizer as a plain value, and each process's live engines for it."""

import json
import re
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, Self, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import xxhash

from raypack.core.by_name import by_name
from raypack.core.checksums import hashed_settings
from raypack.core.ragged import Int64Array, Ragged
from raypack.tokenize.engines.checked import CheckedEngine
from raypack.tokenize.engines.engine import Codec, Engine, Specials, redone, spellings
from raypack.tokenize.engines.giga import GigatokenEngine
from raypack.tokenize.engines.reference import Reference, with_aliased_specials
from raypack.tokenize.engines.sentence_piece import SentencePiece
from raypack.tokenize.engines.splintr import SplintrEngine
from raypack.tokenize.engines.vocabulary import Vocabulary
from raypack.tokenize.strings import bytes_of, slices, strings

TEXTS, TEXT_BYTES = 4, 512


DEFINITIONS = {
    "tokenizers": "tokenizer.json",
    "gigatoken": "tokenizer.json",
    "splintr": "tokenizer.json",
    "sentencepiece": "tokenizer.model",
    "vocabulary": "vocab.txt",
}
# Each of these stands in for `tokenizers`.
FAST_ENGINES: dict[str, Callable[[bytes, Specials, Engine], Engine]] = {
    "gigatoken": GigatokenEngine,
    "splintr": SplintrEngine,
}
RESPELLED = "respelled"  # the reference engine, in which only its alias spells a special token
SLICE_BYTES = 1 << 20  # small enough that a slice's ids are still in the CPU's cache for the next step
MOST_LIVE_ENGINES = 12
BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# A byte-level vocabulary spells the bytes that are not visible in Latin-1 as the characters from U+0100 on.
_BYTE_OF_CHARACTER = dict(enumerate([*range(33), *range(127, 161), 173], 256))
_SAMPLE = [
    "Plain Words,  spaces\nand 12345 caf\u00e9 cafe\u0301 \ufb01n 日本語 it's"
]  # shows normalizers and pre-tokenizers
# Always in the fingerprint. Never add to these: a later setting enters it only when it is not at its default.
_FIRST_SETTINGS = {"vocab_size", "special_text", "split", "roles", "special_tokens", "added_tokens", "start_marker"}
_FIRST_SETTINGS |= {"end_marker", "unknown_id", "byte_level", "chat_templates", "template_tokens"}
# Stop tokens only confirm where a template ends a turn, and what was amended shows in the rest.
_UNHASHED = ("name", "engine", "stop_tokens", "amended", "revision", "commit")

_live: OrderedDict[tuple[str, str, Specials], Engine] = OrderedDict()


@dataclass(frozen=True, repr=False)
class Tokenizer:
    """A tokenizer as a plain value.

    Holds its files' bytes, so a worker needs neither the hub nor the driver's disk.
    """

    name: str
    engine: str
    files: dict[str, bytes]
    vocab_size: int
    special_text: Literal["text", "token"] = "text"
    split: str | None = None  # a vocabulary's rule
    roles: dict[str, int] = field(default_factory=dict)  # the ids of pad, bos, eos and unk, where it has them
    special_tokens: dict[str, int] = field(default_factory=dict)
    added_tokens: dict[str, int] = field(default_factory=dict)  # matched whole in any text, but not special
    start_marker: tuple[int, ...] = ()  # what the tokenizer itself puts around a text
    end_marker: tuple[int, ...] = ()
    unknown_id: int | None = None  # what it gives for text that it has no token for
    byte_level: bool = False  # its tokens spell out the text's bytes as they are
    chat_templates: dict[str, str] = field(default_factory=dict)  # "default", and perhaps "tool_use"
    template_tokens: dict[str, str] = field(default_factory=dict)  # a template's variables, such as bos_token
    stop_tokens: tuple[str, ...] = ()  # as generation_config.json has them
    # A decoder's markers, where markers name a text's language. Both are empty if no target language is set.
    target_start: tuple[int, ...] | None = None
    target_end: tuple[int, ...] | None = None
    amended: bool = False  # the files beside its definition changed its ids
    revision: str | None = None  # the branch or tag on the hub that the job named, if any
    commit: str | None = None  # on the hub, of all its files
    mismatches: list[str] | None = None  # if given, it gets the sampled text on which the engine is not the reference

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, engine={self.engine!r})"

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that decides the ids. The name and the engine do not."""
        defaults = type(self)(name="", engine="", files={}, vocab_size=0)._settings()
        settings = hashed_settings(self._settings(), defaults, _FIRST_SETTINGS)
        settings = {key: value for key, value in settings.items() if key not in _UNHASHED}
        digest = xxhash.xxh3_128(json.dumps(settings, sort_keys=True).encode())
        digest.update(self.files[DEFINITIONS[self.engine]])
        return digest.hexdigest()

    def gives_the_ids_of(self, other: "Tokenizer") -> bool:
        """Whether ordinary text gets the same ids from both, and their added tokens agree."""

        def essence(tokenizer: Tokenizer) -> Any:
            name = DEFINITIONS[tokenizer.engine]
            if name != "tokenizer.json":
                return tokenizer.files[name], tokenizer.split
            spec = json.loads(tokenizer.files[name])
            # The library has saved merges in two spellings, and has added options to the model.
            merges = [
                merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"].get("merges", [])
            ]
            return spec["model"]["vocab"], merges, tokenizer.encode(strings(_SAMPLE)).tolist()

        added, other_added = (
            {i: token for token, i in (t.special_tokens | t.added_tokens).items()} for t in (self, other)
        )
        return all(added[i] == other_added[i] for i in added.keys() & other_added.keys()) and essence(self) == essence(
            other
        )

    def describe(self) -> dict[str, Any]:
        """JSON from which, with the files, `restore` makes this tokenizer again."""
        return json.loads(json.dumps(self._settings())) | {"fingerprint": self.fingerprint, "files": sorted(self.files)}

    @classmethod
    def restore(cls, description: Mapping[str, Any], files: Mapping[str, bytes]) -> Self:
        return by_name(cls, description, files={name: bytes(data) for name, data in files.items()})

    def _settings(self) -> dict[str, Any]:
        return {
            entry.name: getattr(self, entry.name) for entry in fields(self) if entry.name not in ("files", "mismatches")
        }

    def watched(self, mismatches: list[str]) -> Self:
        """A copy of the tokenizer that adds to `mismatches` any sampled text on which its engine differs from the
        reference.
        """
        copy = replace(self, mismatches=mismatches)
        # Going through its files again would cost each chunk milliseconds.
        vars(copy).update(fingerprint=self.fingerprint, has_special_pieces=self.has_special_pieces)
        return copy

    def encode_slices(self, texts: pa.Array, specials: Specials | None = None) -> Iterator[Ragged]:
        """The ids, without markers, of a large_string array without nulls, a few texts at a time."""
        specials = specials or self.special_text
        engine = self._engine(specials)
        if self.mismatches is not None and engine is not (reference := self._reference(specials)):
            sample = excerpts(texts)
            pairs = zip(
                sample.to_pylist(), engine.encode(sample).tolist(), reference.encode(sample).tolist(), strict=True
            )
            self.mismatches.extend(text for text, ids, expected in pairs if ids != expected)
        # Arrow builds a vocabulary's hash table anew for each call.
        size = max(SLICE_BYTES, 64 * self.vocab_size) if self.engine == "vocabulary" else SLICE_BYTES
        if specials != "token" and self.has_special_pieces:
            return (self._without_forged_tokens(part, engine, specials) for part in slices(texts, size))
        return map(engine.encode, slices(texts, size))

    @cached_property
    def has_special_pieces(self) -> bool:
        """Whether its model finds special tokens in any text, as Unigram and word-level models do."""
        definition = self.files.get("tokenizer.json", b"")
        return b'"unk_id"' in definition or b'"WordLevel"' in definition

    def _without_forged_tokens(self, texts: pa.Array, engine: Engine, specials: Specials) -> Ragged:
        """Texts in which the model found a special token go through a copy of it that has none."""
        if specials == "alias":
            return self._engine("token", RESPELLED).encode(texts)
        ids = engine.encode(texts)
        places = np.flatnonzero(np.isin(ids.values, list(self.special_tokens.values()), kind="table"))
        owners = np.searchsorted(ids.offsets, places, side="right") - 1
        is_unknown = ids.values[places] == self.unknown_id
        unknown = [token for token, token_id in self.special_tokens.items() if token_id == self.unknown_id]
        spelled = [index for index in np.unique(owners[is_unknown]).tolist() if unknown[0] in texts[index].as_py()]
        forged = np.r_[owners[~is_unknown], np.array(spelled, np.int64)]
        return redone(ids, texts, forged, self._engine("text", RESPELLED)) if len(forged) else ids

    def encode(self, texts: pa.Array, specials: Specials | None = None) -> Ragged:
        return Ragged.concat([Ragged.from_lists([]), *self.encode_slices(texts, specials)])

    def decode(self, ids: npt.ArrayLike) -> str:
        """The text, special tokens shown. An id outside the vocabulary is shown as `<70000>`."""
        runs = groupby(np.asarray(ids, dtype=np.int64).tolist(), key=lambda token_id: 0 <= token_id < self.vocab_size)
        return "".join(
            self.codec().decode(list(run)) if known else "".join(f"<{token_id}>" for token_id in run)
            for known, run in runs
        )

    def token_id(self, token: str) -> int | None:
        """The id of a token as the vocabulary spells it, or of a text that is one token."""
        if (token_id := self.codec().vocabulary().get(token)) is not None:
            return token_id
        ids = self.codec().encode(strings([token]))[0].tolist()
        return ids[0] if len(ids) == 1 and ids[0] != self.unknown_id else None

    def spellings(self) -> list[bytes]:
        """The bytes of UTF-8 that each id adds to a text. They may be only a part of a character."""
        vocabulary, spellings = self.codec().vocabulary(), [b""] * self.vocab_size
        if "Ġ" in vocabulary and self.decode([vocabulary["Ġ"]]) == " ":  # each of its characters stands for a byte
            for token, token_id in vocabulary.items():
                spellings[token_id] = token.translate(_BYTE_OF_CHARACTER).encode("latin-1", errors="replace")
        else:
            before = self.encode(strings(["a"])).values.tolist()  # a text's first token would lose its space
            decode, start = self.codec().decode, len(self.decode(before).encode())
            for token, token_id in vocabulary.items():
                is_byte = BYTE_TOKEN.fullmatch(token)
                spellings[token_id] = (
                    bytes.fromhex(token[3:5]) if is_byte else decode([*before, token_id]).encode()[start:]
                )
        for token, token_id in (self.added_tokens | self.special_tokens).items():
            spellings[token_id] = token.encode()
        return spellings

    def token_bytes(self) -> Int64Array:
        """How many bytes each id adds to a text, and 0 for special tokens."""
        sizes = np.array(list(map(len, self.spellings())), np.int64)
        sizes[list(self.special_tokens.values())] = 0
        return sizes

    def continuation_mark(self) -> tuple[str, list[int]]:
        """A character to put before a text that continues another, and its ids, which are then left off.

        SentencePiece starts each text with a space, and this keeps that away. It is empty where nothing is needed.
        """
        for mark in ("", "☺", "¤", "\n"):
            first, ids, continued = self.encode(strings(["a", mark, mark + "b"])).tolist()
            if continued[: len(ids)] == ids and self.decode(first + continued[len(ids) :]) == "ab":
                return mark, ids
        return "", []

    def on_reference(self) -> Self:
        return replace(self, engine="tokenizers") if self.engine in FAST_ENGINES else self

    def codec(self) -> Codec:
        return cast(Codec, self._reference(self.special_text))

    def _reference(self, specials: Specials) -> Engine:
        return self._engine(specials, "tokenizers" if self.engine in FAST_ENGINES else self.engine)

    def _engine(self, specials: Specials, name: str | None = None) -> Engine:
        name = name or self.engine
        if name in FAST_ENGINES and specials == "alias":
            return self._reference(specials)
        key = (self.fingerprint, name, specials)
        return self._keep(key, _live.get(key) or self._start(name, specials))

    def _start(self, name: str, specials: Specials) -> Engine:
        if name == RESPELLED:
            return Reference(with_aliased_specials(self.files["tokenizer.json"], self.special_tokens), specials)
        definition = self.files[DEFINITIONS[name]]
        if name in FAST_ENGINES:
            reference = self._reference(specials)
            return CheckedEngine(FAST_ENGINES[name](definition, specials, reference), reference)
        if name == "tokenizers":
            return Reference(definition, specials)
        spelled = spellings(self.special_tokens, specials)
        if name == "sentencepiece":
            return SentencePiece(definition, spelled)
        return Vocabulary(definition, self.split or "whitespace", self.roles, spelled)

    def adopt(self, reference: Reference) -> None:
        """Reuses an already loaded reference engine, which must have been built for `special_text`."""
        self._keep((self.fingerprint, "tokenizers", self.special_text), reference)

    @staticmethod
    def _keep(key: tuple[str, str, Specials], engine: Engine) -> Engine:
        _live[key] = engine
        _live.move_to_end(key)
        if len(_live) > MOST_LIVE_ENGINES:
            _live.popitem(last=False)
        return engine


def excerpts(texts: pa.Array) -> pa.Array:
    """The starts of a few texts, on which a fast engine is compared with the reference in every chunk.

    Single characters are all compared, in engines/checked.py. This catches what only a sequence of them would show.
    """
    data = bytes_of(texts)
    chosen = range(0, len(data), len(data) // (TEXTS + 1) + 1)[:TEXTS]
    return strings([data[index][:TEXT_BYTES].tobytes().decode(errors="ignore") for index in chosen])
