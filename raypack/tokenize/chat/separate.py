"""`turns: separate`: the fewest texts in which each turn follows the history that a model would see at inference.

Many templates rewrite a turn once others follow it, most often by removing its reasoning. A turn is therefore trained
in the text that ends with it, or in a longer text that starts with the very same characters.
"""

import re
from dataclasses import dataclass, field

from raypack.tokenize.chat.messages import BadChat, Message
from raypack.tokenize.chat.turns import Span, Tools, TurnFinder, Turns

HEADER_CHARACTERS = 16  # that stand for a turn's header in a template without special tokens
MOST_OPENING_CHARACTERS = 64  # that a generation prompt adds to the header, such as an opening tag for reasoning

_TAG = re.compile(r"</?\w+>")


@dataclass
class Rendering:
    """The text of one example, which holds a chat's first messages."""

    text: str
    messages: int
    closing: str = ""  # the stop token that its last turn lacks
    turns: dict[int, list[Span]] | None = None  # where it has turns that it may train on, once they have been sought
    spans: list[Span] = field(default_factory=list)  # what it does train on
    trained: dict[int, list[Span]] = field(default_factory=dict)  # the same, by message

    def starts_with(self, text: str) -> bool:
        """Texts of one chat have long common starts, so the end is compared first."""
        whole, last = self.text + self.closing, text[-HEADER_CHARACTERS * 8 :]
        return whole.startswith(last, len(text) - len(last)) and whole.startswith(text)

    @property
    def trained_start(self) -> str:
        """The text up to the end of its last span."""
        return (self.text + self.closing)[: self.spans[-1][1] if self.spans else 0]


def separate(
    finder: TurnFinder, whole: str, found: Turns, messages: list[Message], tools: Tools, trained: list[int]
) -> list[Rendering]:
    """Makes a passage for each trained turn, in the chat's order.

    `whole` is the text of all the messages, and `found` its turns.
    """
    passages = [Rendering(whole, len(messages), found.closing, found.spans)]
    for turn in reversed(trained):
        prompt = finder.prompt(messages[:turn], tools)
        text = whole if turn + 1 == len(messages) else finder.template.render(messages[: turn + 1], tools)
        latest, ending = passages[-1], _plainly_ending_with(finder, text, prompt, messages[: turn + 1])
        if ending is None or latest.starts_with(text[: ending.spans[0][1]]):
            if latest.turns is None:
                latest.turns = finder.find(latest.text, messages[: latest.messages], tools).spans
            if (spans := latest.turns.get(turn)) and _is_unchanged(finder, latest.text, spans, text, prompt):
                latest.spans += spans
                latest.trained[turn] = spans
                continue
        ending = ending or _ending_with(finder, text, prompt, messages[: turn + 1], tools)
        ending.trained[turn] = list(ending.spans)
        needed = ending.trained_start
        if host := next((passage for passage in passages if passage.starts_with(needed)), None):
            host.spans += ending.spans
            host.trained |= ending.trained
        else:
            passages.append(ending)
    return [passage for passage in reversed(passages) if passage.trained] or passages[:1]


def _is_unchanged(finder: TurnFinder, longer: str, spans: list[Span], text: str, prompt: str) -> bool:
    """Whether a longer text has a turn as the text that ends with it does. It saves finding the turn there."""
    return text.startswith(longer[: spans[-1][1]]) and _same_history(finder, longer[: spans[0][0]], prompt)


def _same_history(finder: TurnFinder, head: str, prompt: str) -> bool:
    """The generation prompt may end a little before or after the place where the turn starts.

    It may also open the reasoning where a turn without any closes it, so that the two end in other tags.
    """
    if prompt.startswith(head) or head.startswith(prompt):
        return True
    shared = finder.endings.shared(head, prompt)
    return not _TAG.sub("", head[shared:] + prompt[shared:]).strip()


def _plainly_ending_with(finder: TurnFinder, text: str, prompt: str, messages: list[Message]) -> Rendering | None:
    """Does the work of `_ending_with` in the usual case, for which the two texts are enough."""
    if turns := finder.last_turn(text, prompt, messages):
        spans = turns.spans[len(messages) - 1]
        if _same_history(finder, text[: spans[0][0]], prompt):
            return Rendering(text, len(messages), turns.closing, None, spans)
    return None


def _ending_with(finder: TurnFinder, text: str, prompt: str, messages: list[Message], tools: Tools) -> Rendering:
    """The passage that trains on the last message. gpt-oss's template changes the history once that is there."""
    turns = finder.find(text, messages, tools)
    spans = turns.spans[len(messages) - 1]
    if not spans or _same_history(finder, head := text[: spans[0][0]], prompt):
        return Rendering(text, len(messages), turns.closing, turns.spans, list(spans))
    last_token = max((match.start() for match in finder.controls.finditer(head)), default=-HEADER_CHARACTERS)
    before, header, after = prompt.rpartition(head[last_token:])
    if not header or len(after) > MOST_OPENING_CHARACTERS:
        raise BadChat(f"cannot tell which history the chat template shows the model before message {len(messages)}")
    moved = len(before + header) - len(head)
    spans = [(start + moved, stop + moved) for start, stop in spans]
    return Rendering(before + header + text[len(head) :], len(messages), turns.closing, {}, spans)
