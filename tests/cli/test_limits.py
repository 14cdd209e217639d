"""Small inputs that would take all memory or time. The kernel holds each one's process to 2 GB and a minute."""

import resource
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raypack
from raypack.errors import ConfigError
from raypack.job.prepare import prepare
from raypack.read import cut
from raypack.tokenize.chat import render, sandbox
from raypack.tokenize.engines import vocabulary
from tests.samples import id_lists, ids_job, run, save, write_jsonl


def refusal(folder, settings, shorten=None):
    """The message of `raypack preview`. `shorten` is a module and its limit of 5 seconds, which becomes 1."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    code = "from raypack import cli; cli.main()"
    if shorten:
        module, name = shorten
        assert getattr(module, name) == 5
        code = f"import {module.__name__} as module; module.{name} = 1; {code}"
    line = [sys.executable, "-c", code, "preview", save(folder, settings)]
    done = subprocess.run(line, text=True, capture_output=True, preexec_fn=cap, timeout=240)
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    return done.stderr


@pytest.fixture
def words(tmp_path):
    (tmp_path / "vocab.txt").write_text("a\nb\n")
    return {"tokenizer": {"vocab": str(tmp_path / "vocab.txt")}}


def repeated(size, times):
    return pa.DictionaryArray.from_arrays(pa.array([0] * times, pa.int32()), pa.array(["a" * size]))


@pytest.mark.parametrize("kind", ["plain", "dictionary", "nested", "late", "arrow", "one"])
@pytest.mark.long
def test_a_dictionary_with_a_huge_value(tmp_path, words, kind):
    column, path, kind_of_field = repeated(10**7, 20_000), tmp_path / "in.parquet", "text"
    if kind == "nested":
        column, kind_of_field = pa.ListArray.from_arrays([0, 0, 20_000], column), "words"
    elif kind == "late":
        column = pa.DictionaryArray.from_arrays([None] * 2000 + [0] * 2000 + [1] * 20_000, ["a", "a" * 10**7])
    elif kind == "one":
        column = repeated(150 * 10**6, 1)
    table = pa.table({"text": column})
    if kind == "arrow":
        with pa.ipc.new_file(path := tmp_path / "in.arrow", table.schema) as file:
            file.write(table)
    else:
        options = {"dictionary_pagesize_limit": 2**30, "store_schema": kind == "dictionary", "write_statistics": False}
        pq.write_table(table, path, compression="zstd", **options)
    message = refusal(tmp_path, words | {"input": str(path), "fields": {"text": {"kind": kind_of_field}}})
    assert str(path) in message and "128 MiB" in message


@pytest.mark.parametrize(
    "template",
    [
        "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
        "{% set n = namespace(s='a') %}{% for a in range(99) %}{% set n.s = n.s ~ n.s %}{% endfor %}",
        "{{ 'a' * 10000000000 }}",
        "{% if messages[0].content == 'b b' %}{{ 'a'.ljust(10000000000) }}{% endif %}",
        "{% set s = 'a' * 1000000 %}{% for a in range(99999) %}{{ s }}{% endfor %}",
    ],
)
@pytest.mark.long
def test_a_chat_template_that_runs_on(tmp_path, words, template):
    (tmp_path / "chat.jinja").write_text(template + "{% for m in messages %}{{ m.content }} <eos>{% endfor %}")
    chat = [{"role": "user", "content": "b b"}, {"role": "assistant", "content": "a"}]
    words["tokenizer"]["chat_template"] = str(tmp_path / "chat.jinja")
    source = {"paths": write_jsonl(tmp_path / "in.jsonl", [{"chat": chat}] * 50), "on_bad_record": "skip"}
    settings = words | {"input": source, "fields": {"chat": {"kind": "chat"}}}
    shorten = (sandbox, "MOST_SECONDS") if "for b in" in template else None  # the others pass limits of size
    assert "the chat template passes the limit" in refusal(tmp_path, settings, shorten)


def test_all_renderings_of_a_long_chat_share_one_limit_which_names_its_record(tmp_path, words, monkeypatch):
    rewriting = "{% for m in messages %}{{ m.content }} {% if loop.last %}b {% endif %}<eos>{% endfor %}"
    (tmp_path / "chat.jinja").write_text(rewriting)
    words["tokenizer"]["chat_template"] = str(tmp_path / "chat.jinja")
    exchange = [{"role": "user", "content": "b b"}, {"role": "assistant", "content": "a"}]
    source = write_jsonl(tmp_path / "in.jsonl", [{"chat": exchange}, {"chat": exchange * 5000}])
    long_ones, separate = [], render.separate

    def counting(finder, text, turns, messages, *rest):
        long_ones.extend([1] if len(messages) > 1000 else [])
        return separate(finder, text, turns, messages, *rest)

    monkeypatch.setattr(render, "separate", counting)
    monkeypatch.setattr(sandbox, "MOST_SECONDS", 0.6)
    with pytest.raises(ConfigError, match=r"line 2: .*passes the limit.*turns: together"):
        run(words | {"input": source, "fields": {"chat": {"kind": "chat"}}, "output": {"path": tmp_path / "out"}})
    assert len(long_ones) == 1


@pytest.mark.parametrize(
    "expression",
    [
        "'a' | center(10 ** 15)",
        "'a' | indent(width=10 ** 15)",
        "[1] | tojson(indent=10 ** 15)",
        "('a' * 10 ** 7) | replace('a', 'a' * 10 ** 8)",
        "('a' * 10 ** 8).join(['a'] * 10 ** 7)",
        "'%1000000000000000d' % 1",
        "'{:>1000000000000000}'.format(1)",
    ],
)
def test_a_template_makes_no_huge_string_in_one_step(expression):
    from raypack.tokenize.chat.template import ChatTemplate

    with pytest.raises(ConfigError, match="characters"), sandbox.within_limits("chat"):
        ChatTemplate("{{ " + expression + " }}", {}).render([])


def test_a_pattern_that_backtracks(tmp_path, words):
    words["tokenizer"]["split"] = {"regex": "(a+)+b"}
    source = write_jsonl(tmp_path / "in.jsonl", [{"text": "a" * 60}])
    message = refusal(tmp_path, words | {"input": source}, (vocabulary, "PATTERN_SECONDS"))
    assert "tokenizer.split: the pattern takes over 1 second" in message


@pytest.mark.parametrize(("records", "chunk_mb"), [(1, 0.000001), (30_000, 0.00002)])
def test_chunks_of_a_few_bytes(tmp_path, records, chunk_mb):
    assert "chunk_mb is in MiB" in refusal(tmp_path, ids_job(tmp_path, id_lists(records), chunk_mb=chunk_mb))


def test_repeats_within_the_limit_are_read(tmp_path, words):
    pq.write_table(pa.table({"text": ["a " * 200_000] * 3 + ["b"] * 5000}), tmp_path / "in.parquet")
    manifest = run(words | {"input": str(tmp_path / "in.parquet"), "output": {"path": str(tmp_path / "out")}})
    assert manifest["counts"]["tokens_written"] == 3 * 200_002 + 5000 * 3


@pytest.mark.parametrize("options", [{}, {"use_dictionary": False}, {"row_group_size": 7000}])
def test_progress_through_a_compressible_file_follows_its_rows(tmp_path, words, options):
    texts = [f"{number % 50} " + "a b " * 100 for number in range(30_000)]
    pq.write_table(pa.table({"text": texts}), tmp_path / "in.parquet", compression="zstd", **options)
    _, plan = prepare(raypack.Config(**words, input=str(tmp_path / "in.parquet"), chunk_mb=1))
    shares = [chunk.origin.stored_bytes for work in plan.work for chunk in cut(work)]
    assert len(shares) > 8 and sum(shares) == (tmp_path / "in.parquet").stat().st_size
    assert max(shares) < 0.2 * sum(shares) and min(shares) > 0
