"""A job's settings: their schema, and how YAML becomes them."""

from raypack.config.load import load_config, load_mixture
from raypack.config.mixture import Mixture
from raypack.config.schema import (
    BucketConfig,
    CommonStart,
    Config,
    FieldConfig,
    LayoutConfig,
    OutputConfig,
    PromptTemplate,
    SourceConfig,
    SplitRegex,
    TokenizerConfig,
    TransformConfig,
)

__all__ = [
    "BucketConfig",
    "CommonStart",
    "Config",
    "FieldConfig",
    "LayoutConfig",
    "Mixture",
    "OutputConfig",
    "PromptTemplate",
    "SourceConfig",
    "SplitRegex",
    "TokenizerConfig",
    "TransformConfig",
    "load_config",
    "load_mixture",
]
