"""Which input columns a job reads."""

import re
from collections.abc import Mapping

from raypack.config.schema import CommonStart, Config, FieldConfig, PromptTemplate
from raypack.core.chunk import Wanted

# `\w` lacks the vowel signs and joiners of many scripts. So all but ASCII, spaces and general punctuation counts too.
_LETTER = r"(?:[0-9A-Za-z_]|[^\x00-\x7f\s\u2010-\u206f])"
_NAME = rf"{_LETTER}(?:(?:{_LETTER}|[ .\-/])*{_LETTER})?"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")
_NEARLY_PLACEHOLDER = re.compile(rf"\{{+\s*({_LETTER}+)[^{{}}]*\}}+")
# Columns that usually belong to a chat, each with the field's key that would read it.
CHAT_EXTRAS = {"system": "system", "system_prompt": "system", "tools": "tools", "functions": "tools"}
CHAT_EXTRAS |= {"chat_template_kwargs": "template_args_column", "history": "history"}
MEDIA_COLUMNS = ("image", "images", "audio", "audios", "video", "videos")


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


def templates_of(field: FieldConfig) -> list[str]:
    prompt = [field.prompt.template] if isinstance(field.prompt, PromptTemplate) else []
    return prompt + ([] if field.template is None else [field.template])


def unfilled(field: FieldConfig) -> dict[str, str]:
    """What looks like a placeholder in a field's templates and is none, by the column that it may mean.

    >>> unfilled(FieldConfig(template='{"a": {b}} {{ c }} {d.e[0]}'))
    {'c': '{{ c }}', 'd': '{d.e[0]}'}
    """
    literals = [literal for template in templates_of(field) for literal in parse_template(template)[0]]
    return {match[1]: match[0] for literal in literals for match in _NEARLY_PLACEHOLDER.finditer(literal)}


def content_columns(config: Config) -> Wanted:
    """The columns that the fields read, and how a reader should hand each over."""
    return field_columns(config.fields)


def grouping_columns(config: Config) -> list[str]:
    """The columns that no field reads, and that a `by` names."""
    others = [name for name in config.grouped_by if name not in config.fields]
    return [name for name in others if name not in content_columns(config)]


def field_columns(fields: Mapping[str, FieldConfig]) -> Wanted:
    wanted: Wanted = {}
    for name, field in fields.items():
        own = (
            parse_template(field.template)[1]
            if field.template is not None
            else [*(field.columns or [field.column or name])]
        )
        other = field.prompt.common_with if isinstance(field.prompt, CommonStart) else field.prompt
        own += [
            column
            for column in (other, field.pair, field.labels, field.loss_mask, field.attention_mask)
            if isinstance(column, str)
        ]
        filled = parse_template(field.prompt.template)[1] if isinstance(field.prompt, PromptTemplate) else []
        for column in [*own, *filled]:
            as_text = field.kind == "text" or column not in own
            wanted[column] = "text" if as_text and wanted.get(column, "text") == "text" else "any"
    for field in fields.values():
        for column in filter(None, (field.tools, field.system, field.template_args_column, field.history)):
            wanted[column] = "any" if wanted.get(column, "optional") != "optional" else "optional"
    return wanted


def wanted_columns(config: Config) -> Wanted:
    """All that a job reads, with the columns that are looked at only to warn that nothing reads them."""
    watched: list[str] = []
    for name, field in config.fields.items():
        watched += [*unfilled(field), *usual_extras(name, field)]
        if field.kind == "tokens" and (field.column or name).endswith("input_ids"):
            watched += token_extras(name, field)
    wanted = content_columns(config)
    wanted |= dict.fromkeys(grouping_columns(config), "any")
    return wanted | {column: "watched" for column in watched if column not in wanted}


def usual_extras(name: str, field: FieldConfig) -> dict[str, str]:
    """The columns that often belong to a chat or a prompt and that the field does not read, each with a remedy."""
    if field.kind != "chat" and field.prompt is None:
        return {}
    extras = dict.fromkeys(MEDIA_COLUMNS, "raypack is for text only, so the model would answer without it.")
    if field.kind != "chat":
        return extras | {"history": f"Put it into the prompt, or set fields.{name}.kind: chat and history: history."}
    unread = {column: key for column, key in CHAT_EXTRAS.items() if not getattr(field, key)}
    return extras | {column: f"To use it, set fields.{name}.{key}: {column}" for column, key in unread.items()}


def token_extras(name: str, field: FieldConfig) -> dict[str, str]:
    """The columns that usually stand beside such ids, each with the key that would read it."""
    prefix = (field.column or name).removesuffix("input_ids")
    keys = {} if field.attention_mask else {"attention_mask": "attention_mask"}
    if not (field.labels or field.loss_mask) and field.role != "encoder":
        keys |= {"labels": "labels"} | dict.fromkeys(["loss_mask", "completion_mask", "assistant_masks"], "loss_mask")
    return {prefix + column: key for column, key in keys.items()}
