import contextlib
import json
import runpy

import jsonschema
import pytest
import yaml

from raypack.config import Config, Mixture
from raypack.config.descriptions import DESCRIPTIONS
from raypack.config.json_schema import json_schema
from tests.samples import ROOT, code_blocks


def test_every_key_has_a_description_and_the_generated_pages_are_current():
    assert all(section.model_fields.keys() == keys.keys() for section, keys in DESCRIPTIONS.items())
    for path, text in runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]().items():
        assert path.read_text() == text, "Run `make docs`."


def test_the_schema_accepts_every_job_in_the_repository(cli):
    schema = json.loads(cli("schema")[1])
    jsonschema.Draft202012Validator.check_schema(schema)
    texts = [path.read_text() for path in ROOT.glob("configs/*.yaml")]
    texts += [code for page in ROOT.glob("docs/**/*.md") for language, code in code_blocks(page) if language == "yaml"]
    validator = jsonschema.Draft202012Validator(schema)
    for settings in map(yaml.safe_load, texts):
        if "sources" not in settings and "apiVersion" not in settings:
            validator.validate(settings)
    jsonschema.validate({"sources": {"a": "out/a", "b": {"path": "out/b"}}, "tokens": 1e9}, json_schema(Mixture))


SHORT = {"input": ["a", "b"], "tokenizer": {"name": "t", "add_tokens": "x"}, "dedup": {"by": "text"}, "layout": None}


@pytest.mark.parametrize(
    ("settings", "valid"),
    [
        (SHORT, True),
        ({"input": {"paths": "a", "where": ["score", ">", 3]}, "tokenizer": "t", "fields": {"text": None}}, True),
        (SHORT | {"layout": {"lenght": 8}}, False),
        (SHORT | {"fields": {"text": {"objective": "mlm"}}}, False),
        (SHORT | {"input": {"paths": "a", "format": "xml"}}, False),
    ],
)
def test_the_schema_and_the_config_agree(settings, valid):
    assert jsonschema.Draft202012Validator(json_schema(Config)).is_valid(settings) == valid
    with contextlib.nullcontext() if valid else pytest.raises(ValueError):
        Config(**settings)
