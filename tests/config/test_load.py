import pytest

import raypack
from raypack.errors import ConfigError

BASE = "input: {paths: a.jsonl}\ntokenizer: {name: gpt2}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "job.yaml").write_text(text, encoding=encoding)
        return raypack.load_config(tmp_path / "job.yaml", overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_yaml_is_read_as_people_type_it(load, encoding):
    text = (
        "layout: {length: 2_048}\r\ntransform: {dropout: 1e-1}\r\nfields:\r\n  no: {column: 2024-01-01}\r\n  text:\r\n"
    )
    config = load(BASE + text + "train: {lr: 3e-4, zip: 007}\nshuffle: no", encoding=encoding)
    assert (config.layout.length, config.transform.dropout, config.shuffle) == (2048, 0.1, False)
    assert config.fields["no"].column == "2024-01-01"
    assert config.train == {"lr": 0.0003, "zip": "007"}


def test_overrides_reach_sections_lists_and_new_keys(load):
    text = "input: [{paths: a}, {paths: b}]\ntokenizer: gpt2\n"
    overrides = ["input.1.paths=*.jsonl", "bucket.max_tokens=64", "bucket.boundaries=[8, 16]", "tokenizer.revision=v1"]
    config = load(text, *overrides, "fields.text.template=Q: {q}")
    assert [source.paths for source in config.sources.values()] == ["a", "*.jsonl"]
    assert (config.bucket.max_tokens, config.bucket.boundaries) == (64, [8, 16])
    assert (config.tokenizer.name, config.tokenizer.revision) == ("gpt2", "v1")
    assert config.fields["text"].template == "Q: {q}"


def test_an_override_of_an_alias_leaves_its_twin_alone(load):
    config = load(BASE + "fields: {a: &same {length: 8}, b: *same}", "fields.b.length=9")
    assert [field.length for field in config.fields.values()] == [8, 9]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("layout: {lenght: 8}", "layout.lenght: unknown key. Did you mean layout.length?"),
        ("length: 8", "Did you mean layout.length?"),
        ("fields: {a: {knd: chat}}", "Did you mean fields.a.kind?"),
        ("layout: {length: 0}", "layout.length: expected greater than 0; got 0"),
        ("layout: {mode: stack}", "'pack' or 'pad'; got 'stack'"),
        ("seed: 1\nseed: 2", "line 4: duplicate key seed"),
        ("bucket: {}", "bucket: give either max_tokens or batch_size"),
        ("fields: {a: {kind: value}}", "at least one field"),
        ("fields: {a: {train_on: last}}", "train_on does not apply to kind: text"),
        ("layout:\n\tlength: 8", "line 4: found character '\\t' that cannot start any token. Indent with spaces."),
        ("layout: [", "line 3"),
        ("seed: " + "[" * 2000 + "]" * 2000, "nests over"),
    ],
)
def test_a_mistake_names_its_key(load, text, words):
    with pytest.raises(ConfigError) as error:
        load(BASE + text)
    assert words in str(error.value)


def test_no_tag_runs_code(load, tmp_path):
    with pytest.raises(ConfigError, match="python/object"):
        load(BASE + f"seed: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    assert not (tmp_path / "ran").exists()


def test_aliases_cannot_blow_up(load):
    levels = "".join(f"  l{n}: &l{n} [{', '.join([f'*l{n - 1}'] * 9)}]\n" for n in range(1, 12))
    with pytest.raises(ConfigError, match="values"):
        load(BASE + "train:\n  l0: &l0 x\n" + levels)


def test_config_takes_the_same_keys_and_gives_the_same_errors(tmp_path):
    config = raypack.Config(input={"paths": tmp_path}, tokenizer={"name": "gpt2"})
    assert raypack.Config(**config.model_dump()) == config
    with pytest.raises(ConfigError, match=r"Did you mean input\.paths"):
        raypack.Config(input={"path": "a"}, tokenizer="gpt2")


@pytest.mark.parametrize("typed", ["1.10", "1e3", "1_000", "+7", "3"])
def test_a_text_key_keeps_a_number_as_it_was_typed(load, typed):
    source = f"{{paths: [{typed}], map: a:b, map_version: {typed}, rename: {{{typed}: {typed}}}}}"
    config = load(f"input: {source}\ntokenizer: gpt2", f"tokenizer.revision={typed}", f"output.path={typed}")
    assert (config.input.paths, config.input.map_version, config.input.rename) == ([typed], typed, {typed: typed})
    assert (config.tokenizer.revision, config.output.path) == (typed, typed)


def test_keys_that_take_numbers_get_plain_numbers(load):
    config = load(BASE + "train: {lr: [1.10]}", "input.where=[score, '>', 1.10]", "input.defaults={score: 1_0}")
    numbers = [config.train["lr"][0], config.input.where[0][2], config.input.defaults["score"]]
    assert numbers == [1.1, 1.1, 10] and list(map(type, numbers)) == [float, float, int]


def test_a_mixtures_sources_keep_their_names_as_typed(tmp_path):
    (tmp_path / "mix.yaml").write_text("sources: {1.1: a, 1.10: 2.50}\nweights: {1.1: 1, 1.10: 2}")
    mixture = raypack.load_mixture(tmp_path / "mix.yaml")
    assert mixture.weights == {"1.1": 1, "1.10": 2} and mixture.sources["1.10"].path == "2.50"


def test_an_id_is_not_taken_for_a_tokens_text(load):
    with pytest.raises(ConfigError, match=r"tokenizer\.eos_token: expected a valid string"):
        load(BASE, "tokenizer.eos_token=2")


def test_paths_take_variables_from_the_environment_and_other_text_does_not(load, monkeypatch):
    monkeypatch.setenv("DAY", "03")
    text = "input: ['in/${DAY}/*', $DAY]\ntokenizer: t-${DAY}\nfields: {text: {template: '${DAY}'}}"
    config = load(text, "output.path=${DAY}/${DAY}")
    assert (config.input.paths, config.tokenizer.name, config.output.path) == (["in/03/*", "$DAY"], "t-03", "03/03")
    assert config.fields["text"].template == "${DAY}"
    assert raypack.Mixture(sources={"web": "out/${DAY}"}).sources["web"].path == "out/03"


@pytest.mark.parametrize("key", ["input.paths", "output.path", "tokenizer.chat_template"])
@pytest.mark.parametrize("state", ["not set", "empty"])
def test_a_path_with_a_variable_that_has_no_value_is_refused(load, monkeypatch, key, state):
    monkeypatch.setenv("DAY", "")
    if state == "not set":
        monkeypatch.delenv("DAY")
    with pytest.raises(ConfigError, match=f"{key}: .*variable DAY is {state}"):
        load(BASE, f"{key}=out/${{DAY}}")
