"""Examples to compact rows: too-long policies, buckets, batches and gathering."""

from raypack.layout.shape import resolve_shape
from raypack.layout.stages import Bucketed, bucket, lay_out

__all__ = ["Bucketed", "bucket", "lay_out", "resolve_shape"]
