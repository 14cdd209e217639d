"""Tool definitions in any API's shape, turned into the one that transformers gives chat templates."""

import re
from typing import Any

from raypack.tokenize.chat.apis import anthropic, gemini
from raypack.tokenize.chat.messages import BadChat, Chat, parse_json, words_of
from raypack.tokenize.fields.text import excerpt

Tool = dict[str, Any]


def read_tools(value: Any) -> list[Tool] | None:
    """A list of definitions or one definition, or either as JSON.

    >>> read_tools([{"name": "f", "input_schema": {}}])
    [{'type': 'function', 'function': {'name': 'f', 'parameters': {}}}]
    """
    if value is None or (isinstance(value, str) and value.strip() in ("", "{}", "null")):
        return None
    tools = parse_json(value) if isinstance(value, str) else value
    tools = [tools] if isinstance(tools, dict) and tools else tools
    if isinstance(tools, list):
        tools = [parse_json(tool) if isinstance(tool, str) else tool for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadChat(f"tools are a list of JSON schemas, but these are {excerpt(value)}")
    return [_nested(function) for tool in tools for function in gemini.usual_functions(tool)] or None


def definitions_in(value: Any, strict: bool = False) -> list[Tool] | None:
    """The tools, if that is what the value holds. With `strict`, a name and a description alone are not enough."""
    try:
        tools = read_tools(value) or []
    except BadChat:
        return None
    functions = [tool["function"] for tool in tools if isinstance(tool.get("function"), dict)]
    functions = [function for function in functions if isinstance(function.get("name"), str)]
    if strict:  # a tool call has a name too, and so has a model with its parameters
        functions = [function for function in functions if _is_schema(function.get("parameters"))]
        functions += [tool for tool in value if _is_declared(tool)] if isinstance(value, list) else []
    return tools if functions else None


def names_of(tools: list[Tool] | None) -> set[str]:
    return {str(flat(tool).get("name")) for tool in tools or ()}


def spells_tools(chat: Chat, tools: list[Tool] | None) -> bool:
    """Whether the chat's first message defines all these tools in its own words, as in Hermes's datasets."""
    first = (chat.prompt or chat.reply)[0]
    words = words_of(first) if tools and first["role"] != "assistant" else ""
    spelled = re.findall(r"""["']name["']:\s*["']([^"']+)""", words)
    return bool(spelled) and names_of(tools) <= set(spelled)


def flat(tool: Tool) -> Tool:
    """A definition without the `function` around it."""
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _nested(tool: Tool) -> Tool:
    """What is no function's definition, as a provider's built-in tool is not, stays as it is."""
    function = anthropic.usual_function(flat(tool))
    if isinstance(schema := function.get("parameters"), str) and isinstance(parsed := parse_json(schema), dict):
        function = function | {"parameters": parsed}
    if flat(tool) is not tool:
        return tool | {"function": function}
    if "name" not in tool or not (tool.get("type") == "function" or function.keys() & {"description", "parameters"}):
        return tool
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}


def _is_schema(parameters: Any) -> bool:
    if not isinstance(parameters, dict):
        return False
    each_typed = parameters and all(isinstance(value, dict) and "type" in value for value in parameters.values())
    return bool(each_typed) or parameters.get("type") in ("object", "dict") or "properties" in parameters


def _is_declared(tool: Any) -> bool:
    function = flat(tool) if isinstance(tool, dict) and tool.get("type") == "function" else {}
    return "name" in function and "arguments" not in function
