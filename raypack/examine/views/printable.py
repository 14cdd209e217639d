"""Users' text, made unable to act on a terminal."""

import re

# Control characters, and the marks that reorder or break a line.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    r"""
    >>> print(printable("a\x1b[31m\nb"))
    a\x1b[31m\nb
    """
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
