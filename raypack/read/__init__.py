"""Files to records: `list_inputs` and `plan_work` on the driver, then `cut` and `read` on the workers."""

from raypack.read.chunks.cutting import Chunk, cut
from raypack.read.chunks.places import locate
from raypack.read.chunks.plan import WorkItem, chunk_bytes, plan_work
from raypack.read.find.listing import changed_since_listed, list_inputs
from raypack.read.inputs import InputFile, Inputs
from raypack.read.reading import check_bad_share, read, records_from_table
from raypack.read.selection import Selection

__all__ = [
    "Chunk",
    "InputFile",
    "Inputs",
    "Selection",
    "WorkItem",
    "changed_since_listed",
    "check_bad_share",
    "chunk_bytes",
    "cut",
    "list_inputs",
    "locate",
    "plan_work",
    "read",
    "records_from_table",
]
