"""A chat template, rendered in Jinja's sandbox with the settings and names that transformers gives it."""

import copy
import json
from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context

from raypack.tokenize.chat.messages import BadChat, Message
from raypack.tokenize.chat.sandbox import Sandbox, sized
from raypack.tokenize.watchdog import watch

# What `strftime_now` sees. The real day would give a resumed job other tokens than its first half.
TODAY = datetime(2025, 1, 1)
GENERATION_MARK = "5f1c9be7generation"


class _GenerationTag(Extension):
    """`{% generation %}`, which puts the variable `generation_mark` on both sides of its body."""

    tags = {"generation"}  # noqa: RUF012 - Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        self.environment.globals["generation_mark"] = ""
        call = self.call_method("_enclose", [nodes.Name("generation_mark", "load")])
        return nodes.CallBlock(call, [], [], body, lineno=line)

    def _enclose(self, mark: str, caller: Callable[[], str]) -> str:
        return mark + caller() + mark


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any, ensure_ascii: bool = False, indent: Any = None, separators: Any = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


class ChatTemplate:
    """A compiled chat template."""

    def __init__(self, source: str, tokens: Mapping[str, str]) -> None:
        environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
        environment.filters["tojson"] = sized(_to_json, "tojson")
        environment.globals |= {"raise_exception": _refuse, "strftime_now": TODAY.strftime, "documents": None, **tokens}
        self._template = environment.from_string(source)
        self._template.globals = dict(self._template.globals)  # a ChainMap, slow to copy for each render
        self.source = source
        self.has_generation_tags = "generation_mark" in environment.globals
        self._arguments: Mapping[str, Any] = {}

    def with_arguments(self, arguments: Mapping[str, Any]) -> "ChatTemplate":
        """Such as `enable_thinking`."""
        template = copy.copy(self)
        template._arguments = arguments
        return template

    def render(
        self, messages: list[Message], tools: list[Any] | None = None, prompting: bool = False, mark: str = ""
    ) -> str:
        return self.for_messages(prompting, tools, mark)(messages)

    def for_messages(
        self, prompting: bool, tools: list[Any] | None = None, mark: str = ""
    ) -> Callable[[list[Message]], str]:
        """`render` for many chats, with the variables that they share gathered once."""
        template, join = self._template, self._template.environment.concat
        shared = {**template.globals, **self._arguments}
        shared |= {"tools": tools, "add_generation_prompt": prompting, "generation_mark": mark}

        def render(messages: list[Message]) -> str:
            outer = watch.call
            try:
                watch.call, shared["messages"] = outer or object(), messages
                return join(template.root_render_func(Context(template.environment, shared, None, template.blocks)))
            except Exception as error:  # a template is a program, and can fail in any way
                raise BadChat(f"the chat template fails on it: {str(error)[:200] or type(error).__name__}") from None
            finally:
                watch.call = outer

        return render
