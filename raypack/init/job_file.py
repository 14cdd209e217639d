"""Makes the text of a new job: reads a sample, chooses the settings, and puts the reason beside each."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import yaml

from raypack import files, tokenize
from raypack.config import Config, TokenizerConfig
from raypack.config.formats import TOKEN_FORMATS
from raypack.config.load import overridden
from raypack.errors import ConfigError, InputError
from raypack.examine.views.printable import printable
from raypack.init.columns import Choice, choose, column_lines
from raypack.init.guess import USUAL_NAMES, Flags
from raypack.init.lengths import Layout, measured_layout, whole_examples
from raypack.init.sample import Sample, sample_of
from raypack.read import Inputs, list_inputs
from raypack.read.find.doubts import held_out_files

STAND_INS = {
    "text": "openai-community/gpt2",
    "chat": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "encoder": "google-bert/bert-base-uncased",
}
CHARACTERS_A_TOKEN = 2  # for a guess that is seldom too short

Section = tuple[str, Any, str]  # a top-level key, its value and the reason


class NewJob(NamedTuple):
    """The job that `init` writes."""

    sections: list[Section]
    obstacle: str | None = None  # why it cannot run until the user names a tokenizer


def new_job(path: str, tokenizer: str | None, flags: Flags, overrides: Sequence[str]) -> NewJob:
    """A job for the file, folder, glob or URI. `flags` name columns, and `overrides` set keys of `input`."""
    if wrong := [override for override in overrides if not override.startswith("input.")]:
        raise ConfigError(
            f"init takes one path, and only keys of input such as input.encoding=cp1252; got {files.shown(wrong[0])!r}."
        )
    format = {"idx": "megatron", "npy": "ids", "bin": "ids"}.get(files.split_options(path)[0].rpartition(".")[2])
    source = overridden({"input": {"paths": path} | ({"format": format} if format else {})}, overrides)["input"]
    source, found = _for_training(source)
    if source.get("format") in TOKEN_FORMATS:
        if source["format"] == "ids" and "separator" not in source:
            found += " Without input.separator, the id that ends a document, the ids are one stream."
        sample, choice, columns = (
            None,
            Choice({"input_ids": {"kind": "tokens"}}, {}),
            "The file holds token ids already.",
        )
    else:
        source, sample, found = _sampled(source, flags, found)
        choice = choose(sample, flags, cache(lambda: not tokenizer or "default" in _templates_of(tokenizer)))
        columns = "\n".join(["What each column is used for:", *column_lines(sample, choice)])
    kinds = {field.get("kind", "text") for field in choice.fields.values()} - {"value"}
    settings: dict[str, Any] = {"input": source | ({"defaults": choice.defaults} if choice.defaults else {})}
    if tokenizer or kinds != {"tokens"}:
        settings["tokenizer"] = (
            tokenizer or STAND_INS["chat" if "chat" in kinds else "encoder" if choice.task == "encoder" else "text"]
        )
    settings["fields"] = {
        name: {key: value for key, value in field.items() if (key, value) != ("column", name)}
        for name, field in choice.fields.items()
    }
    (layout, length_reason), obstacle = _layout(settings, choice, None if tokenizer else sample)
    stand_in = "Only a stand-in. Name the tokenizer of the model that you will train."
    reasons = {"input": found, "tokenizer": "As you asked." if tokenizer else obstacle or stand_in, "fields": columns}
    last_part = files.split_options(files.redact(path))[0].rstrip("/").rpartition("/")[2]
    name = re.sub(r"[^\w-]+", "", last_part.partition(".")[0])
    output = ("output", {"path": f"out/{name or 'dataset'}"}, "The folder that `raypack run` writes the dataset to.")
    sections = [(key, value, reasons[key]) for key, value in settings.items()]
    return NewJob([*sections, ("layout", layout, length_reason), output], obstacle)


def _listed(source: dict[str, Any]) -> Inputs:
    try:
        return list_inputs(Config(input=source, tokenizer=STAND_INS["text"]))
    except InputError as error:
        advice = " Give it after the path, as in input.format=lines." if "input.format" in str(error) else ""
        raise InputError(f"{error}{advice}") from None


def _for_training(source: dict[str, Any]) -> tuple[dict[str, Any], str]:
    """The source without the files of its other splits, and the comment on it."""
    inputs, given = _listed(source), source["paths"]
    found = f"The format is {' and '.join(sorted({file.format for file in inputs.files}))}."
    if "test_files" not in inputs.findings:
        return source, found
    held_out = held_out_files(inputs.files)
    training = [file.location for file in inputs.files if file not in held_out]
    folder, options = files.split_options(given) if isinstance(given, str) else ("", "")
    paths: Any = [
        os.path.relpath(path) if files.is_local(path) and not os.path.isabs(folder) else path for path in training
    ]
    if len(training) > 1:
        for pattern in ("train*", "train/**", "*train*", "**/*train*", "**/train/**"):
            with contextlib.suppress(InputError):
                glob = f"{folder.rstrip('/')}/{pattern}{options}"
                if [file.location for file in _listed(source | {"paths": glob}).files] == training:
                    paths = glob
                    break
    others = f"{held_out[0].name!r}" + (f" and {len(held_out) - 1:,} more" if len(held_out) > 1 else "")
    return source | {"paths": paths}, (
        f"{found} These are the training files alone.\nNot read, as another split: {others}. "
        "For that, run this job with another input.paths and output.path."
    )


def _sampled(source: dict[str, Any], flags: Flags, found: str) -> tuple[dict[str, Any], Sample, str]:
    """The source, with names for the columns if its files have no header; its sample; and the comment on it."""
    inputs = _listed(source)
    names = [name for name in flags.values() if isinstance(name, str)] or USUAL_NAMES
    sample = sample_of(inputs, names)
    if inputs.files[0].format not in ("csv", "tsv") or "columns" in source:
        return source, sample, found
    first = sample_of(replace(inputs, files=inputs.files[:1]), names)
    if not first.lacks_header([*USUAL_NAMES, *(name.strip().lower() for name in names)]):
        return source, sample, found
    source = source | {"columns": [f"column_{number}" for number in range(1, len(first.values) + 1)]}
    found += " The first row looks like a record, so the columns get names here. If it is a header, give its names."
    return source, sample_of(_listed(source), source["columns"]), found


def _layout(settings: dict[str, Any], choice: Choice, stand_in_sample: Sample | None) -> tuple[Layout, str | None]:
    """The layout, and what to do if the stand-in tokenizer cannot take the records. The sample comes with that one."""
    try:
        return measured_layout(settings, choice.task), None
    except InputError as error:
        if stand_in_sample is None or not (match := re.search(r"[^:;.\n]*the chat template[^.;\n]*", str(error))):
            raise
    sizes = (max(map(len, map(str, stand_in_sample.values[column]))) for column in choice.uses)
    layout = whole_examples(
        sum(sizes) // CHARACTERS_A_TOKEN, choice.task, "The length is a guess from the records' size."
    )
    return layout, (
        f"The stand-in tokenizer cannot take these chats: {match[0].strip()}. Name a tokenizer whose template shows "
        "all of a chat, with its tools and reasoning: here, or with `raypack init --tokenizer NAME`."
    )


def without_credentials(sections: list[Section]) -> list[Section]:
    """A copy of the job in which environment variables stand for the credentials in its URIs."""
    names: dict[str, str] = {}  # the start of the variables' names, for each URI that has credentials

    def hidden(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {name: hidden(item, key) for name, item in value.items()}
        if isinstance(value, list):
            return [hidden(item, key) for item in value]
        if not isinstance(value, str) or files.with_placeholders(value, key) == value:
            return value
        earlier = sum(name.startswith(key) for name in names.values())
        return files.with_placeholders(value, names.setdefault(value, f"{key}_{earlier + 1}" if earlier else key))

    result = []
    for key, value, reason in sections:
        safe = hidden(value, key.upper())
        if safe != value:
            for variable in dict.fromkeys(re.findall(r"\$\{(\w+_(?:LOGIN|QUERY))\}", str(safe))):
                part = "user:password" if variable.endswith("LOGIN") else "other options, as in name=value&name=value"
                reason += f" Set the environment variable {variable} to the URI's {part}."
            reason += " No credential is written here."
        result.append((key, safe, reason))
    return result


def job_text(sections: list[Section]) -> str:
    def text(key: str, value: Any) -> str:
        return yaml.dump({key: value}, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**6)

    def comment(reason: str) -> str:
        return "".join(f"# {printable(line)}\n" for line in reason.split("\n"))

    return "\n".join(comment(reason) + text(key, value) for key, value, reason in sections)


class _Dumper(yaml.SafeDumper):
    """Writes YAML in which text stays text: all but plain words are quoted."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if re.fullmatch(r"[A-Za-z/][\w/.-]*", text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _templates_of(name: str) -> Mapping[str, str]:
    return tokenize.load_tokenizer(TokenizerConfig(name=name)).chat_templates
