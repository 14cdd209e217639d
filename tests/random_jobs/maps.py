"""The `map` of the drawn jobs. Each record says what the map is to make of it."""

import json

CHANGES = "changes"


def apply_changes(record):
    """The column `changes` holds JSON: null drops the record, an object changes it, and a list gives several."""
    changes = json.loads(record[CHANGES])
    if isinstance(changes, list):
        return [record | change for change in changes]
    return None if changes is None else record | changes


def yield_changes(record):
    made = apply_changes(record)
    yield from [made] if isinstance(made, dict) else made or []
