"""Renders one chat as text, with the spans to train on."""

import json
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from raypack.config.schema import FieldConfig
from raypack.errors import ConfigError
from raypack.tokenize.chat.capabilities import QUESTION, in_parts
from raypack.tokenize.chat.frames import Frame, placeholders
from raypack.tokenize.chat.lost_words import LostWord, first_lost
from raypack.tokenize.chat.messages import PARTLY_MASKED, PLAIN_ROLES, BadChat, Chat, Message, Warn, weight_of, words_of
from raypack.tokenize.chat.separate import Rendering, separate
from raypack.tokenize.chat.template import ChatTemplate
from raypack.tokenize.chat.turns import LeftOut, Span, Tools, TurnFinder, Turns
from raypack.tokenize.engines.engine import ALIAS_STEM, Specials, alias, any_of
from raypack.tokenize.fields.text import excerpt, is_unicode
from raypack.tokenize.tokenizer import Tokenizer

_USUAL_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "function", "tool_response"}
_ROLE_AND_CONTENT = itemgetter("role", "content")
MOST_FRAMED_MESSAGES = 128  # a frame costs as much as a chat, and few longer chats would share one
_HIDDEN = re.compile(r"5f1c9be7typed(\d+)z")


class Rendered(NamedTuple):
    """One example's text."""

    text: str = ""
    spans: Sequence[Span] = ()  # of characters to train on
    specials: Specials = "token"
    frame: Frame | None = None  # in place of the spans, for a text that is this frame around these words
    words: Sequence[str] = ()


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
        self._frame = lru_cache(maxsize=1024)(self._new_frame)

    def check(self, where: str) -> None:
        """Refuses keys that the template would pass over."""
        source = self._templates.get("tool_use", self._templates["default"]).source
        if self._field.tools not in (None, "auto") and "tools" not in source:
            raise ConfigError(
                f"fields.{self._name}.tools: the chat template would leave the tools out. "
                f"Give one that shows them in {where}.chat_template, or remove this key."
            )
        for key in self._field.template_args:
            if not self._reads(key):
                raise ConfigError(f"fields.{self._name}.template_args: the chat template takes no argument {key!r}.")

    def _reads(self, argument: str) -> bool:
        is_reserved = argument in ("messages", "tools", "add_generation_prompt")
        return not is_reserved and any(
            re.search(rf"\b{re.escape(argument)}\b", t.source) for t in self._templates.values()
        )

    def _new_finder(self, has_tools: bool, arguments: str) -> TurnFinder:
        template = self._templates["tool_use" if has_tools and "tool_use" in self._templates else "default"]
        given = self._field.template_args | json.loads(arguments or "{}")
        return TurnFinder(template.with_arguments(given), self._controls, self._stops)

    def _finder_of(self, chat: Chat) -> TurnFinder:
        arguments = json.dumps(self._hide(chat.arguments), default=str) if chat.arguments else ""
        return self._finder(chat.tools is not None, arguments)

    def suited(self, chat: Chat) -> Chat:
        """The chat with the messages that the template gets, in which each of the model's turns is one message."""
        suited = self._finder_of(chat).capabilities.suited
        return chat._replace(prompt=suited(chat.prompt), reply=suited(chat.reply))

    def rewrites_turns(self) -> bool:
        """Whether the template shows a turn or its history in another way once later turns follow."""
        for has_tools in {False, "tool_use" in self._templates}:
            finder = self._finder(has_tools, "")
            for probe in _probes(*finder.capabilities.call_and_result()):
                try:
                    messages = [self._with_words(message, finder) for message in finder.capabilities.suited(probe)]
                    text, turns = finder.template.render(messages), trained_turns(messages, 0, "assistant")
                    if len(separate(finder, text, finder.find(text, messages, None), messages, None, turns)) > 1:
                        return True
                except BadChat:
                    continue
        return False

    def render(self, chat: Chat, warn: Warn) -> list[Rendered]:
        """One example or, under `turns: separate`, as many as the chat needs."""
        prompt, reply, tools, arguments = chat
        if unread := arguments and [key for key in arguments if not self._reads(key)]:
            warn(
                "unread_template_argument",
                f"the chat template takes no argument {unread[0]!r}, so it would have no effect. Mend its name, or "
                "give a template that takes it with tokenizer.chat_template: FILE.",
            )
        finder = self._finder_of(chat)
        if tools is not None and not finder.capabilities.shows_tools:
            warn(
                "unread_tools",
                "it has tool definitions, which the chat template would leave out. Give one that shows them with "
                f"tokenizer.chat_template: FILE, or set fields.{self._name}.tools: null.",
            )
        tools = tools and finder.capabilities.suited_tools(tools)
        if tools is None and not arguments and (framed := self._framed(finder, prompt + reply, len(prompt), warn)):
            return [framed]
        prompt, reply = (finder.capabilities.suited(messages) for messages in (prompt, reply))
        messages = [self._with_words(message, finder) for message in prompt + reply]
        typed = self._typed([messages, tools, arguments])
        if typed:
            messages, tools = self._hide(messages), self._hide(tools)
            warn("special_text", typed)
        if tools is None and (framed := self._framed(finder, messages, len(prompt), warn)):
            made = [framed]
        else:
            passages = self._passages(finder, messages, tools, len(prompt), warn)
            self._check_words(passages, messages, warn)
            made = [Rendered(passage.text + passage.closing, passage.spans) for passage in passages]
        return list(map(self._revealed, made)) if typed else made

    def plain_renderer(self) -> Callable[[Any], Rendered | None]:
        """Gives the shortcut for a record's own list of messages, if each has just a usual role and a string.

        It gives None for any other value. Most of a chat job's time would go on the general way's calls, so this does
        the least that still compares each chat with Jinja's rendering, and leaves the spans to be found in batches.
        """
        finder, spells_special = self._finder(False, ""), self._special.search
        render = finder.template.for_messages(self._field.generation_prompt)

        @lru_cache(maxsize=1024)
        def frame_of(roles: tuple[str, ...]) -> Frame | None:
            frame = self._frame(finder, roles, 0) if roles and set(roles) <= set(PLAIN_ROLES) else None
            return None if frame is None or frame.warnings else frame

        def rendered(messages: Any) -> Rendered | None:
            try:
                roles, words = zip(*map(_ROLE_AND_CONTENT, messages), strict=False)
                frame, joined = frame_of(roles), "\0".join(words)
                if frame is None or sum(map(len, messages)) != 2 * len(roles) or spells_special(joined):
                    return None
                text = render(messages)
            except (TypeError, KeyError, ValueError, BadChat):
                return None
            if text != frame.format % words and text != frame.format % (words := tuple(map(str.strip, words))):
                return None
            return (
                Rendered(text + frame.closing, (), "token", frame, words)
                if text.isascii() or is_unicode(text)
                else None
            )

        return rendered

    def _framed(self, finder: TurnFinder, messages: list[Message], in_prompt: int, warn: Warn) -> Rendered | None:
        """None unless the messages are plain, spell no special token, and are rendered as their frame says."""
        roles, words = [], []
        for message in messages:
            if len(message) != 2 or type(content := message.get("content")) is not str:
                return None
            if message["role"] not in PLAIN_ROLES and content.rstrip().endswith(">"):  # it may have a result's tags
                return None
            roles.append(message["role"])
            words.append(content)
        frame = self._frame(finder, tuple(roles), in_prompt)
        if frame is None or self._special.search("\0".join(words)):
            return None
        text = finder.template.render(messages, None, self._field.generation_prompt)
        if (spans := frame.spans_in(text, tuple(words))) is None or not is_unicode(text):
            return None
        for warning in frame.warnings:
            warn(*warning)
        return Rendered(text + frame.closing, spans)

    def _new_frame(self, finder: TurnFinder, roles: tuple[str, ...], in_prompt: int) -> Frame | None:
        if len(roles) > MOST_FRAMED_MESSAGES:
            return None
        messages, warnings = placeholders(roles), list[tuple[str, str]]()
        try:
            if not finder.capabilities.takes_strings or finder.capabilities.suited(messages) != messages:
                return None
            first, *others = self._passages(finder, messages, None, in_prompt, lambda *words: warnings.append(words))
        except BadChat:
            return None
        return None if others else Frame.of(len(roles), first.text, first.closing, first.spans, warnings)

    def _passages(
        self, finder: TurnFinder, messages: list[Message], tools: Tools, in_prompt: int, warn: Warn
    ) -> list[Rendering]:
        text = finder.template.render(messages, tools, self._field.generation_prompt)
        if not is_unicode(text):
            raise BadChat("it holds a lone surrogate, which is not Unicode text")
        if self._field.generation_prompt:
            _check_prompt(finder, text, messages, tools)
            return [Rendering(text, len(messages))]
        passages = self._trained(finder, text, messages, tools, in_prompt, warn)
        for passage in passages:
            passage.closing = "" if self._field.eos is True else passage.closing  # the EOS then ends the last turn
            passage.spans = sorted(
                (start, min(stop, len(passage.text + passage.closing))) for start, stop in passage.spans
            )
        return passages

    def _trained(
        self, finder: TurnFinder, text: str, messages: list[Message], tools: Tools, in_prompt: int, warn: Warn
    ) -> list[Rendering]:
        """The texts with their spans to train on."""
        train_on, later = self._field.train_on, range(in_prompt, len(messages))
        weights = {index: weight_of(messages[index]) for index in later if len(messages[index]) > 2}
        trained = trained_turns(messages, in_prompt, train_on)
        checked_turns = later if train_on == "all" else trained
        for index in checked_turns:
            if PARTLY_MASKED in messages[index] and weights[index]:
                raise BadChat(
                    f"message {index + 1} has a loss mask on a part of its turn, and raypack trains on whole turns. "
                    "Give the message one weight, or give ids and a loss mask with kind: tokens"
                )
            if weights.get(index, 1) not in (0, 1):
                warn(
                    "turn_weight",
                    f"message {index + 1} has the weight {weights[index]:g}, and would be trained on in full: a turn "
                    "is trained on or not. Give it the weight 0 or 1, if need be with input.map: module:function.",
                )
        try:
            turns = finder.find(text, messages, tools)
        except BadChat as error:
            if train_on != "all" or in_prompt or isinstance(error, LeftOut) or not all(weights.values()):
                raise
            everywhere = {turn: [(0, len(text))] for turn in trained}
            return [Rendering(text, len(messages), spans=[(0, len(text))], trained=everywhere)]
        by_turn = {turn: turns.spans[turn] for turn in trained}
        if self._field.eos is not True:
            for calls in {"tool_calls" in messages[turn] for turn in trained}:
                self._check_stop(finder.endings.of(calls, None).stop, warn)
        if train_on == "all":
            left_out = [index for index, weight in weights.items() if not weight]
            start = _prompt_end(finder, text, messages, tools, turns, in_prompt)
            spans = _all_but(text + turns.closing, turns, start, left_out)
            return [Rendering(text, len(messages), turns.closing, spans=spans, trained=by_turn)]
        if strange := sorted({messages[index]["role"] for index in later} - _USUAL_ROLES):
            if not turns.spans:
                raise BadChat(
                    f"no message has the role assistant, so nothing would be trained on; is it {strange[0]!r}?"
                )
            if unknown := [role for role in strange if role not in finder.capabilities.roles]:
                warn(
                    "unknown_role",
                    f"the chat template does not know the role {unknown[0]!r}, which would not be trained on. If it is "
                    "the model's, rename it to assistant with input.map: module:function.",
                )
        if self._field.turns == "separate":
            return separate(finder, text, turns, messages, tools, trained)
        spans = [span for turn in trained for span in turns.spans[turn]]
        return [Rendering(text, len(messages), turns.closing, spans=spans, trained=by_turn)]

    def _check_words(self, passages: list[Rendering], messages: list[Message], warn: Warn) -> None:
        """Each trained turn's words must be in the example that trains on it."""
        for passage in passages:
            text = passage.text
            turns = {
                turn: "".join(text[slice(*span)] for span in passage.trained[turn]) for turn in sorted(passage.trained)
            }
            if lost := first_lost(text, messages[: passage.messages], turns):
                where = f"the {lost.key!r} of message {lost.message + 1}, from {excerpt(lost.word)} on"
                remedy = self._remedy(lost, is_last=lost.message + 1 == len(messages))
                warn("words_removed", f"the chat template removes words from {where}. {remedy}")

    def _remedy(self, lost: LostWord, is_last: bool) -> str:
        if lost.key not in ("content", "tool_calls", "reasoning_content", "thinking") and not self._reads(lost.key):
            return "If they are reasoning, rename the key to reasoning_content with input.map: module:function."
        if not is_last and self._field.turns != "separate" and self.rewrites_turns():
            return (
                f"It rewrites earlier turns. To train on each turn with its own words, set fields.{self._name}.turns: "
                "separate, which needs a job with one sequence field, and train_on: assistant or last."
            )
        return "Give a template that shows them with tokenizer.chat_template: FILE."

    def _revealed(self, chat: Rendered) -> Rendered:
        """Turns the special tokens that the record spells into text again, and the template's special tokens into
        aliases.
        """
        if ALIAS_STEM in (text := chat.text):
            raise BadChat(f"it holds {ALIAS_STEM!r}, which raypack reserves")
        moved = [(len(self._reveal(text[:start])), len(self._reveal(text[:stop]))) for start, stop in chat.spans]
        return Rendered(self._reveal(text), moved, "alias")

    def _check_stop(self, stop: str | None, warn: Warn) -> None:
        if stop is None or (self._stops and stop not in self._stops):
            found = f"in {stop}, and generation stops only at {', '.join(self._stops)}" if stop else "in no token"
            warn(
                "no_stop_token",
                f"the assistant's turns end {found}, so the model would not learn to stop. To train on the EOS after "
                f"the last turn, set fields.{self._name}.eos: true."
                + (f" If you will stop at that token, set fields.{self._name}.stop_tokens: {[stop]}." if stop else ""),
            )

    def _with_words(self, message: Message, finder: TurnFinder) -> Message:
        """Gives a message's words as a string or as parts, whichever the template reads."""
        parts = message.get("content")
        if isinstance(parts, str):
            return message if finder.capabilities.takes_strings else in_parts(message)
        if not isinstance(parts, list) or message["role"] == "tool_call":
            return message
        joined = words_of(message)
        # Parts that spell a special token only together must be seen together.
        if finder.capabilities.takes_parts and not self._special.search(joined):
            return message
        return self._with_words(message | {"content": joined}, finder)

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


def trained_turns(messages: list[Message], in_prompt: int, train_on: str) -> list[int]:
    """The assistant's messages that carry the loss. The first `in_prompt` messages never do."""
    turns = [
        index
        for index, message in enumerate(messages[in_prompt:], in_prompt)
        if message["role"] == "assistant" and (len(message) == 2 or weight_of(message))
    ]
    return turns[-1:] if train_on == "last" else turns


def _probes(call: Message, result: Message) -> list[list[Message]]:
    """Made-up chats of several turns, with each thing that templates are known to remove or move."""
    answer, again = {"role": "assistant", "content": "Answer"}, QUESTION | {"content": "Again"}
    reasoning = {"reasoning_content": "Thought", "thinking": "Thought", "reasoning": "Thought"}
    inline = answer | {"content": "<think>\nThought\n</think>\n\nAnswer"}
    return [
        [QUESTION, answer | reasoning, again, answer | reasoning],
        [QUESTION, inline, again, inline],
        [QUESTION, call | reasoning, result, answer | reasoning, again, answer | reasoning],
        [{"role": "system", "content": "System"}, QUESTION, answer, again, answer],
    ]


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
