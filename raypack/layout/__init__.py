"""Lengths to a plan to rows: too-long policies, buckets, batches and packers.

The config is imported for annotations only: the transform comes through here, and needs neither pydantic nor PyYAML.
"""

from raypack.layout.first_fit import first_fit
from raypack.layout.packing import plan_packing
from raypack.layout.shape import resolve_shape
from raypack.layout.stages import Bucketed, bucket, lay_out
from raypack.layout.trained import trained_tokens
from raypack.layout.widths import row_widths

__all__ = [
    "Bucketed",
    "bucket",
    "first_fit",
    "lay_out",
    "plan_packing",
    "resolve_shape",
    "row_widths",
    "trained_tokens",
]
