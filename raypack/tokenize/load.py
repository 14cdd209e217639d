"""Loads a Tokenizer from the config's `tokenizer` section. This runs once, on the driver."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import msgspec

from raypack import files
from raypack.config.schema import TokenizerConfig
from raypack.errors import ConfigError
from raypack.tokenize.amend import add_own_tokens, allow_special, content, follow_settings, language_markers
from raypack.tokenize.engines.checked import in_contexts
from raypack.tokenize.engines.engine import Specials
from raypack.tokenize.engines.reference import Reference
from raypack.tokenize.engines.sentence_piece import SentencePiece
from raypack.tokenize.engines.vocabulary import (
    USUAL_NAMES,
    place_specials,
    read_tokens,
    rule_of,
    words_of_file,
    write_tokens,
)
from raypack.tokenize.fetch import CONVERT, GENERATION, TOOL_TEMPLATE, fetch, read
from raypack.tokenize.strings import strings
from raypack.tokenize.tokenizer import Tokenizer

AWKWARD = (
    "",
    " ",
    "Plain words, then   three spaces.  ",
    " A space leads; I'm sure they'VE said \"it's\" o'clock 'LL",
    "line\nbreaks\r\n\r\n\n  indented\n\n\n\ttabs\t\t \n",
    "1234567 3.14159 1,000,000  42\n\n7 x86_64 2024-01-01 '5",
    "x² ½ ² ①② Ⅻ １２３ ٣٤٥ ३ 𝟘𝟙  ²\n\n〇",
    "def f(x):\n    return {'a': x[0] ** -1}  # ok?!\n\n/* ==== */;\n//\n",
    "camelCaseWord HTTPServer snake_case ÀÉÎõü STRAßE İı ǅ",
    "caf\u00e9 cafe\u0301 \ufb01n \u212b \uff21\uff42 \u1112\u1161\u11ab ™ …",
    "日本語のテキスト、中文。한국어 ไทยภาษา हिन्दी العربية עברית Привет",
    "👩\u200d👩\u200d👧 🇩🇪 👍🏽 ❤\ufe0f \U00020000 \U000e0041 \U0010ffff",
    "no\u00a0break\u2003em\u3000wide\u200bzero\u2028line\u0085next\u180e\u00ad \ufeffmark \ufffd",
    "nul\0 \0\0 escape\x1b[0m \x7f\x0b\x0c\x1c\x1f",
    "-\x04- \x06 =\x13\x14= \x16\x1d.\U00040000.\U00080000",
    "▁marker ▁▁ Ġ Ċ ##ing <0x41>",
    "a" * 300 + " " * 70 + "=" * 130 + "\n" * 40 + "9" * 50,
    "https://example.com/a_b?c=1&d=%20#e user@example.com C:\\dir\\file.txt",
)
MOST_ADDED_TOKENS = 400


TEMPLATE = "chat_template.jinja"
# Older repositories leave their special tokens to the defaults of a class in transformers.
_DEFAULT_NAMES = USUAL_NAMES | {
    "bos": (*USUAL_NAMES["bos"], "<|begin_of_text|>", "<|endoftext|>"),
    "eos": (*USUAL_NAMES["eos"], "<|end_of_text|>", "<|endoftext|>"),
}


def load_tokenizer(
    config: TokenizerConfig, where: str = "tokenizer", chats: bool = True, commits: Mapping[str, str] | None = None
) -> Tokenizer:
    """Loads the tokenizer that a section of the config names.

    `where` is the section's key, for messages. With `chats`, the engine must also suit templates' special tokens.
    A tokenizer on the hub is taken at its current commit, unless `commits`, from `hub_commits`, has an earlier one.
    """
    template = _template_file(config, where)
    if config.name is None:
        return _from_vocabulary(config, template, where)
    if config.split != "whitespace" or config.min_count != 1 or config.max_size is not None:
        raise ConfigError(f"{where}: split, min_count and max_size apply to vocab, not to name.")
    revision = (commits or {}).get(_hub_name(config.name, config.revision), config.revision)
    given = config.given_files
    found, commit = (given, None) if given else fetch(config.name, revision, f"{where}.name", chats)
    found = found | template
    if template:
        found.pop(TOOL_TEMPLATE, None)
    name = files.redact(config.name)
    if "tokenizer.model" in found:
        return _from_sentencepiece(name, found, config, where)
    tokenizer = _from_definition(name, found, config, where, chats)
    return replace(tokenizer, revision=config.revision, commit=commit) if commit else tokenizer


def hub_commits(entries: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """The commits that a job began with, from the `tokenizers` of its manifest or claim.

    >>> hub_commits({"tokenizer": {"name": "me/model", "revision": "v2", "commit": "0a1b"}, "old": {"name": "me/old"}})
    {'me/model@v2': '0a1b'}
    """
    from_hub = (entry for entry in entries.values() if isinstance(entry.get("commit"), str))
    return {_hub_name(entry["name"], entry.get("revision")): entry["commit"] for entry in from_hub}


def _hub_name(name: str, revision: str | None) -> str:
    """A job that names another revision must not get the commit of the earlier one."""
    return f"{name}@{revision}" if revision else name


def _from_definition(name: str, found: dict[str, bytes], config: TokenizerConfig, where: str, chats: bool) -> Tokenizer:
    found = dict(found)
    try:
        spec = msgspec.json.decode(found["tokenizer.json"])
        settings = _json(found, "special_tokens_map.json") | _json(found, "tokenizer_config.json")
        model_settings, stop_ids = _json(found, "config.json"), _json(found, GENERATION).get("eos_token_id")
        amended = follow_settings(spec, settings)
        changed = add_own_tokens(spec, config) or amended or config.allow_special
        allow_special(spec, config, where)
        if changed:
            found["tokenizer.json"] = msgspec.json.encode(spec)
        reference = Reference(found["tokenizer.json"], config.special_text)
    except ConfigError:
        raise
    except Exception as error:  # tokenizers raises no narrower class
        raise ConfigError(f"{where}.name: {name} is not a readable tokenizer: {str(error)[:200]}") from None
    found.pop(GENERATION, None)
    vocabulary = reference.vocabulary()
    added = {token["content"]: token["special"] for token in spec.get("added_tokens") or []}
    special = {token: vocabulary[token] for token, is_special in added.items() if is_special and token in vocabulary}
    named = {
        key: token
        for key, value in settings.items()
        if key.endswith("_token") and isinstance(token := content(value), str)
    }
    roles, marked = {}, [*special, *config.allow_special]
    for role, usual in _DEFAULT_NAMES.items():
        stated = model_settings.get(f"{role}_token_id")
        guesses = [token for token in marked if vocabulary[token] == stated] + [t for t in usual if t in marked]
        token = named.get(f"{role}_token") if f"{role}_token" in settings else next(iter(guesses), None)
        if token in vocabulary:
            roles[role] = vocabulary[token]
    model = spec["model"]
    byte_level = b'"ByteLevel"' in msgspec.json.encode(spec.get("pre_tokenizer"))
    unknown_id = model.get("unk_id", vocabulary.get(model.get("unk_token") or ""))
    roles = ({} if unknown_id is None else {"unk": unknown_id}) | roles
    roles = _with_overrides(roles, vocabulary, config, where)
    own_markers, languages = (
        reference.markers(),
        language_markers(settings, config, vocabulary, roles.get("eos"), where),
    )
    start_marker, end_marker = languages[0] if languages else own_markers
    stops = [stop_ids] if isinstance(stop_ids, int) else stop_ids or []
    tokenizer = Tokenizer(
        name=name,
        engine="tokenizers",
        files=found,
        vocab_size=max(vocabulary.values(), default=-1) + 1,
        special_text=config.special_text,
        roles=roles,
        special_tokens=special,
        added_tokens={token: vocabulary[token] for token in added if token not in special and token in vocabulary},
        start_marker=start_marker,
        end_marker=end_marker,
        unknown_id=unknown_id,
        byte_level=byte_level,
        chat_templates=_templates(found, settings, where),
        template_tokens=named | _role_names(roles, vocabulary),
        stop_tokens=tuple(
            sorted(token for token, token_id in vocabulary.items() if token_id in (*stops, roles.get("eos")))
        )
        if stops
        else (),
        target_start=languages[1][0] if languages else None,
        target_end=languages[1][1] if languages else None,
        amended=amended or languages is not None,
    )
    tokenizer.adopt(reference)
    return with_engine(tokenizer, spec, config.engine, where, chats)


def _from_sentencepiece(name: str, found: dict[str, bytes], config: TokenizerConfig, where: str) -> Tokenizer:
    _refuse_engine(config, where, "a SentencePiece model")
    try:
        pieces = SentencePiece(found["tokenizer.model"], {})
    except (RuntimeError, OSError):
        raise ConfigError(f"{where}.name: {name} is not a SentencePiece model.") from None
    vocabulary = pieces.vocabulary()
    roles = _with_overrides(pieces.roles(), vocabulary, config, where)
    return Tokenizer(
        name=name,
        engine="sentencepiece",
        files=found,
        vocab_size=len(vocabulary),
        special_text=config.special_text,
        roles=roles,
        special_tokens=pieces.special_tokens(list(vocabulary.values())),
        unknown_id=pieces.roles().get("unk"),
        chat_templates=_templates(found, {}, where),
        template_tokens=_role_names(roles, vocabulary),
    )


def _from_vocabulary(config: TokenizerConfig, template: dict[str, bytes], where: str) -> Tokenizer:
    _refuse_engine(config, where, "a vocabulary")
    name = files.redact(config.vocab or "")
    data = read(config.vocab or "", f"{where}.vocab")
    if data is None:
        raise ConfigError(f"{where}.vocab: {name} was not found. `raypack vocab CONFIG` builds it from the input.")
    try:
        plain = read_tokens(data)
        words = words_of_file(plain, data, name, rule_of(config, where))
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name}, line {data[: error.start].count(10) + 1}: a vocabulary must be UTF-8.") from None
    if "split" not in config.model_fields_set:
        _refuse_subwords(config.vocab or "", words, where)
    lines: dict[str, int] = {}
    for line, word in enumerate(words, 1):
        if word and lines.setdefault(word, line) != line:
            raise ConfigError(f"{name}, line {line}: {word!r} is also on line {lines[word]}. Remove one of them.")
    if not lines:
        raise ConfigError(f"{where}.vocab: {name} is empty. `raypack vocab CONFIG` builds it from the input.")
    tokens, roles = place_specials(words, config, where)
    return Tokenizer(
        name=name,
        engine="vocabulary",
        files={"vocab.txt": write_tokens(tokens)} | template,
        vocab_size=len(tokens),
        special_text=config.special_text,
        split=rule_of(config, where),
        roles=roles,
        special_tokens={tokens[token_id]: token_id for token_id in roles.values()},
        start_marker=(roles["bos"],),
        end_marker=(roles["eos"],),
        unknown_id=roles["unk"],
        chat_templates=_templates(template, {}, where),
        template_tokens={f"{role}_token": tokens[token_id] for role, token_id in roles.items()},
        amended=words != plain,
    )


def _refuse_subwords(path: str, words: list[str], where: str) -> None:
    """A vocabulary of subwords needs its model's rules. Split on white space, most of its tokens would go unused."""
    if "[CLS]" in words and any(re.fullmatch(r"##\w+", word) for word in words):
        what = "a WordPiece vocabulary, as BERT's"
    elif path.endswith("vocab.json") and read(path.removesuffix("vocab.json") + "merges.txt", f"{where}.vocab"):
        what = "half of a BPE tokenizer, with merges.txt as the other"
    else:
        return
    raise ConfigError(
        f"{where}.vocab: {files.shown(path)} is {what}, and `vocab` looks whole words up. {CONVERT} If your text is "
        f"in such pieces already, set {where}.split: whitespace."
    )


def _refuse_engine(config: TokenizerConfig, where: str, kind: str) -> None:
    if config.engine != "auto":
        raise ConfigError(f"{where}.engine: {config.engine} cannot run {kind}. Set it to auto.")
    for key in ("add_tokens", "add_special_tokens", "allow_special", "src_lang", "tgt_lang"):
        if getattr(config, key):
            raise ConfigError(f"{where}.{key} needs a tokenizer.json, and this is {kind}.")


def _with_overrides(
    roles: dict[str, int], vocabulary: Mapping[str, int], config: TokenizerConfig, where: str
) -> dict[str, int]:
    roles = dict(roles)
    for role in USUAL_NAMES:
        token, token_id = getattr(config, f"{role}_token"), getattr(config, f"{role}_id")
        if token is not None and token not in vocabulary:
            raise ConfigError(f"{where}.{role}_token: {token!r} is not in the vocabulary. Name a token that is.")
        if token is not None and token_id not in (None, vocabulary[token]):
            raise ConfigError(f"{where}.{role}_id is {token_id}, but {token!r} has id {vocabulary[token]}. Give one.")
        if token is not None or token_id is not None:
            roles[role] = vocabulary[token] if token_id is None else token_id
    return roles


def _role_names(roles: Mapping[str, int], vocabulary: Mapping[str, int]) -> dict[str, str]:
    ids = set(roles.values())
    names = dict(sorted((token_id, token) for token, token_id in vocabulary.items() if token_id in ids))
    return {f"{role}_token": names[token_id] for role, token_id in roles.items() if token_id in names}


def _template_file(config: TokenizerConfig, where: str) -> dict[str, bytes]:
    if config.chat_template is None:
        return {}
    if "{{" in config.chat_template or "{%" in config.chat_template:
        raise ConfigError(f"{where}.chat_template: give the path of a file that holds the template.")
    template = read(config.chat_template, f"{where}.chat_template")
    if template is None:
        raise ConfigError(f"{where}.chat_template: {files.shown(config.chat_template)} was not found.")
    return {TEMPLATE: template}


def _templates(found: Mapping[str, bytes], settings: Mapping[str, Any], where: str) -> dict[str, str]:
    if TEMPLATE in found:
        try:
            names = {"default": TEMPLATE, "tool_use": TOOL_TEMPLATE}
            return {key: found[name].decode("utf-8-sig") for key, name in names.items() if name in found}
        except UnicodeDecodeError:
            raise ConfigError(f"{where}.chat_template: a template must be UTF-8.") from None
    stated = settings.get("chat_template") or []
    if isinstance(stated, str):
        return {"default": stated}
    return {entry["name"]: entry["template"] for entry in stated if entry["name"] in ("default", "tool_use")}


def _json(found: Mapping[str, bytes], name: str) -> dict[str, Any]:
    return dict(json.loads(found.get(name, b"{}")))  # config.json may hold Infinity, which msgspec refuses


def with_engine(tokenizer: Tokenizer, spec: Mapping[str, Any], asked: str, where: str, chats: bool) -> Tokenizer:
    """The tokenizer on the fastest engine that gives the reference's ids, or on the one asked for."""
    if asked == "tokenizers":
        return tokenizer
    engine = asked if asked != "auto" else "gigatoken" if "merges" in spec["model"] else "splintr"
    fast = replace(tokenizer, engine=engine)
    if (objection := _objection(fast, tokenizer, chats)) and asked != "auto":
        raise ConfigError(f"{where}.engine: {engine} {objection}. Set it to auto.")
    return tokenizer if objection else fast


def _objection(fast: Tokenizer, reference: Tokenizer, chats: bool) -> str | None:
    added = [*reference.special_tokens, *reference.added_tokens]
    added = added[:: len(added) // MOST_ADDED_TOKENS + 1]
    texts = [*AWKWARD, *(in_contexts(chr(code)) for code in range(128))]
    texts += [*(f"{token}a {token} b{token}{token}\n {token}" for token in added)]
    modes: list[Specials] = [reference.special_text]
    if chats and reference.special_text != "token":
        modes.append("token")
    for specials in modes:
        try:
            got = fast.encode(strings(texts), specials).tolist()
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a Rust panic is no Exception
            return f"cannot load {reference.name} ({str(error).strip().partition(chr(10))[0]})"
        for text, ids, expected in zip(texts, got, reference.encode(strings(texts), specials).tolist(), strict=True):
            if ids != expected:
                return f"and tokenizers give different ids for {text[:40]!r} with {reference.name}"
    return None
