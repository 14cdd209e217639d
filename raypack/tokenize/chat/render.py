"""Fields of `kind: chat`: each record is rendered, then the chats are tokenized in batches and masked."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from raypack.config.schema import FieldConfig, PromptTemplate
from raypack.core.chunk import Column, Records
from raypack.core.ragged import Ragged
from raypack.errors import ConfigError
from raypack.tokenize.chat.messages import BadChat, Message, read_messages, read_tools, without_nulls
from raypack.tokenize.engines.engine import ALIAS_STEM, Specials, alias, any_of
from raypack.tokenize.fields.masks import trained_mask
from raypack.tokenize.fields.text import Problems, fill, is_unicode
from raypack.tokenize.strings import strings
from raypack.tokenize.tokenizer import SLICE_BYTES, Tokenizer

if TYPE_CHECKING:
    from raypack.tokenize.chat.turns import TurnFinder

ARROW_ROWS = 1024  # turned into Python objects at a time
_USUAL_ROLES = {"system", "developer", "user", "tool"}
_HIDDEN = re.compile(r"5f1c9be7typed(\d+)z")
_renderers: dict[str, "Renderer"] = {}


class Rendered(NamedTuple):
    text: str = ""
    spans: tuple[tuple[int, int], ...] = ()  # of characters to train on
    specials: Specials = "token"


class Renderer:
    """Turns one chat into text in which only the template's special tokens count as such."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        from raypack.tokenize.chat.template import ChatTemplate  # Jinja is imported only for chats
        from raypack.tokenize.chat.turns import TurnFinder

        added = [token for token in tokenizer.added_tokens if token.strip()]
        ends = [tokenizer.template_tokens["eos_token"]] if "eos_token" in tokenizer.template_tokens else []
        control_tokens = any_of([*tokenizer.special_tokens, *added, *ends])
        self.finders = {
            name: TurnFinder(ChatTemplate(source, tokenizer.template_tokens), control_tokens)
            for name, source in tokenizer.chat_templates.items()
        }
        self._ids = tokenizer.special_tokens if tokenizer.special_text == "text" else {}
        self._tokens = {token_id: token for token, token_id in self._ids.items()}
        self._special = any_of(self._ids)

    def finder(self, tools: bool) -> "TurnFinder":
        return self.finders["tool_use" if tools and "tool_use" in self.finders else "default"]

    def render(self, prompt: list[Message], reply: list[Message], tools: list[Any] | None, train_on: str) -> Rendered:
        finder = self.finder(tools is not None)
        messages = [self._suited(message, finder) for message in prompt + reply]
        typed = self._spells_special([messages, tools])
        if typed:
            messages, tools = self._hide(messages), self._hide(tools)
        text = finder.template.render(messages, tools)
        if not is_unicode(text):
            raise BadChat("it holds a lone surrogate, which is not Unicode text")
        spans = _trained_spans(finder, text, messages, tools, len(prompt), train_on)
        if not typed:
            return Rendered(text, tuple(spans))
        if ALIAS_STEM in text:
            raise BadChat(f"it holds {ALIAS_STEM!r}, which raypack reserves")
        moved = tuple((len(self._reveal(text[:start])), len(self._reveal(text[:stop]))) for start, stop in spans)
        return Rendered(self._reveal(text), moved, "alias")

    def _suited(self, message: Message, finder: "TurnFinder") -> Message:
        if message.get("tool_calls") and "tool_calls" not in finder.template.source:
            raise BadChat("it has tool calls, which the chat template would leave out; give one that shows them")
        parts = message.get("content")
        if not isinstance(parts, list):
            return message
        joined = "".join(part["text"] for part in parts)
        # Parts that spell a special token only together must be seen together.
        return message if finder.takes_parts and not self._special.search(joined) else message | {"content": joined}

    def _spells_special(self, value: Any) -> bool:
        texts, pending = [], [value]
        for item in pending:
            if isinstance(item, str):
                texts.append(item)
            elif isinstance(item, dict):
                pending += (*item, *item.values())
            elif isinstance(item, (list, tuple)):
                pending += item
        return self._special.search("\0".join(texts)) is not None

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


def _trained_spans(
    finder: "TurnFinder", text: str, messages: list[Message], tools: Any, in_prompt: int, train_on: str
) -> list[tuple[int, int]]:
    turns = [index for index in range(in_prompt, len(messages)) if messages[index]["role"] == "assistant"]
    if train_on == "all":
        if in_prompt == 0:
            return [(0, len(text))]
        if turns[:1] == [in_prompt]:
            return [(finder.find(text, messages, tools, turns)[0][0], len(text))]
        prompt = finder.template.render(messages[:in_prompt], tools)
        if not text.startswith(prompt):
            raise BadChat("cannot tell where the chat template ends the prompt; set train_on: assistant")
        return [(len(prompt), len(text))]
    if turns:
        return finder.find(text, messages, tools, turns[-1:] if train_on == "last" else turns)
    if strange := sorted({message["role"] for message in messages[in_prompt:]} - _USUAL_ROLES):
        raise BadChat(f"no message has the role assistant, so nothing would be trained on; is it {strange[0]!r}?")
    return []


def _renderer(tokenizer: Tokenizer) -> Renderer:
    if tokenizer.fingerprint not in _renderers:
        _renderers[tokenizer.fingerprint] = Renderer(tokenizer)
    return _renderers[tokenizer.fingerprint]


def check_chat_field(name: str, field: FieldConfig, tokenizer: Tokenizer, where: str) -> None:
    from jinja2 import TemplateSyntaxError

    if "default" not in tokenizer.chat_templates:
        raise ConfigError(
            f"fields.{name}: {tokenizer.name} has no chat template. Give a file in {where}.chat_template."
        )
    try:
        renderer = _renderer(tokenizer)
    except TemplateSyntaxError as error:
        raise ConfigError(f"{where}.chat_template, line {error.lineno}: {error.message}") from None
    if field.tools and "tools" not in renderer.finder(tools=True).template.source:
        raise ConfigError(
            f"fields.{name}.tools: the chat template would leave the tools out. "
            f"Give one that shows them in {where}.chat_template, or remove this key."
        )


def encode_chats(
    records: Records, name: str, field: FieldConfig, tokenizer: Tokenizer, problems: Problems
) -> tuple[Ragged, Ragged]:
    """Each record's ids and mask, which are empty where it has no chat or a bad one."""
    parts = [(Ragged.from_lists([]), Ragged.from_lists([], bool))]
    batch, size = [], 0
    for index, chat in enumerate(_render_all(records, name, field, _renderer(tokenizer), problems), 1):
        batch.append(chat)
        size += len(chat.text)
        if size >= SLICE_BYTES or index == len(records.ids):
            parts.append(_encode(batch, tokenizer))
            for number in _forged(batch, parts[-1][0], tokenizer):
                reason = "it spells a special token that this tokenizer cannot write as ordinary tokens"
                problems.setdefault(index - len(batch) + number, f"field {name}: {reason}")
            batch, size = [], 0
    ids, mask = map(Ragged.concat, zip(*parts, strict=True))
    return ids, mask


def _render_all(
    records: Records, name: str, field: FieldConfig, renderer: Renderer, problems: Problems
) -> Iterator[Rendered]:
    nothing = [None] * len(records.ids)
    prompts: Column = nothing
    if isinstance(field.prompt, PromptTemplate):
        texts = fill(records, field.prompt.template, problems)[0].to_pylist()
        prompts = [text and [{"role": "user", "content": text}] for text in texts]
    elif field.prompt:
        prompts = records.columns[field.prompt]
    columns = (prompts, records.columns[field.column or name], records.columns[field.tools] if field.tools else nothing)
    for index, (asked, given, tools) in enumerate(zip(*map(_values, columns), strict=True)):
        try:
            prompt = read_messages(asked, "user")
            reply = read_messages(given, "assistant" if field.prompt else None)
            if prompt and reply[: len(prompt)] == prompt:
                reply = reply[len(prompt) :]  # many preference sets repeat the prompt in each answer
            empty = not reply or (field.prompt and not prompt)
            yield Rendered() if empty else renderer.render(prompt, reply, read_tools(tools), field.train_on)
        except (BadChat, RecursionError) as error:
            problems.setdefault(index, f"field {name}: {error}")
            yield Rendered()


def _values(column: Column) -> Iterator[Any]:
    if isinstance(column, list):
        yield from column
    else:
        for start in range(0, len(column), ARROW_ROWS):
            yield from without_nulls(column.slice(start, ARROW_ROWS).to_pylist(maps_as_pydicts="lossy"))


def _encode(chats: list[Rendered], tokenizer: Tokenizer) -> tuple[Ragged, Ragged]:
    order, ids, masks = [], [], []
    for specials in sorted({chat.specials for chat in chats}):
        chosen = [index for index, chat in enumerate(chats) if chat.specials == specials]
        texts = strings([chats[index].text for index in chosen])
        spans = [(row, *span) for row, index in enumerate(chosen) for span in _byte_spans(chats[index])]
        ids.append(tokenizer.encode(texts, specials))
        masks.append(trained_mask(tokenizer, specials, texts, ids[-1], np.array(spans, np.int64).reshape(-1, 3)))
        order += chosen
    if len(ids) == 1:
        return ids[0], masks[0]
    return Ragged.concat(ids).take(np.argsort(order)), Ragged.concat(masks).take(np.argsort(order))


def _byte_spans(chat: Rendered) -> Iterator[tuple[int, int]]:
    character = byte = 0
    for start, stop in chat.spans:
        first = byte + len(chat.text[character:start].encode())
        character, byte = stop, first + len(chat.text[start:stop].encode())
        yield first, byte


def _forged(chats: list[Rendered], ids: Ragged, tokenizer: Tokenizer) -> Iterator[int]:
    """Chats with more special tokens than the template wrote. Unigram models, as T5's, find them in plain text."""
    special = [token_id for token_id in tokenizer.special_tokens.values() if token_id != tokenizer.unknown_id]
    for index, chat in enumerate(chats):
        if chat.specials == "alias" and np.isin(ids[index], special).sum() > chat.text.count(ALIAS_STEM):
            yield index
