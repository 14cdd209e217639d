"""A tokenizer from the hub, which is the tests' own server on loopback."""

import json

import pytest
import tokenizers
from huggingface_hub import constants, hf_hub_download

from raypack import Config
from raypack.config import TokenizerConfig
from raypack.errors import ConfigError
from raypack.files import retries
from raypack.job.prepare import prepare
from raypack.tokenize import hub_commits, load_tokenizer
from tests.files.servers import MODEL
from tests.samples import run


@pytest.fixture(autouse=True)
def model(hub):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "tide": 1, "</s>": 2}, unk_token="?"))
    words.add_special_tokens(["</s>"])
    hub.files["tokenizer.json"] = words.to_str().encode()
    hub.files["tokenizer_config.json"] = b'{"eos_token": "</s>"}'
    hub.files["chat_template.jinja"] = b"old"


def load(**settings):
    return load_tokenizer(TokenizerConfig(name=MODEL, engine="tokenizers", **settings))


def go_offline(how, hub, monkeypatch):
    if how == "setting":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.shutdown()
        hub.server_close()


def test_a_new_job_takes_the_current_commit_and_not_the_cached_one(hub):
    load()
    hub.files["chat_template.jinja"] = b"new"
    assert (load().chat_templates, load().commit) == ({"default": "new"}, hub.commit())


def test_a_warm_cache_costs_one_request(hub):
    load()
    hub.requests.clear()
    load()
    assert len(hub.requests) == 1


def test_all_files_are_from_one_commit_while_the_branch_moves(hub):
    first = hub.commit()
    hub.fault = lambda method, path: hub.files.update({"chat_template.jinja": b"new"}) if "/resolve/" in path else None
    tokenizer = load()
    assert (tokenizer.chat_templates, tokenizer.commit) == ({"default": "old"}, first)


def test_a_manifest_gives_a_rerun_its_commit(hub, tmp_path):
    (tmp_path / "in.txt").write_text("tide\n")
    settings = {"input": str(tmp_path / "in.txt"), "tokenizer": {"name": MODEL, "engine": "tokenizers"}}
    run(settings | {"output": {"path": str(tmp_path / "out")}})
    entries = json.loads((tmp_path / "out/_manifest.json").read_text())["tokenizers"]
    hub.files["chat_template.jinja"] = b"new"
    job, _ = prepare(Config(**settings), commits=hub_commits(entries))
    assert job.tokenizing.tokenizers["tokenizer"].fingerprint == entries["tokenizer"]["fingerprint"]


def test_a_job_that_names_another_revision_does_not_keep_the_commit(hub):
    commits = hub_commits({"tokenizer": load().describe()})
    hub.files["chat_template.jinja"] = b"new"
    config = TokenizerConfig(name=MODEL, engine="tokenizers", revision=hub.commit())
    assert load_tokenizer(config, commits=commits).chat_templates == {"default": "new"}


def test_the_commit_is_outside_the_fingerprint(hub):
    before = load()
    hub.files["README.md"] = b"A model."
    assert load().commit != before.commit and load().fingerprint == before.fingerprint


@pytest.mark.parametrize("how", ["setting", "no connection"])
def test_offline_the_cache_gives_the_commit_last_seen(hub, monkeypatch, how):
    load()
    hub.files["chat_template.jinja"] = b"new"
    expected = load()
    go_offline(how, hub, monkeypatch)
    assert load() == expected


def test_offline_a_repository_without_settings_is_known_to_have_none(hub, monkeypatch):
    del hub.files["tokenizer_config.json"]
    expected = load()
    go_offline("setting", hub, monkeypatch)
    assert load() == expected


@pytest.mark.parametrize(("how", "temporary"), [("setting", False), ("no connection", True)])
def test_offline_a_cache_without_the_settings_is_not_used(hub, monkeypatch, how, temporary):
    hf_hub_download(MODEL, "tokenizer.json")
    go_offline(how, hub, monkeypatch)
    with pytest.raises(ConfigError, match="cannot be read from the hub") as error:
        load()
    assert error.value.temporary == temporary


@pytest.mark.parametrize("status", [429, 503])
def test_a_busy_hub_is_asked_again(hub, status):
    hub.fails(status, 2)
    assert load().chat_templates == {"default": "old"}


def test_a_hub_that_stays_busy_is_a_temporary_error_and_no_reason_to_use_the_cache(hub):
    load()
    hub.requests.clear()
    hub.fails(503, 99)
    with pytest.raises(ConfigError, match="503") as error:
        load()
    assert error.value.temporary and "spelling" not in str(error.value) and len(hub.requests) == retries.ATTEMPTS


def test_a_gated_repository_is_named(hub):
    hub.fault = lambda method, path: (403, b"", {"X-Error-Code": "GatedRepo"}) if "/resolve/" in path else None
    with pytest.raises(ConfigError, match=r"is gated.*hf auth login") as error:
        load()
    assert not error.value.temporary and "spelling" not in str(error.value)


@pytest.mark.parametrize("status", [401, 404])
def test_a_name_that_the_hub_lacks_is_named(hub, status):
    hub.fails(status, 99)
    with pytest.raises(ConfigError, match=rf"tokenizer\.name: {MODEL} is not a local path.*Check the spelling"):
        load()


def test_a_repository_with_another_format_is_named(hub):
    hub.files = {"vocab.txt": b"tide"}
    with pytest.raises(ConfigError, match="WordPiece"):
        load()
