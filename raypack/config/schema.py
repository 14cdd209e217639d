"""Every YAML key, with its type and default. descriptions.py says what each means."""

import contextlib
import difflib
import math
import os
import re
from collections.abc import Callable
from datetime import UTC, date, datetime
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    StrictBool,
    StrictFloat,
    StrictInt,
    StrictStr,
    ValidationError,
    field_serializer,
    field_validator,
    model_validator,
)

from raypack.config.formats import TOKEN_COLUMN, TOKEN_FORMATS, public_formats
from raypack.config.messages import explain, redacted
from raypack.config.tokenizer_objects import is_tokenizer, saved_files
from raypack.core.findings import ALLOWABLE
from raypack.core.wording import one_of
from raypack.errors import ConfigError
from raypack.objectives import OBJECTIVES

Auto = Literal["auto"]
TooLong = Literal["auto", "split", "truncate", "drop", "drop_turns", "fail"]
Share = Annotated[float, Field(ge=0, le=1)]
Length = Annotated[int, Field(gt=0, le=2**24)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]


def _with_variables(path: Any) -> Any:
    """A path as text, with each `${NAME}` taken from the environment."""

    def variable(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            state = "empty" if match[1] in os.environ else "not set"
            raise ValueError(f"the path has {match[0]}, and the environment variable {match[1]} is {state}")
        return os.environ[match[1]]

    path = os.fspath(path) if isinstance(path, os.PathLike) else path
    return re.sub(r"\$\{([^{}]*)\}", variable, path) if isinstance(path, str) else path


Location = Annotated[str, Field(min_length=1), BeforeValidator(_with_variables)]
Locations = Location | Annotated[list[Location], Field(min_length=1)]
Tokens = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]
Side = Literal["right", "left"]
# The keys of chats and of token ids that are `auto` by default, each with the value that turns it off.
TOKEN_KEYS = ("labels", "loss_mask", "attention_mask", "seq_lengths")
CHAT_KEYS_OFF = {"turns": "together", "system": None, "tools": None, "history": None}
KEYS_OFF = CHAT_KEYS_OFF | dict.fromkeys(TOKEN_KEYS)


class Section(BaseModel):
    """The base of every section of the YAML. It is frozen, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, data: Any) -> Any:
        return {} if data is None else data

    def __repr_args__(self) -> list[tuple[str | None, Any]]:
        """What pydantic shows in `repr`, `str` and pretty printers."""
        return [(name, redacted(value)) for name, value in super().__repr_args__()]


Operator = Literal["=", "==", "!=", "<", "<=", ">", ">=", "in", "not in"]
Scalar = StrictBool | StrictInt | StrictFloat | StrictStr | None
Condition = tuple[str, Operator, Scalar | tuple[Scalar, ...]]


def _as_written(value: Any) -> Any:
    """A condition's Python value as YAML would give it."""
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(_as_written, sorted(value, key=repr) if isinstance(value, set | frozenset) else value))
    return value.isoformat() if isinstance(value, date) else value


class SourceConfig(Section):
    """The `input` section, or one entry of a list of them."""

    name: str | None = None
    paths: Locations | None = None
    aligned: Annotated[dict[str, Locations], Field(min_length=1)] | None = None
    dataset: Location | None = None
    ray: str | Callable[[], Any] | None = None
    id_column: str | None = None
    source: str | None = None
    format: str = Field(
        default="auto", json_schema_extra=lambda schema: schema.update(enum=["auto", *public_formats()])
    )
    encoding: str = "auto"
    on_bad_record: Literal["fail", "skip"] = "fail"
    max_bad_share: Share = 0.01
    rename: dict[str, str] = {}
    repeat: Annotated[float, Field(gt=0, le=10_000)] = 1.0
    defaults: dict[str, JsonValue] = {}
    columns: Annotated[list[str], Field(min_length=1)] | None = None
    delimiter: Annotated[str, Field(pattern=r"^([\x01-\x09\x0b\x0c\x0e-\x21\x23-\x7e]|\\t)$")] | None = None
    separator: Annotated[StrictInt, Field(ge=0, lt=2**31)] | str | None = None
    dtype: Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None = None
    header_bytes: NonNegativeInt | None = None
    separator_at: Literal["start", "end"] | None = None
    decimal_mark: Literal[".", ","] | None = None
    where: tuple[Condition, ...] = ()
    map: str | Callable[[dict[str, Any]], Any] | None = None
    map_version: Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)] | None = None
    date_format: str | None = None

    @field_validator("date_format")
    @classmethod
    def _names_a_year(cls, pattern: str | None) -> str | None:
        sample = datetime(2024, 11, 23, tzinfo=UTC)
        with contextlib.suppress(ValueError, re.error):
            if pattern is None or datetime.strptime(sample.strftime(pattern), pattern).year == sample.year:
                return pattern
        raise ValueError(f'expected a pattern for strptime with a year in it, such as "%m/%d/%Y"; got {pattern!r}')

    @field_validator("format")
    @classmethod
    def _known_format(cls, format: str) -> str:
        if format not in (known := ["auto", *public_formats()]):
            raise ValueError(f"expected {one_of(list(map(repr, known)))}; got {format[:80]!r}")
        return format

    @field_validator("where", mode="before")
    @classmethod
    def _conditions(cls, where: Any) -> Any:
        listed = isinstance(where, list | tuple)
        conditions = [where] if listed and where and isinstance(where[0], str) else where or ()
        all_conditions = conditions if listed else ([where] if where else [])
        for condition in all_conditions:
            if not isinstance(condition, list | tuple) or len(condition) != 3 or condition[1] not in get_args(Operator):
                operators = ", ".join(get_args(Operator)[1:])
                raise ValueError(
                    f'a condition is a column, an operator and a value: [score, ">=", 3], with one of {operators}'
                )
            _, operator, value = condition
            if isinstance(value, list | tuple | set | frozenset) != operator.endswith("in"):
                raise ValueError(f"{operator} takes {'a list of values' if operator.endswith('in') else 'one value'}")
            if value is None and operator[0] in "<>":
                raise ValueError("null goes only with == and !=")
        return [(*condition[:2], _as_written(condition[2])) for condition in conditions]

    @field_serializer("map", "ray", when_used="json")
    def _name_of_map(self, function: Any) -> str | None:
        if function is None or isinstance(function, str):
            return function
        return f"<{getattr(function, '__name__', type(function).__name__)}>"

    @property
    def holds_tokens(self) -> bool:
        """Whether its files hold token ids and nothing else."""
        return self.format in TOKEN_FORMATS

    @model_validator(mode="after")
    def _one_way_in(self) -> Self:
        if self.separator is not None and isinstance(self.separator, int) != (self.format == "ids"):
            raise ValueError("separator is a token id under format: ids, and otherwise a line of text in quotes")
        if self.separator_at and not isinstance(self.separator, int):
            raise ValueError("separator_at needs format: ids and a separator")
        if sum(way is not None for way in (self.paths, self.aligned, self.dataset, self.ray)) > 1:
            raise ValueError("give either paths or aligned or dataset or ray")
        if self.source is not None and self.dataset is None:
            raise ValueError("source names one source of a dataset, so it needs dataset")
        if self.map_version is not None and self.map is None:
            raise ValueError("map_version says that a map is unchanged, so it needs map")
        file_keys = ("format", "encoding", "rename", "defaults", "columns", "delimiter", "separator", "map")
        if self.dataset:
            for key in (*file_keys, "dtype", "header_bytes", "decimal_mark"):
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} is for records in files, and a dataset holds only their tokens")
        return self


class SplitRegex(BaseModel):
    """The form of `tokenizer.split` that gives a pattern."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    regex: str


class TokenizerConfig(Section):
    """The `tokenizer` section."""

    name: Location | None = None
    vocab: Location | None = None
    split: Literal["whitespace", "chars", "smiles"] | SplitRegex = "whitespace"
    engine: Literal["auto", "gigatoken", "splintr", "tokenizers"] = "auto"
    special_text: Literal["text", "token"] = "text"
    revision: str | None = None
    chat_template: Location | None = None
    add_tokens: Tokens = ()
    add_special_tokens: Tokens = ()
    allow_special: Tokens = ()
    src_lang: str | None = None
    tgt_lang: str | None = None
    pad_token: str | None = None
    bos_token: str | None = None
    eos_token: str | None = None
    unk_token: str | None = None
    pad_id: TokenId | None = None
    bos_id: TokenId | None = None
    eos_id: TokenId | None = None
    unk_id: TokenId | None = None
    min_count: PositiveInt = 1
    max_size: PositiveInt | None = None

    _files: dict[str, bytes] | None = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _name_or_object(cls, data: Any, validate: Callable[[Any], Self]) -> Self:
        data = {"name": data} if isinstance(data, str | os.PathLike) or is_tokenizer(data) else data
        if not isinstance(data, dict) or not is_tokenizer(given := data.get("name")):
            return validate(data)
        config = validate(data | {"name": f"<{type(given).__name__} object>"})
        config._files = saved_files(given)
        return config

    @property
    def given_files(self) -> dict[str, bytes] | None:
        """The files of a tokenizer that was given as an object, as they were at that time."""
        return self._files

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.name is None) == (self.vocab is None):
            raise ValueError("give either name or vocab")
        return self


class PromptTemplate(Section):
    """The form of `prompt` that fills a template from columns."""

    template: str


class CommonStart(Section):
    """The form of `prompt` that takes the start which two columns share."""

    common_with: str


class ObjectiveConfig(Section):
    """A field's `objective` section."""

    name: str
    rate: Annotated[float, Field(gt=0, le=1)] | None = None
    mean_span: Annotated[float, Field(ge=1)] = 3.0
    anywhere: Auto | bool = "auto"
    spm_rate: Share = 0.5
    tokens: Tokens = ()

    @property
    def rewrites_text(self) -> bool:
        return OBJECTIVES[self.name].rewrites_text

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, data: Any) -> Any:
        return {"name": data} if isinstance(data, str) else data

    @field_validator("name")
    @classmethod
    def _known_name(cls, name: str) -> str:
        if name not in OBJECTIVES:
            *others, last = map(repr, OBJECTIVES)
            raise ValueError(f"expected {', '.join(others)} or {last}; got {name!r}")
        return name

    @model_validator(mode="after")
    def _keys_suit_the_name(self) -> Self:
        defaults = OBJECTIVES[self.name]
        for other in OBJECTIVES.values():
            for key in set(other.own_keys) - set(defaults.own_keys):
                if getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"{key} applies only to {other.name}")
        defaults.check(self)
        return self


class FieldConfig(Section):
    """One entry of `fields`."""

    kind: Literal["text", "chat", "tokens", "words", "value"] = "text"
    role: Literal["causal", "encoder", "decoder", "tags"] = "causal"
    column: str | None = None
    columns: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    template: str | None = None
    prompt: str | PromptTemplate | CommonStart | None = None
    train_on: Literal["assistant", "last", "all"] = "assistant"
    turns: Literal["auto", "together", "separate"] = "auto"
    tools: str | None = "auto"
    system: str | None = "auto"
    history: str | None = "auto"
    template_args: dict[str, JsonValue] = {}
    template_args_column: str | None = None
    generation_prompt: bool = False
    stop_tokens: Tokens = ()
    labels: str | None = "auto"
    loss_mask: str | None = "auto"
    attention_mask: str | None = "auto"
    seq_lengths: str | None = "auto"
    bos: Auto | bool = "auto"
    eos: Auto | bool = "auto"
    tokenizer: TokenizerConfig | None = None
    length: Length | None = None
    min_length: Length | None = None
    max_length: Length | None = None
    too_long: TooLong | None = None
    truncation_side: Side | None = None
    pad_value: Annotated[int, Field(ge=-(2**31), lt=2**31)] | None = None
    shift: bool | None = None
    dropout: Share | None = None
    dtype: Literal["auto", "bool", "int32", "int64", "float32", "float64", "string"] = "auto"
    objective: ObjectiveConfig | None = None
    pair: str | None = None
    per_token: str | None = None
    classes: Annotated[tuple[StrictStr | StrictInt | StrictBool, ...], Field(min_length=1)] | Location | None = None

    _found: frozenset[str] = PrivateAttr(frozenset())

    def column_of(self, key: str) -> str | None:
        """The column that a key such as `labels` names, or None while it is `auto` or off."""
        return None if (column := getattr(self, key)) == "auto" else column

    def is_automatic(self, key: str) -> bool:
        """Whether the job leaves it to raypack to find this key's column. Records may lack such a column."""
        return getattr(self, key) == "auto" or key in self._found

    def with_found(self, columns: dict[str, str]) -> Self:
        """The field with the columns that were found for its `auto` keys."""
        field = self.model_copy(update=columns)
        field._found = frozenset(columns)
        return field

    @model_validator(mode="before")
    @classmethod
    def _keys_off_elsewhere(cls, data: Any) -> Any:
        """Stored configs have these values in fields of every kind, where they mean nothing."""
        if not isinstance(data, dict):
            return data
        foreign = {key: off for key, off in KEYS_OFF.items() if data.get("kind") not in _KINDS_OF_KEY[key]}
        return {key: value for key, value in data.items() if key not in foreign or value != foreign[key]}

    @model_validator(mode="before")
    @classmethod
    def _encoder_by_default(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        objective = data.get("objective")
        name = objective.get("name") if isinstance(objective, dict) else getattr(objective, "name", objective)
        if data.get("pair") or data.get("kind") == "words":
            return {"role": "encoder"} | data
        role = OBJECTIVES[name].roles[0] if isinstance(name, str) and name in OBJECTIVES else "causal"
        return data if role == "causal" else {"role": role} | data

    @model_validator(mode="after")
    def _keys_suit_each_other(self) -> Self:
        objective = OBJECTIVES[self.objective.name] if self.objective else None
        roles = {objective.name: objective.roles} if objective else {}
        roles |= {"pair": ("encoder",)} if self.pair else {}
        roles |= {"words": ("encoder", "tags")} if self.kind == "words" else {}
        for what, allowed in roles.items():
            if self.role not in allowed:
                raise ValueError(f"a field with {what} has role: {' or '.join(allowed)}, so leave the role out")
        if objective and (key := next((key for key in objective.excluded_keys if self.column_of(key)), None)):
            raise ValueError(f"objective: {objective.name} decides the input and the labels, so give no {key}")
        if objective and objective.rewrites_text and self.kind != "text":
            raise ValueError(f"{objective.name} cuts text before it is tokenized, so it needs kind: text")
        if self.classes and (self.dtype != "auto" or (self.kind == "words" and self.role != "tags")):
            raise ValueError("classes is for a value field without a dtype, or for role: tags")
        return self

    @model_validator(mode="after")
    def _keys_suit_the_kind(self) -> Self:
        if self.column is not None and self.template is not None:
            raise ValueError("give either column or template")
        if self.columns and (
            self.column or self.classes or self.per_token or self.dtype not in ("auto", "float32", "float64")
        ):
            raise ValueError("columns makes a vector of floats, so give no column, classes, per_token or other dtype")
        if self.max_length and self.max_length < (self.min_length or 0):
            raise ValueError("max_length is below min_length, so every example would be dropped")
        if self.generation_prompt and self.prompt is not None:
            raise ValueError("generation_prompt is for a column that holds the whole prompt, so give no prompt")
        if self.turns == "separate" and (self.generation_prompt or self.train_on == "all"):
            raise ValueError("turns: separate trains on the assistant's turns, so it needs train_on: assistant or last")
        if self.per_token and (self.classes or self.dtype == "string"):
            raise ValueError("per_token is for numbers, so give neither classes nor dtype: string")
        for key, info in type(self).model_fields.items():
            kinds = _KINDS_OF_KEY.get(key, ("text", "chat", "tokens", "words"))
            if self.kind not in kinds and getattr(self, key) != info.default:
                raise ValueError(f"{key} does not apply to kind: {self.kind}, only to {', '.join(kinds)}")
        return self


_KINDS_OF_KEY = {
    **dict.fromkeys(["kind", "column"], ("text", "chat", "tokens", "words", "value")),
    **dict.fromkeys(["template", "pair"], ("text",)),
    "objective": ("text", "tokens"),
    "classes": ("value", "words"),
    "prompt": ("text", "chat"),
    **dict.fromkeys(["train_on", "tools", "system", "template_args", "template_args_column"], ("chat",)),
    **dict.fromkeys(["generation_prompt", "stop_tokens", "turns", "history"], ("chat",)),
    **dict.fromkeys(TOKEN_KEYS, ("tokens",)),
    **dict.fromkeys(["dtype", "per_token", "columns"], ("value",)),
}


class BucketConfig(Section):
    """The `bucket` section."""

    boundaries: Auto | list[Length] = "auto"
    max_tokens: PositiveInt | None = None
    batch_size: PositiveInt | list[PositiveInt] | None = None
    longest_first: bool = False

    @model_validator(mode="after")
    def _one_batch_rule(self) -> Self:
        if (self.max_tokens is None) == (self.batch_size is None):
            raise ValueError("give either max_tokens or batch_size")
        if self.boundaries != "auto" and self.boundaries != sorted(set(self.boundaries)):
            raise ValueError("boundaries must rise, such as [32, 64]")
        if isinstance(self.batch_size, list) and self.boundaries == "auto":
            raise ValueError("a batch_size for each bucket needs given boundaries")
        return self


class LayoutConfig(Section):
    """The `layout` section."""

    mode: Literal["pack", "pad"] = "pack"
    length: Length = 2048
    algorithm: Literal["auto", "best_fit", "first_fit", "concat"] = "auto"
    max_segments: PositiveInt | None = None
    too_long: TooLong = "auto"
    truncation_side: Side = "right"
    pad_to: Literal["auto", "length", "longest"] = "auto"
    pad_side: Side = "right"
    pad_multiple: PositiveInt = 1
    segment_multiple: PositiveInt = 1

    @property
    def width_multiple(self) -> int:
        """What a row that is narrower than `length` is rounded up to."""
        return math.lcm(self.pad_multiple, self.segment_multiple)

    @property
    def concatenates(self) -> bool:
        """Whether every row is filled by cutting examples where it ends."""
        return self.mode == "pack" and self.algorithm == "concat"


class TransformConfig(Section):
    """The `transform` section."""

    shift: bool = False
    isolate: bool = True
    dropout: Share = 0.0
    dropout_unit: Literal["token", "step"] = "token"
    dropout_token: Annotated[StrictInt, Field(ge=0, lt=2**31)] | str = "auto"
    device: Literal["auto", "cpu", "cuda"] = "auto"
    actors: Auto | PositiveInt = "auto"
    gpus_per_actor: Auto | Annotated[float, Field(gt=0, le=1)] = "auto"
    wait_for_gpus: bool = False


Names = Annotated[Tokens, Field(min_length=1), AfterValidator(lambda names: tuple(sorted(set(names))))]
HeldOutShare = Annotated[float, Field(ge=0, lt=1)]


class DedupConfig(Section):
    """`dedup`, where some fields or columns identify a record."""

    by: Names | None = None


class ValidationConfig(Section):
    """`output.validation`, where some fields or columns decide a record's side."""

    share: HeldOutShare
    by: Names | None = None


class OutputConfig(Section):
    """The `output` section."""

    path: Location | None = None
    form: Literal["compact", "tensors"] = "compact"
    validation: HeldOutShare | ValidationConfig = 0.0

    @field_validator("validation")
    @classmethod
    def _share_alone(cls, given: float | ValidationConfig) -> float | ValidationConfig:
        """Two spellings of one split are one job."""
        return given.share if isinstance(given, ValidationConfig) and not (given.by and given.share) else given

    @property
    def split(self) -> ValidationConfig | None:
        if isinstance(self.validation, ValidationConfig):
            return self.validation
        return ValidationConfig(share=self.validation) if self.validation else None


class TopLevel(Section):
    """What a whole YAML file holds. A mistake in it is a ConfigError that names the key."""

    train: dict[str, Any] = {}

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise ConfigError(explain(error, type(self))) from None

    @field_validator("train", mode="before")
    @classmethod
    def _empty_train(cls, train: Any) -> Any:
        return {} if train is None else train


class Config(TopLevel):
    """A job. Takes the YAML's keys as keyword arguments, with dicts for its sections."""

    input: SourceConfig | Annotated[list[SourceConfig], Field(min_length=1)] | None = None
    tokenizer: TokenizerConfig | None = None
    fields: dict[str, FieldConfig] = {"text": FieldConfig()}
    bucket: BucketConfig | None = None
    layout: LayoutConfig = LayoutConfig()
    transform: TransformConfig = TransformConfig()
    output: OutputConfig = OutputConfig()
    dedup: bool | DedupConfig = False
    allow: Tokens = Field(default=(), json_schema_extra={"examples": [[kind] for kind in ALLOWABLE]})
    chunk_mb: Auto | Annotated[PositiveFloat, Field(le=256)] = "auto"
    shuffle: bool = True
    seed: NonNegativeInt = 0
    runner: Literal["auto", "ray", "processes", "local"] = "auto"

    if TYPE_CHECKING:  # sections may be given as dicts

        def __init__(self, /, **settings: Any) -> None: ...

    @model_validator(mode="before")
    @classmethod
    def _ids_of_token_files(cls, data: Any) -> Any:
        """Token files have one column, so a job that reads nothing else needs no `fields`."""
        given = data.get("input") if isinstance(data, dict) and "fields" not in data else None
        sources = given if isinstance(given, list) and given else [given]
        formats = [
            source.get("format") if isinstance(source, dict) else getattr(source, "format", None) for source in sources
        ]
        if all(format in TOKEN_FORMATS for format in formats):
            return data | {"fields": {TOKEN_COLUMN: {"kind": "tokens"}}}
        return data

    @field_validator("input", mode="before")
    @classmethod
    def _paths_alone(cls, given: Any) -> Any:
        paths = given if isinstance(given, list) and given else [given]
        return {"paths": given} if all(isinstance(path, str | os.PathLike) for path in paths) else given

    @field_validator("allow", mode="before")
    @classmethod
    def _empty_allow(cls, given: Any) -> Any:
        return () if given is None else given

    @field_validator("allow")
    @classmethod
    def _known_kinds(cls, kinds: tuple[str, ...]) -> tuple[str, ...]:
        if unknown := [kind for kind in kinds if kind not in ALLOWABLE]:
            near = difflib.get_close_matches(unknown[0][:80], ALLOWABLE, 1)
            hint = f"Did you mean {near[0]}?" if near else f"The kinds are {', '.join(ALLOWABLE)}."
            raise ValueError(f"{unknown[0][:80]!r} is no kind of finding that stops a job. {hint}")
        return tuple(sorted(set(kinds)))

    @field_validator("dedup", mode="wrap")
    @classmethod
    def _true_without_by(cls, given: Any, validate: Callable[[Any], bool | DedupConfig]) -> bool | DedupConfig:
        if given is None:
            raise ValueError("expected true, false or a section such as {by: [text]}; got nothing")
        dedup = validate(given)
        return True if isinstance(dedup, DedupConfig) and not dedup.by else dedup

    @property
    def dedup_by(self) -> tuple[str, ...] | None:
        return self.dedup.by if isinstance(self.dedup, DedupConfig) else None

    @property
    def grouped_by(self) -> list[str]:
        """The fields and columns that `dedup.by` and `output.validation.by` name."""
        split = self.output.split
        return sorted({*(self.dedup_by or ()), *((split and split.by) or ())})

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if all(field.kind == "value" for field in self.fields.values()):
            raise ValueError("fields: at least one field must be text, chat or tokens")
        inherits = any(source.dataset for source in self.sources.values())
        for name, field in self.fields.items():
            if (field.kind in ("text", "chat", "words") or field.objective) and not (
                field.tokenizer or self.tokenizer or inherits
            ):
                raise ValueError(f"tokenizer: field {name} needs one, such as tokenizer.name: openai-community/gpt2")
        sequences = {name: field for name, field in self.fields.items() if field.kind != "value"}
        for name, field in self.fields.items():
            if field.turns == "separate" and len(sequences) > 1:
                raise ValueError(f"fields.{name}.turns: separate needs the job's only sequence field")
            if field.column_of("seq_lengths") and len(sequences) > 1:
                raise ValueError(f"fields.{name}.seq_lengths needs the job's only sequence field")
            if field.per_token and field.per_token not in sequences:
                raise ValueError(f"fields.{name}.per_token: expected a field with tokens, {one_of(list(sequences))}")
            if field.per_token and sequences[field.per_token].objective:
                raise ValueError(f"fields.{name}.per_token: {field.per_token} has an objective, which moves its tokens")
        if len(self.sources) != len(self.input if isinstance(self.input, list) else self.sources):
            raise ValueError("input: two sources have the same name")
        return self

    @property
    def reads_ray(self) -> bool:
        """Whether the input is a function that returns a Ray Dataset."""
        return any(source.ray for source in self.sources.values())

    @property
    def id_field(self) -> str | None:
        """The value field that holds `input.id_column`, if there is one."""
        columns = {source.id_column for source in self.sources.values()}
        values = (name for name, field in self.fields.items() if field.kind == "value" and not field.classes)
        return next((name for name in values if (self.fields[name].column or name) in columns), None)

    @property
    def sources(self) -> dict[str, SourceConfig]:
        """The input's sources in order, by their given or default names."""
        if isinstance(self.input, list):
            return {source.name or f"input.{number}": source for number, source in enumerate(self.input)}
        return {self.input.name or "input": self.input} if self.input else {}
