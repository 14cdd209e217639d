"""The Loader's `transform` and `evaluate` arguments, applied to the saved settings."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from raypack.config import Config, TransformConfig
from raypack.core.field import Shape
from raypack.tokenize import Tokenizer
from raypack.tokenize.resolve import dropout_id


def reshape(
    shape: Shape,
    config: Config,
    tokenizers: Callable[[], Mapping[str, Tokenizer]],
    overrides: Mapping[str, Any] | TransformConfig,
    evaluate: bool,
) -> Shape:
    """Overrides are keys of the YAML's `transform`. They win over a field's own setting, but spare clean fields."""
    given = overrides.model_dump(exclude_unset=True) if isinstance(overrides, TransformConfig) else dict(overrides)
    settings = config.model_dump()
    transform = Config(**settings | {"transform": settings["transform"] | given}).transform
    fields = []
    for field in shape.fields:
        own = config.fields[field.name]
        clean = field.role in ("encoder", "tags")
        if "shift" in given and (own.shift or not clean):
            field = replace(field, shift=transform.shift)
        if "dropout" in given and (field.dropout or not (clean or own.dropout == 0)):
            field = replace(field, dropout=transform.dropout)
        if evaluate:
            field = replace(field, dropout=0.0)
        if field.dropout and (field.dropout_id is None or "dropout_token" in given):
            tokenizer = tokenizers()[field.tokenizer] if field.tokenizer else None
            field = replace(field, dropout_id=dropout_id(field.name, transform.dropout_token, tokenizer))
        fields.append(field)
    return replace(shape, fields=tuple(fields), dropout_unit=transform.dropout_unit)
