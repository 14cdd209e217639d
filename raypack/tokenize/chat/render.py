"""One chat as text, with the spans to train on."""

import json
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from raypack.config.schema import FieldConfig
from raypack.errors import ConfigError
from raypack.tokenize.chat.habits import in_parts
from raypack.tokenize.chat.messages import BadChat, Message, weight_of, words_of
from raypack.tokenize.chat.template import ChatTemplate
from raypack.tokenize.chat.turns import LeftOut, Span, Tools, TurnFinder, Turns
from raypack.tokenize.engines.engine import ALIAS_STEM, Specials, alias, any_of
from raypack.tokenize.fields.text import excerpt, is_unicode
from raypack.tokenize.tokenizer import Tokenizer

Warn = Callable[[str, str], None]  # takes the kind, and what to say

_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "function", "tool_response"}
_HIDDEN = re.compile(r"5f1c9be7typed(\d+)z")
_TAG_OR_WORD = re.compile(r"</?[^<>\s]+>|\[/?[A-Z_]+\]|(\w+)")


class Rendered(NamedTuple):
    text: str = ""
    spans: tuple[Span, ...] = ()  # of characters to train on
    specials: Specials = "token"


class Renderer:
    """Turns a field's chats into text in which only the template's special tokens count as such."""

    def __init__(self, name: str, field: FieldConfig, tokenizer: Tokenizer) -> None:
        self._name, self._field = name, field
        self._templates = {
            key: ChatTemplate(source, tokenizer.template_tokens) for key, source in tokenizer.chat_templates.items()
        }
        self._stops = field.stop_tokens or tokenizer.stop_tokens
        added = [token for token in tokenizer.added_tokens if token.strip()]
        ends = [tokenizer.template_tokens["eos_token"]] if "eos_token" in tokenizer.template_tokens else []
        self._controls = any_of([*tokenizer.special_tokens, *added, *ends, *self._stops])
        self._ids = tokenizer.special_tokens if tokenizer.special_text == "text" else {}
        self._tokens = {token_id: token for token, token_id in self._ids.items()}
        self._special = any_of(self._ids)
        self._finder = lru_cache(maxsize=64)(self._new_finder)

    def check(self, where: str) -> None:
        """Refuses keys that the template would pass over."""
        source = self._templates.get("tool_use", self._templates["default"]).source
        if self._field.tools and "tools" not in source:
            raise ConfigError(
                f"fields.{self._name}.tools: the chat template would leave the tools out. "
                f"Give one that shows them in {where}.chat_template, or remove this key."
            )
        for key in self._field.template_args:
            if not self._reads(key):
                raise ConfigError(f"fields.{self._name}.template_args: the chat template takes no argument {key!r}.")

    def _reads(self, argument: str) -> bool:
        own = argument in ("messages", "tools", "add_generation_prompt")
        return not own and any(re.search(rf"\b{re.escape(argument)}\b", t.source) for t in self._templates.values())

    def _new_finder(self, has_tools: bool, arguments: str) -> TurnFinder:
        template = self._templates["tool_use" if has_tools and "tool_use" in self._templates else "default"]
        given = self._field.template_args | json.loads(arguments or "{}")
        return TurnFinder(template.with_arguments(given), self._controls, self._stops)

    def render(
        self, prompt: list[Message], reply: list[Message], tools: Tools, arguments: Mapping[str, Any], warn: Warn
    ) -> Rendered:
        if unread := [key for key in arguments if not self._reads(key)]:
            warn("unread_template_argument", f"the chat template takes no argument {unread[0]!r}, so it has no effect.")
        own = json.dumps(self._hide(arguments), default=str) if arguments else ""
        finder = self._finder(tools is not None, own)
        prompt, reply = (finder.habits.suited(messages) for messages in (prompt, reply))
        messages = [self._with_words(message, finder) for message in prompt + reply]
        typed = self._typed([messages, tools, arguments])
        if typed:
            messages, tools = self._hide(messages), self._hide(tools)
            warn("special_text", typed)
        text = finder.template.render(messages, tools, self._field.generation_prompt)
        if not is_unicode(text):
            raise BadChat("it holds a lone surrogate, which is not Unicode text")
        spans: list[Span] = []
        if self._field.generation_prompt:
            _check_prompt(finder, text, messages, tools)
        else:
            text, spans = self._trained(finder, text, messages, tools, len(prompt), warn)
        if not typed:
            return Rendered(text, tuple(spans))
        if ALIAS_STEM in text:
            raise BadChat(f"it holds {ALIAS_STEM!r}, which raypack reserves")
        moved = tuple((len(self._reveal(text[:start])), len(self._reveal(text[:stop]))) for start, stop in spans)
        return Rendered(self._reveal(text), moved, "alias")

    def _trained(
        self, finder: TurnFinder, text: str, messages: list[Message], tools: Tools, in_prompt: int, warn: Warn
    ) -> tuple[str, list[Span]]:
        """The text, with a stop token if its last turn lacked one, and its spans to train on."""
        train_on, later = self._field.train_on, range(in_prompt, len(messages))
        weights = {
            index: weight_of(messages[index])
            for index in later
            if len(messages[index]) > 2 or type(messages[index].get("content")) is list
        }
        trained = [index for index in later if messages[index]["role"] == "assistant" and weights.get(index, 1)]
        if odd := [weight for weight in weights.values() if weight not in (0, 1)]:
            warn(
                "turn_weight",
                f"a turn has the weight {odd[0]:g}, and is trained on in full. Only 0 and 1 are honoured.",
            )
        try:
            turns = finder.find(text, messages, tools)
        except BadChat as error:
            if train_on != "all" or in_prompt or isinstance(error, LeftOut) or not all(weights.values()):
                raise
            return text, [(0, len(text))]
        if self._field.eos is not True:  # else the EOS ends the last turn
            text += turns.closing
        trained = trained[-1:] if train_on == "last" else trained
        for calls in {"tool_calls" in messages[turn] for turn in trained} if self._field.eos is not True else ():
            self._check_stop(finder.endings.of(calls, None).stop, warn)
        if trained and not turns.verbatim:
            _check_words(
                "".join(text[start:stop] for start, stop in turns.spans[trained[-1]]), messages[trained[-1]], warn
            )
        if train_on == "all":
            left_out = [index for index, weight in weights.items() if not weight]
            return text, _all_but(text, turns, _prompt_end(finder, text, messages, tools, turns, in_prompt), left_out)
        if strange := sorted({messages[index]["role"] for index in later} - _USUAL_ROLES):
            if not turns.spans:
                raise BadChat(
                    f"no message has the role assistant, so nothing would be trained on; is it {strange[0]!r}?"
                )
            warn("unknown_role", f"the role {strange[0]!r} is not trained on. If it is the model's, call it assistant.")
        return text, [(start, min(stop, len(text))) for turn in trained for start, stop in turns.spans[turn]]

    def _check_stop(self, stop: str | None, warn: Warn) -> None:
        if stop is None or (self._stops and stop not in self._stops):
            found = f"in {stop}, and generation stops only at {', '.join(self._stops)}" if stop else "in no token"
            warn(
                "no_stop_token",
                f"the assistant's turns end {found}, so the model may not stop. Set fields.{self._name}.stop_tokens if "
                f"you will stop at another token, or fields.{self._name}.eos: true.",
            )

    def _with_words(self, message: Message, finder: TurnFinder) -> Message:
        """Its words as a string or as parts, whichever the template reads."""
        parts = message.get("content")
        if isinstance(parts, str):
            return message if finder.habits.takes_strings else in_parts(message)
        if not isinstance(parts, list) or message["role"] == "tool_call":
            return message
        joined = words_of(message)
        # Parts that spell a special token only together must be seen together.
        if finder.habits.takes_parts and not self._special.search(joined):
            return message
        weight = weight_of(message)
        return self._with_words(message | {"content": joined} | ({} if weight == 1 else {"weight": weight}), finder)

    def _typed(self, value: Any) -> str | None:
        """The first special token that the record spells."""
        texts, pending = [], [value]
        for item in pending:
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, dict):
                pending += (*item, *item.values())
            elif isinstance(item, (list, tuple)):
                pending += item
        return match[0] if (match := self._special.search("\0".join(texts))) else None

    def _hide(self, value: Any) -> Any:
        """Swaps each typed special token for letters and digits, which a template's filters pass unchanged."""
        if isinstance(value, str):
            return self._special.sub(lambda match: f"5f1c9be7typed{self._ids[match[0]]}z", value)
        if isinstance(value, dict):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return [self._hide(item) for item in value] if isinstance(value, list | tuple) else value

    def _reveal(self, text: str) -> str:
        text = self._special.sub(lambda match: alias(match[0]), text)
        return _HIDDEN.sub(lambda match: self._tokens.get(int(match[1]), match[0]), text)


def _check_words(turn: str, message: Message, warn: Warn) -> None:
    given = _TAG_OR_WORD.findall(f"{message.get('reasoning_content') or ''} {words_of(message)}")
    kept = set(re.findall(r"\w+", turn))
    if lost := next((word for word in given if word not in kept and word not in turn), None):
        warn(
            "words_removed",
            f"the chat template removes words from the last trained turn, from {excerpt(lost)} on, as many do with "
            "reasoning. To train on them, give a template that keeps them, or template_args.",
        )


def _check_prompt(finder: TurnFinder, text: str, messages: list[Message], tools: Tools) -> None:
    if messages[-1]["role"] == "assistant":
        raise BadChat("it ends with the assistant's turn, so no generation prompt can follow")
    try:
        finder.anchors(text, messages, tools, prompting=True)
    except LeftOut:
        raise
    except BadChat:
        pass  # there is no turn to find


def _prompt_end(finder: TurnFinder, text: str, messages: list[Message], tools: Tools, turns: Turns, count: int) -> int:
    if turns.spans.get(count):
        return turns.spans[count][0][0] if count else 0
    prompt = finder.template.render(messages[:count], tools) if count else ""
    if not text.startswith(prompt):
        raise BadChat("cannot tell where the chat template ends the prompt; set train_on: assistant")
    return len(prompt)


def _all_but(text: str, turns: Turns, start: int, left_out: list[int]) -> list[Span]:
    gaps = [span for index in left_out for span in turns.spans.get(index, [])]
    gaps += [span for index, span in turns.words if index in left_out]
    edges = [start, *(min(max(edge, start), len(text)) for gap in sorted(gaps) for edge in gap), len(text)]
    return list(zip(edges[::2], edges[1::2], strict=True))
