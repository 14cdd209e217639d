"""Finds the assistant's turns in a rendered chat.

A turn lies between the words of the messages around it, so it never holds any of those. It starts where the generation
prompt would end, and ends with the token that the template ends such turns with.
"""

import re
from bisect import bisect_right
from collections.abc import Collection
from functools import cached_property
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from raypack.tokenize.chat.capabilities import HOLE, QUESTION, TemplateCapabilities
from raypack.tokenize.chat.endings import Ending, Endings
from raypack.tokenize.chat.messages import BadChat, Message
from raypack.tokenize.chat.template import GENERATION_MARK, ChatTemplate

MARK = re.compile(r"5f1c9be7m(\d+)([az])")
ANSWER_TAIL = 24  # characters, by which the end of an answer is found
_INNER_WORDS = re.compile(r"(?<=\S)\s.*\s(?=\S)|(?<=\S)\s(?=\S)", re.S)


Span = tuple[int, int]
Tools = list[Any] | None

_ANSWER = {"role": "assistant", "content": HOLE}


class Anchors(NamedTuple):
    """The places in a rendered chat where each message's words begin and end."""

    messages: list[Message]  # with the marks
    marks: list[tuple[int, int, bool]]  # in the text's order: the place, the message, and whether its words end there


class Turns(NamedTuple):
    """The span of each message in a rendered chat."""

    spans: dict[int, list[Span]]  # by the assistant's message
    words: list[tuple[int, Span]]  # the other messages' words, where they were sought
    closing: str = ""  # the stop token that the text lacks at its end; the last span counts on it


class TurnFinder:
    """Finds the assistant's turns in what one template renders."""

    def __init__(self, template: ChatTemplate, controls: re.Pattern[str], stops: Collection[str]) -> None:
        self.template, self.capabilities = template, TemplateCapabilities(template)
        self.controls = controls
        self.endings = Endings(self.capabilities, controls, stops)

    def anchors(self, text: str, messages: list[Message], tools: Tools, prompting: bool = False) -> Anchors:
        anchors = find_anchors(self.template, text, messages, tools, prompting)
        shown = {index for _, index, _ in anchors.marks}
        for index, (message, marked) in enumerate(zip(messages, anchors.messages, strict=True)):
            has_words = marked != message and str(message["content"]).strip()
            if index not in shown and message["role"] != "assistant" and has_words:
                raise LeftOut(f"message {index + 1}, whose role is {message['role']!r}")
        return anchors

    def find(self, text: str, messages: list[Message], tools: Tools) -> Turns:
        tagged = self._tagged(text, messages, tools) if self.template.has_generation_tags else []
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        try:
            turns = self._between_anchors(text, messages, tools)
        except BadChat as error:
            if isinstance(error, LeftOut) or len(tagged) != len(answers) or not tagged:
                raise
            return Turns({turn: [span] for turn, span in zip(answers, tagged, strict=True)}, [])
        turns = _by_tags(turns, tagged) if tagged and answers else turns
        words = [(index, (first, last)) for index, (first, last) in turns.words if first < last]
        for turn, spans in turns.spans.items():
            for start, stop in spans:
                after = bisect_right(words, start, key=lambda entry: entry[1][1])
                if after < len(words) and max(start, words[after][1][0]) < stop:
                    raise BadChat(f"the chat template puts message {words[after][0] + 1} inside the assistant's turn")
            if not _shows_calls("".join(text[start:stop] for start, stop in spans), messages[turn]):
                raise LeftOut(f"tool calls of message {turn + 1}")
        return turns

    def last_turn(self, text: str, prompt: str, messages: list[Message]) -> Turns | None:
        """What `find` gives for an answer that follows a user's message and ends the chat, with no further rendering.

        `prompt` is Jinja's text before the answer. It gives None unless both texts are plainly what that needs.
        """
        if self.template.has_generation_tags or not self._generation_header or len(messages) < 2:
            return None
        question, answer = (message.get("content") for message in messages[-2:])
        if messages[-2]["role"] != "user" or type(question) is not str or type(answer) is not str:
            return None
        history, question, answer = prompt.removesuffix(self._generation_header), question.strip(), answer.strip()
        if not (question and answer and history.endswith(question) and text.startswith(history)):
            return None
        header = next((header for header in self._headers_after_user if text.startswith(header, len(history))), None)
        ending, tail = self.endings.of("tool_calls" in messages[-1], None), answer[-ANSWER_TAIL:]
        if header is None or not ending.stop or (words := text.rfind(tail, start := len(history) + len(header))) < 0:
            return None
        end = _end(text, start, words + len(tail), len(text), ending, is_last=True)
        if end is None or not _shows_calls(text[start:end], messages[-1]):
            return None
        return Turns({len(messages) - 1: [(start, end)]}, [], ending.stop if end > len(text) else "")

    def _tagged(self, text: str, messages: list[Message], tools: Tools) -> list[Span]:
        parts = self.template.render(messages, tools, mark=GENERATION_MARK).split(GENERATION_MARK)
        if "".join(parts) != text:
            return []
        spans, position = [], 0
        for before, inside in zip(parts[::2], parts[1::2], strict=False):
            spans.append((position + len(before), position + len(before) + len(inside)))
            position = spans[-1][1]
        return spans

    def _between_anchors(self, text: str, messages: list[Message], tools: Tools) -> Turns:
        anchors = self.anchors(text, messages, tools)
        others = [mark for mark in anchors.marks if messages[mark[1]]["role"] != "assistant"]
        ends = {index: place for place, index, _ in anchors.marks}
        words = [(one[1], (one[0], two[0])) for one, two in pairwise(others) if two[2]]
        spans: dict[int, list[Span]] = {}
        closing, stop = "", 0
        for role, run in groupby(range(len(messages)), lambda index: messages[index]["role"]):
            turns = list(run)
            if role != "assistant":
                before = [ends[index] for index in turns if index in ends] if turns[-1] in ends else []
                continue
            start = self._start(text, messages, anchors, tools, turns[0], max(before) if turns[0] and before else None)
            following_mark = bisect_right(others, start, key=lambda mark: mark[0])
            limit = others[following_mark][0] if following_mark < len(others) else len(text)
            for turn in turns:
                following = messages[turn + 1]["role"] if turn + 1 < len(messages) else None
                ending = self.endings.of("tool_calls" in messages[turn], following)
                words_end = ends[turn] if start <= ends.get(turn, -1) <= limit else start
                bound = limit if turn == turns[-1] else ends.get(turn + 1, limit)
                if start < stop or (end := _end(text, start, words_end, bound, ending, turn == turns[-1])) is None:
                    raise BadChat(
                        f"cannot tell where the chat template puts message {turn + 1}, the assistant's. "
                        "Put {% generation %} tags around the assistant's turns in the template, or set train_on: all"
                    )
                closing = ending.stop or "" if end > len(text) else ""
                spans[turn], stop = [(start, end)], end
                start = end + self._header_length(text[end:limit], end > words_end) if turn != turns[-1] else end
        return Turns(spans, words, closing)

    def _start(
        self, text: str, messages: list[Message], anchors: Anchors, tools: Tools, turn: int, anchor: int | None
    ) -> int:
        """`anchor` is where the words before the turn end. Only the messages just before it are rendered."""
        if anchor is None:
            return self.endings.shared(self.prompt(messages[:turn], tools), text)
        if messages[turn - 1]["role"] == "user":
            for header in self._headers_after_user:
                if text.startswith(header, anchor):
                    return anchor + len(header)
        first = turn - 1
        while first and messages[first]["role"] == "tool":
            first -= 1
        context = anchors.messages[first:turn]
        if context[0]["role"] == "assistant":  # some templates put a call's words behind its result
            context = [QUESTION, *self.capabilities.suited([context[0] | {"content": ""}]), *context[1:]]
        parts = MARK.split(self.prompt(context, tools))
        if len(parts) == 1:
            context = anchors.messages[:turn]
            parts = MARK.split(self.prompt(context, tools))
        header = parts[-1]
        if not text.startswith(header, anchor):  # the prompt opens or closes reasoning, and this turn does otherwise
            earlier = self.capabilities.attempt([*context, _ANSWER, QUESTION], tools).partition(HOLE)
            header = MARK.split(earlier[0])[-1] if earlier[1] else header
        return anchor + self.endings.shared(header, text[anchor : anchor + len(header) + 100])

    @cached_property
    def _headers_after_user(self) -> list[str]:
        """The generation prompt, and what stands before an earlier turn's words."""
        asked = [QUESTION | {"content": "5f1c9be7m0z"}]
        earlier = self.capabilities.attempt([*asked, _ANSWER, QUESTION]).partition(HOLE)
        splits = [MARK.split(text) for text in (self.prompt(asked, None), earlier[0] if earlier[1] else "")]
        return [parts[-1] for parts in splits if len(parts) > 1 and parts[-1]]

    @cached_property
    def _generation_header(self) -> str:
        """What follows a user's words in a generation prompt. It is empty if the template knows no such prompt."""
        asked = [QUESTION | {"content": HOLE}]
        prompt = self.capabilities.attempt(asked, prompting=True)
        return prompt.partition(HOLE)[2] if prompt != self.capabilities.attempt(asked) else ""

    def prompt(self, messages: list[Message], tools: Tools) -> str:
        """The text from which the model would write the next turn."""
        prompt = self.capabilities.attempt(messages, tools, prompting=True)
        is_usual = messages and messages[-1]["role"] == "user" and prompt.endswith(self._generation_header or HOLE)
        if is_usual or prompt != self.capabilities.attempt(messages, tools):
            return prompt
        # The template knows no generation prompt, so all but white space before a turn's words is its header.
        head = self.capabilities.attempt([*messages, _ANSWER], tools).partition(HOLE)[0]
        return prompt if not head or (head.startswith(prompt) and head[len(prompt) :].isspace()) else head

    def _header_length(self, text: str, stopped: bool) -> int:
        """Between two turns of the assistant's, which some templates join without a stop token or a header."""
        prompt = self.prompt([QUESTION], None).rpartition(QUESTION["content"])[2]
        headers = [prompt[cut:] for cut in range(len(prompt))]
        skipped = len(text) - len(text.lstrip())
        shared = max((self.endings.shared(header, text[skipped:]) for header in headers), default=0)
        return skipped + shared if shared and (stopped or self.controls.match(text, skipped)) else 0


class LeftOut(BadChat):
    """The chat template would omit a part of a chat."""

    def __init__(self, what: str) -> None:
        super().__init__(f"the chat template would leave out {what}; give one that shows all of the chat")


def _shows_calls(text: str, turn: Message) -> bool:
    names = [call.get("function", call).get("name") for call in turn.get("tool_calls", ())]
    return all(text.count(name) >= names.count(name) for name in names if isinstance(name, str))


def _end(text: str, start: int, words_end: int, limit: int, ending: Ending, is_last: bool) -> int | None:
    """Finds the end of a turn that lies before `limit`.

    A stop token may also stand inside a turn, after its reasoning.
    """
    if ending.missing and ending.stop:
        return len(text) + len(ending.stop)
    if ending.stop and not is_last:
        found = text.find(ending.stop, words_end, limit)
        return found + len(ending.stop) if found >= 0 else words_end
    if ending.stop:
        found = limit
        for _ in range(1 + ending.after.count(ending.stop)):
            found = text.rfind(ending.stop, words_end, max(found, 0))
        return found + len(ending.stop) if found >= 0 else None
    if is_last and text.endswith(ending.after, words_end, limit):
        return limit - len(ending.after)
    return words_end if words_end > start else None


def _by_tags(turns: Turns, tagged: list[Span]) -> Turns:
    """The template's own tags decide, but a turn always takes its stop token."""
    starts = {turn: span[0][0] for turn, span in turns.spans.items()}
    spans: dict[int, list[Span]] = {turn: [] for turn in starts}
    for start, stop in tagged:
        spans[max((turn for turn in starts if starts[turn] < stop), default=min(starts))].append((start, stop))
    for turn, span in spans.items():
        if span and span[-1][1] < (end := turns.spans[turn][0][1]):
            span[-1] = span[-1][0], end
    return turns._replace(spans=spans)


def find_anchors(template: ChatTemplate, text: str, messages: list[Message], tools: Any, prompting: bool) -> Anchors:
    """Finds where each message's words lie in a rendered chat.

    The chat is rendered again with marks around the words. If that gives the same text but for the marks, they show the
    places, however the template trims, escapes or moves the messages. A template may test whether words are empty, or
    how they start or end, so there are three ways to mark them.
    """
    for empty, inward in ((True, False), (False, False), (False, True)):
        marked = [_marked_message(message, index, empty, inward) for index, message in enumerate(messages)]
        try:
            parts = MARK.split(template.render(marked, tools, prompting))
        except BadChat:
            continue
        if "".join(parts[::3]) == text:
            marks, place = [], 0
            for before, index, side in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
                marks.append((place := place + len(before), int(index), side == "z"))
            return Anchors(marked, marks)
    raise BadChat(
        "cannot tell where the chat template puts the messages. "
        "Put {% generation %} tags around the assistant's turns in the template, or set train_on: all"
    )


def _marked_message(message: Message, index: int, empty: bool, inward: bool) -> Message:
    """The assistant's words get only an end mark: templates cut reasoning from their start."""
    answer = message["role"] == "assistant"
    start, end = "" if answer else f"5f1c9be7m{index}a", f"5f1c9be7m{index}z"

    def marked(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(marked, value))
        if isinstance(value, dict):
            if value.get("type") == "text":
                return value | {"text": marked(value.get("text"))}
            return {marked(key): marked(item) for key, item in value.items()}
        if not isinstance(value, str) or not (value.strip() or (empty and not answer)) or (answer and inward):
            return value
        first = len(value) - len(value.lstrip())
        stop = max(len(value.rstrip()), first)
        if inward:
            first, stop = match.span() if (match := _INNER_WORDS.search(value)) else (first, first)
        return f"{value[:first]}{start}{value[first:stop]}{end}{value[stop:]}"

    return message | {"content": marked(message["content"])} if "content" in message else message
