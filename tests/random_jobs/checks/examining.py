"""Checks `find` against a plain search of the reference's tokens."""

import random

from raypack.examine.find.search import find
from tests.random_jobs.checks.rows import same
from tests.random_jobs.reference.fields import sequence_fields
from tests.random_jobs.vocabulary import TOKENS, WORDS


def check_find(dataset):
    fields = sequence_fields(dataset.job.settings)
    field = next((field for field in fields if field.kind in ("text", "chat") and field.objective != "infill"), None)
    if field is None:
        return
    texts = {}
    for segment in sorted((part for row in dataset.rows for part in row.segments), key=lambda part: part.offset):
        tokens = segment.tokens[field.name]
        if field.objective:  # each piece has markers, which do not part its words from those of the next
            tokens = tokens[len(field.start) : len(tokens) - len(field.end)]
        spelled = "".join(TOKENS[token.id] for token in tokens)
        texts[segment.id] = texts.get(segment.id, "") + _plain(spelled)
    chance = random.Random(len(texts))
    sought = list({" ".join(chance.choices(WORDS, k=count)).upper(): None for count in (1, 2, 2, 2, 3)})
    expected = {(number, text) for number, whole in texts.items() for text in sought if _plain(text) in whole}
    hits = find(dataset.job.output, sought, field.name, runner="local").hits
    same("the hits of find", sorted((hit["example_id"], hit["text"]) for hit in hits), sorted(expected))


def _plain(text):
    return "".join(text.casefold().split())
