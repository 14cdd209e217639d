import re

import pytest
import yaml

from raypack import config
from tests.samples import ROOT

SECTIONS = {
    "Top level": config.Config,
    "`input`": config.SourceConfig,
    "`tokenizer`": config.TokenizerConfig,
    "`fields`": config.FieldConfig,
    "`bucket`": config.BucketConfig,
    "`layout`": config.LayoutConfig,
    "`transform`": config.TransformConfig,
    "`output`": config.OutputConfig,
}


def test_the_manual_has_every_key_of_a_mixture():
    table = (ROOT / "docs/mixtures.md").read_text().split("## Keys")[1].split("\n## ")[0]
    documented = {
        key: yaml.safe_load(default.strip(" `")) for key, default in re.findall(r"^\| `(\w+)` \|(.*?)\|", table, re.M)
    }
    assert documented == config.Mixture.model_construct(sources=None).model_dump()


@pytest.mark.parametrize("heading", SECTIONS)
def test_the_manual_has_every_key_with_its_default(heading):
    text = (ROOT / "docs/configuration.md").read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    documented = {
        key: yaml.safe_load(default.strip(" `"))
        for keys, default in re.findall(r"^\| (`.*?) \|(.*?)\|", text, re.MULTILINE)
        for key in re.findall(r"`(\w+)`", keys)
    }
    defaults = SECTIONS[heading].model_construct().model_dump(mode="json")
    for section in ("layout", "transform", "output") if heading == "Top level" else ():
        defaults[section] = None  # each has a table of its own
    if "fields" in documented:
        documented["fields"] = {
            name: config.FieldConfig(**keys).model_dump(mode="json") for name, keys in documented["fields"].items()
        }
    assert documented == defaults
