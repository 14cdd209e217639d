"""Numbers and lists in messages."""

from collections.abc import Sequence


def amount(count: int, noun: str) -> str:
    """
    >>> amount(1, "row"), amount(0, "row"), amount(1200, "batch")
    ('1 row', '0 rows', '1,200 batches')
    """
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def one_of(options: Sequence[str]) -> str:
    """
    >>> one_of(["a", "b", "c"]), one_of(["a"])
    ('a, b or c', 'a')
    """
    return " or ".join(filter(None, [", ".join(options[:-1]), options[-1]]))
