"""Makes the text of a new job: reads a sample, chooses the settings, and puts the reason beside each."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import yaml

from raypack import files, tokenize
from raypack.config import Config, TokenizerConfig
from raypack.config.load import overridden
from raypack.errors import ConfigError, InputError
from raypack.examine.preview import first_records
from raypack.examine.views.printable import printable
from raypack.init.columns import USUAL_NAMES, Choice, Sample, choose
from raypack.job.prepare import prepare
from raypack.read import Inputs, list_inputs
from raypack.read.chunks.fragments import fragments_of
from raypack.read.chunks.plan import FileSpan
from raypack.read.formats.base import format_of
from raypack.read.limits import MIB

TEXT_TOKENIZER, CHAT_TOKENIZER = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SAMPLE_RECORDS = 200
SHORTEST_ROW, LONGEST_SPLIT_ROW, LONGEST_ROW = 128, 2048, 32768

Section = tuple[str, Any, str]  # a top-level key, its value and the reason


def sections_for(path: str, tokenizer: str | None, flags: Mapping[str, str], overrides: Sequence[str]) -> list[Section]:
    """A job for the file, folder, glob or URI. `flags` name columns, and `overrides` set keys of `input`."""
    if wrong := [own for own in overrides if not own.startswith("input.")]:
        raise ConfigError(
            f"init takes one path, and only keys of input such as input.encoding=cp1252; got {files.shown(wrong[0])!r}."
        )
    format = {"idx": "megatron", "npy": "ids", "bin": "ids"}.get(files.split_options(path)[0].rpartition(".")[2])
    source = overridden({"input": {"paths": path} | ({"format": format} if format else {})}, overrides)["input"]
    config = Config(input=source, tokenizer=TEXT_TOKENIZER)
    try:
        inputs = list_inputs(config)
    except InputError as error:
        advice = " Give it after the path, as in input.format=lines." * ("input.format" in str(error))
        raise InputError(f"{error}{advice}") from None
    last_part = files.split_options(files.redact(path))[0].rstrip("/").rpartition("/")[2]
    name = re.sub(r"[^\w-]+", "", last_part.partition(".")[0])
    output = ("output", {"path": f"out/{name or 'dataset'}"}, "The folder that `raypack run` writes the dataset to.")
    found = f"The format is {' and '.join(sorted({file.format for file in inputs.files}))}."
    if config.sources["input"].holds_tokens:
        stream = source["format"] == "ids" and "separator" not in source
        found += " Without input.separator, the id that ends a document, the ids are one stream." * stream
        choice = Choice({"input_ids": {"kind": "tokens"}}, "The file holds token ids already.")
    else:
        has_template = cache(lambda: not tokenizer or "default" in _templates_of(tokenizer))
        choice = choose(Sample(list(_records(inputs, list(flags.values())))), flags, has_template)
    kinds = {field.get("kind", "text") for field in choice.fields.values()}
    sections: list[Section] = [("input", source | ({"defaults": choice.defaults} if choice.defaults else {}), found)]
    if tokenizer or kinds != {"tokens"}:
        default = CHAT_TOKENIZER if "chat" in kinds else TEXT_TOKENIZER
        why = "As you asked." if tokenizer else "Only a stand-in. Name the tokenizer of the model that you will train."
        sections.append(("tokenizer", tokenizer or default, why))
    fields = {
        name: {key: own for key, own in field.items() if (key, own) != ("column", name)}
        for name, field in choice.fields.items()
    }
    sections.append(("fields", fields, choice.reason))
    return [*sections, _layout({key: value for key, value, _ in sections}), output]


def without_credentials(sections: list[Section]) -> list[Section]:
    """The same job, in which environment variables stand for the credentials in its URIs."""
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

    return "\n".join(f"# {printable(reason)}\n{text(key, value)}" for key, value, reason in sections)


class _Dumper(yaml.SafeDumper):
    """Writes YAML in which text stays text: all but plain words are quoted."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None if re.fullmatch(r"[A-Za-z/][\w/.-]*", text) else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _templates_of(name: str) -> Mapping[str, str]:
    return tokenize.load_tokenizer(TokenizerConfig(name=name)).chat_templates


def _records(inputs: Inputs, named: list[str]) -> Iterator[dict[str, Any]]:
    """The first ones that can be read. The names help to find a CSV file's header below any titles."""
    source, count = inputs.sources[0]._replace(columns=tuple(named) or USUAL_NAMES), 0
    for fragment in fragments_of(FileSpan(0, inputs.file_sets[source.name], 0, True), source, MIB):
        parsed = format_of(fragment.file_set[0]).parse(fragment, {"record": "record"})
        good = [
            own for index, own in enumerate(parsed.columns["record"][:SAMPLE_RECORDS]) if index not in parsed.faults
        ]
        if parsed.faults and not good:
            raise InputError(f"{fragment.file_set[0].name}: {parsed.faults[min(parsed.faults)]}")
        yield from good
        if (count := count + len(good)) >= SAMPLE_RECORDS:
            return
    if not count:
        raise InputError(f"{inputs.files[0].name} has no records.")


def _layout(settings: dict[str, Any]) -> Section:
    """A row length that suits the sample's examples."""
    job, plan = prepare(Config(**settings))
    examples = tokenize.tokenize(first_records(job, plan), job.tokenizing)
    if not len(examples):
        raise InputError("The first records give no token. Name another column with --text.")
    lengths = np.max([own.lengths for own in examples.tokens.values()], axis=0)
    longest = int(lengths.max())
    length = max(SHORTEST_ROW, 1 << (longest - 1).bit_length())
    count, median = len(lengths), int(np.median(lengths))
    seen = f"The first {count:,} examples have up to {longest:,} tokens, with a median of {median:,}."
    field = job.shape.fields[0]
    molecules = str(job.config.fields[field.name].column).strip().lower() == "smiles"  # a part of one is not valid
    if (field.too_long == "split" and not molecules) or (field.kind == "tokens" and not field.masked):
        layout = {"length": min(length, LONGEST_SPLIT_ROW), "too_long": "split"}
        return "layout", layout, f"{seen} One that is longer than a row is split."
    return (
        "layout",
        {"length": min(length, LONGEST_ROW), "too_long": "drop"},
        f"{seen} A longer one is dropped and counted.",
    )
