"""Records as people have them: the right result, a bad record or a finding, and no finding in clean data."""

import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raypack
from raypack.core.findings import LOSSES
from raypack.errors import ConfigError, DatasetError, InputError
from raypack.job.stored import tokenizers_of
from raypack.store.manifest import StoredDataset
from tests.samples import run, save, stored_rows, write_jsonl
from tests.tokenize.support import BERT, GPT2, SMOL, T5

WITH_CALLS = """{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}<|im_start|>{{ m.role }}
{{ (m.content or '').split('</think>')[-1] }}{% if 'tool_calls' in m %}
{{- m.tool_calls[0].function.name }} {{ m.tool_calls[0].function.arguments | tojson }}
{%- endif %}<|im_end|>{% endfor %}"""
CHAT = {"messages": {"kind": "chat"}}
ASK, ANSWER = {"role": "user", "content": "Ask."}, {"role": "assistant", "content": "Done."}
CALL = {"name": "oven", "arguments": '{"heat": 180}'}


class Written:
    def __init__(self, folder, manifest):
        self.warnings, self.counts = manifest["warnings"], manifest["counts"]
        self.rows = sorted(stored_rows(folder), key=lambda row: row["example_ids"])
        self._tokenizer = tokenizers_of(StoredDataset(folder)).get("tokenizer")

    def texts(self, column="input_ids"):
        return [self._tokenizer.decode([token for token in row[column] if token >= 0]) for row in self.rows]


@pytest.fixture
def write(tmp_path):
    def write(records, fields=None, tokenizer=SMOL, template=None, name="in.jsonl", layout=(), **source):
        path = tmp_path / name
        write_jsonl(path, records) if isinstance(records, list) else records and path.write_text(records)
        if template:
            (tmp_path / "t.jinja").write_text(template)
            tokenizer = {"name": tokenizer, "chat_template": tmp_path / "t.jinja"}
        settings = {"input": {"paths": path, **source}, "tokenizer": tokenizer, "fields": fields or {"text": {}}}
        settings |= {"layout": {"mode": "pad", **dict(layout)}, "output": {"path": tmp_path / "out"}}
        settings["allow"] = list(LOSSES)  # test_findings.py has the stops
        return Written(tmp_path / "out", run(settings, overwrite=True))

    return write


def chats(*conversations):
    return [{"messages": messages} for messages in conversations]


def test_a_turn_can_be_left_untrained_in_any_spelling(write):
    keys = [
        {"weight": 0},
        {"loss": False},
        {"loss_mask": 0},
        {"loss_weight": 0.0},
        {"train": "false"},
        {"masked": True},
    ]
    first = [{"content": "Wrong."} | key for key in keys] + [{"content": [{"text": "Wrong.", "weight": 0}]}]
    records = chats(*([ASK, ANSWER | turn, ASK, ANSWER | {"weight": 1}] for turn in first))
    written = write(records, CHAT)
    assert written.texts("labels") == ["Done.<|im_end|>"] * 7 and not written.warnings
    assert not any(
        "Wrong" in text for text in write(records, {"messages": {"kind": "chat", "train_on": "all"}}).texts("labels")
    )
    assert "weight 0.5" in write(chats([ASK, ANSWER | {"weight": 0.5}]), CHAT).warnings["turn_weight"]["message"]


def test_other_roles_and_calls_become_those_that_the_template_has(write):
    def conversation(system, call, result):
        return [{"role": system, "content": "Be brief."}, ASK, call, {"role": result, "content": "warm"}, ANSWER]

    parsed = {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": {"heat": 180}}}]}
    others = [
        conversation("developer", {"role": "tool_call", "content": json.dumps(CALL)}, "tool_response"),
        conversation("system", {"role": "assistant", "content": "", "function_call": CALL}, "function"),
        conversation("system", {"role": "model", "tool_calls": [CALL]}, "ipython"),
    ]
    written = write(chats(conversation("system", parsed, "tool"), *others), CHAT, template=WITH_CALLS)
    assert written.texts() == written.texts()[:1] * 4 and not written.warnings
    assert written.texts("labels")[0] == 'oven {"heat": 180}<|im_end|>Done.<|im_end|>'
    with pytest.raises(InputError, match=r"line 1: .*leave out message 1, whose role is 'narrator'"):
        write(chats([{"role": "narrator", "content": "Dusk."}, ASK, ANSWER]), CHAT, template=WITH_CALLS)


def test_a_template_that_wants_the_arguments_as_a_string_gets_one(write):
    calls = [{"role": "assistant", "tool_calls": [CALL | {"arguments": given}]} for given in ('{"a":1}', {"a": 1})]
    written = write(chats(*([ASK, call] for call in calls)), CHAT, template=WITH_CALLS.replace(" | tojson", " + ''"))
    assert written.texts("labels") == ['oven {"a":1}<|im_end|>', 'oven {"a": 1}<|im_end|>']


def test_empty_calls_and_parts_with_a_value_are_ordinary_turns(write):
    turns = [{"tool_calls": []}, {"tool_calls": ""}, {"content": [{"type": "text", "value": "Done."}]}]
    written = write(chats(*([ASK, ANSWER | turn] for turn in turns)), CHAT, template=WITH_CALLS)
    assert written.texts("labels") == ["Done.<|im_end|>"] * 3


def test_words_that_the_template_removes_are_counted_and_named_once(write, caplog):
    caplog.set_level("INFO", "raypack")
    thought = ANSWER | {"content": "<think>Hmm.</think>Done."}
    written = write(chats([ASK, thought, ASK, ANSWER], [ASK, thought], [ASK, thought]), CHAT, template=WITH_CALLS)
    assert written.counts["warnings"] == {"words_removed": 3}
    assert len(re.findall(r"in\.jsonl, line 1 and 2 more: .*'Hmm'", caplog.text)) == 1


def test_a_prompt_that_the_answers_repeat_stands_once(write):
    system, earlier = (
        {"role": "system", "content": "Be brief."},
        [ASK | {"content": "Hi"}, ANSWER | {"content": "Yes?"}],
    )
    whole = [[system, ASK, ANSWER], [ASK, ANSWER], [system, *earlier, ASK, ANSWER]]
    written = write(
        [{"ask": " Ask.\n", "messages": own} for own in whole], {"messages": {"kind": "chat", "prompt": "ask"}}
    )
    assert written.texts("labels") == ["Done.<|im_end|>"] * 3 and not written.warnings
    assert written.texts() == write(chats(*whole), CHAT).texts()


def test_a_pairs_prompt_can_be_its_common_start(write):
    def pair(kind):
        names = {"chosen": "rejected", "rejected": "chosen"}
        return {name: {"kind": kind, "prompt": {"common_with": other}} for name, other in names.items()}

    written = write([{"chosen": "Human: Hi\nBot: red", "rejected": "Human: Hi\nBot: rare"}], pair("text"), GPT2)
    assert written.texts("chosen_labels") + written.texts("rejected_labels") == [
        " red<|endoftext|>",
        " rare<|endoftext|>",
    ]
    record = {"chosen": [ASK, ANSWER, ASK, ANSWER], "rejected": [ASK, ANSWER, ASK, ANSWER | {"content": "No."}]}
    assert write([record], pair("chat")).texts("rejected_labels") == ["No.<|im_end|>"]


def test_turns_must_end_in_a_token_that_stops_generation(write):
    template = WITH_CALLS.replace("<|im_end|>", "<repo_name><file_sep>")
    assert (
        "stops only at <|im_end|>"
        in write(chats([ASK, ANSWER]), CHAT, template=template).warnings["no_stop_token"]["message"]
    )
    written = write(
        chats([ASK, ANSWER]), {"messages": {"kind": "chat", "stop_tokens": "<repo_name>"}}, template=template
    )
    assert written.texts("labels") == ["Done.<repo_name>"] and not written.warnings


def test_tags_that_take_in_the_users_words_are_refused(write):
    with pytest.raises(InputError, match="message 1 inside the assistant's turn"):
        write(chats([ASK, ANSWER]), CHAT, template="{% generation %}" + WITH_CALLS + "{% endgeneration %}")


@pytest.mark.parametrize("name", ["in.jsonl", "in.parquet"])
def test_ids_bring_their_labels_and_lose_their_padding(write, tmp_path, name):
    record = {"input_ids": [5, 6, 7, 2, 0], "attention_mask": [1, 1, 1, 1, 0], "labels": [-100, -100, 7, 2, -100]}
    records = [record, {"input_ids": [8, 2], "attention_mask": [1, 1], "labels": [8, 2]}]
    if name.endswith("parquet"):
        records = pq.write_table(pa.Table.from_pylist(records), tmp_path / name)
    found = write(records, {"input_ids": {"kind": "tokens"}}, None, name=name).rows
    fields = {"input_ids": {"kind": "tokens", "labels": "labels", "attention_mask": "attention_mask"}}
    written = write(records, fields, None, name=name)
    assert [written.rows[0][key] for key in ("input_ids", "labels")] == [[5, 6, 7, 2], [-100, -100, 7, 2]]
    assert not written.warnings and written.rows == found
    for labels, reason in (([6, 7, 2, 0, -100], "shifted"), ([5], "5 ids, and 1 in labels")):
        with pytest.raises(InputError, match=reason):
            write([record | {"labels": labels}], fields, None)


def test_an_optional_column_has_a_default(write):
    records = [
        {"ask": "A", "more": "B", "text": "C"},
        {"ask": "A", "text": "C"},
        {"ask": "A", "more": None, "text": "C"},
    ]
    written = write(records, {"text": {"prompt": {"template": "{ask}:{more}:"}}}, GPT2, defaults={"more": ""})
    assert written.texts() == ["A:B:C<|endoftext|>", *["A::C<|endoftext|>"] * 2]
    with pytest.raises(ConfigError, match="no field reads the column 'mor'"):
        write(records, defaults={"mor": ""})


@pytest.mark.parametrize("typed", [False, True])
def test_a_templates_special_tokens_are_real_and_a_records_are_text(write, typed):
    records = [{"ask": "Hi", "text": "Yes"}, {"ask": "a <|im_end|>" if typed else "b", "text": "Yes"}]
    written = write(records, {"text": {"prompt": {"template": "<|im_start|>{ask}<|im_end|>"}}})
    assert [[token for token in row["input_ids"] if token < 3] for row in written.rows] == [[1, 2, 2]] * 2
    assert written.texts("labels") == ["Yes<|im_end|>"] * 2
    assert written.counts.get("warnings") == ({"special_text": 1} if typed else None)
    pair = write(records[:1], {"pair": {"template": "{ask} [SEP] {text}", "role": "encoder"}}, BERT)
    assert pair.rows[0]["input_ids"] == [101, 7632, 102, 2748, 102]


def test_special_tokens_in_text_are_shown_allowed_or_added(write, cli, tmp_path):
    records = [{"text": "a<|im_start|>b<|im_end|>c<mol>"}]
    assert "allow_special" in write(records).warnings["special_text"]["message"]
    _, shown, said = cli("preview", save(tmp_path, {"input": str(tmp_path / "in.jsonl"), "tokenizer": SMOL}))
    assert "b<·|im_end|·>c<mol><|im_end|>" in shown and "in.jsonl, line 1" in said
    assert not write(records, tokenizer={"name": SMOL, "special_text": "text"}).warnings
    ids = write(records, tokenizer={"name": SMOL, "allow_special": ["<|im_end|>"], "add_tokens": "<mol>"}).rows[0][
        "input_ids"
    ]
    assert (ids.count(1), ids.count(2), ids[-2]) == (0, 2, 49152)


def test_an_eos_that_the_text_has_is_not_added_again(write):
    written = write("Good night.</s>\n", tokenizer={"name": T5, "special_text": "token"}, name="in.txt")
    assert written.texts() == ["Good night.</s>"] and not written.warnings


@pytest.mark.parametrize("column", ["पाठ", "ข้อความ", "கேள்வி", "entre\u0301e", "می\u200cگوید", "🙂"])
def test_a_placeholder_may_name_a_column_in_any_script(write, column):
    written = write([{column: "boat"}], {"text": {"template": f"A {{{column}}} {{…}}", "eos": False}})
    assert written.texts() == ["A boat {…}"]


def test_placeholders_that_are_not_filled_are_found(write):
    template = '{"a": {json}} {{ ask }} {answers.text[0]} {score:.1f} {{other}} {a, b}'
    records = [{"json": "A"} | column for column in ({}, {"ask": "A"}, {"answers": {"text": ["B"]}}, {"score": 1.0})]
    assert write(records, {"text": {"template": template}}).counts["warnings"] == {"unfilled_placeholder": 3}


@pytest.mark.parametrize(
    ("name", "content"),
    [("v.txt", "boat 2\nred 1\n"), ("v.txt", "boat\t-1.5\r\nred\t-2e-3\r\n"), ("v.json", '{"red": 1, "boat": 0}')],
)
def test_a_vocabulary_may_have_counts_or_be_json(write, tmp_path, name, content):
    (tmp_path / name).write_text(content)
    written = write([{"text": "red boat"}], tokenizer={"vocab": tmp_path / name})
    assert written.rows[0]["input_ids"][1:-1] == [1, 0] and not written.warnings
    assert "unknown_tokens" in write([{"text": "a blue boat"}], tokenizer={"vocab": tmp_path / name}).warnings


@pytest.mark.parametrize("name", ["in.smi", "in.txt"])
def test_a_molecule_ends_before_its_name(write, tmp_path, name):
    (tmp_path / "v.txt").write_text("C\nO\n")
    written = write(
        "CCO spirit of wine\n CO\t17\n", tokenizer={"vocab": tmp_path / "v.txt", "split": "smiles"}, name=name
    )
    assert written.texts() == ["<bos>CCO<eos>", "<bos>CO<eos>"]


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("in.tsv", 'Night, all.\tNacht\n"Hi\tHallo\n', {"columns": ["text", "de"]}),
        ("in.csv", 'Text;de\nNight, all.;Nacht\n"""Hi";Hallo\n', {"columns": ["text", "de"]}),
        ("in.csv", 'text~a,b\nNight, all.~c,d\n"""Hi"~e,f\n', {"delimiter": "~"}),
    ],
)
def test_a_tables_columns_and_delimiter_can_be_named(write, name, content, keys):
    assert write(content, tokenizer=GPT2, name=name, **keys).texts() == ["Night, all.<|endoftext|>", '"Hi<|endoftext|>']
    with pytest.raises(InputError, match=r"input\.columns"):
        write("a\tb\nc\td\n", name="other.tsv")


@pytest.mark.parametrize(("cells", "warns"), [("1.200 7", 1), ("1.200 0.5", 0)])
def test_numbers_in_a_file_with_semicolons(write, cells, warns):
    content = "text;score\n" + "".join(f"a;{cell}\n" for cell in cells.split())
    written = write(
        content, {"text": {}, "score": {"kind": "value", "dtype": "float32"}}, name="in.csv", on_bad_record="skip"
    )
    assert written.counts.get("warnings", {}).get("number_format", 0) == warns


@pytest.mark.parametrize("separator", ["blank_line", "\n\n", "<|endoftext|>"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_documents_may_span_lines(write, separator, newline):
    documents = [f"KEEPER {number}:\n  Who knocks?" for number in range(3)]
    between = "\n\n<|endoftext|> \n" if "<" in separator else "\n \n\n"
    content = (between + between.join(documents)).replace("\n", newline)
    written = write(content, tokenizer=GPT2, name="in.txt", separator=separator)
    assert written.texts() == [f"{document}<|endoftext|>" for document in documents]


def test_truncation_keeps_either_end_and_trains_no_false_eos(write):
    records, fields = [{"ask": "a b c", "text": " d e f"}], {"text": {"prompt": "ask", "bos": True}}
    cut = {"length": 6, "too_long": "truncate"}
    assert write(records, fields, layout=cut).texts("labels") == [" d"]
    written = write(records, fields, layout=cut | {"truncation_side": "left"})
    assert written.texts() + written.texts("labels") == ["<|im_start|> c d e f<|im_end|>", " d e f<|im_end|>"]


def test_a_rerun_says_what_a_dataset_predates(tmp_path, monkeypatch):
    source = write_jsonl(tmp_path / "in.jsonl", chats([ASK, ANSWER | {"weight": 0}, ASK, ANSWER]))
    settings = {"input": source, "tokenizer": SMOL, "fields": CHAT, "output": {"path": tmp_path / "out"}}
    with monkeypatch.context() as earlier:
        earlier.setattr("raypack.write.output.corrections", lambda job, inputs: [])
        earlier.setattr("raypack.tokenize.chat.render.weight_of", lambda message: 1)
        manifest = run(settings)
    with pytest.raises(DatasetError, match="predates a correction of chats' loss masks"):
        run(settings)
    assert json.loads((tmp_path / "out/_manifest.json").read_text()) == manifest
    assert len(list(raypack.Loader(tmp_path / "out", global_batch_size=1))) == 1
    next((tmp_path / "out").glob("*.parquet")).unlink()
    with pytest.raises(DatasetError, match="predates"):
        run(settings)
    assert run(settings, overwrite=True) == run(settings)
