"""The map with which the work beside this file was stored."""

KEPT = 3


def trim(record):
    return {"ids": record["ids"][:KEPT]} if record["ids"][0] != 1 else None
