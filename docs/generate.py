"""Writes the parts of the manual that come from the code: the tables of YAML keys, and the Python reference.

Run it as `make docs`. A test fails where a page is out of date.
"""

import inspect
import re
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

import raypack
from raypack.config import mixture, schema
from raypack.config.descriptions import DESCRIPTIONS

DOCS = Path(__file__).parent
KEYS_FOLLOW = "<!-- `make docs` writes the rest of this page, from raypack/config/descriptions.py. -->\n"
SECTIONS: dict[str, type[BaseModel]] = {
    "Top level": schema.Config,
    "`input`": schema.SourceConfig,
    "`tokenizer`": schema.TokenizerConfig,
    "`fields.NAME`": schema.FieldConfig,
    "`fields.NAME.objective`": schema.ObjectiveConfig,
    "`bucket`": schema.BucketConfig,
    "`layout`": schema.LayoutConfig,
    "`transform`": schema.TransformConfig,
    "`output`": schema.OutputConfig,
    "A mixture's keys": mixture.Mixture,
}
GROUPS = {
    "Writing a dataset": "run Config load_config Mixture load_mixture dataset connect shared_path RaypackError",
    "Loading batches": "Loader Rows collate TrainerCallback read_state locate in_input_order",
    "Running a model": "step_loss model_inputs log_probabilities token_logits megatron_inputs audit",
    "Packing in memory": "pack unpack plan_packing",
}


def key_table(heading: str, section: type[BaseModel]) -> str:
    def default(key: str) -> str:
        value = section.model_fields[key].default
        if not isinstance(value, str | int | float):
            return " "
        return f" `{yaml.safe_dump(value).splitlines()[0]}` "

    rows = "".join(f"| `{key}` |{default(key)}| {words} |\n" for key, words in DESCRIPTIONS[section].items())
    return f"\n## {heading}\n\n| Key | Default | Meaning |\n|---|---|---|\n{rows}"


def call(name: str, function: Any) -> str:
    """The signature without its annotations."""
    own = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in own.parameters.values() if each.name != "self"]
    return f"{name}{own.replace(parameters=parameters, return_annotation=own.empty)}"


def prose(value: Any) -> str:
    return (inspect.getdoc(value) or "").partition(">>>")[0].strip()


def entry(name: str) -> str:
    value = getattr(raypack, name)
    has_arguments = not (isinstance(value, type) and issubclass(value, BaseModel | Exception))
    shown = re.sub(r"(.{70,100},) ", r"\1\n    ", call(f"raypack.{name}", value)) if has_arguments else ""
    text = f"\n### `{name}`\n\n" + f"```python\n{shown}\n```\n\n" * has_arguments + f"{prose(value)}\n"
    members = [
        f"| `{call(key, own) if inspect.isfunction(own) else key}` | {' '.join(prose(own).split())} |\n"
        for key, own in (vars(value).items() if name in ("Loader", "Rows") else ())
        if not key.startswith("_") and key not in ("sampler", "batch_sampler")
    ]
    return text + "\n| Member | Meaning |\n|---|---|\n" * bool(members) + "".join(members)


def pages() -> dict[Path, str]:
    start = (DOCS / "configuration.md").read_text().partition(KEYS_FOLLOW)[0]
    reference = "# Python reference\n\n<!-- `make docs` writes this page, from the docstrings. -->\n\n"
    reference += "These are raypack's public names. They keep working in every later release.\n"
    assert sorted(" ".join(GROUPS.values()).split()) == sorted(raypack.__all__)
    for heading, names in GROUPS.items():
        reference += f"\n## {heading}\n" + "".join(map(entry, names.split()))
    tables = "".join(key_table(heading, section) for heading, section in SECTIONS.items())
    return {DOCS / "configuration.md": start + KEYS_FOLLOW + tables, DOCS / "reference.md": reference}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
