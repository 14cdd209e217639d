"""What the manifests of the older formats lack, or say in other words."""

from collections.abc import Mapping, Sequence
from typing import Any

from raypack.core.field import Shape
from raypack.core.values import VectorShapes
from raypack.shards.folder import Folder
from raypack.shards.reader import ShardReader
from raypack.shards.shard import Shard

MOST_SHARDS_SEARCHED = 64


def has_checksum(format_version: int) -> bool:
    """Whether a manifest of this format holds a checksum of itself."""
    return format_version >= 3


def has_current_shards(manifest: Mapping[str, Any]) -> bool:
    """Whether a dataset's shards can stay beside those that this release writes."""
    return manifest["format_version"] >= 3


def upgraded_shape(shape: dict[str, Any]) -> dict[str, Any]:
    """Format 2 has the settings of fill-in-the-middle under a key of their own."""
    fields = [
        field | {"objective": {"name": "infill", **field["infill"]}} if field.get("infill") else field
        for field in shape["fields"]
    ]
    return shape | {"fields": fields}


def find_list_values(folder: Folder, shards: Sequence[Shard], shape: Shape) -> tuple[str, ...] | None:
    """`Shape.list_values`, from the values themselves. None if the dataset is too large to read them all."""
    if len(shards) > MOST_SHARDS_SEARCHED:
        return None
    found = VectorShapes()
    if shape.values:
        for shard in shards:
            table = ShardReader(folder, shard).read(columns=[*shape.values, *(["batch_id"] if shape.bucketed else [])])
            found.add(VectorShapes.of(table, shape))
    return found.list_values
