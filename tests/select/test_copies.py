"""What `dedup` and the validation split take for copies."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raypack
from raypack.errors import ConfigError, DatasetError, InputError
from tests.samples import run, save, write_jsonl
from tests.select.jobs import after_chunks, job, killed_after, numbered, written

WITH_ID = {"ids": {"kind": "tokens"}, "id": {"kind": "value"}}
COPIES = [{"ids": [100 + number % 20, 1], "id": number, "repository": number % 30 // 2} for number in range(60)]


def sides(name="out"):
    return [{tuple(ids) for ids in written(folder)} for folder in (name, f"{name}-validation")]


def test_by_drops_copies_that_carry_an_id_and_the_default_stops_across_chunks(place):
    manifest = run(job(COPIES, fields=WITH_ID, dedup=True, allow="copies_differ"))
    assert len(written()) == 60 and manifest["counts"]["warnings"] == {"copies_differ": 40}
    assert "only in id, so dedup would keep both. To treat them as copies, set dedup.by: [ids]" in str(
        manifest["warnings"]
    )
    for by, count in ((["ids"], 20), (["ids", "id"], 60), ("repository", 15)):
        assert not run(job(fields=WITH_ID, dedup={"by": by}), overwrite=True)["warnings"]
        assert len(written()) == count
    assert not run(job([own | {"id": 1} for own in COPIES], fields=WITH_ID, dedup=True), overwrite=True)["warnings"]


def test_value_fields_play_no_part_in_the_split(place, cli):
    manifest = run(job(COPIES, fields=WITH_ID, chunk_mb=1, output={"path": "out", "validation": 0.3}))
    assert not set.intersection(*sides()) and not manifest["warnings"]
    assert cli("inspect", "out-validation")[0] == 0
    run(job(fields=WITH_ID, output={"path": "by", "validation": {"share": 0.3, "by": ["ids"]}}))
    run(job(output={"path": "alone", "validation": 0.3}))
    assert sides("by") == sides("alone") and all(sides("by")) and not set.intersection(*sides("by"))


def test_a_group_falls_on_one_side_in_any_format_through_a_map_and_from_a_dataset(place):
    records = [record | {"repository": record["ids"][0] // 3} for record in numbered(60)]
    pq.write_table(
        pa.Table.from_pylist([own | {"repository": float(own["repository"])} for own in records]), "in.parquet"
    )
    with open("in.csv", "w") as file:
        csv.writer(file).writerows([records[0], *(record.values() for record in records)])
    run(job(records, fields={"ids": {"kind": "tokens"}, "repository": {"kind": "value"}}, output={"path": "all"}))
    sources = [{"paths": name} for name in ("in.jsonl", "in.parquet", "in.csv")] + [{"dataset": "all"}]
    sources.append({"paths": "in.jsonl", "map": lambda record: record.pop("repository") and [record]})
    found = []
    for source in sources:
        run(
            job(input=source, output={"path": "out", "validation": {"share": 0.4, "by": ["repository"]}}),
            overwrite=True,
        )
        found.append(sides())
    train, held = ({ids[0] // 3 for ids in side} for side in found[0])
    assert train and held and not train & held and found == found[:1] * 5
    for source in (sources[0], sources[3]):
        with pytest.raises(InputError, match=r"no column 'repo_sitory'.*Did you mean 'repository'"):
            run(job(input=source, dedup={"by": ["repo_sitory"]}), overwrite=True)


def test_records_without_a_key_are_compared_by_their_content(place):
    keys = [(1, None), (2, None), (2, ""), (3, "a"), (4, "a")]
    run(job([{"ids": [first, 1], "url": url} for first, url in keys], dedup={"by": ["url"]}))
    assert written() == [[1, 1], [2, 1], [3, 1]]


def test_sections_without_by_are_the_same_job_and_malformed_ones_are_named(place):
    first = run(job(numbered(9), dedup=True, output={"path": "out", "validation": 0.5}))
    assert run(job(dedup={}, output={"path": "out", "validation": {"share": 0.5}})) == first
    with pytest.raises(DatasetError, match=r"other settings \(dedup: true there"):
        run(job(dedup={"by": "ids"}, output={"path": "out", "validation": 0.5}))
    for settings, words in [
        ({"dedup": {"by": []}}, r"dedup\.by: "),
        ({"dedup": {"bye": ["a"]}}, r"Did you mean dedup\.by"),
        ({"output": {"validation": {"by": ["a"]}}}, r"output\.validation\.share: expected a value"),
        ({"output": {"validation": 1}}, r"output\.validation: .*less than 1"),
    ]:
        with pytest.raises(ConfigError, match=words):
            raypack.Config(**job(**settings))


def test_an_override_adds_by_to_the_short_forms(place):
    path = save(place, job(dedup=True, output={"validation": 0.25}))
    config = raypack.load_config(path, ["dedup.by=ids", "output.validation.by=[b, a]"])
    assert config.dedup_by == ("ids",) and config.output.split.model_dump() == {"share": 0.25, "by": ("a", "b")}


def spellings(number):
    ask = f"ask {number}"
    plain = [{"role": "user", "content": ask}, {"role": "assistant", "content": "say"}]
    return [
        plain,
        [dict(reversed(message.items())) for message in plain],
        [{"from": "human", "value": ask}, {"from": "gpt", "value": "say", "weight": 1}],
        json.dumps(plain),
        [message | {"id": f"m{index}", "tool_calls": None} for index, message in enumerate(plain)],
        [{"role": "User", "content": [{"type": "text", "text": ask}]}, plain[1]],
    ]


def chat_job(place, chats, **settings):
    (place / "vocab.txt").write_text("\n".join(["<pad>", "<unk>", "<s>", "</s>", "ask", "say", *map(str, range(20))]))
    (place / "chat.jinja").write_text(
        "{% for m in messages %}{{ m.role }} {{ m.tone }} "
        "{{ m.content if m.content is string else m.content[0].text }} "
        "{% for call in m.tool_calls or [] %}{{ call.function.name }} {{ call.function.arguments }} {% endfor %}"
        "</s> {% endfor %}{{ 'assistant ' if add_generation_prompt }}"
    )
    tokenizer = {"vocab": "vocab.txt", "chat_template": "chat.jinja"}
    records = [{"messages": chat} for chat in chats]
    return job(records, tokenizer=tokenizer, fields={"messages": {"kind": "chat"}}, chunk_mb=0.002, **settings)


def test_a_chat_is_one_chat_however_it_is_spelled(place):
    chats = [chat for number in range(20) for chat in spellings(number)]
    assert run(chat_job(place, chats, dedup=True))["counts"]["records_written"] == 20
    run(chat_job(place, chats, output={"path": "split", "validation": 0.5}))
    assert all(sides("split")) and not set.intersection(*sides("split"))


def test_chats_that_the_model_sees_or_learns_differently_are_all_kept(place):
    def calling(arguments, **keys):
        call = {"type": "function", "function": {"name": "f", "arguments": arguments}} | keys
        return [ask, answer | {"tool_calls": [call]}]

    ask, answer = spellings(0)[0]
    chats = [[ask, answer], [ask | {"tone": "1"}, answer], [ask, answer, ask, answer]]
    chats += [[ask, answer | {"weight": 0}, ask, answer], calling({"a": 1}), calling({"a": 2})]
    counts = run(chat_job(place, [*chats, calling('{"a": 1}', id="call_7")], dedup=True))["counts"]
    assert counts["records_written"] == len(chats) and counts["records_dropped"] == {"duplicate": 1}


def test_a_file_that_is_corrected_between_the_passes_stops_the_job(place, monkeypatch):
    from raypack.write import dedup

    def correcting(*arguments, **keys):
        write_jsonl(place / "in.jsonl", numbered(60))
        return search(*arguments, **keys)

    search = dedup.search_part
    monkeypatch.setattr(dedup, "search_part", correcting)
    with pytest.raises(InputError, match=r"in\.jsonl.* changed while the job ran"):
        run(job(numbered(30) * 2, dedup=True))


def test_a_kept_chunk_is_refused_once_the_record_that_it_repeated_is_gone(place):
    records = numbered(30) * 2
    with killed_after(3):
        run(job(records, dedup=True))
    (place / "out/_progress/0-0.json").unlink()  # as if a later chunk had finished first
    with pytest.raises(DatasetError, match="other duplicates"):
        run(job([{"ids": [999, 1]}, *records[1:]], dedup=True))


def test_the_advice_for_a_file_that_grew_during_the_job_works(place):
    growing = after_chunks(1, lambda: write_jsonl(place / "in.jsonl", numbered(70)))
    with growing, pytest.raises(InputError, match="When the file is complete, run it with --overwrite"):
        run(job(numbered(60)))
    assert run(job(), overwrite=True)["counts"]["records_written"] == 70
