"""The Loader's `transform` and `evaluate` arguments, applied to a job's settings."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from raypack.config import Config, TransformConfig
from raypack.config.fields import field_dropout, field_shift
from raypack.config.messages import explain
from raypack.config.schema import Section
from raypack.core.field import Field, Shape
from raypack.errors import ConfigError
from raypack.tokenize import Tokenizer
from raypack.tokenize.resolve import dropout_id


class _Overrides(Section):
    """The Loader's `transform` argument, wrapped so that it is validated like the YAML."""

    transform: TransformConfig


def checked_overrides(transform: Mapping[str, Any] | TransformConfig | None) -> dict[str, Any]:
    """The keys of the YAML's `transform` that were given."""
    try:
        return _Overrides.model_validate({"transform": transform}).transform.model_dump(exclude_unset=True)
    except ValidationError as error:
        raise ConfigError(explain(error, Config)) from None


def with_one_draw(field: Field, seed: int) -> Field:
    return replace(field, objective=replace(field.objective, fixed_seed=seed)) if field.objective.drawn else field


def reshape(
    shape: Shape,
    settings: Mapping[str, Any],
    tokenizers: Callable[[], Mapping[str, Tokenizer]],
    overrides: Mapping[str, Any],
    evaluate: bool,
) -> Shape:
    """`settings` is the job's config as a manifest stores it. It may be any release's, so it is read by name."""
    fields = []
    for field in shape.fields:
        field_settings = settings["fields"][field.name]
        if "shift" in overrides:
            field = replace(
                field, shift=field_shift(field.role, field_settings.get("shift"), overrides["shift"], forced=True)
            )
        if "dropout" in overrides:
            rate = field_dropout(field.role, field_settings.get("dropout"), overrides["dropout"], forced=True)
            field = replace(field, dropout=rate)
        if evaluate:
            field = with_one_draw(replace(field, dropout=0.0, evaluated=field.dropout > 0), settings["seed"])
        if field.dropout and (field.dropout_id is None or "dropout_token" in overrides):
            token = overrides.get("dropout_token", settings["transform"]["dropout_token"])
            tokenizer = tokenizers()[field.tokenizer] if field.tokenizer else None
            field = replace(field, dropout_id=dropout_id(field.name, token, tokenizer))
        fields.append(field)
    shape = replace(shape, fields=tuple(fields), dropout_unit=overrides.get("dropout_unit", shape.dropout_unit))
    return shape.with_isolation(overrides.get("isolate", shape.isolates))
