"""Finds out which spelling of a message a chat template reads, and converts messages to it."""

import json
import re
from functools import cached_property
from typing import Any

from raypack.tokenize.chat.messages import (
    BadChat,
    Message,
    as_calls,
    in_calls_order,
    parse_json,
    weight_of,
    with_weights,
    words_of,
)
from raypack.tokenize.chat.template import ChatTemplate
from raypack.tokenize.chat.tools import Tool, flat
from raypack.tokenize.fields.text import excerpt

HOLE = "5f1c9be7hole"
QUESTION = {"role": "user", "content": "Question"}

_ABSENT: Any = object()
_CALL_ID = "call12345"  # Mistral's templates take nine letters and digits
_STAND_INS = {"developer": "system", "model": "assistant", "tool_call": "assistant"}
_STAND_INS |= dict.fromkeys(["tool_response", "function", "ipython"], "tool")


class TemplateCapabilities:
    """The spellings of a message that one chat template can read."""

    def __init__(self, template: ChatTemplate) -> None:
        self.template = template
        tested = re.findall(r"""role\W*\s*(?:==|!=|\bin\b)\s*[\[(]?((?:\s*['"]\w+['"]\s*,?)+)""", template.source)
        self.roles = set(re.findall(r"\w+", " ".join(tested)))

    def attempt(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        return self._attempt(messages if self.takes_strings else list(map(in_parts, messages)), tools, prompting)

    def _attempt(self, messages: list[Message], tools: Any = None, prompting: bool = False) -> str:
        """Empty if the template fails. It may insist on a system message, or refuse one."""
        for opening in ([], [{"role": "system", "content": "System"}]):
            try:
                return self.template.render(opening + messages, tools, prompting)
            except BadChat:
                continue
        return ""

    @cached_property
    def takes_parts(self) -> bool:
        return self._shows([{"type": "text", "text": HOLE}])

    @cached_property
    def takes_strings(self) -> bool:
        return self._shows(HOLE) or not self.takes_parts

    def _shows(self, content: Any) -> bool:
        text = self._attempt([{"role": role, "content": content} for role in ("user", "assistant")])
        return text.count(HOLE) == 2 and not re.search(r"""['"]text['"]""", text)

    def call_and_result(self) -> list[Message]:
        """A turn that calls a tool, with `HOLE` as the last argument, and the tool's answer."""
        result = {"role": "tool", "name": "probe", "tool_call_id": _CALL_ID, "content": "Result"}
        return [self._with_calls(_call({"key": HOLE}, _ABSENT), 0), result]

    @cached_property
    def _calls(self) -> dict[tuple[type, Any], str]:
        """The renderings that show a call, by the type of its arguments and by how its turn has no words."""
        texts = {
            (type(arguments), content): self.attempt([QUESTION, _call(arguments, content)])
            for arguments in ({"key": HOLE}, json.dumps({"key": HOLE}))
            for content in (_ABSENT, "", None)
        }
        return {key: text for key, text in texts.items() if HOLE in text and "{'key'" not in text}

    def suited(self, messages: list[Message]) -> list[Message]:
        suited: list[Message] = []
        for number, message in enumerate(messages, 1):
            role = message["role"]
            if role in _STAND_INS and role not in self.roles:
                message = message | {"role": _STAND_INS[role]}
                if role == "tool_call":
                    follows_turn = suited and suited[-1]["role"] == "assistant"
                    message = _joined(suited.pop() if follows_turn else None, message, number)
            only_old_key = "function_call" in message and "tool_calls" not in message
            if only_old_key and "function_call" not in self.template.source:
                message = dict(message)
                message["tool_calls"] = as_calls(message.pop("function_call"), number)
            if "tool_calls" in message and "tool_calls" not in self.template.source:
                raise BadChat("it has tool calls, which the chat template would leave out; give one that shows them")
            if message["role"] == "tool":
                suited += self._unwrapped(message)
            else:
                suited.append(self._with_calls(message, number) if "tool_calls" in message else message)
        return in_calls_order(suited)

    def suited_tools(self, tools: list[Tool]) -> list[Tool]:
        return list(map(flat, tools)) if self._tool_shape == "flat" else tools

    @property
    def shows_tools(self) -> bool:
        return self._tool_shape is not None

    @cached_property
    def _tool_shape(self) -> str | None:
        """Whether the template shows a definition inside a `function`, only without one, or not at all."""
        schema = {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "Key"}},
            "required": ["key"],
        }
        function = {"name": HOLE, "description": HOLE, "parameters": schema}
        shapes = {"nested": {"type": "function", "function": function}, "flat": function}
        return next((shape for shape, tool in shapes.items() if HOLE in self.attempt([QUESTION], [tool], True)), None)

    @cached_property
    def _result_tag(self) -> str | None:
        """The name of the tags that the template puts around a tool's result, if it has any."""
        call, result = self.call_and_result()
        text = self.attempt([QUESTION, call, result | {"content": f"{HOLE}result"}])
        return match[1] if (match := re.search(rf"<(\w+)>\s*{HOLE}result\s*</\1>", text)) else None

    def _unwrapped(self, result: Message) -> list[Message]:
        """Hermes's datasets have the template's tags in the result already, and may hold several results in one."""
        content = result.get("content")
        if not isinstance(content, str) or not content.rstrip().endswith(">") or not (tag := self._result_tag):
            return [result]
        pieces = re.split(rf"<{tag}>(.*?)</{tag}>", content, flags=re.S)
        if "".join(pieces[::2]).strip():
            return [result]
        return [result | {"content": words.strip("\n")} for words in pieces[1::2]]

    def _with_calls(self, message: Message, number: int) -> Message:
        if not self._calls:
            return message  # if the template leaves them out, that shows in the text
        kinds = {kind for kind, _ in self._calls}
        # Where both give the same text, the record's own spacing is kept.
        either = any(
            text == self._calls.get((dict, content)) for (kind, content), text in self._calls.items() if kind is str
        )
        calls = []
        for call in message["tool_calls"]:
            call = call if "function" in call else call | {"function": call}
            if not isinstance(call["function"], dict):
                raise BadChat(f"the tool call of message {number} has no name and arguments: {excerpt(call)}")
            arguments = call["function"].get("arguments", {})
            if isinstance(arguments, str) and dict in kinds and not either:
                if not isinstance(parsed := parse_json(arguments.strip() or "{}"), dict):
                    raise BadChat(f"the arguments in message {number} are not a JSON object: {excerpt(arguments)}")
                arguments = parsed
            elif not isinstance(arguments, str) and dict not in kinds:
                arguments = json.dumps(arguments, ensure_ascii=False)
            calls.append({"type": "function"} | call | {"function": call["function"] | {"arguments": arguments}})
        message = message | {"tool_calls": calls}
        blanks = [content for _, content in self._calls]
        if not message.get("content") and message.get("content", _ABSENT) not in blanks:
            message.pop("content", None)
            message |= {} if blanks[0] is _ABSENT else {"content": blanks[0]}
        return message


def _joined(turn: Message | None, call: Message, number: int) -> Message:
    """The turn with the calls of a `tool_call` message that follows it."""
    calls = call.get("tool_calls") or as_calls(call.get("content"), number)
    if turn is None:
        return call | {"content": "", "tool_calls": calls}
    says_more = words_of(turn).strip() or turn.keys() & {"reasoning_content", "tool_calls"}
    weights = {weight_of(call), weight_of(turn)} if says_more else {weight_of(call)}
    return with_weights(turn | {"tool_calls": [*turn.get("tool_calls", []), *calls]}, weights)


def in_parts(message: Message) -> Message:
    words = message.get("content")
    return message | {"content": [{"type": "text", "text": words}]} if isinstance(words, str) else message


def _call(arguments: Any, content: Any) -> Message:
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "probe", "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]} | ({} if content is _ABSENT else {"content": content})
