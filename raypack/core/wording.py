"""Numbers in messages."""


def amount(count: int, noun: str) -> str:
    """
    >>> amount(1, "row"), amount(0, "row"), amount(1200, "batch")
    ('1 row', '0 rows', '1,200 batches')
    """
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")
