"""Each field's class names: as listed, as a written dataset has them, or as found in the whole input."""

import json
import unicodedata
from collections.abc import Callable, Iterable
from itertools import chain

from raypack.config import Config
from raypack.core.chunk import Records
from raypack.core.field import IGNORE
from raypack.errors import ConfigError, DatasetError, InputError
from raypack.store.manifest import StoredDataset
from raypack.tokenize.fields.classes import as_classes, class_name, in_order
from raypack.tokenize.fields.text import as_list
from raypack.tokenize.fields.words import read_lists

MOST_FOUND = 100_000
MOST_SHOWN = 12

Classes = dict[str, tuple[str, ...]]


def resolve_classes(config: Config, whole_input: Callable[[], Iterable[Records]] | None) -> Classes:
    asked = {name: field.classes for name, field in config.fields.items() if field.classes}
    found = _found(config, [name for name, settings in asked.items() if settings == "auto"], whole_input)
    return {
        name: found.get(name) or (_stored(name, settings) if isinstance(settings, str) else _listed(name, settings))
        for name, settings in asked.items()
    }


def _listed(name: str, given: tuple[object, ...]) -> tuple[str, ...]:
    names = tuple(filter(None, map(class_name, given)))
    if len(set(names)) < len(given):
        raise ConfigError(f"fields.{name}.classes: a name is empty, or is there twice.")
    return names


def _stored(name: str, location: str) -> tuple[str, ...]:
    try:
        classes = dict(StoredDataset(location).shape.classes)
    except DatasetError as error:
        raise ConfigError(f"fields.{name}.classes is a list, auto or a dataset's folder. {error}") from None
    if name not in classes:
        raise ConfigError(f"fields.{name}.classes: that dataset has no classes for a field of this name.")
    return classes[name]


def _found(config: Config, names: list[str], whole_input: Callable[[], Iterable[Records]] | None) -> Classes:
    if not names:
        return {}
    if whole_input is None:
        raise ConfigError(f"fields.{names[0]}.classes: auto needs files to read. List the names.")
    seen: dict[str, set[str]] = {name: set() for name in names}
    count = 0
    for records in whole_input():
        count += len(records.ids)
        for name, seen_names in seen.items():
            field = config.fields[name]
            column = records.columns[field.column or name]
            values = read_lists(column, name, {}) if field.kind == "words" else map(as_classes, as_list(column))
            items = chain.from_iterable(value if isinstance(value, list) else [value] for value in values)
            seen_names.update(filter(None, map(class_name, items)))
            seen_names -= {str(IGNORE)} if field.kind == "words" else set()
            if len(seen_names) > MOST_FOUND:
                raise InputError(f"Field {name} has over {MOST_FOUND:,} classes. Check its column, or list them.")
    if not count:
        raise InputError(f"The input gives no rows: it has no records to find the classes of field {names[0]} in.")
    if empty := [name for name, names in seen.items() if not names]:
        raise InputError(f"fields.{empty[0]}.classes: no record has a class, which is one name or number.")
    for name, seen_names in seen.items():
        _refuse_lookalikes(name, seen_names)
    return {name: in_order(names) for name, names in seen.items()}


def _refuse_lookalikes(field: str, names: set[str]) -> None:
    """Names that differ only in case, Unicode form or a final full stop are usually one class, typed in two ways."""
    spellings: dict[str, str] = {}
    for name in sorted(names):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (first := spellings.setdefault(plain, name)) != name:
            listed = json.dumps(in_order(names), ensure_ascii=False) if len(names) <= MOST_SHOWN else "[...]"
            raise InputError(
                f"Field {field} has the classes {first!a} and {name!a}, which look like one. If they are, mend the "
                f"input. If not, list the classes, as in fields.{field}.classes: {listed}"
            )
