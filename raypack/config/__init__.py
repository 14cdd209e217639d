"""A job's settings: their schema, and how YAML becomes them."""

from raypack.config.load import load_config, load_mixture
from raypack.config.mixture import Mixture
from raypack.config.schema import (
    BucketConfig,
    Config,
    FieldConfig,
    LayoutConfig,
    PromptTemplate,
    SourceConfig,
    TokenizerConfig,
    TransformConfig,
)

__all__ = [
    "BucketConfig",
    "Config",
    "FieldConfig",
    "LayoutConfig",
    "Mixture",
    "PromptTemplate",
    "SourceConfig",
    "TokenizerConfig",
    "TransformConfig",
    "load_config",
    "load_mixture",
]
