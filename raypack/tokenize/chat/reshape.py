"""Changes chats before they are tokenized, for `too_long: drop_turns` and `turns: separate`."""

from bisect import bisect_left
from functools import cache
from typing import NamedTuple

import numpy as np

from raypack.core.chunk import TOKENS_CUT, Records
from raypack.core.field import Field
from raypack.read.fan_out import fan_out
from raypack.tokenize.chat.columns import read_chats
from raypack.tokenize.chat.encode import RENDERED, rendered, renderer_of
from raypack.tokenize.chat.messages import BadChat, Chat
from raypack.tokenize.chat.render import Rendered, Renderer
from raypack.tokenize.chat.sandbox import within_limits
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.resolve import Tokenizing
from raypack.tokenize.strings import strings
from raypack.tokenize.tokenizer import Tokenizer

# A template may show a turn's reasoning only while it is the last, so a chat can fit where a shorter one does not.
LONGER_TRIED = 8


class _ChatField(NamedTuple):
    """A field, and what renders and measures its chats."""

    field: Field
    renderer: Renderer
    tokenizer: Tokenizer
    limit: int
    keeps_end: bool  # the oldest exchanges go first

    def sizes(self, examples: list[Rendered]) -> list[int]:
        ids = (self.tokenizer.encode(strings([own.text]), own.specials).values for own in examples)
        return [len(own) + self.field.markers for own in ids]

    def fits(self, examples: list[Rendered]) -> bool:
        surely = all(len(own.text.encode()) + self.field.markers < self.limit for own in examples)
        return surely or max(self.sizes(examples)) <= self.limit


def reshape_chats(records: Records, tokenizing: Tokenizing) -> Records:
    """A record for each example, with its chats rendered. Bad records are reported, and left out."""
    findings, counts = Findings(quiet=tokenizing.quiet), np.ones(len(records.ids), np.int64)
    made: dict[str, list[list[Rendered]]] = {}
    cut: dict[str, list[int]] = {}
    for names in tokenizing.reshaped_chats:
        group = [_chat_field(field, tokenizing) for field in tokenizing.fields if field.name in names]
        readers = [read_chats(records, name, tokenizing.configs[name], findings) for name in names]
        with within_limits(names[0]):
            for index, chats in enumerate(zip(*readers, strict=True)):
                for name, (examples, lost) in zip(names, _fitted(group, chats, index, findings), strict=True):
                    made.setdefault(name, []).append(examples)
                    cut.setdefault(name, []).append(lost)
                    counts[index] = len(examples)
    parents, ids = np.arange(len(counts)), records.ids
    if any(config.turns == "separate" for config in tokenizing.configs.values()):
        counts[list(findings.problems)] = 1
        several = (counts > 1) | records.origin.can_fan_out  # in every chunk, so that ids keep the input's order
        parents, ids = fan_out(records.origin, ids, counts, several, findings.problems)
    findings.report(records)
    good = ~np.isin(parents, list(findings.problems))
    result, kept = records.take(parents[good]), np.unique(parents[good]).tolist()
    result.ids = ids[good]
    for name in (name for names in tokenizing.reshaped_chats for name in names):
        result.watched[RENDERED + name] = [example for index in kept for example in made[name][index]]
        later = [[cut[name][index]] + [0] * (len(made[name][index]) - 1) for index in kept]
        result.watched[TOKENS_CUT + name] = [tokens for own in later for tokens in own]
    return result


def _chat_field(field: Field, tokenizing: Tokenizing) -> _ChatField:
    config, tokenizer = tokenizing.configs[field.name], tokenizing.tokenizers[str(field.tokenizer)]
    asks_last = bool(config.prompt or config.history or config.generation_prompt) or config.train_on == "last"
    keeps_end = asks_last or field.truncation_side == "left"
    return _ChatField(
        field, renderer_of(field.name, config, tokenizer), tokenizer, tokenizing.limits[field.name], keeps_end
    )


def _fitted(
    group: list[_ChatField], chats: tuple[Chat | None, ...], index: int, findings: Findings
) -> list[tuple[list[Rendered], int]]:
    """For each field: a record's examples, and the tokens that were dropped. All drop the same exchanges."""
    whole = [
        rendered(own.renderer, own.field.name, findings, index, chat) for own, chat in zip(group, chats, strict=True)
    ]
    present = [(own, chat) for own, chat in zip(group, chats, strict=True) if chat]

    def fit(examples: list[list[Rendered]]) -> bool:
        return all(
            own.fits(made) for own, made in zip(group, examples, strict=True) if own.field.too_long == "drop_turns"
        )

    @cache
    def without(count: int) -> list[list[Rendered]] | None:
        try:
            made = [
                own.renderer.render(_shortened(chat, count, own.keeps_end), lambda *_: None) for own, chat in present
            ]
        except BadChat:
            return None
        return made if fit(made) else None

    if len(present) == len(group) and index not in findings.problems and not fit(whole):
        exchanges = min(len(_exchanges(chat)) for _, chat in present)
        fewest = bisect_left(range(exchanges), True, lo=min(1, exchanges), key=lambda count: bool(without(count)))
        for count in range(max(1, fewest - LONGER_TRIED), min(fewest + 1, exchanges)):
            if shorter := without(count):
                return [
                    (made, max(1, sum(own.sizes(before)) - sum(own.sizes(made))))
                    for own, before, made in zip(group, whole, shorter, strict=True)
                ]
    return [(examples, 0) for examples in whole]


def _exchanges(chat: Chat) -> list[int]:
    """The message at which each exchange starts: a user's turn with all that answers it, tool calls included.

    A field's own prompt keeps its last exchange, to which the reply belongs.
    """
    roles = [message["role"] for message in chat.prompt + chat.reply]
    starts = [at for at, role in enumerate(roles) if role == "user" and roles[at - 1 : at] != ["user"]]
    return [at for at in starts if not chat.prompt or at <= len(chat.prompt)]


def _shortened(chat: Chat, count: int, keeps_end: bool) -> Chat:
    """Without so many exchanges. System messages stay, unless they follow all that is kept."""
    starts, messages = _exchanges(chat), chat.prompt + chat.reply
    if not keeps_end:
        return chat._replace(reply=messages[: starts[-count]])
    kept = [at for at, own in enumerate(messages) if at >= starts[count] or own["role"] in ("system", "developer")]
    prompt = [messages[at] for at in kept if at < len(chat.prompt)]
    return chat._replace(prompt=prompt, reply=[messages[at] for at in kept[len(prompt) :]])
