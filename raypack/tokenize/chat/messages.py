"""The spellings of a chat that datasets use, turned into the one that chat templates read."""

import json
import math
from collections.abc import Callable
from itertools import groupby
from typing import Any, NamedTuple

from raypack.tokenize.chat.apis import anthropic, gemini, responses
from raypack.tokenize.fields.text import excerpt

Message = dict[str, Any]
Warn = Callable[[str, str], None]  # notes a finding about the record: its kind, and what to say

_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "function_response": "tool"}
_KNOWN_ROLES: tuple[str, ...] = ("system", "developer", "user", "assistant", "tool", "function_call", *_ROLES)
_KNOWN_ROLES += ("tool_call", "tool_response", "function", "ipython", "model")
_RESULT_ROLES = ("tool", "tool_response", "function", "ipython")
WEIGHT_KEYS = ("weight", "loss", "loss_mask", "loss_weight", "loss_scale", "train", "training", "trainable", "masked")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "params", "input")
PLAIN_ROLES = ("user", "assistant", "system")
_PLAIN_KEYS = {"role", "content"}
# The types of content parts, and the keys that may hold what each says.
_TEXT_PARTS, _TEXT_KEYS = (None, "text", "input_text", "output_text"), ("text", "value", "content")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text", "summary_text")
_CALL_PARTS = ("tool_call", "function_call")
_RESULT_PARTS = ("tool_result", "tool_response", "function_call_output")

PARTLY_MASKED = "raypack:partly_masked"  # a key that marks a message of which only a part is to be trained on
HAD_OPAQUE = "raypack:had_opaque"  # a key that marks a message whose encrypted reasoning was left out


class Chat(NamedTuple):
    """One record's chat. The messages of its prompt are never trained on."""

    prompt: list[Message]
    reply: list[Message]
    tools: list[Any] | None
    arguments: dict[str, Any]  # for the template


class BadChat(Exception):
    """The error for a record whose chat cannot be used."""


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
    if all(map(_is_plain, value)):
        return value
    given = responses.usual_messages(list(map(gemini.usual_message, value)))
    return [message for number, entry in enumerate(given, 1) for message in _messages(entry, number)]


def read_history(value: Any) -> list[Message]:
    """Earlier turns, as messages or as pairs of a question and its answer.

    >>> read_history([["Hi", "Hello"]])
    [{'role': 'user', 'content': 'Hi'}, {'role': 'assistant', 'content': 'Hello'}]
    """
    turns = parse_json(value) if isinstance(value, str) and value.lstrip().startswith("[") else None
    turns = value if turns is None else turns
    if isinstance(turns, list) and all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        roles = "user", "assistant"
        turns = [{"role": role, "content": words} for turn in turns for role, words in zip(roles, turn, strict=True)]
    try:
        return read_messages(turns)
    except BadChat as error:
        raise BadChat(f"its history is neither messages nor pairs of a question and an answer: {error}") from None


def read_arguments(value: Any) -> dict[str, Any]:
    arguments = parse_json(value) if isinstance(value, str) and value.strip() else value or {}
    if not isinstance(arguments, dict):
        raise BadChat(f"the template's arguments are a JSON object, but these are {excerpt(value)}")
    return {key: item for key, item in arguments.items() if item is not None}


def weight_of(message: Message) -> float:
    """What a message, or a part of one, says of its loss. It is 1 where it says nothing.

    >>> [weight_of({"role": "assistant"} | keys) for keys in ({}, {"train": "false"}, {"masked": True}, {"weight": 2})]
    [1.0, 0.0, 0.0, 2.0]
    """
    weights = []
    for key in WEIGHT_KEYS:
        if (value := message.get(key)) not in (None, ""):
            number = parse_json(value.lower()) if isinstance(value, str) else value
            if not isinstance(number, int | float):
                raise BadChat(f"a message's {key} is {excerpt(value)}, which is neither a number nor true or false")
            weights.append(float(not number if key == "masked" else number))
    return math.prod(weights, start=1.0)


def with_weights(message: Message, weights: set[float]) -> Message:
    """A message that was made of parts with these weights."""
    if weights <= {weight_of(message)}:
        return message
    bare = {key: value for key, value in message.items() if key not in WEIGHT_KEYS}
    return bare | ({PARTLY_MASKED: True} if len(weights) > 1 else {"weight": min(weights)})


def in_calls_order(messages: list[Message]) -> list[Message]:
    """Sorts each run of tool results as their calls are, by id or else by name. Many templates show neither.

    >>> calls = {"role": "assistant", "tool_calls": [{"id": "a"}, {"id": "b"}]}
    >>> results = [{"role": "tool", "tool_call_id": "b"}, {"role": "tool", "tool_call_id": "a"}]
    >>> in_calls_order([calls, *results]) == [calls, *results[::-1]]
    True
    """
    ordered: list[Message] = []
    calls: list[dict[str, Any]] = []  # since the last results
    for are_results, run in groupby(messages, lambda message: message["role"] in _RESULT_ROLES):
        group = list(run)
        if are_results and len(group) > 1:
            ids = [call.get("id") for call in calls], [result.get("tool_call_id") for result in group]
            names = list(map(name_of_call, calls)), [result.get("name") for result in group]
            for asked, answered in (ids, names):
                if all(key and key in asked for key in answered):
                    places = _places(asked, answered)
                    group = [group[index] for index in sorted(range(len(group)), key=places.__getitem__)]
                    break
        calls = [call for message in group for call in message.get("tool_calls", ())]
        ordered += group
    return ordered


def _places(asked: list[Any], answered: list[Any]) -> list[int]:
    """The call of each result. Where several calls have one key, the results take them in turn.

    >>> _places(["f", "g", "f"], ["f", "f", "g"])
    [0, 2, 1]
    """
    places = []
    for number, key in enumerate(answered):
        matching = [place for place, other in enumerate(asked) if other == key]
        places.append(matching[min(answered[:number].count(key), len(matching) - 1)])
    return places


def name_of_call(call: dict[str, Any]) -> Any:
    return (call["function"] if isinstance(call.get("function"), dict) else call).get("name")


def words_of(message: Message) -> str:
    content = message.get("content") or ""
    return (
        "".join(part["text"] for part in content)
        if isinstance(content, list) and message["role"] != "tool_call"
        else str(content)
    )


def _is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return isinstance(value.get("role") or value.get("from"), str) or responses.is_item(value) or "parts" in value


def _is_plain(message: Any) -> bool:
    return (
        type(message) is dict
        and message.keys() == _PLAIN_KEYS
        and type(message["content"]) is str
        and message["role"] in PLAIN_ROLES
    )


def _messages(given: Any, number: int) -> list[Message]:
    """A message in the usual spelling. Each tool result among its parts becomes a message of its own."""
    if not isinstance(given, dict) or not isinstance(given.get("role") or given.get("from"), str):
        raise BadChat(f"message {number} needs role and content, or from and value, but is {excerpt(given)}")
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
    content, role = message.get("content"), _ROLES.get(role, role)
    message = {"role": role} | message
    if isinstance(content, list) and role != "tool_call":
        return _from_parts(message, list(map(_usual_part, content)), number)
    if content is None and not message.keys() & {"tool_calls", "function_call"}:
        raise BadChat(f"message {number} has no content")
    if content is not None and not isinstance(content, str) and role in ("user", "assistant"):
        raise BadChat(f"the content of message {number} is not text, but {excerpt(content)}")
    return [_with_usual_keys(message)]


def _with_usual_keys(message: Message) -> Message:
    reasoning = next((message[key] for key in _REASONING_KEYS if key in message), None)
    if reasoning is not None:  # transformers offers it under both of the names that templates read
        message = {"role": message["role"], "thinking": reasoning} | message | {"reasoning_content": reasoning}
    if "tool_calls" in message:
        message["tool_calls"] = list(map(_with_arguments, message["tool_calls"]))
    if message.pop("train_detail", None):  # Axolotl's ranges of characters
        message[PARTLY_MASKED] = True
    return message


def _usual_part(part: Any) -> dict[str, Any]:
    if not isinstance(part, dict):
        return {"text": part}
    return responses.usual_part(gemini.usual_part(anthropic.usual_part(part)))


def _from_parts(message: Message, parts: list[dict[str, Any]], number: int) -> list[Message]:
    """The model's message is cut at each result, since it wrote what follows after reading that. In another's message,
    the results come first.
    """

    def is_result(part: dict[str, Any]) -> bool:
        return part.get("type") in _RESULT_PARTS

    if not any(map(is_result, parts)):
        return [_with_parts(message, parts, number)]
    if message["role"] != "assistant":
        parts = sorted(parts, key=is_result, reverse=True)
    elif "tool_calls" in message and is_result(parts[0]):
        parts = [{"text": ""}, *parts]  # the turn that makes the calls
    messages = []
    for are_results, run in groupby(parts, is_result):
        flags = {key: message[key] for key in ("role", *WEIGHT_KEYS) if key in message}
        if are_results:
            messages += [flags | _tool_result(part, number) for part in run]
        else:
            messages.append(_with_parts(message, list(run), number))
            message = flags
    return messages


def _with_parts(given: Message, parts: list[dict[str, Any]], number: int) -> Message:
    """Leaves only text in the content, and moves reasoning and calls to their own keys."""
    message, texts, weights = dict(given), [], set()
    for part in parts:
        kind = part.get("type")
        if kind == "opaque":
            message[HAD_OPAQUE] = True
            continue
        if kind in _TEXT_PARTS:
            text = _words_in(part, _TEXT_KEYS, number)
            texts.append({"type": "text"} | part | {"type": "text", "text": text})
        elif kind in _REASONING_PARTS:
            thought = _words_in(part, (*_REASONING_KEYS, *_TEXT_KEYS, "summary"), number)
            earlier = message.get("reasoning_content")
            message["reasoning_content"] = thought if earlier in (None, "", thought) else f"{earlier}\n{thought}"
        elif kind in _CALL_PARTS:
            message["tool_calls"] = [*message.get("tool_calls", ()), *_calls_in(part, number)]
        else:
            raise BadChat(f"message {number} has a part that is not text: {excerpt(part)}. raypack is for text only")
        weights.add(weight_of(part if part.keys() & set(WEIGHT_KEYS) else given))
    message["content"] = texts if len(texts) > 1 or not parts else "".join(text["text"] for text in texts)
    return _with_usual_keys(with_weights(message, weights) if weight_of(given) else message)


def _words_in(part: Any, keys: tuple[str, ...], number: int) -> str:
    """What a part holds under the first of these keys that it has: a string, or text parts."""
    value = next((part[key] for key in keys if part.get(key) is not None), None) if isinstance(part, dict) else part
    if isinstance(value, list):
        return "".join(_words_in(inner, _TEXT_KEYS, number) for inner in value)
    if not isinstance(value, str):
        raise BadChat(f"message {number} has a part that is not text: {excerpt(part)}. raypack is for text only")
    return value


def _calls_in(part: dict[str, Any], number: int) -> list[Any]:
    kept = {key: value for key, value in part.items() if key not in ("type", *WEIGHT_KEYS) and value is not None}
    if "name" not in kept and "function" not in kept:
        return as_calls(next((kept[key] for key in (*_CALL_PARTS, *_TEXT_KEYS) if key in kept), part["type"]), number)
    ids = [kept.pop(key) for key in ("call_id", "id") if key in kept]
    call = {"type": "function"} | (kept if "function" in kept else {"function": kept})
    return [call | {"id": ids[0]} if ids else call]


def _tool_result(part: dict[str, Any], number: int) -> Message:
    keys = (*_TEXT_KEYS, "output", "result", *_RESULT_PARTS)
    value = next((part[key] for key in keys if part.get(key) is not None), "")
    in_parts = isinstance(value, list) and all(isinstance(inner, dict) and "type" in inner for inner in value)
    if in_parts or isinstance(value, str):
        words = _words_in(value, (), number)
    else:
        words = json.dumps(value, ensure_ascii=False, default=str)
    ids = [part[key] for key in ("tool_call_id", "tool_use_id", "call_id", "id") if part.get(key)]
    named = {"name": part["name"]} if part.get("name") else {}
    return {"role": "tool", "content": words} | named | ({"tool_call_id": ids[0]} if ids else {})


def _with_arguments(call: dict[str, Any]) -> dict[str, Any]:
    """The call with its arguments under the name that templates read.

    >>> _with_arguments({"function": {"name": "f", "args": {"x": 1}}})
    {'function': {'name': 'f', 'arguments': {'x': 1}}}
    """
    if isinstance(call.get("function"), dict):
        return call | {"function": _with_arguments(call["function"])}
    name = next((key for key in _ARGUMENT_KEYS if call.get(key) is not None), "arguments")
    return (
        call
        if name == "arguments"
        else {"arguments" if key == name else key: value for key, value in call.items() if key != "arguments"}
    )


def as_calls(text: Any, number: int) -> list[Any]:
    parsed = parse_json(text) if isinstance(text, str) else text
    calls = parsed if isinstance(parsed, list) else [parsed]
    calls = [parse_json(call) if isinstance(call, str) else call for call in calls]
    if not all(isinstance(call, dict) for call in calls):
        raise BadChat(f"the tool call of message {number} is not a JSON object: {excerpt(text)}")
    return [_with_arguments(call if "function" in call else {"type": "function", "function": call}) for call in calls]


def parse_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
