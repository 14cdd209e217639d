"""Which records a job keeps, by docs/inputs.md and docs/selection.md."""

import dataclasses
import json
import operator
import re
from itertools import takewhile

from tests.random_jobs.maps import CHANGES
from tests.random_jobs.reference.examples import Dropped, Example, make_example
from tests.random_jobs.reference.fields import given_tokens, messages_of, sequence_fields

OPERATORS = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "!=": operator.ne},
    **{"in": lambda value, listed: value in listed, "not in": lambda value, listed: value not in listed},
}


@dataclasses.dataclass
class Outcome:
    """What one pass over one record gives."""

    source: dict
    file: str
    place: int
    examples: list[Example] = dataclasses.field(default_factory=list)
    drops: list[Dropped] = dataclasses.field(default_factory=list)


def outcomes(job):
    """An Outcome for each record, in input order."""
    settings, found, seen = job.settings, [], set()
    for source in settings["input"]:
        for file in job.inputs[source["name"]]:
            for record, place in zip(file.records, file.places, strict=True):
                found.append(outcome := Outcome(source, file.path, place))
                record = source.get("defaults", {}) | record
                if not all(OPERATORS[test](record[name], value) for name, test, value in source.get("where", [])):
                    outcome.drops.append(Dropped("where"))
                    continue
                changes = record.get(CHANGES, {})
                if changes is None or changes == []:
                    outcome.drops.append(Dropped("map"))
                    continue
                changes = changes if isinstance(changes, list) else [changes]
                for change in changes:
                    try:
                        if dedup := settings.get("dedup"):
                            key = identity(record | change, settings, dedup)
                            if key in seen:
                                raise Dropped("duplicate")
                            seen.add(key)
                        outcome.examples.append(make_example(record | change, settings))
                        outcome.examples[-1].split_key = split_key(record | changes[0], record | change, settings)
                    except Dropped as drop:
                        outcome.drops.append(drop)
    return found


def split_key(first_item, item, settings):
    """What the model is given of a record's first item, unless `by` says what counts of each."""
    if isinstance(section := settings["output"].get("validation"), dict):
        return identity(item, settings, section)
    fields = sequence_fields(settings)
    field, encoders = fields[0], [field.name for field in fields if field.role == "encoder"]
    prompt = None
    if "prompt" in field.keys:
        prompt = [first_item[name] for name in re.findall(r"\{(.*?)\}", field.keys["prompt"]["template"])]
    elif field.kind == "chat":
        prompt = messages_of(field, first_item)[: -1 if field.keys.get("train_on") == "last" else None]
        if field.keys.get("train_on") != "last":
            prompt = list(takewhile(lambda message: message["role"] != "assistant", prompt))
    elif field.kind == "tokens":
        tokens = given_tokens(field, first_item)
        prompt = [token.id for token in takewhile(lambda token: not token.trained, tokens)]
        prompt = prompt if 1 < len(prompt) < len(tokens) else None
    if prompt and "" not in prompt:
        return json.dumps(prompt)
    return identity(first_item, settings, {"by": encoders or [field.name for field in fields]})


def identity(record, settings, section):
    """What tells records apart under a `dedup` or `validation` section."""
    fields = settings["fields"]

    def content(names):
        return [
            record[column] for name in names for column in (_columns(name, fields[name]) if name in fields else [name])
        ]

    return json.dumps(content(section["by"] if isinstance(section, dict) else fields))


def _columns(name, field):
    templates = field.get("template", "") + field.get("prompt", {}).get("template", "")
    columns = re.findall(r"\{(.*?)\}", templates) + ([] if "template" in field else [field.get("column", name)])
    return columns + [field[key] for key in ("pair", "system", "labels", "loss_mask", "attention_mask") if key in field]
