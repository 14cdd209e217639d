"""Decides the layout's `auto` settings once, on the driver, and refuses what cannot work."""

from dataclasses import replace

from raypack.config.fields import most_cells
from raypack.config.schema import BucketConfig, Config
from raypack.core.field import Field, Shape
from raypack.core.widths import padded
from raypack.errors import ConfigError

# Automatic widths under `pack` are four times apart: at twice, no two examples of a bucket could share a row.
WIDTH_RATIO = 4
NARROWEST_WIDTH = 16


def resolve_shape(config: Config, fields: tuple[Field, ...], values: tuple[str, ...]) -> Shape:
    layout, bucket = config.layout, config.bucket
    longest = bucket is not None and layout.mode == "pad"
    _check_segment_multiple(config, fields)
    multiple = layout.segment_multiple if layout.mode == "pack" else 1
    shape = Shape(
        fields=tuple(replace(field, segment_multiple=multiple) for field in fields),
        values=values,
        mode=layout.mode,
        bucketed=bucket is not None,
        bucket_widths=_bucket_widths(config, max(field.length for field in fields)),
        pad_to=layout.pad_to if layout.pad_to != "auto" else "longest" if longest else "length",
        pad_side=layout.pad_side,
        pad_multiple=layout.width_multiple,
        dropout_unit=config.transform.dropout_unit,
    )
    if bucket is not None:
        _check_batches(bucket, shape)
    for field in fields:
        _check_truncation(field, config)
    return shape.with_isolation(config.transform.isolate)


def length_limit(field: Field, config: Config) -> int:
    """The longest stored segment."""
    return field.longest(most_cells(config, field.length))


def _bucket_widths(config: Config, length: int) -> tuple[int, ...]:
    if config.bucket is None:
        return ()
    if config.bucket.boundaries != "auto":
        return (*(width for width in config.bucket.boundaries if width < length), length)
    if config.layout.mode == "pad":
        return ()
    widths, width = {length}, length
    while (width := width // WIDTH_RATIO) >= NARROWEST_WIDTH:
        widths.add(int(padded(width, config.layout.width_multiple, length)))
    return tuple(sorted(widths))


def _check_segment_multiple(config: Config, fields: tuple[Field, ...]) -> None:
    multiple, bucket = config.layout.segment_multiple, config.bucket
    if multiple > 1 and config.layout.mode == "pack" and not config.transform.isolate:
        raise ConfigError("layout.segment_multiple: under transform.isolate: false a row has one sequence. Remove it.")
    boundaries = bucket.boundaries if bucket and bucket.boundaries != "auto" else []
    for width in [field.length for field in fields] + boundaries:
        if width % multiple:
            raise ConfigError(
                f"layout.segment_multiple: every length and bucket boundary must be a multiple of {multiple}, "
                f"and {width} is not."
            )


def _check_batches(bucket: BucketConfig, shape: Shape) -> None:
    widths = shape.bucket_widths
    if isinstance(bucket.batch_size, list) and len(bucket.batch_size) not in (len(widths), len(bucket.boundaries) + 1):
        spans = ", ".join(f"{low + 1}-{high}" for low, high in zip((0, *widths), widths, strict=False))
        raise ConfigError(
            f"bucket.batch_size: got {len(bucket.batch_size)} sizes for {len(widths)} buckets ({spans}). "
            "Give one for each, or a single number."
        )
    length = max(field.length for field in shape.fields)
    if bucket.max_tokens is None or bucket.max_tokens >= length:
        return
    if shape.mode == "pack" or shape.pad_to == "length":
        raise ConfigError(
            f"bucket.max_tokens: {bucket.max_tokens} is less than one row of {length} tokens. "
            "Raise it, or lower layout.length."
        )
    if bucket.max_tokens < shape.pad_multiple:
        raise ConfigError(
            f"bucket.max_tokens: {bucket.max_tokens} is less than layout.pad_multiple, {shape.pad_multiple}, "
            "so no row fits a batch. Raise it."
        )


def _check_truncation(field: Field, config: Config) -> None:
    limit = length_limit(field, config)
    if field.pair and limit < field.markers + len(field.pair.middle) + 2:
        raise ConfigError(f"field {field.name}: a length of {limit} leaves no room for two texts. Raise layout.length.")
    if field.too_long == "truncate" and limit <= len(
        field.start_marker if field.truncation_side == "left" else field.end_marker
    ):
        raise ConfigError(
            f"field {field.name}: truncating to a length of {limit} would leave only a marker. Raise layout.length."
        )
