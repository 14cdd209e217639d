"""How a chat template ends the assistant's turns, learnt from a few made-up chats."""

import re
from collections.abc import Collection
from itertools import takewhile
from typing import NamedTuple

from raypack.tokenize.chat.capabilities import HOLE, QUESTION, TemplateCapabilities


class Ending(NamedTuple):
    """The way in which a template ends one kind of assistant turn."""

    stop: str | None = None  # the token that ends the turn, where the template has tokens
    after: str = ""  # what follows it, up to the next message's words or the end
    missing: bool = False  # the template leaves the token to the next message, and there is none


class Endings:
    """Finds out how a template ends the assistant's turns.

    `stops` are the tokens that are known to stop generation, if any are.
    """

    def __init__(self, capabilities: TemplateCapabilities, controls: re.Pattern[str], stops: Collection[str]) -> None:
        self._controls, self._stops = controls, stops
        self._units = re.compile(rf"{controls.pattern}|</?[^<>\s]+>|\w+|[\s\S]")
        answer = {"role": "assistant", "content": HOLE}
        whole = controls.findall(capabilities.attempt([QUESTION, answer, QUESTION]))
        self._opener = next((token for token in whole if whole.count(token) > 1), None)
        self._by_header = False  # the next message's header is what ends a turn
        self._plain: list[str] = []
        self._words = self._learn(capabilities, answer, QUESTION, calls=False)
        self._plain = [ending.stop for ending in self._words if ending.stop]
        call, result = capabilities.call_and_result()
        self._calls = self._learn(capabilities, call, result, calls=True) or self._words

    def of(self, calls: bool, followed_by: str | None) -> Ending:
        inner, last = self._calls if calls else self._words
        if calls and followed_by not in (None, "tool"):
            return self._words[0] if self._by_header else last._replace(after=self._words[0].after, missing=False)
        return last if followed_by is None else inner

    def shared(self, one: str, other: str) -> int:
        """The length of their common start, in whole tokens, tags and words."""
        if other.startswith(one):
            return len(one)
        pairs = zip(self._units.finditer(one), self._units.finditer(other), strict=False)
        return sum(len(unit[0]) for unit, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))

    def _learn(self, capabilities: TemplateCapabilities, turn: dict, following: dict, calls: bool) -> list[Ending]:
        """Learns how the template ends a turn that a message follows, and a turn that is the last."""
        last = capabilities.attempt([QUESTION, turn]).rpartition(HOLE)
        inner = capabilities.attempt([QUESTION, turn, following | {"content": "Next"}]).rpartition(HOLE)
        if not last[1] and calls:
            return []
        last_tail, inner_tail = last[2], inner[2].partition("Next")[0] if inner[1] else last[2]
        common = self.shared(last_tail, inner_tail)
        inner_stop, last_stop = (self._call_stops if calls else self._word_stops)(inner_tail, last_tail, common)
        endings = []
        for tail, stop in ((inner_tail, inner_stop), (last_tail, last_stop)):
            endings.append(Ending(stop, tail.partition(stop)[2] if stop else tail[common:]))
        if inner_stop and not last_stop:
            endings[1] = Ending(inner_stop, missing=True)
        return endings

    def _word_stops(self, inner: str, last: str, common: int) -> tuple[str | None, str | None]:
        if closers := self._before_opener(last[:common]):
            stop = next((token for token in closers if token in self._stops), closers[-1])
            return stop, stop
        last_end, header = self._first(last), self._first(inner)
        if last_end:  # a chat's last turn ends in a token of its own
            return header, last_end
        self._by_header = bool(header) and inner[common:].lstrip().startswith(header or "")
        self._by_header &= not self._stops or header in self._stops
        return header if self._by_header else None, None

    def _call_stops(self, inner: str, last: str, common: int) -> tuple[str | None, str | None]:
        if self._by_header:
            return self._first(inner[common:]), None
        known = [*self._stops, *self._plain]
        inner_stop, last_stop = (
            next((token for token in self._controls.findall(tail) if token in known), None) for tail in (inner, last)
        )
        last_stop = last_stop or next(reversed(self._before_opener(last)), None)
        inner_stop = inner_stop or (last_stop if last_stop and last_stop in inner else self._first(inner[common:]))
        return (inner_stop, last_stop) if self._plain else (None, None)

    def _before_opener(self, text: str) -> list[str]:
        """Some templates open the assistant's next turn at the end of every chat."""
        tokens = self._controls.findall(text)
        return tokens[:1] + list(takewhile(lambda token: token != self._opener, tokens[1:]))

    def _first(self, text: str) -> str | None:
        return match[0] if (match := self._controls.search(text)) else None
