from dataclasses import dataclass, replace

import pytest

from raypack.config import Config, FieldConfig, LayoutConfig, PromptTemplate, SourceConfig
from raypack.job.fingerprint import fingerprint_parts
from raypack.job.prepare import prepare
from raypack.tokenize import Tokenizer
from tests.store.released import EXPECTED, config_of


def parts(config):
    job, plan = prepare(config)
    return fingerprint_parts(job, plan) | {"inputs": plan.inputs.stamp}


@pytest.mark.parametrize("name", EXPECTED)
def test_the_first_releases_fingerprints_stand(name):
    assert parts(config_of(name, "runner=local")) == EXPECTED[name]["fingerprint_parts"]


def with_key(section, key, value):
    """The section, as a later release with one more key would hold it."""
    later = type("Later", (type(section),), {"__annotations__": {key: int}, key: 0})
    return later.model_construct(**dict(section), **{key: value})


@pytest.mark.parametrize("key", ["later", "path", "device", "actors"])
@pytest.mark.parametrize("kind", [Config, LayoutConfig, SourceConfig, FieldConfig, PromptTemplate])
def test_a_later_key_counts_only_when_it_is_set_whatever_its_name(kind, key):
    job, plan = prepare(config_of("every_key", "tokenizer={vocab: /tmp/raypack-version-1/vocab.txt}"))

    def extended(value, number):
        if isinstance(value, list):
            return [extended(item, number) for item in value]
        if isinstance(value, dict):
            return {name: extended(item, number) for name, item in value.items()}
        if not hasattr(value, "model_copy"):
            return value
        value = value.model_copy(update=extended(dict(value), number))
        return with_key(value, key, number) if type(value) is kind else value

    before, unset, given = (
        fingerprint_parts(replace(job, config=config), plan)
        for config in (job.config, extended(job.config, 0), extended(job.config, 1))
    )
    assert before == unset != given


def test_so_does_a_later_setting_of_a_tokenizer():
    @dataclass(frozen=True, repr=False)
    class Later(Tokenizer):
        stop_ids: tuple = ()

    settings = {"name": "words", "engine": "vocabulary", "files": {"vocab.txt": b"a"}, "vocab_size": 1}
    assert (
        Tokenizer(**settings).fingerprint
        == Later(**settings).fingerprint
        != Later(**settings, stop_ids=(1,)).fingerprint
    )
