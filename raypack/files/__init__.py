"""Local paths and URIs behind one pyarrow interface, with retries and without credentials in messages."""

from raypack.files.filesystems import UNKNOWN_SIZE, Status, children, open_input, open_location, pinned, status
from raypack.files.locations import (
    absolute,
    canonical,
    is_local,
    is_uri,
    join,
    redact,
    shown,
    split_options,
    with_placeholders,
    without_credentials,
)
from raypack.files.retries import cleaning_up, is_offline, is_passing, retrying
from raypack.files.transfer import (
    TEMPORARY_PREFIX,
    empties_first,
    is_object_store,
    move_whole,
    read_bytes,
    read_range,
    side_by_side,
    write_whole,
)

__all__ = [
    "TEMPORARY_PREFIX",
    "UNKNOWN_SIZE",
    "Status",
    "absolute",
    "canonical",
    "children",
    "cleaning_up",
    "empties_first",
    "is_local",
    "is_object_store",
    "is_offline",
    "is_passing",
    "is_uri",
    "join",
    "move_whole",
    "open_input",
    "open_location",
    "pinned",
    "read_bytes",
    "read_range",
    "redact",
    "retrying",
    "shown",
    "side_by_side",
    "split_options",
    "status",
    "with_placeholders",
    "without_credentials",
    "write_whole",
]
