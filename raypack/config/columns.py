"""Which input columns a job reads."""

import re
from collections.abc import Mapping

from raypack.config.schema import TOKEN_KEYS, CommonStart, Config, FieldConfig, PromptTemplate, SourceConfig
from raypack.core.chunk import OTHERS, Wanted
from raypack.core.columns import MASK_NAMES

# `\w` lacks the vowel signs and joiners of many scripts. So all but ASCII, spaces and general punctuation counts too.
_LETTER = r"(?:[0-9A-Za-z_]|[^\x00-\x7f\s\u2010-\u206f])"
_NAME = rf"{_LETTER}(?:(?:{_LETTER}|[ .\-/])*{_LETTER})?"
_PLACEHOLDER = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")
_NEARLY_PLACEHOLDER = re.compile(rf"\{{+\s*({_LETTER}+)[^{{}}]*\}}+")
USUAL_CHAT_COLUMNS = ("system", "tools", "history")  # each is read by the field's key of the same name
TOKENIZER_COLUMNS = ("_ids", "special_tokens_mask", "overflow_to_sample_mapping")  # how their names end; none is a mask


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


def number_columns(config: Config, source: SourceConfig) -> frozenset[str]:
    """The columns that may hold numbers: those of value fields, and those that `where` compares with a number."""
    values = {name: field for name, field in config.fields.items() if field.kind == "value"}
    numeric = {name: field for name, field in values.items() if not field.classes and field.dtype != "string"}
    as_text = field_columns({name: field for name, field in config.fields.items() if name not in numeric})
    tested = {
        column
        for column, _, value in source.where
        if any(type(item) in (int, float) for item in (value if isinstance(value, tuple) else [value]))
    }
    return frozenset({*field_columns(numeric), *tested} - as_text.keys())


def field_columns(fields: Mapping[str, FieldConfig]) -> Wanted:
    wanted: Wanted = {}
    for name, field in fields.items():
        used = (
            parse_template(field.template)[1]
            if field.template is not None
            else [*(field.columns or [field.column or name])]
        )
        other = field.prompt.common_with if isinstance(field.prompt, CommonStart) else field.prompt
        named = [getattr(field, key) for key in TOKEN_KEYS if not field.is_automatic(key)]
        used += [column for column in (other, field.pair, *named) if isinstance(column, str)]
        filled = parse_template(field.prompt.template)[1] if isinstance(field.prompt, PromptTemplate) else []
        for column in [*used, *filled]:
            as_text = field.kind == "text" or column not in used
            wanted[column] = "text" if as_text and wanted.get(column, "text") == "text" else "any"
    for field in fields.values():
        named = [column for column in (field.tools, field.system, field.history) if column != "auto"]
        for column in filter(None, (*named, field.template_args_column)):
            wanted[column] = "any" if wanted.get(column, "optional") != "optional" else "optional"
    return wanted


def usual_columns(config: Config, name: str) -> list[str]:
    """The columns that a chat field reads under `auto`. One that a field has as its content means something else."""
    field, content = config.fields[name], content_columns(config)
    usual = [key for key in USUAL_CHAT_COLUMNS if field.kind == "chat" and getattr(field, key) == "auto"]
    return [column for column in usual if content.get(column, "optional") == "optional"]


def wanted_columns(config: Config) -> Wanted:
    """All that a job reads, with the columns that are looked at only to find out that nothing reads them."""
    watched: list[str] = []
    for name, field in config.fields.items():
        watched += unfilled(field)
        if field.kind == "chat" or field.prompt is not None:
            watched.append(OTHERS)
        if field.kind == "tokens" and not _reads_only_tokens(config):
            beside = _beside_ids(name, field).items()
            left_out = [column for column, key in beside if key == "labels" or not field.is_automatic(key)]
            watched += [OTHERS, *usual_token_columns(config, name), *left_out]
    wanted = content_columns(config)
    wanted |= dict.fromkeys(grouping_columns(config), "any")
    usual = [column for name in config.fields for column in usual_columns(config, name)]
    usual += filter(None, (field.column_of(key) for field in config.fields.values() for key in TOKEN_KEYS))
    wanted |= {column: "usual" for column in usual if column not in wanted}
    return wanted | {column: "watched" for column in watched if column not in wanted}


def usual_token_columns(config: Config, name: str) -> dict[str, str]:
    """The columns that a field of token ids may read under `auto`, each with the key that would read it."""
    field, taken = config.fields[name], content_columns(config)
    if field.kind != "tokens" or field.role == "tags" or _reads_only_tokens(config):
        return {}
    is_alone = sum(other.kind != "value" for other in config.fields.values()) == 1
    has_own_prefix = (field.column or name).endswith("_input_ids")
    keys = {"attention_mask"} if is_alone or (field.column or name).endswith("input_ids") else set()
    if is_alone:
        keys.add("seq_lengths")
    # A mask that the job names, or turns off, settles what is trained on.
    chooses_mask = all(field.is_automatic(key) or not getattr(field, key) for key in ("labels", "loss_mask"))
    if (is_alone or has_own_prefix) and chooses_mask and field.role != "encoder" and not field.objective:
        keys |= {"labels", "loss_mask"}
    beside = _beside_ids(name, field).items()
    return {column: key for column, key in beside if key in keys and field.is_automatic(key) and column not in taken}


def _beside_ids(name: str, field: FieldConfig) -> dict[str, str]:
    """The usual names, with the prefix that the ids' column has before `input_ids`."""
    column = field.column or name
    prefix = column.removesuffix("input_ids") if column.endswith("input_ids") else ""
    keys = {key: key for key in TOKEN_KEYS} | dict.fromkeys(MASK_NAMES, "loss_mask")
    return {prefix + usual: key for usual, key in keys.items()}


def _reads_only_tokens(config: Config) -> bool:
    """Whether no source can have a column beside its ids."""
    sources = config.sources.values()
    return bool(sources) and all((source.holds_tokens and not source.map) or source.dataset for source in sources)
