"""Tokenizers that split text by a rule and look each token up in a file of one token a line."""

import json
import re
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from raypack.config.schema import TokenizerConfig
from raypack.core.ragged import Ragged, offsets_of
from raypack.errors import ConfigError
from raypack.tokenize.engines.engine import encode_around
from raypack.tokenize.strings import bytes_of, strings, strings_of
from raypack.tokenize.watchdog import LimitExceeded, watch, watching

# The first is the name that a new vocabulary gets.
USUAL_NAMES = {
    "pad": ("<pad>", "[PAD]", "<PAD>"),
    "bos": ("<bos>", "<s>", "<sos>", "[BOS]", "<BOS>", "[CLS]"),
    "eos": ("<eos>", "</s>", "[EOS]", "<EOS>", "[SEP]"),
    "unk": ("<unk>", "[UNK]", "<UNK>"),
}
SMILES = r"\[[^\[\]]*\]|Br|Cl|->|<-|%\(\d+\)|%\d\d|[\s\S]"
PATTERN_SECONDS, PATTERN_SECONDS_A_BYTE = 5, 3e-6
_COUNTED = re.compile(r"(.+?)[ \t]+-?\d[\d.,]*(?:[eE][-+]?\d+)?(?: #fairseq:overwrite)?\s*")
_LOOKS_SPECIAL = re.compile(r"<.+>|\[[A-Z]{3,}\]")


def rule_of(config: TokenizerConfig, where: str) -> str:
    """The splitting rule: `whitespace`, `chars`, `smiles` or `regex:PATTERN`."""
    if isinstance(config.split, str):
        return config.split
    try:
        re.compile(config.split.regex)
    except re.error as error:
        raise ConfigError(f"{where}.split.regex: {error}") from None
    return f"regex:{config.split.regex}"


def split(texts: pa.Array, rule: str) -> tuple[pa.Array, np.ndarray]:
    """All the texts' tokens, and the offset at which each text's begin.

    >>> tokens, offsets = split(strings(["Cl[C@@H]", "N"]), "smiles")
    >>> tokens.to_pylist(), offsets.tolist()
    (['Cl', '[C@@H]', 'N'], [0, 2, 3])
    """
    if rule == "chars":
        data = bytes_of(texts)
        starts = np.append(np.flatnonzero(data.values & 0xC0 != 0x80), len(data.values))
        return strings_of(Ragged(data.values, starts)), np.searchsorted(starts, data.offsets)
    if rule == "whitespace":
        import pyarrow.compute as pc

        lists = pc.utf8_split_whitespace(texts)
        data = bytes_of(lists.flatten())
        filled = data.lengths > 0  # Arrow gives an empty word for white space at either end
        offsets = offsets_of(filled)[np.frombuffer(lists.buffers()[1], np.int32, len(texts) + 1)]
        return strings_of(Ragged(data.values, offsets_of(data.lengths[filled]))), offsets
    # A character that the pattern passes over is a token too, so that no text vanishes uncounted.
    pattern = re.compile(SMILES if rule == "smiles" else rule.removeprefix("regex:") + "\n" * _verbose(rule) + r"|\S")
    try:
        with watching(PATTERN_SECONDS + PATTERN_SECONDS_A_BYTE * texts.nbytes, memory=False):
            watch.call = object()
            found = [[match[0] for match in pattern.finditer(text) if match[0]] for text in texts.to_pylist()]
    except LimitExceeded as limit:
        raise ConfigError(
            f"tokenizer.split: the pattern takes over {limit} on {texts.nbytes:,} bytes of text. A repeat inside a "
            "repeat, as in (a+)+, can run for ever. Write it without one."
        ) from None
    return strings([token for tokens in found for token in tokens]), offsets_of(list(map(len, found)))


def _verbose(rule: str) -> bool:
    return bool(re.compile(rule.removeprefix("regex:")).flags & re.VERBOSE)


class Vocabulary:
    """The engine for a vocabulary file."""

    def __init__(self, file: bytes, rule: str, roles: Mapping[str, int], spelled: dict[str, int]) -> None:
        self._tokens = read_tokens(file)
        self._rule, self._spelled, self._unk_id = rule, spelled, roles["unk"]
        special = set(roles.values())
        self._ids = np.array([i for i in range(len(self._tokens)) if i not in special] + [self._unk_id], np.int32)
        self._words = strings([self._tokens[i] for i in self._ids[:-1].tolist()])
        place = np.array([len(self._words)], np.int32)
        # Arrow's own conversions from and to Python and NumPy would import pandas.
        self._unknown_place = pa.Array.from_buffers(pa.int32(), 1, [None, pa.py_buffer(place)])[0]
        self._separator = "" if len(split(strings([" "]), rule)[0]) else " "

    def encode(self, texts: pa.Array) -> Ragged:
        return encode_around(texts, self._spelled, self._encode)

    def _encode(self, texts: pa.Array) -> Ragged:
        import pyarrow.compute as pc

        tokens, offsets = split(texts, self._rule)
        places = pc.coalesce(pc.index_in(tokens, value_set=self._words), self._unknown_place)
        return Ragged(self._ids[np.from_dlpack(places).view(np.int32)], offsets)

    def decode(self, ids: list[int]) -> str:
        return self._separator.join(self._tokens[token_id] for token_id in ids)

    def vocabulary(self) -> dict[str, int]:
        return {token: token_id for token_id, token in enumerate(self._tokens)}


def read_tokens(file: bytes) -> list[str]:
    lines = file.decode("utf-8-sig").replace("\r\n", "\n").removesuffix("\n").split("\n")
    return [json.loads(line) if _is_quoted(line) else line for line in lines] if file else []


def words_of_file(lines: list[str], file: bytes, name: str, rule: str) -> list[str]:
    r"""The tokens of a user's file, which may be JSON, or have a count or a score after each token.

    >>> words_of_file(["<s>", "boat 2", "red\t-1.5"], b"", "dict.txt", "whitespace")
    ['<s>', 'boat', 'red']
    """
    if name.lower().endswith(".json") and file.decode("utf-8-sig").lstrip().startswith(("{", "[")):
        try:
            ids = json.loads(file)
            by_id = dict(enumerate(ids)) if isinstance(ids, list) else {i: token for token, i in ids.items()}
            if sorted(by_id) == list(range(min(by_id), min(by_id) + len(ids))) and 0 <= min(by_id) < 1000:
                return [by_id.get(token_id, "") + "" for token_id in range(max(by_id) + 1)]
        except (ValueError, TypeError):
            pass
        raise ConfigError(
            f"{name}: a JSON vocabulary is a list of tokens, or maps each to an id of its own, without gaps. "
            "Give a tokenizer.json as tokenizer.name."
        )
    counted = list(map(_COUNTED.fullmatch, lines))
    if rule.startswith("regex:") and 2 * sum(map(bool, counted)) <= len(lines):  # its tokens may hold spaces
        return lines
    return [match[1] if match else line for line, match in zip(lines, counted, strict=True)]


def write_tokens(tokens: Sequence[str]) -> bytes:
    r"""A line is the token itself, or a JSON string where a line could not hold it.

    >>> print(write_tokens(["\\", " a", "\n", '"b"']).decode(), end="")
    \
     a
    "\n"
    "b"
    """
    return "".join(f"{json.dumps(token) if _needs_quotes(token) else token}\n" for token in tokens).encode()


def _needs_quotes(token: str) -> bool:
    return "\n" in token or "\r" in token or token.startswith("\ufeff") or _is_quoted(token)


def _is_quoted(line: str) -> bool:
    try:
        return line.startswith('"') and line.endswith('"') and _needs_quotes(json.loads(line))
    except ValueError:
        return False


def place_specials(
    words: Sequence[str], config: TokenizerConfig, where: str, first: bool = False
) -> tuple[list[str], dict[str, int]]:
    """The whole vocabulary, and the id of each role's token.

    A special token that `words` lacks goes in at its given id, or else at the end (the start, with `first`).
    """
    tokens, present = list(words), set(words)
    given = {role: token_id for role in USUAL_NAMES if (token_id := getattr(config, f"{role}_id")) is not None}
    names = {role: getattr(config, f"{role}_token") for role in USUAL_NAMES}
    for role, usual in USUAL_NAMES.items():
        twins = [names[other] for other in given if given[other] == given.get(role) and names[other]]
        there = tokens[given[role] : given[role] + 1] if role in given and not first else []
        found = [*filter(_LOOKS_SPECIAL.fullmatch, there), *(name for name in usual if name in present and not first)]
        names[role] = names[role] or [*twins, *found, usual[0]][0]
    placed = {names[role]: token_id for role, token_id in given.items() if names[role] not in present}
    free = [name for name in dict.fromkeys(names.values()) if name not in present and name not in placed]
    tokens = free + tokens if first else tokens + free
    for name, token_id in sorted(placed.items(), key=lambda entry: entry[1]):
        tokens.insert(token_id, name)
    roles = {role: tokens.index(name) for role, name in names.items()}
    for role, token_id in given.items():
        if roles[role] != token_id:
            raise ConfigError(
                f"{where}.{role}_id is {token_id}, but {names[role]!r} has id {roles[role]} among the "
                f"{len(tokens):,} tokens of the vocabulary. Change or remove {role}_id."
            )
    return tokens, roles
