"""A record's example, and what becomes of one that is too long, by docs/layout.md."""

from dataclasses import dataclass

from tests.random_jobs.reference.fields import KINDS, messages_of, render, sequence_fields
from tests.random_jobs.reference.objectives import longest_segment


class Dropped(Exception):
    """A record gives no example, for a reason that the account names."""

    def __init__(self, reason):
        self.reason = reason


@dataclass
class Example:
    """A tokenized record, truncated if it has to be, and not yet split."""

    record: dict
    tokens: dict  # by field
    values: dict
    tokens_truncated: int
    split_key: str = ""  # the validation split keeps all examples with one key together


def make_example(record, job):
    fields = sequence_fields(job)
    bodies = {field.name: KINDS[field.kind](field, record) for field in fields}
    if not all(bodies.values()):
        raise Dropped("empty")
    whole = {field.name: field.start + bodies[field.name] + field.end for field in fields}
    tokens = {field.name: _fit(field, whole[field.name], record) for field in fields}
    measured = {
        field.name: (tokens if field.setting("too_long") == "drop_turns" else whole)[field.name] for field in fields
    }
    if any(len(measured[field.name]) < field.keys.get("min_length", 0) for field in fields):
        raise Dropped("too_short")
    for field in fields:
        over = field.setting("too_long") != "split" and len(tokens[field.name]) > longest_segment(field)
        if over or len(measured[field.name]) > field.keys.get("max_length", float("inf")):
            raise Dropped("too_long")
    for field in fields:
        if field.has_mask and not any(token.trained for token in tokens[field.name][field.role == "causal" :]):
            raise Dropped("nothing_to_train")
    if len(fields) == 2 and all("prompt" in field.keys for field in fields) and _alike(tokens) and not _alike(whole):
        raise Dropped("same_answers")
    values = {
        name: _class_of(record[keys["column"]], keys["classes"]) if "classes" in keys else record[keys["column"]]
        for name, keys in job["fields"].items()
        if keys.get("kind") == "value" and "per_token" not in keys
    }
    return Example(record, tokens, values, sum(len(whole[name]) - len(tokens[name]) for name in whole))


def _class_of(value, classes):
    return [float(name in value) for name in classes] if isinstance(value, list) else classes.index(value)


def _alike(tokens):
    return len({tuple(token.id for token in field) for field in tokens.values()}) == 1


def _fit(field, tokens, record):
    limit, policy, left = longest_segment(field), field.setting("too_long"), field.setting("truncation_side") == "left"
    if len(tokens) <= limit or policy in ("split", "drop"):
        return tokens
    if policy == "drop_turns":
        messages = messages_of(field, record)
        system = [message for message in messages if message["role"] == "system"]
        turns = messages[len(system) :]
        while len(turns) > 2 and len(render(field, system + turns)) > limit:
            turns = turns[2:] if left or field.keys.get("train_on") == "last" else turns[:-2]
        return render(field, system + turns)
    body, room = tokens[len(field.start) : len(tokens) - len(field.end)], limit - len(field.start + field.end)
    if "pair" in field.keys:
        return field.start + _truncate_pair(body, room, left) + field.end
    if left:
        return field.start + body[-room:] + field.end
    return field.start + body[:room] + [token._replace(trained=not field.has_mask) for token in field.end]


def _truncate_pair(body, room, left):
    """As in transformers, the longer text loses tokens first, and keeps the odd one."""
    *first, separator = (token for token in body if token.type == 0)
    second = [token for token in body if token.type == 1]
    shorter, longer = sorted([first, second], key=len)
    while len(first) + 1 + len(second) > room:
        (longer if len(longer) > len(shorter) else shorter).pop(0 if left else -1)
    return [*first, separator, *second]


def split(field, tokens):
    """The pieces of an example. Under an objective, each gets its own markers."""
    start, end = (field.start, field.end) if field.objective else ([], [])
    body, room = tokens[len(start) : len(tokens) - len(end)], longest_segment(field) - len(start + end)
    return [start + body[at : at + room] + end for at in range(0, len(body), room)]
