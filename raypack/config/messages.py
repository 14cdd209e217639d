"""Rewrites Pydantic's validation errors as lines that name the key and the remedy."""

from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import BaseModel, ValidationError

from raypack.files import without_credentials

MOST_LINES = 5


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    problems: dict[tuple[str, ...], list[str]] = {}
    given: dict[tuple[str, ...], str] = {}
    for item in error.errors():
        path, section = _follow(root, item["loc"], unknown=item["type"] in ("extra_forbidden", "invalid_key"))
        if item["type"] in ("extra_forbidden", "invalid_key"):
            problems[path] = [_unknown_key(path, section, root)]
        elif item["type"] == "value_error":
            problems[path] = [str(item["ctx"]["error"])]
            given[path] = ""
        elif given.get(path) != "":
            wanted = "a section of keys" if item["type"] == "model_type" else item["msg"]
            wanted = "a value" if item["type"] == "missing" else wanted
            problems.setdefault(path, []).append(wanted.removeprefix("Input should be "))
            given[path] = "nothing" if item["type"] == "missing" else _shown(item["input"])
    # A key that may take several forms fails once for each; the form that got furthest is the one meant.
    deepest = [path for path in problems if not any(other[: len(path)] == path != other for other in problems)]
    lines = []
    for path in deepest[:MOST_LINES]:
        problem = " or ".join(dict.fromkeys(problems[path]))
        problem = f"expected {problem}; got {given[path]}" if given.get(path) else problem
        lines.append(f"{'.'.join(path)}: {problem}" if path else problem)
    return without_credentials("\n".join(lines))


def redacted(value: Any) -> Any:
    """A config's value for display, with no credential in any URI within it."""
    if isinstance(value, str):
        return without_credentials(value, value)
    if isinstance(value, dict):
        return {redacted(key): redacted(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(redacted, value))
    return value


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a section of keys" if isinstance(value, dict) else "a list"
    return without_credentials(repr(redacted(value)))[:80]


def _follow(root: type[BaseModel], location: tuple[Any, ...], unknown: bool) -> tuple[tuple[str, ...], type[BaseModel]]:
    """The user's keys in an error's location, without the names of union members, and the section they end in."""
    path: list[str] = []
    section = root
    forms: list[Any] = [root]
    for depth, step in enumerate(location):
        if len(forms) > 1:  # pydantic names the member of a union before it goes into it
            listed = "list[" in str(step)
            forms = [form for form in forms if (get_origin(form) is list) == listed]
            forms = [form for form in forms if is_section(form)] or forms[:1]
            continue
        form = forms[0] if forms else None
        if is_section(form):
            assert form is not None
            section = form
            if unknown and depth == len(location) - 1:
                return (*path, str(step)), section
            forms = list(forms_of(section.model_fields[step].annotation)) if step in section.model_fields else []
        elif get_origin(form) in (list, dict):
            forms = list(forms_of(get_args(form)[-1]))
        else:
            break
        path.append(str(step))
    return tuple(path), section


def is_section(form: Any) -> bool:
    return get_origin(form) is None and isinstance(form, type) and issubclass(form, BaseModel)


def forms_of(annotation: Any) -> Iterator[Any]:
    """The types that a key with this annotation may take, without None."""
    kind = getattr(get_origin(annotation), "__name__", "")
    if kind == "Annotated":
        yield from forms_of(get_args(annotation)[0])
    elif kind in ("Union", "UnionType"):
        for member in get_args(annotation):
            yield from forms_of(member)
    elif annotation is not type(None):
        yield annotation


def _unknown_key(path: tuple[str, ...], section: type[BaseModel], root: type[BaseModel]) -> str:
    if nearest := get_close_matches(path[-1].lower(), section.model_fields, n=1, cutoff=0.6):
        return f"unknown key. Did you mean {'.'.join((*path[:-1], nearest[0]))}?"
    for name, info in root.model_fields.items():
        if any(is_section(form) and path[-1] in form.model_fields for form in forms_of(info.annotation)):
            return f"unknown key. Did you mean {name}.{path[-1]}?"
    return f"unknown key. The keys here are {', '.join(section.model_fields)}."
