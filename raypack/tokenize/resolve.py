"""Decides every `auto` of the config's fields, and refuses what cannot work."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from dataclasses import field as attribute
from functools import cache

import pyarrow as pa

from raypack.config.columns import USUAL_CHAT_COLUMNS, parse_template, templates_of, usual_columns, usual_token_columns
from raypack.config.fields import field_dropout, field_shift, fields_by_prompt, most_cells, too_long_policy
from raypack.config.schema import Config, FieldConfig, TokenizerConfig
from raypack.core.chunk import RecordColumn, Records
from raypack.core.columns import columns_of
from raypack.core.field import IGNORE, Field, PerToken, Shape, TooLong
from raypack.errors import ConfigError
from raypack.objectives import OBJECTIVES
from raypack.objectives.setup import ObjectiveSetup
from raypack.tokenize.fields.classes import holds_lists
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.pairs import pair_of
from raypack.tokenize.fields.per_token import infer_per_token
from raypack.tokenize.fields.values import infer_type
from raypack.tokenize.load import load_tokenizer
from raypack.tokenize.tokenizer import Tokenizer

_STEP_KEYS = ("num_trained_tokens", "dp_size", "last_in_step")  # the Loader adds them to each batch


@dataclass(frozen=True)
class Tokenizing:
    """The resolved fields and tokenizers: all that a worker needs to turn records into examples."""

    fields: tuple[Field, ...]  # the sequence fields, in the config's order
    value_types: dict[str, pa.DataType]
    tokenizers: dict[str, Tokenizer]  # by the name of the folder that each is saved in
    configs: dict[str, FieldConfig]  # of every field: where its content comes from, and a chat's resolved `turns`
    quiet: frozenset[tuple[str, str]] = frozenset()  # the fields and kinds of finding that the config says are meant
    classes: dict[str, tuple[str, ...]] = attribute(default_factory=dict)  # by field
    # The chat fields that are shortened or separated before they are tokenized, in groups that share a prompt.
    reshaped_chats: tuple[tuple[str, ...], ...] = ()
    limits: dict[str, int] = attribute(default_factory=dict)  # the most tokens that an example of each field may have
    allow: tuple[str, ...] = ()
    usual_columns: dict[str, dict[str, str]] = attribute(default_factory=dict)  # as `usual_token_columns` gives them

    def new_findings(self) -> Findings:
        return Findings(self.allow, self.quiet)


def resolve_fields(
    config: Config,
    sample: Callable[[], list[Records]],
    stored: Mapping[str, Tokenizer] | None = None,
    value_types: dict[str, pa.DataType] | None = None,
    per_token: Mapping[str, PerToken] | None = None,
    commits: Mapping[str, str] | None = None,
) -> Tokenizing:
    """`sample` reads the first chunk of each source. It is called only to learn the type of a value field.

    A written dataset gives those types, and has `stored` tokenizers for its fields. `commits`, from `hub_commits`,
    keeps tokenizers from the hub at the commits that an earlier run took.
    """
    sequences = {name: field for name, field in config.fields.items() if field.kind != "value"}
    policies = {name: too_long_policy(config, name) for name in sequences}
    keys, tokenizers = _load_tokenizers(config, sequences, stored or {}, commits)
    fields, configs = {}, dict(config.fields)
    for name, field in sequences.items():
        tokenizer = tokenizers[keys[name]] if name in keys else None
        if field.template is not None and not parse_template(field.template)[1]:
            raise ConfigError(f"fields.{name}.template names no column. Put one in braces, such as {{text}}.")
        if field.kind == "chat" and tokenizer:
            configs[name] = _resolve_chat(name, config, tokenizer)
        prefix = f"{name}_" if len(sequences) > 1 else ""
        if (field.kind, field.role) == ("words", "tags"):
            continue
        resolved = _resolve(name, config, prefix, policies[name], keys.get(name), tokenizer)
        if tokenizer and field.pair:
            resolved = replace(resolved, pair=pair_of(resolved, tokenizer))
        if tokenizer and field.objective:
            setup = ObjectiveSetup(
                resolved,
                field.objective,
                most_cells(config, resolved.length),
                config.seed,
                tokenizer.name,
                tokenizer.codec().vocabulary(),
                tokenizer.vocab_size,
                tokenizer.template_tokens.get("mask_token"),
            )
            resolved = OBJECTIVES[field.objective.name].resolve(setup)
        fields[name] = resolved
    fields = {name: fields.get(name) or _tags(name, config, list(fields.values())) for name in sequences}
    _check_names(config, fields)
    sample = cache(sample)
    for name, field in config.fields.items():
        if field.per_token:
            spec = (per_token or {}).get(name) or infer_per_token(name, field.dtype, _samples(name, field, sample))
            owner = fields[field.per_token]
            fields[owner.name] = replace(owner, per_token=(*owner.per_token, spec))
    sections = {name: field.tokenizer or config.tokenizer for name, field in sequences.items()}
    quiet = {
        (name, "special_text")
        for name, section in sections.items()
        if section and "special_text" in section.model_fields_set
    }
    reshaped = {name for name in sequences if configs[name].turns == "separate" or policies[name] == "drop_turns"}
    return Tokenizing(
        tuple(fields.values()),
        value_types or _value_types(config, sample),
        tokenizers,
        configs,
        frozenset(quiet),
        reshaped_chats=tuple(tuple(group) for group in fields_by_prompt(config) if reshaped.intersection(group)),
        allow=config.allow,
        usual_columns={name: usual_token_columns(config, name) for name in sequences},
        limits={name: most_cells(config, field.length) for name, field in fields.items()},
    )


def tokenizer_key(name: str, field: FieldConfig) -> str:
    """The config's key for the tokenizer that a field uses."""
    return f"fields.{name}.tokenizer" if field.tokenizer else "tokenizer"


def _resolve_chat(name: str, config: Config, tokenizer: Tokenizer) -> FieldConfig:
    """Decides `turns: auto`, and turns off the usual columns that the job reads as something else."""
    from raypack.tokenize.chat.encode import check_chat_field, rewrites_turns  # brings in Jinja

    field = config.fields[name]
    check_chat_field(name, field, tokenizer, tokenizer_key(name, field))
    taken = {key for key in USUAL_CHAT_COLUMNS if getattr(field, key) == "auto"} - set(usual_columns(config, name))
    decided: dict[str, str | None] = dict.fromkeys(taken)
    if field.turns == "auto":
        # Another sequence, or a value for each token, belongs to the whole chat.
        alone = sum(other.kind != "value" or bool(other.per_token) for other in config.fields.values()) == 1
        trains_turns = field.role != "encoder" and not field.generation_prompt and field.train_on != "all"
        separates = alone and trains_turns and rewrites_turns(name, field, tokenizer)
        decided["turns"] = "separate" if separates else "together"
    return field.model_copy(update=decided)


def _load_tokenizers(
    config: Config,
    sequences: dict[str, FieldConfig],
    stored: Mapping[str, Tokenizer],
    commits: Mapping[str, str] | None,
) -> tuple[dict[str, str], dict[str, Tokenizer]]:
    """Each field's tokenizer's folder, and the tokenizer in each folder."""
    keys: dict[str, str] = {}
    sections: dict[str, tuple[TokenizerConfig, str]] = {}
    for number, (name, field) in enumerate(sequences.items()):
        if field.tokenizer:
            safe = re.sub(r"[^A-Za-z0-9_-]", "_", name)
            clash = f"tokenizer-{safe}".lower() in map(str.lower, sections)
            keys[name] = f"tokenizer-{safe}.{number}" if clash else f"tokenizer-{safe}"
            sections[keys[name]] = (field.tokenizer, tokenizer_key(name, field))
        elif config.tokenizer and (
            field.kind in ("text", "chat") or field.role != "tags"
        ):  # tags are not that tokenizer's ids
            keys[name] = "tokenizer"
            sections["tokenizer"] = (config.tokenizer, "tokenizer")
    chats = {keys[name] for name, field in sequences.items() if field.kind == "chat" or templates_of(field)}
    kept = {keys[name]: tokenizer for name, tokenizer in stored.items() if name in keys}
    return keys, {
        key: kept.get(key) or load_tokenizer(*section, chats=key in chats, commits=commits)
        for key, section in sections.items()
    }


def _resolve(
    name: str, config: Config, prefix: str, too_long: TooLong, key: str | None, tokenizer: Tokenizer | None
) -> Field:
    field, transform = config.fields[name], config.transform
    assert field.kind != "value"
    roles = tokenizer.roles if tokenizer else {}
    start, end = _marker(name, field, tokenizer, "bos"), _marker(name, field, tokenizer, "eos")
    language: tuple[int, ...] = ()
    if tokenizer and tokenizer.target_end is not None and (field.kind, field.role) == ("text", "decoder"):
        if not tokenizer.target_end:
            raise ConfigError(
                f"fields.{name}: {tokenizer.name} marks each text with its language, and this target would get the "
                f"source's. Set {tokenizer_key(name, field)}.tgt_lang to the target language's code."
            )
        language = (tokenizer.target_start or ()) if start else ()
        start, end = (), end and tokenizer.target_end
    role = "encoder" if field.generation_prompt else field.role
    length = field.length or config.layout.length
    if too_long != "split" and field.kind in ("text", "words") and length <= len(start + language + end):
        where = f"fields.{name}.length" if field.length else "layout.length"
        raise ConfigError(f"{where}: {length} leaves no room beside field {name}'s start and end markers. Raise it.")
    labelling = [key for key in ("shift", "prompt", "labels", "loss_mask") if field.column_of(key)]
    if role == "encoder" and (setting := next(iter(labelling), None)):
        raise ConfigError(f"fields.{name}.{setting}: an encoder field has no labels. Remove it, or change the role.")
    dropout = field_dropout(role, field.dropout, transform.dropout)
    special_ids = {*start, *language, *end, *roles.values(), *(tokenizer.special_tokens.values() if tokenizer else ())}
    return Field(
        name=name,
        length=length,
        prefix=prefix,
        kind=field.kind,
        role=role,
        too_long=too_long,
        masked=field.prompt is not None
        or bool(field.column_of("labels") or field.column_of("loss_mask"))
        or (field.kind == "chat" and not field.generation_prompt),
        pad_id=field.pad_value if field.pad_value is not None else roles.get("pad", roles.get("eos", 0)),
        start_marker=start,
        language_marker=language,
        end_marker=end,
        truncation_side=field.truncation_side or config.layout.truncation_side,
        special_ids=tuple(sorted(special_ids)),
        unk_id=roles.get("unk"),
        eos_id=roles.get("eos"),
        shift=field_shift(role, field.shift, transform.shift),
        dropout=dropout,
        dropout_id=dropout_id(name, transform.dropout_token, tokenizer) if dropout else None,
        tokenizer=key,
    )


def _tags(name: str, config: Config, others: list[Field]) -> Field:
    """Tags lie beside the tokens of their words, so both have the same markers, length and cuts."""
    words = [field for field in others if field.kind == "words"]
    if len(words) != 1:
        raise ConfigError(f"fields.{name}: tags need exactly one other field of kind: words, which holds their words.")
    usual = FieldConfig(kind="words", role="tags")
    for key in sorted(FieldConfig.model_fields.keys() - {"column", "classes"}):
        if getattr(config.fields[name], key) != getattr(usual, key):
            raise ConfigError(f"fields.{name}.{key}: tags follow their words. Set it on field {words[0].name}.")
    start, end = ((IGNORE,) * len(marker) for marker in (words[0].start_marker, words[0].end_marker))
    tags = Field(name, words[0].length, f"{name}_", "words", "tags", start_marker=start, end_marker=end)
    return replace(tags, too_long=words[0].too_long, truncation_side=words[0].truncation_side)


def _marker(name: str, field: FieldConfig, tokenizer: Tokenizer | None, role: str) -> tuple[int, ...]:
    asked = getattr(field, role)
    if asked is False or (asked == "auto" and field.kind not in ("text", "words") and not field.objective):
        return ()
    if tokenizer is None:
        raise ConfigError(f"fields.{name}.{role}: true needs a tokenizer to take the token from.")
    marker = tokenizer.start_marker if role == "bos" else tokenizer.end_marker
    if marker or (asked == "auto" and role == "bos"):
        return marker
    if role not in tokenizer.roles:
        raise ConfigError(
            f"fields.{name}.{role}: {tokenizer.name} has no {role.upper()} token. "
            f"Name one in {tokenizer_key(name, field)}.{role}_token, or set fields.{name}.{role}: false."
        )
    return (tokenizer.roles[role],)


def dropout_id(name: str, token: int | str, tokenizer: Tokenizer | None) -> int:
    if isinstance(token, int):
        return token
    if tokenizer is None:
        raise ConfigError(f"transform.dropout_token: field {name} has no tokenizer, so give a token id.")
    if token != "auto":
        if (token_id := tokenizer.token_id(token)) is None:
            raise ConfigError(f"transform.dropout_token: {token!r} is not one token of {tokenizer.name}.")
        return token_id
    unk = tokenizer.roles.get("unk")
    if unk is None or unk == tokenizer.roles.get("eos"):
        raise ConfigError(
            f"transform.dropout_token: {tokenizer.name} has no unknown token apart from its EOS. "
            f"Give the token or id that replaces dropped tokens in field {name}."
        )
    return unk


def _check_names(config: Config, sequences: Mapping[str, Field]) -> None:
    """No two fields may have a column of one name, under any layout or with any of the Loader's settings."""
    with_everything = tuple(replace(field, role="causal", shift=True, dropout=1.0) for field in sequences.values())
    shape = Shape(with_everything, mode="pad", bucketed=True)
    shared = [column.name for column in columns_of(shape, "compact") if column.field is None]
    owners = dict.fromkeys([*shared, *_STEP_KEYS], "every dataset")
    taken = {
        field.name: [column.name for column in columns_of(replace(shape, fields=(field,)), "tensors") if column.field]
        for field in with_everything
    }
    for name, field in sorted(config.fields.items(), key=lambda entry: entry[1].kind == "value"):
        for column in taken.get(name, [name]):
            if column in owners:
                raise ConfigError(
                    f"fields.{name}: {column} is a stored column of {owners[column]}. "
                    f"Give the field another name, with column: {field.column or name}."
                )
            owners[column] = f"field {name}"


def _value_types(config: Config, sample: Callable[[], list[Records]]) -> dict[str, pa.DataType]:
    def type_of(name: str, field: FieldConfig) -> pa.DataType:
        if field.columns:
            return pa.list_(pa.float64() if field.dtype == "float64" else pa.float32(), len(field.columns))
        # A given dtype is an element type, so only the data tells a vector from a scalar.
        samples = _samples(name, field, sample)
        if field.classes:  # a vector gets its size once the classes are known
            return pa.list_(pa.float32()) if any(holds_lists(column) for column, _ in samples) else pa.int64()
        return infer_type(name, field.dtype, samples)

    return {
        name: type_of(name, field_config)
        for name, field_config in config.fields.items()
        if field_config.kind == "value" and not field_config.per_token
    }


def _samples(name: str, field: FieldConfig, sample: Callable[[], list[Records]]) -> list[tuple[RecordColumn, bool]]:
    return [(records.columns[field.column or name], records.origin.untyped) for records in sample() if len(records.ids)]
