"""Changes chats before they are tokenized, for `too_long: drop_turns` and `turns: separate`."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np

from raypack.config.schema import FieldConfig
from raypack.core.chunk import TOKENS_CUT, Records
from raypack.core.field import Field
from raypack.read.fan_out import fan_out
from raypack.tokenize.chat.columns import read_chats
from raypack.tokenize.chat.encode import RENDERED, rendered, renderer_of
from raypack.tokenize.chat.messages import BadChat, Chat
from raypack.tokenize.chat.render import Rendered, Renderer, trained_turns
from raypack.tokenize.chat.sandbox import one_chat, within_limits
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
    config: FieldConfig

    def sizes(self, examples: list[Rendered]) -> list[int]:
        ids = (self.tokenizer.encode(strings([example.text]), example.specials).values for example in examples)
        return [len(example_ids) + self.field.markers for example_ids in ids]

    def fits(self, examples: list[Rendered]) -> bool:
        surely = all(len(example.text.encode()) + self.field.markers < self.limit for example in examples)
        return surely or max(self.sizes(examples)) <= self.limit

    def shortcut(self) -> Callable[[Any], Rendered | None]:
        """A fast renderer for plain chats.

        Its results cannot be shortened, so under `drop_turns` it takes only chats that surely fit.
        """
        render = self.renderer.plain_renderer()
        if self.field.too_long != "drop_turns":
            return render
        room = self.limit - self.field.markers
        return lambda messages: made if (made := render(messages)) and len(made.text.encode()) < room else None

    def render_quietly(self, chat: Chat) -> list[Rendered]:
        """Renders a part of a chat whose findings are noted already."""
        return self.renderer.render(chat, lambda *_: None)


def reshape_chats(records: Records, tokenizing: Tokenizing) -> Records:
    """A record for each example, with its chats rendered. Bad records are reported, and left out."""
    findings, counts = tokenizing.new_findings(), np.ones(len(records.ids), np.int64)
    made: dict[str, list[Sequence[Any]]] = defaultdict(list)  # by field and record: the examples
    cut: dict[str, list[Sequence[int]]] = defaultdict(list)  # and the tokens that each has lost
    for names in tokenizing.reshaped_chats:
        group = [_chat_field(field, tokenizing) for field in tokenizing.fields if field.name in names]
        shortcut = group[0].shortcut() if len(group) == 1 else None
        readers = [read_chats(records, name, tokenizing.configs[name], findings, shortcut) for name in names]
        with within_limits(names[0], records):
            for index, chats in enumerate(zip(*readers, strict=True)):
                if type(chats[0]) is Rendered:
                    made[names[0]].append(chats)
                    cut[names[0]].append((0,))
                    continue
                with one_chat(index):
                    fitted = _fitted(group, cast(tuple[Chat | None, ...], chats), index, findings)
                for name, (examples, lost) in zip(names, fitted, strict=True):
                    made[name].append(examples)
                    cut[name].append(lost)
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
        result.watched[TOKENS_CUT + name] = [tokens for index in kept for tokens in cut[name][index]]
    return result


def _chat_field(field: Field, tokenizing: Tokenizing) -> _ChatField:
    config, tokenizer = tokenizing.configs[field.name], tokenizing.tokenizers[str(field.tokenizer)]
    has_prompt = bool(config.prompt or config.generation_prompt) or config.history not in (None, "auto")
    keeps_end = has_prompt or config.train_on == "last" or field.truncation_side == "left"
    renderer = renderer_of(field.name, config, tokenizer)
    if field.too_long == "drop_turns":
        tokenizer.encode(strings(["a"]), "token")  # its engine starts here, and not within a chat's time
    return _ChatField(field, renderer, tokenizer, tokenizing.limits[field.name], keeps_end, config)


def _fitted(
    group: list[_ChatField], chats: tuple[Chat | None, ...], index: int, findings: Findings
) -> list[tuple[list[Rendered], list[int]]]:
    """Fits a record's examples in each field, and counts the tokens that each has lost.

    All fields drop the same exchanges.
    """
    whole = [
        rendered(field.renderer, field.field.name, findings, index, chat)
        for field, chat in zip(group, chats, strict=True)
    ]
    present = [(field, chat) for field, chat in zip(group, chats, strict=True) if chat]

    def fit(examples: list[list[Rendered]]) -> bool:
        return all(
            field.fits(made)
            for field, made in zip(group, examples, strict=True)
            if field.field.too_long == "drop_turns"
        )

    @cache
    def without(count: int) -> list[list[Rendered]] | None:
        try:
            made = [field.render_quietly(_shortened(chat, count, field.keeps_end)) for field, chat in present]
        except BadChat:
            return None
        return made if fit(made) else None

    if len(present) == len(group) and index not in findings.problems and not fit(whole):
        if group[0].config.turns == "separate":
            try:
                return [_with_shorter_histories(*present[0]) or (whole[0], [0] * len(whole[0]))]
            except BadChat as error:
                findings.problems[index] = f"field {group[0].field.name}: {error}"
        exchanges = min(len(_exchanges(chat)) for _, chat in present)
        fewest = bisect_left(range(exchanges), True, lo=min(1, exchanges), key=lambda count: bool(without(count)))
        for count in range(max(1, fewest - LONGER_TRIED), min(fewest + 1, exchanges)):
            if shorter := without(count):
                return [
                    (made, [max(1, sum(field.sizes(before)) - sum(field.sizes(made)))])
                    for field, before, made in zip(group, whole, shorter, strict=True)
                ]
    return [(examples, [0] * len(examples)) for examples in whole]


def _with_shorter_histories(chat_field: _ChatField, given: Chat) -> tuple[list[Rendered], list[int]] | None:
    """Each trained turn after as many exchanges as fit before it, and the tokens that each example has lost.

    A turn that does not fit even with its own exchange alone stays too long. Gives None if no turn is trained.
    """
    chat = chat_field.renderer.suited(given)
    messages = chat.prompt + chat.reply

    def part(first: int, last: int, dropped: int) -> Chat:
        whole = chat._replace(prompt=messages[:first], reply=messages[first : last + 1])
        return _shortened(whole, dropped, keeps_end=True) if dropped else whole

    def fewest_dropped(turn: int) -> int | None:
        exchanges = max(len(_exchanges(part(turn, turn, 0))), 1)
        fewest = bisect_left(
            range(exchanges),
            True,
            key=lambda count: chat_field.fits(chat_field.render_quietly(part(turn, turn, count))),
        )
        return fewest if fewest < exchanges else None

    examples: list[Rendered] = []
    lost: list[int] = []
    for dropped, run in groupby(trained_turns(messages, len(chat.prompt), chat_field.config.train_on), fewest_dropped):
        turns = list(run)
        made = chat_field.render_quietly(part(turns[0], turns[-1], dropped or 0))
        examples += made
        if dropped:
            before = sum(chat_field.sizes(chat_field.render_quietly(part(turns[0], turns[-1], 0))))
            lost += [max(1, (before - sum(chat_field.sizes(made))) // len(made))] * len(made)
        else:
            lost += [0] * len(made)
    return (examples, lost) if examples else None


def _exchanges(chat: Chat) -> list[int]:
    """The message at which each exchange starts: a user's turn with all that answers it, tool calls included.

    A field's own prompt keeps its last exchange, to which the reply belongs.
    """
    roles = [message["role"] for message in chat.prompt + chat.reply]
    starts = [at for at, role in enumerate(roles) if role == "user" and roles[at - 1 : at] != ["user"]]
    return [at for at in starts if not chat.prompt or at <= len(chat.prompt)]


def _shortened(chat: Chat, count: int, keeps_end: bool) -> Chat:
    """Drops so many exchanges from a chat. System messages stay, unless they follow all that is kept."""
    starts, messages = _exchanges(chat), chat.prompt + chat.reply
    if not keeps_end and not chat.prompt:
        return chat._replace(reply=messages[: starts[-count]])
    kept = [
        at for at, message in enumerate(messages) if at >= starts[count] or message["role"] in ("system", "developer")
    ]
    prompt = [messages[at] for at in kept if at < len(chat.prompt)]
    return chat._replace(prompt=prompt, reply=[messages[at] for at in kept[len(prompt) :]])
