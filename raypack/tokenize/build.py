"""Builds vocabulary files: count each chunk's tokens, add the counts up, write the most frequent."""

import logging
from collections import Counter

import pyarrow as pa
import xxhash

from raypack import files
from raypack.config.schema import Config, FieldConfig, TokenizerConfig
from raypack.core.chunk import Records
from raypack.errors import ConfigError, InputError
from raypack.tokenize.engines.vocabulary import USUAL_NAMES, place_specials, rule_of, split, write_tokens
from raypack.tokenize.fields.findings import Problems
from raypack.tokenize.fields.pairs import second_of
from raypack.tokenize.fields.text import field_text
from raypack.tokenize.fields.words import read_lists
from raypack.tokenize.resolve import tokenizer_key
from raypack.tokenize.strings import slices, strings
from raypack.tokenize.tokenizer import SLICE_BYTES

log = logging.getLogger(__name__)


def vocabularies_to_build(config: Config) -> dict[str, TokenizerConfig]:
    """The vocabulary files of the text fields, each with its settings."""
    found: dict[str, TokenizerConfig] = {}
    for name, path, section in _users(config):
        first = found.setdefault(path, section)
        if first.model_dump(exclude={"vocab", "split"}) != section.model_dump(exclude={"vocab", "split"}):
            raise ConfigError(
                f"{tokenizer_key(name, config.fields[name])}: another field builds {files.shown(path)} "
                "with other settings. Make them the same, or name two files."
            )
    if not found:
        raise ConfigError("tokenizer.vocab: no text field uses a vocabulary file, so there is none to build.")
    return found


def count_tokens(records: Records, config: Config) -> dict[str, Counter[str]]:
    """How often each token occurs in these records, for each vocabulary file."""
    problems: Problems = {}
    users = _users(config)
    texts = {name: _texts(records, name, config.fields[name], section, problems) for name, _, section in users}
    if bad := sorted(problems):
        records.origin.reject(records.origin.locate(records.ids[bad].tolist()), [problems[index] for index in bad])
    counters: dict[str, Counter[str]] = {path: Counter() for _, path, _ in users}
    for name, path, section in users:
        rule = rule_of(section, tokenizer_key(name, config.fields[name]))
        for part in slices(texts[name], 4 * SLICE_BYTES):
            tokens, counts = split(part, rule)[0].value_counts().flatten()
            counters[path].update(dict(zip(tokens.to_pylist(), counts.to_pylist(), strict=True)))
    return counters


def _texts(records: Records, name: str, field: FieldConfig, section: TokenizerConfig, problems: Problems) -> pa.Array:
    if field.kind == "words":
        lists = read_lists(records.columns[field.column or name], name, problems)
        return strings([str(word) for words in lists for word in words])
    sides = [field, second_of(field)] if field.pair else [field]
    return pa.concat_arrays([field_text(records, name, side, problems, section.split == "smiles")[0] for side in sides])


def write_vocabulary(path: str, counter: Counter[str], settings: TokenizerConfig) -> int:
    """Writes the special tokens, then the rest by falling count and by spelling. Returns the number of lines."""
    special = {getattr(settings, f"{role}_token") or names[0] for role, names in USUAL_NAMES.items()}
    words = [token for token, count in counter.items() if count >= settings.min_count and token not in special]
    if not words:
        raise InputError(
            f"No token for {files.shown(path)} occurs at least {settings.min_count} times (tokenizer.min_count)."
        )
    words.sort(key=lambda token: (-counter[token], token))
    if settings.max_size is not None:
        tokens, _ = place_specials(words, settings, "tokenizer", first=True)
        room = settings.max_size - (len(tokens) - len(words))
        if room < 1:
            raise ConfigError(f"tokenizer.max_size: {settings.max_size} leaves no room beside the special tokens.")
        words = words[:room]
    tokens, _ = place_specials(words, settings, "tokenizer", first=True)
    try:
        _keep_earlier(path, data := write_tokens(tokens))
        _write(path, data)
    except OSError as error:
        raise ConfigError(f"Cannot write {files.shown(path)}: {error.strerror or 'write failed'}") from None
    return len(tokens)


def _keep_earlier(path: str, new: bytes) -> None:
    """Copies a vocabulary that is about to change. The copy is named for its content, so none replaces another."""
    try:
        old = files.read_bytes(path).to_pybytes()
    except FileNotFoundError:
        return
    if old and old != new:
        base, options = files.split_options(path)
        _write(copy := f"{base}.old-{xxhash.xxh32_hexdigest(old)}{options}", old)
        log.warning(
            "%s changes, and what was made with it needs its old ids. The old file is kept as %s.",
            files.shown(path),
            files.shown(copy),
        )


def _write(path: str, data: bytes) -> None:
    files.retrying(lambda: files.write_whole(*files.open_location(path), [data]), path)


def _users(config: Config) -> list[tuple[str, str, TokenizerConfig]]:
    """Each text field that has a vocabulary, with its file under the first spelling of that path."""
    users, spellings = [], dict[str, str]()
    for name, field in config.fields.items():
        section = field.tokenizer or config.tokenizer
        if (field.kind == "text" or (field.kind, field.role) == ("words", "encoder")) and section and section.vocab:
            users.append((name, spellings.setdefault(files.absolute(section.vocab), section.vocab), section))
    return users
