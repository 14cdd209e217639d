"""A shortcut for chats whose messages have only a role and text: the template's own text around their words.

A frame is learnt once for each sequence of roles, from a chat of placeholders. Templates may branch on content, so it
is used only where Jinja's rendering of the real chat turns out to be the frame around its words.
"""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from raypack.core.ragged import Int64Array
from raypack.tokenize.chat.messages import Message
from raypack.tokenize.chat.turns import Span

_PLACEHOLDER = re.compile(r"5f1c9be7words(\d+)z")

Edge = tuple[int, int]  # the messages whose words lie before a place, and the frame's characters that do


def placeholders(roles: Sequence[str]) -> list[Message]:
    return [{"role": role, "content": f"5f1c9be7words{index}z"} for index, role in enumerate(roles)]


class Frame(NamedTuple):
    """How a template writes plain messages with certain roles, and what is trained on."""

    parts: list[str]  # before each message's words, and after the last's
    format: str  # the same for the % operator
    closing: str  # the stop token that raypack adds to the template's text
    spans: list[tuple[Edge, Edge]]
    warnings: list[tuple[str, str]]  # that every such chat gets
    byte_edges: Int64Array  # the spans' edges as `[2, edges]`, with the frame's bytes in place of its characters

    @classmethod
    def of(
        cls, count: int, text: str, closing: str, spans: Sequence[Span], warnings: list[tuple[str, str]]
    ) -> "Frame | None":
        """Makes a frame from the rendering of `count` placeholders.

        It is None unless each shows once, in order and whole.
        """
        holes = list(_PLACEHOLDER.finditer(text))
        cut = any(hole.start() < edge < hole.end() for span in spans for edge in span for hole in holes)
        if cut or [int(hole[1]) for hole in holes] != list(range(count)):
            return None

        def edge(place: int) -> Edge:
            before = [len(hole[0]) for hole in holes if hole.end() <= place]
            return len(before), place - sum(before)

        parts = _PLACEHOLDER.split(text)[::2]
        format = "%s".join(part.replace("%", "%%") for part in parts)
        edges, whole = [(edge(start), edge(stop)) for start, stop in spans], "".join(parts) + closing
        in_bytes = [(words, len(whole[:place].encode())) for span in edges for words, place in span]
        return cls(parts, format, closing, edges, warnings, np.array(in_bytes, np.int64).reshape(-1, 2).T)

    def spans_in(self, text: str, words: tuple[str, ...]) -> list[Span] | None:
        """What is trained on, if the text is this frame around the messages' words, or around those trimmed."""
        sizes = map(len, words) if text == self.format % words else self._trimmed_sizes(text, words)
        if sizes is None:
            return None
        before = [0, *accumulate(sizes)]
        return [(before[first] + start, before[last] + stop) for (first, start), (last, stop) in self.spans]

    def byte_spans(self, sizes: Int64Array) -> Int64Array:
        """`[chats, spans, 2]`, from the bytes of each chat's words as `[chats, messages]`."""
        before = np.pad(sizes.cumsum(axis=1), ((0, 0), (1, 0)))
        return (before[:, self.byte_edges[0]] + self.byte_edges[1]).reshape(len(sizes), -1, 2)

    def _trimmed_sizes(self, text: str, words: tuple[str, ...]) -> list[int] | None:
        if not text.startswith(self.parts[0]):
            return None
        sizes, position = [], len(self.parts[0])
        for message_words, after in zip(words, self.parts[1:], strict=True):
            shown = message_words if text.startswith(message_words + after, position) else message_words.strip()
            if not text.startswith(shown + after, position):
                return None
            sizes.append(len(shown))
            position += len(shown) + len(after)
        return sizes if position == len(text) else None
