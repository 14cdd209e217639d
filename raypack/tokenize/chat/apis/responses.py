"""OpenAI's Responses API, in which reasoning, calls and results are items beside the messages."""

from typing import Any

from raypack.tokenize.chat.apis import OPAQUE

_CALLS = ("function_call", "custom_tool_call")
_RESULTS = ("function_call_output", "custom_tool_call_output")
_FOR_THE_API = ("type", "id", "call_id", "status", "summary", "content", "encrypted_content", "input")


def is_item(value: Any) -> bool:
    """Whether it is an item other than a message."""
    return isinstance(value, dict) and not value.get("role") and value.get("type") in ("reasoning", *_CALLS, *_RESULTS)


def usual_messages(items: list[Any]) -> list[Any]:
    """Joins the items of each of the model's turns: its reasoning, then its words, then its calls.

    >>> call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
    >>> [len(message["content"]) for message in usual_messages([{"role": "assistant", "content": "Wait."}, call])]
    [2]
    """
    if not any(map(is_item, items)):
        return items
    messages: list[Any] = []
    reached = None  # how far the last message has come, if it is the model's
    for item in items:
        if is_item(item) and item["type"] in _RESULTS:
            result = {"type": "tool_result", "id": item.get("call_id"), "content": item.get("output")}
            messages.append({"role": "tool", "content": [result]})
            reached = None
        elif is_item(item) or (isinstance(item, dict) and item.get("role") == "assistant"):
            step = item["type"] if is_item(item) else "words"
            if not (reached == "reasoning" or (reached and step in _CALLS)):
                messages.append({"role": "assistant", "content": []})
            if step == "words":
                messages[-1] |= {key: value for key, value in item.items() if key not in _FOR_THE_API}
            messages[-1]["content"] += _parts(item, step)
            reached = step
        else:
            messages.append(item)
            reached = None
    return messages


def usual_part(part: dict[str, Any]) -> dict[str, Any]:
    """A refusal is what the model said."""
    return part | {"type": "text", "text": part.get("refusal")} if part.get("type") == "refusal" else part


def _parts(item: dict[str, Any], step: str) -> list[Any]:
    """Each has the item's further keys, among which may be its weight."""
    further = {key: value for key, value in item.items() if key not in _FOR_THE_API}
    if step == "words":
        content = item.get("content") or []
        parts = content if isinstance(content, list) else [content]
        return [further | (part if isinstance(part, dict) else {"text": part}) for part in parts]
    if step == "reasoning":
        # The summary is for readers, so it stands in only where the reasoning itself is not given.
        texts = item.get("content") or item.get("summary") or []
        parts = [
            further | {"type": "reasoning", "text": [text]} for text in (texts if type(texts) is list else [texts])
        ]
        return parts or [OPAQUE]
    arguments = {"input": item.get("input")} if step == "custom_tool_call" else item.get("arguments")
    return [further | {"type": "tool_call", "id": item.get("call_id") or item.get("id"), "arguments": arguments}]
