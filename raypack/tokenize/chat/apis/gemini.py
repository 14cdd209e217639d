"""Google's Gemini API, in which a message has `parts`. Its keys are in camel case over REST, and snake case in SDKs."""

from typing import Any

from raypack.tokenize.chat.apis import OPAQUE

_SIGNATURES = ("thoughtSignature", "thought_signature")
_SCHEMAS = ("parameters", "parametersJsonSchema", "parameters_json_schema")


def usual_message(message: Any) -> Any:
    """A message with its parts as its content. Without a role, it is the user's."""
    if not isinstance(message, dict) or message.get("parts") is None or message.get("content") is not None:
        return message
    parts = message["parts"]
    kept = {key: value for key, value in message.items() if key != "parts"}
    return kept | {"role": message.get("role") or "user", "content": parts if isinstance(parts, list) else [parts]}


def usual_part(part: dict[str, Any]) -> dict[str, Any]:
    """One of Gemini's parts, which have no `type`, as a usual part.

    >>> usual_part({"text": "Hm.", "thought": True})
    {'text': 'Hm.', 'type': 'reasoning'}
    """
    if part.get("type") is None:
        if isinstance(call := part.get("functionCall") or part.get("function_call"), dict):
            named = {"id": call.get("id"), "name": call.get("name"), "arguments": call.get("args") or {}}
            return _flags(part) | named | {"type": "tool_call"}
        if isinstance(result := part.get("functionResponse") or part.get("function_response"), dict):
            content = result.get("response")
            if isinstance(content, dict) and content.keys() == {"output"}:  # the API's wrapper for a bare value
                content = content["output"]
            media = result.get("parts")  # which makes a bad record
            return part if media else {"type": "tool_result", "content": content} | _only(result, "id", "name")
        if not part.get("text") and any(map(part.get, _SIGNATURES)) and not _holds_data(part):
            return OPAQUE
    if part.get("thought") is True and "text" in part:
        return {key: value for key, value in part.items() if key != "thought"} | {"type": "reasoning"}
    return part


def usual_functions(tool: dict[str, Any]) -> list[Any]:
    """The definitions in one of Gemini's tools, which may declare several functions."""
    declared = tool.get("functionDeclarations") or tool.get("function_declarations")
    if not isinstance(declared, list) or not all(isinstance(function, dict) for function in declared):
        return [tool]
    return [
        {
            "parameters" if key in _SCHEMAS else key: _json_schema(value)
            for key, value in _only(function, "name", "description", *_SCHEMAS).items()
        }
        for function in declared
    ]


def _json_schema(schema: Any) -> Any:
    """Gemini writes the names of types in capitals.

    >>> _json_schema({"type": "ARRAY", "items": {"type": "STRING"}})
    {'type': 'array', 'items': {'type': 'string'}}
    """
    if isinstance(schema, list):
        return list(map(_json_schema, schema))
    if not isinstance(schema, dict):
        return schema
    return {
        key: value.lower() if key == "type" and isinstance(value, str) else _json_schema(value)
        for key, value in schema.items()
    }


def _only(mapping: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: mapping[key] for key in keys if mapping.get(key) is not None}


def _holds_data(part: dict[str, Any]) -> bool:
    return any(isinstance(value, dict) for value in part.values())


def _flags(part: dict[str, Any]) -> dict[str, Any]:
    """What a dataset has added to a part, such as its weight."""
    return {key: value for key, value in part.items() if isinstance(value, int | float) and key != "thought"}
