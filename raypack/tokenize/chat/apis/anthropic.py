"""Anthropic's Messages API, in which a message's content is a list of blocks."""

from typing import Any

from raypack.tokenize.chat.apis import OPAQUE

_RENAMED = {"server_tool_use": "tool_call", "mcp_tool_use": "tool_call", "tool_use": "tool_call"}
_RENAMED |= {"mcp_tool_result": "tool_result"}
_FOR_THE_API = ("cache_control", "caller", "server_name")


def usual_part(block: dict[str, Any]) -> dict[str, Any]:
    """A content block as a usual part.

    >>> usual_part({"type": "tool_use", "id": "a", "name": "f", "input": {}})
    {'type': 'tool_call', 'id': 'a', 'name': 'f', 'arguments': {}}
    """
    kind = block.get("type")
    if kind == "redacted_thinking" or (kind == "thinking" and block.get("signature") and not block.get("thinking")):
        return OPAQUE
    if not isinstance(kind, str) or kind not in _RENAMED:
        return block
    keys = {"input": "arguments", "tool_use_id": "id"}
    part = {keys.get(key, key): value for key, value in block.items() if key not in _FOR_THE_API}
    return part | {"type": _RENAMED[kind]}


def usual_function(tool: dict[str, Any]) -> dict[str, Any]:
    """A tool's definition with its schema under `parameters`."""
    if "input_schema" not in tool:
        return tool
    kept = {key: value for key, value in tool.items() if key not in _FOR_THE_API}
    return {"parameters" if key == "input_schema" else key: value for key, value in kept.items()}
