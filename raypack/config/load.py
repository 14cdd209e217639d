"""Reads a YAML file and dotted overrides into a Config or a Mixture."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import yaml

from raypack import files
from raypack.config.formats import format_of_extension
from raypack.config.messages import forms_of, is_section
from raypack.config.mixture import Mixture, MixtureSource
from raypack.config.schema import Config, SourceConfig, TopLevel
from raypack.errors import ConfigError
from raypack.files import shown

T = TypeVar("T", bound=TopLevel)

MOST_BYTES = 16 * 2**20
MOST_VALUES = 1_000_000  # after aliases are expanded
MOST_DEPTH = 50


class _Int(int):
    """An integer that knows how it was typed."""

    text: str


class _Float(float):
    """A float that knows how it was typed."""

    text: str


class _Loader(yaml.SafeLoader):
    """YAML 1.2's scalars, where `no` and `2024-01-01` are text and `1e-1` is a number, and no duplicate keys."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(
                        problem=f"duplicate key {key.value}. Keep one of the two.", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        self.flatten_mapping(node)
        # Every key is a name, so 1.10 and true stay as they were typed.
        node.value = [
            (yaml.ScalarNode("tag:yaml.org,2002:str", key.value) if isinstance(key, yaml.ScalarNode) else key, value)
            for key, value in node.value
        ]
        return super().construct_mapping(node, deep)

    def construct_number(self, node: yaml.ScalarNode) -> _Int | _Float:
        is_int = node.tag.endswith("int")
        number = _Int(self.construct_yaml_int(node)) if is_int else _Float(self.construct_yaml_float(node))
        number.text = node.value
        return number


for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_number)

for _tag, _pattern in {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9][0-9_]*[eE][-+]?[0-9]+)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"^({_pattern})$"), None)


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """Reads a job from a YAML file, and applies overrides such as `layout.length=4096`."""
    return _load(Config, path, overrides)


def config_in(text: str) -> Config:
    """The job that some YAML text describes."""
    return Config(**_as_typed(_parse(text, "the job"), [Config]))


def load_mixture(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Mixture:
    """Reads a mixture from a YAML file, and applies overrides such as `weights.code=5`."""
    return _load(Mixture, path, overrides)


def _load(kind: type[T], path: str | os.PathLike[str], overrides: Iterable[str]) -> T:
    suffixes = files.split_options(os.fspath(path))[0].lower().split("/")[-1].split(".")[1:]
    is_data = os.path.isdir(path) or any(
        format_of_extension(suffix) and suffix not in ("json", "txt") for suffix in suffixes[-2:]
    )
    try:
        if is_data and suffixes[-1:] not in (["yaml"], ["yml"]):
            raise ConfigError(f"{shown(str(path))} is data, and not a YAML file.")
        settings = _settings_in(path, "sources and weights" if kind is Mixture else "input, tokenizer and output")
    except ConfigError as error:
        if kind is Mixture or suffixes[-1:] in (["yaml"], ["yml"]):
            raise
        words = str(error) if is_data else f"Cannot read this as a job's YAML file. {error}"
        raise ConfigError(
            f"{words}\nTo write a job for your data, run: raypack init {shlex.quote(shown(str(path)))}"
        ) from None
    path = shown(str(path))
    if kind is Config and "sources" in settings and "input" not in settings:
        raise ConfigError(f"{path} is a mixture, not a job. Give it to raypack.Loader or `raypack inspect`.")
    if kind is Mixture and "input" in settings and "sources" not in settings:
        raise ConfigError(f"{path} is a job, not a mixture. Name its output.path, or pass raypack.load_config(path).")
    settings = overridden(settings, [overrides] if isinstance(overrides, str) else overrides, kind)
    try:
        return kind(**settings)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _settings_in(path: str | os.PathLike[str], keys: str) -> dict[str, Any]:
    name = shown(str(path))
    try:
        if files.is_uri(os.fspath(path)):
            text = files.read_bytes(os.fspath(path), 0, MOST_BYTES + 1).to_pybytes()
        else:
            with Path(path).open("rb") as file:  # it may be a pipe
                text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {name}: {error.strerror or 'read failed'}.") from None
    if len(text) > MOST_BYTES:
        raise ConfigError(f"{name} is over {MOST_BYTES >> 20} MB, too large for a config.")
    if not isinstance(settings := _parse(text, name), dict):
        raise ConfigError(f"{name} must hold keys such as {keys}.")
    return settings


def overridden(settings: dict[str, Any], overrides: Iterable[str], kind: type[TopLevel] = Config) -> dict[str, Any]:
    """The settings of a job or a mixture, after overrides such as `layout.length=4096`."""
    for override in overrides:
        _override(settings, override)
    return _as_typed(settings, [kind])


def _as_typed(value: Any, annotations: list[Any], key: str = "") -> Any:
    """The value with plain numbers, or with the text that was typed where its key takes text and no such number.

    >>> _as_typed(_parse("{map_version: 1.10, repeat: 1.10}", "the job"), [SourceConfig])
    {'map_version': '1.10', 'repeat': 1.1}
    """
    forms = [form for annotation in annotations for form in forms_of(annotation)]
    if isinstance(value, dict):
        sections = [form.model_fields for form in forms if is_section(form)]
        entries = [get_args(form)[1] for form in forms if get_origin(form) is dict]
        return {
            name: _as_typed(item, entries + [keys[name].annotation for keys in sections if name in keys], name)
            for name, item in value.items()
        }
    if isinstance(value, list):
        # A tuple of a fixed length is a condition, in which a number is meant as one.
        lists = [form for form in forms if get_origin(form) is list or get_args(form)[1:] == (...,)]
        return [_as_typed(item, [get_args(form)[0] for form in lists], key) for item in value]
    if not isinstance(value, _Int | _Float):
        return value
    number = int(value) if isinstance(value, int) else float(value)
    takes_text = bool({str, SourceConfig, MixtureSource} & set(forms))  # a source may be given as its path
    # `eos_token: 2` is more likely meant as an id than as the token "2", so it stays a number and is refused.
    names_a_token = key.endswith(("_token", "tokens", "allow_special"))
    return value.text if takes_text and not names_a_token and not {type(number), float} & set(forms) else number


def _parse(text: bytes | str, name: str) -> Any:
    try:
        return _unshared(yaml.load(text, _Loader), iter(range(MOST_VALUES)), MOST_DEPTH)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        remedy = ". Indent with spaces." if "'\\t'" in str(error.problem) else ""
        raise ConfigError(f"{name}{line}: {shown(str(error.problem))}{remedy}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{name}, byte {error.position}: {error.reason}. Save it as UTF-8.") from None
    except (RecursionError, OverflowError):
        raise ConfigError(f"{name} nests over {MOST_DEPTH} deep or holds over {MOST_VALUES:,} values.") from None
    except ValueError as error:  # an explicit tag on a value that does not suit it
        raise ConfigError(f"{name}: {shown(str(error))}") from None


def _unshared(value: Any, budget: Any, depth: int) -> Any:
    """A copy in which an override of one alias leaves the others alone."""
    if depth < 0 or next(budget, None) is None:
        raise OverflowError
    if isinstance(value, dict):
        return {key: _unshared(item, budget, depth - 1) for key, item in value.items()}
    if isinstance(value, list):
        return [_unshared(item, budget, depth - 1) for item in value]
    return value


def _override(settings: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not dotted or "://" in dotted:
        raise ConfigError(f"Override {shown(override)!r} is not key=value, such as layout.length=4096.")
    try:
        value = _parse(text, f"override {dotted}")
    except ConfigError:
        if text.startswith(("[", "{", "!")):
            raise
        value = text  # such as *.jsonl, which YAML takes for an alias
    if isinstance(value, dict) and not text.lstrip().startswith("{"):
        value = text  # such as a template with a colon in it
    keys = dotted.split(".")
    holder: Any = settings
    for depth, key in enumerate(keys):
        slot: Any = key
        if isinstance(holder, list):
            if not key.isdecimal() or int(key) >= len(holder):
                listed = ".".join(keys[:depth])
                raise ConfigError(f"Override {dotted}: {listed} is a list of {len(holder)}; use {listed}.0 and so on.")
            slot = int(key)
        if depth == len(keys) - 1:
            holder[slot] = value
            return
        inner = holder[slot] if isinstance(holder, list) else holder.get(slot)
        if key == "tokenizer" and isinstance(inner, str):
            inner = {"name": inner}
        elif keys[: depth + 1] == ["input"] and isinstance(inner, str):
            inner = {"paths": inner}
        elif keys[:depth] == ["sources"] and isinstance(inner, str):
            inner = {"path": inner}
        elif keys[: depth + 1] == ["output", "validation"] and isinstance(inner, int | float):
            inner = {"share": inner}
        elif inner is None or (keys[: depth + 1] == ["dedup"] and isinstance(inner, bool)):
            inner = {}
        elif not isinstance(inner, dict | list):
            raise ConfigError(f"Override {dotted}: {'.'.join(keys[: depth + 1])} is a value and has no keys.")
        holder[slot] = holder = inner
