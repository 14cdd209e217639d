import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest

from tests.samples import documents, run, save, stored_rows, text_job

HOSTILE = "[bold]\x1b[31m<script>alert(1)</script>"


@pytest.fixture(scope="module")
def job(gpt2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("job")
    settings = text_job(folder, gpt2, [HOSTILE, *documents(80)], shuffle=False, runner="local")
    settings["layout"]["algorithm"] = "first_fit"
    run(settings)
    return save(folder, settings), folder / "out"


def test_run_prints_a_short_summary(job, cli, tmp_path):
    status, out, err = cli("run", job[0], f"output.path={tmp_path}/out")
    assert status == 0 and "81 read, 81 written" in out and "compact" in out
    assert "gigatoken" in err and "100% of the input" in err and len((out + err).splitlines()) < 13


def test_preview_gives_the_rows_that_are_stored(job, cli):
    status, out, _ = cli("preview", job[0], "--json", "--rows", 4)
    assert status == 0 and list(map(json.loads, out.splitlines())) == stored_rows(job[1])[:4]


def test_preview_needs_neither_ray_nor_torch(job):
    code = "import sys, raypack.cli as c\ntry: c.main()\nfinally: print({'ray', 'torch'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code, "preview", job[0]], text=True, capture_output=True, check=True)
    assert "Row 0" in done.stdout and done.stdout.endswith("set()\n")


def test_a_compact_job_never_imports_torch():
    code = "import sys, raypack; assert 'ray' not in sys.modules; raypack.run; print('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, check=True).stdout == "False\n"


def test_compare_shows_what_each_layout_wastes(job, cli):
    estimates = {
        (row["length"], row["layout"]): row
        for row in map(json.loads, cli("preview", job[0], "--compare", "--json")[1].splitlines())
    }
    pad, bucket, pack = (estimates[256, layout] for layout in ("pad", "bucket", "pack"))
    assert pad["padding"] > bucket["padding"] > pack["padding"]
    assert estimates[32, "pad"]["truncated"] > 0.5 > estimates[32, "pack"]["truncated"] == 0
    assert "tokens cut" in cli("preview", job[0], "--compare")[1]


def test_inspect_shows_the_account_and_leads_back_to_records(job, cli):
    manifest = json.loads(cli("inspect", job[1], "--json")[1])
    assert f"{manifest['counts']['tokens_written']:,} written" in cli("inspect", job[1])[1]
    last = manifest["counts"]["rows"] - 1
    assert json.loads(cli("inspect", job[1], "--row", last, "--json")[1]).items() >= stored_rows(job[1])[last].items()
    first = json.loads(cli("inspect", job[1], "--row", 0, "--json")[1])["segments"][0]
    assert (first["place"], first["text"]) == ("line 1", {"text": HOSTILE + "<|endoftext|>"})
    status, _, message = cli("inspect", job[1], "--row", last + 1)
    assert status == 1 and f"has {last + 1} rows" in message


def test_users_text_stays_text(job, cli, tmp_path, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    for out in (cli("inspect", job[1], "--row", 0)[1], cli("preview", job[0])[1]):
        assert r"bold]\x1b[31m<script>" in out and "\x1b[31m" not in out

    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    assert cli("inspect", job[1], "--html", tmp_path / "page.html")[0] == 0
    parser.feed((tmp_path / "page.html").read_text())
    assert not any(tag == "script" or {"src", "href"} & attributes.keys() for tag, attributes in tags)
    assert "<script>alert(1)</script>" in "".join(texts)
    assert {"The account", "Example lengths", "Row fill", "Sample rows", "Time per stage"} < set(texts)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("input.paths=nowhere.jsonl", "nowhere.jsonl"),
        ("input.paths={folder}/bad.jsonl", "bad.jsonl, line 2"),
        ("fields.text.column=body", "text"),
        ("tokenizer.name=./no-such-tokenizer", "no-such-tokenizer"),
        ("layout.lenght=8", "Did you mean layout.length?"),
        ("output.path={folder}/bad.jsonl", "it is a file"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_no_manifest(job, cli, tmp_path, override, words):
    (tmp_path / "bad.jsonl").write_text('{"text": "a"}\n{"text": \n')
    status, _, message = cli("run", job[0], f"output.path={tmp_path}/out", override.format(folder=tmp_path))
    assert status in (2, 3, 4) and words in message and len(message.splitlines()) <= 5
    assert not (tmp_path / "out/_manifest.json").exists()
