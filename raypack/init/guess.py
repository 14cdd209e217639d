"""Guesses from a sample's columns what the flags of `raypack init` would have been, or asks for them."""

import re
import statistics
from collections.abc import Iterable
from typing import Any

from raypack.init.sample import Sample, is_number

TEXTS = ("text", "content", "body", "document", "code", "smiles", "sentence", "review")
PROMPTS = ("prompt", "question", "instruction", "problem", "query", "input")
ANSWERS = ("completion", "answer", "response", "solution", "output")
PREFERENCES = [
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
]
TEXT_PAIRS = [
    (f"{stem}{one}", f"{stem}{two}")
    for stem in ("sentence", "text", "question")
    for one, two in ("12", ("_1", "_2"), ("_a", "_b"))
]
TEXT_PAIRS += [("premise", "hypothesis")]
LABELS = ("label", "labels", "class", "target", "sentiment", "gold_label", "intent", "y")
OTHER_TARGETS = ("summary", "highlights", "translation", *ANSWERS)
USUAL_NAMES = (*TEXTS, *PROMPTS, *ANSWERS, *LABELS, *(name for pair in TEXT_PAIRS for name in pair))
USUAL_NAMES += ("messages", "chosen", "rejected", "input_ids")
MOST_CLASSES = 200
LONGEST_LABELLED_TEXT = 2000  # characters, beyond which a number beside a document is as likely to be its quality

_METADATA = re.compile(
    r"(^|[\W_])(g?u?u?id|idx|index|n|no|num|number|key|ur[il]|link|date|time|timestamp|year|created|updated|source|lang"
    r"|language|count|len|length|size|tokens|split|title|name|path|file|filename|hash|author|user|license|version|dump"
    r"|domain|genre|meta|metadata|unnamed)($|[\W_\d])"
)

Flags = dict[str, Any]  # each names a column, but `labels` names several


def guessed(sample: Sample) -> Flags:
    if flags := _first_pair(sample, PREFERENCES, "answer", "rejected"):
        return flags
    if ids := sample.named(["input_ids"]):
        return {"ids": ids}
    if flags := _first_pair(
        sample,
        [(words, tags) for words in ("tokens", "words") for tags in ("ner_tags", "tags", "labels")],
        "words",
        "tags",
    ):
        return flags
    prompt, answer, history = sample.named(PROMPTS), sample.named(ANSWERS), sample.named(["history"])
    chats = [name for name in sample.chats if name != answer and (name != history or not prompt)]
    if chats and not sample.ends_with_questions(chats[0]) and not (answer and chats[0] == prompt):
        return {"chat": sample.named(["messages"]) if sample.named(["messages"]) in chats else chats[0]}
    prompt = chats[0] if chats else prompt
    if prompt and answer and {prompt, answer} <= {*sample.chats, *sample.holding(lambda value: isinstance(value, str))}:
        return {"prompt": prompt, "answer": answer}
    if chats:
        return {"prompt": prompt}
    return _for_texts(sample, prompt, answer)


def _first_pair(sample: Sample, pairs: Iterable[tuple[str, str]], *flags: str) -> Flags | None:
    found = ([sample.named([name]) for name in pair] for pair in pairs)
    return next((dict(zip(flags, columns, strict=True)) for columns in found if all(columns)), None)


def _for_texts(sample: Sample, prompt: str | None, answer: str | None) -> Flags:
    texts = [name for name in sample.texts if not _METADATA.search(_words(name)) and not holds_classes(sample, name)]
    texts = texts or [name for name in sample.texts if name != sample.named(LABELS)]
    flags = _first_pair(sample, TEXT_PAIRS, "text", "pair")
    if not flags and len(texts) == 2 and sample.named(LABELS) and sample.named(LABELS) not in texts:
        flags = {"text": texts[0], "pair": texts[1]}
    if not flags and ((text := sample.named(TEXTS)) in sample.texts or (len(texts) == 1 and not answer)):
        flags = {"text": text if text in sample.texts else texts[0]}
    if not flags:
        raise sample.question("The columns do not tell what to train on.")
    targets = likely_targets(sample, flags.values())
    if not targets:
        return {"prompt": prompt} if flags == {"text": prompt} else flags
    label = sample.named(LABELS)
    is_short = statistics.median(len(str(value)) for value in sample.values[flags["text"]]) < LONGEST_LABELLED_TEXT
    if label in targets and (holds_classes(sample, label) or label in sample.holding(is_number)):
        return flags | {"labels": [label]}
    if len(targets) == 1 and is_short and (targets[0] not in sample.texts or holds_classes(sample, targets[0])):
        return flags | {"labels": targets}
    raise sample.question(
        f"{', '.join(map(repr, targets[:12]))} may be what a model should predict from {flags['text']!r}. To train on "
        "that text alone, name it with --text."
    )


def likely_targets(sample: Sample, used: Iterable[str]) -> list[str]:
    """The other columns that are named like targets, or that hold numbers or classes and no metadata."""
    named = {sample.named([name]) for name in (*LABELS, *OTHER_TARGETS)}
    shaped = {*sample.holding(is_number), *(name for name in sample.values if holds_classes(sample, name))}
    is_constant = {
        name for name, values in sample.values.items() if len(values) > 9 and len(set(map(repr, values))) == 1
    }
    candidates = named | {name for name in shaped - is_constant if not _METADATA.search(_words(name))}
    return [name for name in sample.values if name in candidates - set(used)]


def holds_classes(sample: Sample, column: str) -> bool:
    """Whether a column has a few short names or whole numbers, which come again and again."""
    values = [item for value in sample.values[column] for item in (value if isinstance(value, list) else [value])]
    is_name = (
        isinstance(value, int)
        or (isinstance(value, str) and len(value) < 60 and not re.fullmatch(r"-?\d*[.,]\d+", value))
        for value in values
    )
    if not values or not all(is_name):
        return False
    return len(set(values)) <= (
        MOST_CLASSES
        if column == sample.named(LABELS) and all(len(str(value).split()) < 5 for value in values)
        else min(len(values) // 2, 20)
    )


def _words(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
