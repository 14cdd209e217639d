"""What a tokenizer's other files, and the job, change in its tokenizer.json, so that it gives AutoTokenizer's ids."""

from collections.abc import Iterator, Mapping
from typing import Any

from raypack.config.schema import TokenizerConfig
from raypack.errors import ConfigError

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_PLAIN_CLASSES = ("PreTrainedTokenizer", "TokenizersBackend")  # these take tokenizer.json's rules as they are
# Where each class puts a language's code, and its language by default.
_TRANSLATORS = {"NllbTokenizer": "eng_Latn", "MBart50Tokenizer": "en_XX", "MBartTokenizer": "en_XX"}


def content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _class_of(settings: Mapping[str, Any]) -> str:
    return (settings.get("tokenizer_class") or "").removesuffix("Fast")


def follow_settings(spec: dict[str, Any], settings: Mapping[str, Any]) -> bool:
    """Applies tokenizer_config.json to a parsed definition. Says whether that changed it."""
    changes = [_set_prefix_space(spec, settings)]
    if (spec.get("normalizer") or {}).get("type") == "BertNormalizer" and "do_lower_case" in settings:
        changes.append(_set(spec["normalizer"], "lowercase", bool(settings["do_lower_case"])))
    numbered = sorted((settings.get("added_tokens_decoder") or {}).items(), key=lambda entry: int(entry[0]))
    changes += [_add(spec, token) for _, token in numbered]
    known = {token["content"] for token in spec.get("added_tokens") or []}
    named = [content(value) for key, value in settings.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        listed = settings.get(key) or []
        named += map(content, listed.values() if isinstance(listed, dict) else listed)
    new = dict.fromkeys(token for token in named if token and isinstance(token, str) and token not in known)
    return any([*changes, *(_add(spec, {"content": token, "special": True}) for token in new)])


def add_own_tokens(spec: dict[str, Any], config: TokenizerConfig) -> bool:
    special = {token["content"] for token in spec.get("added_tokens") or [] if token["special"]}
    ordinary = [{"content": token, "normalized": True} for token in config.add_tokens if token not in special]
    marked = [{"content": token, "special": True} for token in config.add_special_tokens]
    return sum(_add(spec, token) for token in ordinary + marked) > 0


def allow_special(spec: dict[str, Any], config: TokenizerConfig, where: str) -> None:
    """A token that is added but not special is matched in any text."""
    added = {token["content"]: token for token in spec.get("added_tokens") or []}
    for token in config.allow_special:
        if token not in added:
            raise ConfigError(f"{where}.allow_special: {token!r} is no special token. To add it, use add_tokens.")
        added[token]["special"] = False


def _set(holder: dict[str, Any], key: str, value: Any) -> bool:
    changed, holder[key] = holder.get(key) != value, value
    return changed


def _add(spec: dict[str, Any], token: Mapping[str, Any]) -> bool:
    added = spec["added_tokens"] = spec.get("added_tokens") or []
    if known := next((entry for entry in added if entry["content"] == token["content"]), None):
        return sum(_set(known, flag, token[flag]) for flag in _FLAGS if flag in token and flag != "normalized") > 0
    vocabulary = spec["model"]["vocab"]
    ids = vocabulary if isinstance(vocabulary, dict) else {piece: i for i, (piece, _) in enumerate(vocabulary)}
    following = max([len(ids) - 1, *(entry["id"] for entry in added)]) + 1
    flags = {flag: bool(token.get(flag)) for flag in _FLAGS}
    added.append({"id": ids.get(token["content"], following), "content": token["content"], **flags})
    return True


def _steps(part: Any) -> Iterator[dict[str, Any]]:
    if part:
        for step in part.get("pretokenizers") or part.get("normalizers") or [part]:
            yield from _steps(step) if step["type"] == "Sequence" and step is not part else [step]


def _set_prefix_space(spec: dict[str, Any], settings: Mapping[str, Any]) -> bool:
    kind, wanted = _class_of(settings), settings.get("add_prefix_space")
    if kind == "LlamaTokenizer" and spec["model"].get("byte_fallback"):
        # Its older files put a space mark before each stretch of text, and so after every special token.
        scheme = "never" if wanted is False else "always" if settings.get("legacy") else "first"
        if not spec.get("normalizer") and (spec.get("pre_tokenizer") or {}).get("prepend_scheme") == scheme:
            return False
        spec["normalizer"] = None
        spec["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        return True
    if wanted is None or kind in _PLAIN_CLASSES or kind.startswith("T5"):
        return False
    changes = []
    for step in _steps(spec.get("pre_tokenizer")):
        if step["type"] == "ByteLevel" and (wanted or step.get("use_regex", True)):
            changes.append(_set(step, "add_prefix_space", bool(wanted)))
        elif step["type"] == "Metaspace" and not wanted:
            step.pop("add_prefix_space", None)
            changes.append(_set(step, "prepend_scheme", "never"))
    return any(changes)


Markers = tuple[tuple[int, ...], tuple[int, ...]]


def language_markers(
    settings: Mapping[str, Any], config: TokenizerConfig, vocabulary: Mapping[str, int], eos: int | None, where: str
) -> tuple[Markers, Markers] | None:
    """The start and end of a source and of a target, for tokenizers that name each text's language."""
    kind = _class_of(settings)
    if kind not in _TRANSLATORS or eos is None:
        if config.src_lang or config.tgt_lang:
            raise ConfigError(f"{where}: src_lang and tgt_lang are for NLLB's and mBART's tokenizers. Use a template.")
        return None
    source = config.src_lang or settings.get("src_lang") or _TRANSLATORS[kind]
    target = config.tgt_lang or settings.get("tgt_lang")

    def markers(key: str, language: str) -> Markers:
        if language not in vocabulary:
            raise ConfigError(f"{where}.{key}: {language!r} is not among the tokenizer's languages.")
        code = vocabulary[language]
        return ((), (eos, code)) if kind == "MBartTokenizer" or settings.get("legacy_behaviour") else ((code,), (eos,))

    return markers("src_lang", source), markers("tgt_lang", target) if target else ((), ())
