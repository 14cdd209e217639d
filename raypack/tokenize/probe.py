"""Chooses a tokenizer's engine by trying the fast ones against the reference on awkward strings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from raypack.errors import ConfigError
from raypack.tokenize.engines.checked import in_contexts
from raypack.tokenize.engines.engine import Specials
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
