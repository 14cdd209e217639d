"""Which input columns a job reads."""

import re

from raypack.config.schema import Config, PromptTemplate
from raypack.core.chunk import Wanted

_NAME = r"\w(?:[\w .\-/]*\w)?"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")


def parse_template(template: str) -> tuple[list[str], list[str]]:
    """A template's literal parts, and the columns between them.

    >>> parse_template('{"q": {question}} {{kept}}')
    (['{"q": ', '} {kept}'], ['question'])
    """
    literals, columns, position = [""], [], 0
    for match in _PLACEHOLDER.finditer(template):
        literals[-1] += template[position : match.start()] + (match[1] or "")
        if match[2]:
            columns.append(match[2])
            literals.append("")
        position = match.end()
    literals[-1] += template[position:]
    return literals, columns


def wanted_columns(config: Config) -> Wanted:
    """The columns that the fields read, and how a reader should hand each over."""
    wanted: Wanted = {}
    for name, field in config.fields.items():
        own = parse_template(field.template)[1] if field.template is not None else [field.column or name]
        if isinstance(field.prompt, str):
            own.append(field.prompt)
        filled = parse_template(field.prompt.template)[1] if isinstance(field.prompt, PromptTemplate) else []
        for column in [*own, *filled]:
            as_text = field.kind == "text" or column not in own
            wanted[column] = "text" if as_text and wanted.get(column, "text") == "text" else "any"
    for field in config.fields.values():
        if field.tools:
            wanted[field.tools] = "any" if wanted.get(field.tools, "optional") != "optional" else "optional"
    return wanted
