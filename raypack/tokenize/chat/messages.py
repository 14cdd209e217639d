"""The spellings of a chat that datasets use, turned into the one that chat templates read."""

import json
from typing import Any

from raypack.tokenize.fields.text import excerpt

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_KNOWN_ROLES: tuple[str, ...] = ("system", "developer", "user", "assistant", "tool", "function_call", *_ROLES)
_KNOWN_ROLES += ("tool_call", "tool_response", "function", "ipython", "model")
_WEIGHT_KEYS = ("weight", "loss", "loss_mask", "loss_weight", "train", "training", "trainable", "masked")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_PLAIN_KEYS = {"role", "content"}


class BadChat(Exception):
    """What is wrong with one record's chat."""


def read_messages(value: Any, bare_role: str | None = None) -> list[Message]:
    """A list of messages, one message, or either as JSON. With `bare_role`, any other string is a turn by it.

    >>> read_messages([{"from": "gpt", "value": "Hi"}]) == read_messages("Hi", "assistant")
    True
    """
    if value is None or value == "":
        return []
    if isinstance(value, str):
        parsed = parse_json(value) if value.lstrip().startswith("[") else None
        if isinstance(parsed, list) and (not bare_role or (parsed and all(map(_is_message, parsed)))):
            value = parsed
        elif bare_role:
            return [{"role": bare_role, "content": value}]
    if _is_message(value):
        value = [value]
    if not isinstance(value, list):
        raise BadChat(f"a chat is a list of messages, but this is {excerpt(value)}")
    return [_message(message, number) for number, message in enumerate(value, 1)]


def read_tools(value: Any) -> list[Any] | None:
    if value is None or value == "":
        return None
    tools = parse_json(value) if isinstance(value, str) else value
    if isinstance(tools, list):
        tools = [parse_json(tool) if isinstance(tool, str) else tool for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadChat(f"tools are a list of JSON schemas, but these are {excerpt(value)}")
    return tools or None


def read_arguments(value: Any) -> dict[str, Any]:
    arguments = parse_json(value) if isinstance(value, str) and value.strip() else value or {}
    if not isinstance(arguments, dict):
        raise BadChat(f"the template's arguments are a JSON object, but these are {excerpt(value)}")
    return {key: item for key, item in arguments.items() if item is not None}


def weight_of(message: Message) -> float:
    """What the message, or else its parts, say of its loss. 1 where they say nothing.

    >>> [weight_of({"role": "assistant"} | keys) for keys in ({}, {"train": "false"}, {"masked": True}, {"weight": 2})]
    [1.0, 0.0, 0.0, 2.0]
    """
    for key in _WEIGHT_KEYS:
        if (value := message.get(key)) not in (None, ""):
            number = parse_json(value.lower()) if isinstance(value, str) else value
            if not isinstance(number, int | float):
                raise BadChat(f"a message's {key} is {excerpt(value)}, which is neither a number nor true or false")
            return float(not number if key == "masked" else number)
    parts = message.get("content")
    weights = [weight_of(part) for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
    return sum(weights) / len(weights) if weights else 1.0


def words_of(message: Message) -> str:
    content = message.get("content") or ""
    return (
        "".join(part["text"] for part in content)
        if isinstance(content, list) and message["role"] != "tool_call"
        else str(content)
    )


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("role") or value.get("from"), str)


def _message(given: Any, number: int) -> Message:
    if not _is_message(given):
        raise BadChat(f"message {number} needs role and content, or from and value, but is {excerpt(given)}")
    if given.keys() == _PLAIN_KEYS and type(given["content"]) is str and given["role"] in ("user", "assistant"):
        return given
    message = {key: value for key, value in given.items() if value is not None}
    role = message.pop("role", None) or message.pop("from")
    # As written, "Assistant" would go untrained, and "User" would reach the model as another header.
    if isinstance(role, str) and role.strip().lower() in _KNOWN_ROLES:
        role = role.strip().lower()
    if "content" not in message and "value" in message:
        message["content"] = message.pop("value")
    if role == "function_call":
        role, message = "assistant", message | {"content": "", "tool_calls": as_calls(message.get("content"), number)}
    for key in ("tool_calls", "function_call"):
        calls = message.get(key, ())
        if not calls or (isinstance(calls, str) and calls.strip() in ("", "[]", "{}", "null")):
            message.pop(key, None)  # many templates only ask whether the key is there
        elif key == "tool_calls" and not (isinstance(calls, list) and all(isinstance(call, dict) for call in calls)):
            message[key] = as_calls(calls, number)
    content = message.get("content")
    if isinstance(content, list) and role != "tool_call":
        message["content"] = [_text_part(part, number) for part in content]
    elif content is None and not message.keys() & {"tool_calls", "function_call"}:
        raise BadChat(f"message {number} has no content")
    elif content is not None and not isinstance(content, str) and _ROLES.get(role, role) in ("user", "assistant"):
        raise BadChat(f"the content of message {number} is not text, but {excerpt(content)}")
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    if reasoning is not None:  # transformers offers it under both of the names that templates read
        message = {"thinking": reasoning} | message | {"reasoning_content": reasoning}
    return {"role": _ROLES.get(role, role)} | message


def _text_part(part: Any, number: int) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if isinstance(part, dict) and part.get("type") in (None, "text", "input_text", "output_text"):
        for key in ("text", "value", "content"):
            if isinstance(part.get(key), str):
                return {"type": "text"} | part | {"type": "text", "text": part[key]}
    raise BadChat(f"message {number} has a part that is not text: {excerpt(part)}")


def as_calls(text: Any, number: int) -> list[Any]:
    parsed = parse_json(text) if isinstance(text, str) else text
    calls = parsed if isinstance(parsed, list) else [parsed]
    calls = [parse_json(call) if isinstance(call, str) else call for call in calls]
    if not all(isinstance(call, dict) for call in calls):
        raise BadChat(f"the tool call of message {number} is not a JSON object: {excerpt(text)}")
    return [call if "function" in call else {"type": "function", "function": call} for call in calls]


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
