"""`raypack diff`: settings, and records by content and by place."""

import json
from pathlib import Path

import pytest

from tests.samples import documents, run, write_jsonl
from tests.store.released import KEPT

TEXTS = documents(60, longest=40)


@pytest.fixture
def diff(tmp_path, monkeypatch, cli, gpt2):
    monkeypatch.chdir(tmp_path)

    def compared(*versions):
        """Each version is a dataset's records, and its settings."""
        for name, (records, settings) in zip("ab", versions, strict=True):
            records = [{"text": record} if isinstance(record, str) else record for record in records]
            job = {"input": write_jsonl(Path(f"{name}.jsonl"), records), "tokenizer": gpt2, "layout": {"length": 256}}
            run(job | {"output": {"path": name}} | settings, overwrite=True)
        status, out, _ = cli("diff", "a", "b", "--json")
        result = json.loads(out)
        counts = tuple(result[kind] for kind in ("same", "changed", "added", "removed"))
        assert status == any(counts[1:])
        return counts, result

    return compared


def differing(version, field="text"):
    return "".join(span["text"] for span in version["fields"][field] if span["differs"])


def test_packing_chunks_seed_and_form_are_no_difference(diff):
    other = {"layout": {"length": 16}, "chunk_mb": 0.002, "seed": 4, "output": {"path": "b", "form": "tensors"}}
    counts, result = diff((TEXTS + TEXTS[:5], {}), (TEXTS + TEXTS[:5], other))
    assert counts == (65, 0, 0, 0) and {"key": "layout.length", "before": 256, "after": 16} in result["settings"]


def test_an_inserted_line_changes_no_later_one_and_an_edit_is_marked(diff, cli):
    edited = ["New.", *TEXTS[:20], *TEXTS[21:40], TEXTS[40] + " <b>added</b>\x1b", *TEXTS[41:]]
    edited.insert(5, "Another.")
    counts, result = diff((TEXTS, {}), (edited, {}))
    assert counts == (58, 1, 2, 1)
    old, new = result["samples"]["changed"][0]
    assert (old["place"], new["place"]) == ("line 41", "line 42") and differing(new) == " <b>added</b>\x1b"
    assert result["samples"]["removed"][0][0]["place"] == "line 21"
    out = cli("diff", "a", "b", "--html", "page.html")[1]
    assert "{+⟦ <b>added</b>\\x1b⟧+}" in out and "<b>added" not in Path("page.html").read_text()
    assert out.splitlines()[-1].startswith("Trained tokens are")
    assert "&lt;b&gt;added" in Path("page.html").read_text()


def test_another_selection_of_the_same_file_adds_and_removes(diff):
    records = [{"text": text, "n": number} for number, text in enumerate(TEXTS)]
    versions = [(records, {"input": {"paths": "a.jsonl", "where": ["n", "!=", number]}}) for number in (5, 6)]
    assert diff(*versions)[0] == (58, 0, 1, 1)


def test_a_changed_mask_is_marked_and_a_records_examples_count_once(diff):
    records = [{"question": "Why?", "text": " Because."}]
    masked, whole = {"text": {"prompt": "question"}}, {"text": {"template": "{question}{text}"}}
    counts, result = diff((records, {"fields": masked}), (records, {"fields": whole}))
    assert counts == (0, 1, 0, 0) and differing(result["samples"]["changed"][0][0]) == "Why?"
    doubled = {"input": {"paths": "a.jsonl", "map": lambda record: [record] * (1 + record["text"].startswith("7 "))}}
    assert diff((TEXTS, {}), (TEXTS, doubled))[0] == (59, 1, 0, 0)


def test_other_tokenizers_are_compared_by_text(diff):
    counts, result = diff((TEXTS, {}), ([*TEXTS[:-1], "Other."], {"tokenizer": "FacebookAI/roberta-base"}))
    assert counts == (59, 1, 0, 0) and result["compared"] == "text" and result["tokens"][0] != result["tokens"][1]


def test_every_stored_format_opens(cli):
    datasets = [path.parent for path in KEPT.parent.glob("version_*/**/_manifest.json")]
    assert len({path.relative_to(KEPT.parent).parts[0] for path in datasets}) >= 3
    for path in datasets:
        status, out, _ = cli("diff", path, path, "--json")
        assert status == 0 and json.loads(out)["same"] > 0
    assert cli("diff", datasets[0], "nowhere")[0] == 2
