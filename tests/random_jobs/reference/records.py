"""Which records a job keeps, by docs/inputs.md and docs/selection.md."""

import json
import operator
import re
from dataclasses import dataclass, field

from tests.random_jobs.maps import CHANGES
from tests.random_jobs.reference.examples import Dropped, Example, make_example

OPERATORS = {
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "!=": operator.ne},
    **{"in": lambda value, listed: value in listed, "not in": lambda value, listed: value not in listed},
}


@dataclass
class Outcome:
    """What one pass over one record gives."""

    source: dict
    file: str
    place: int
    examples: list[Example] = field(default_factory=list)
    drops: list[Dropped] = field(default_factory=list)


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
                for change in changes if isinstance(changes, list) else [changes]:
                    try:
                        if dedup := settings.get("dedup"):
                            key = identity(record | change, settings, dedup)
                            if key in seen:
                                raise Dropped("duplicate")
                            seen.add(key)
                        outcome.examples.append(make_example(record | change, settings))
                    except Dropped as drop:
                        outcome.drops.append(drop)
    return found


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
