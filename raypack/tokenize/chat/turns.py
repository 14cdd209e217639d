"""Finds the assistant's turns in a rendered chat.

The chat is rendered again with a placeholder for a turn, and the turn is what stands in the placeholder's place.
So no search for its words can find the user's instead, and the template may rewrite the turn (trim it, strip its
reasoning) or move things between other turns (a system message, the tools).
"""

import re
from os.path import commonprefix
from typing import Any

from raypack.tokenize.chat.messages import BadChat, Message
from raypack.tokenize.chat.template import GENERATION_MARK, ChatTemplate

Span = tuple[int, int]
Tools = list[Any] | None

HOLE = "5f1c9be7hole"
_BLANK = {"role": "assistant", "content": HOLE}
_QUESTION = {"role": "user", "content": "Question"}


class TurnFinder:
    def __init__(self, template: ChatTemplate, control_tokens: re.Pattern[str]) -> None:
        self.template = template
        self._control_tokens = control_tokens
        head, _, self._last_tail = self._try([_QUESTION, _BLANK]).partition(HOLE)
        prompt = self._try([_QUESTION], prompting=True)
        # What the model writes between the generation prompt and its words, such as a space or empty reasoning.
        knows_prompt = prompt != self._try([_QUESTION]) or head[len(prompt) :].isspace()
        self._lead = head[len(prompt) :] if prompt and knows_prompt and head.startswith(prompt) else ""
        self._ends_with_token = bool(control_tokens.search(self._last_tail))
        parts = self._try([_QUESTION | {"content": [{"type": "text", "text": HOLE}]}, _BLANK])
        self.takes_parts = parts.count(HOLE) == 2 and not re.search(r"""['"]text['"]""", parts)

    def _try(self, messages: list[Message], prompting: bool = False) -> str:
        """A template may insist on a system message, or refuse one."""
        for opening in ([], [{"role": "system", "content": "System"}]):
            try:
                return self.template.render(opening + messages, prompting=prompting)
            except BadChat:
                continue
        return ""

    def find(self, text: str, messages: list[Message], tools: Tools, turns: list[int]) -> list[Span]:
        """The spans of `text` that hold these turns, each with its end-of-turn token."""
        tagged = self._tagged(text, messages, tools) if self.template.has_generation_tags else []
        assistant = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        if tagged and turns == assistant:
            return tagged
        if len(tagged) == len(assistant):
            return tagged[-len(turns) :]
        spans = self._verbatim(text, messages, tools, turns) or [
            self._rewritten(text, messages, tools, turn) for turn in turns
        ]
        return [span for span in tagged if span[1] > spans[0][0]] or spans

    def _tagged(self, text: str, messages: list[Message], tools: Tools) -> list[Span]:
        parts = self.template.render(messages, tools, mark=GENERATION_MARK).split(GENERATION_MARK)
        if "".join(parts) != text:
            return []
        spans, position = [], 0
        for before, inside in zip(parts[::2], parts[1::2], strict=False):
            spans.append((position + len(before), position + len(before) + len(inside)))
            position = spans[-1][1]
        return spans

    def _verbatim(self, text: str, messages: list[Message], tools: Tools, turns: list[int]) -> list[Span] | None:
        """All the turns from one more render, if the template only copies or trims their words."""
        frame = self._frame(messages, tools, turns)
        if frame is None or not text.startswith(frame[0]):
            return None
        spans, position = [], len(frame[0])
        for turn, head, tail in zip(turns, frame, frame[1:], strict=False):
            content = messages[turn].get("content")
            if not isinstance(content, str):
                return None
            if not text.startswith(content + tail, position):
                content = content.strip()
                if not text.startswith(content + tail, position):
                    return None
            spans.append((position - self._lead_length(head), position + len(content) + self._closing_length(tail)))
            position += len(content) + len(tail)
        return spans if position == len(text) else None

    def _rewritten(self, text: str, messages: list[Message], tools: Tools, turn: int) -> Span:
        if frame := self._frame(messages, tools, [turn]):
            head, tail = frame
            before, after = head[: len(head) - self._lead_length(head)], tail[self._closing_length(tail) :]
            if not text.startswith(before):
                before = before.rstrip(" ")  # a space may come before words, but not before a tool call
            if text.startswith(before) and text.endswith(after) and len(before) + len(after) < len(text):
                return len(before), len(text) - len(after)
        # Later turns depend on this one, as when a tool's answer repeats the call's name.
        before = self.template.render(messages[:turn], tools, prompting=True)
        through = self.template.render(messages[: turn + 1], tools)
        if text.startswith(through) and through.startswith(before) and through != before:
            return len(before), max(len(through.rstrip()) if self._ends_with_token else len(through), len(before))
        raise BadChat(
            f"cannot tell where the chat template puts message {turn + 1}, the assistant's. "
            "Put {% generation %} tags around the assistant's turns in the template, or set train_on: all"
        )

    def _frame(self, messages: list[Message], tools: Tools, turns: list[int]) -> list[str] | None:
        """The text before, between and after these turns' words."""
        blanked = list(messages)
        for turn in turns:
            named = "name" in messages[turn]
            blanked[turn] = _BLANK | {"name": messages[turn]["name"]} if named else _BLANK
        try:
            frame = self.template.render(blanked, tools).split(HOLE)
        except BadChat:
            return None
        return frame if len(frame) == len(turns) + 1 else None

    def _lead_length(self, head: str) -> int:
        return len(self._lead) if head.endswith(self._lead) else 0

    def _closing_length(self, tail: str) -> int:
        """How much of the text after the assistant's words ends its turn."""
        if self._ends_with_token and (match := self._control_tokens.search(tail)):
            gap = tail[: match.start()]
            if not gap.strip() or self._last_tail.startswith(gap):
                return match.end()
        return len(commonprefix([tail, self._last_tail]))  # noqa: RUF071 - these are no paths
