"""Reasoning and agent traces, in the real templates of the families that rewrite earlier turns."""

import re

import pytest

from raypack.errors import InputError
from raypack.tokenize.chat.messages import read_messages
from tests.tokenize.real_templates import ANSWER, ASK, CHATS, LAST, TOOLS, call, result, say
from tests.tokenize.test_real_templates import ANSWERS, compiled, stage_for


def thinking(message, thought):
    return message | {"reasoning_content": thought}


TRACE = [
    ASK,
    thinking(call("Acity"), "Athought"),
    result("Usunny"),
    thinking(ANSWER, "Amore"),
    say("user", "Uthree"),
    thinking(LAST, "Atown"),
]


def texts(stage, examples):
    return [stage.decode("chat", ids) for ids in examples.tokens["chat"].tolist()]


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe"])
def test_each_turn_is_trained_once_with_its_reasoning_after_the_history_of_inference(tmp_path, name):
    stage = stage_for(tmp_path, name, turns="auto")
    examples = stage(chat=[TRACE], tools=[TOOLS])
    turns = [(index, turn) for index in range(len(examples)) for turn in stage.trained(examples, "chat", index)]
    assert [ANSWERS.findall(turn) for _, turn in turns] == [
        ["Athought", "Acity"],
        ["Amore", "Aone", "Atwo"],
        ["Atown", "Alast"],
    ]
    for (index, turn), place in zip(turns, (1, 3, 5), strict=True):
        history = texts(stage, examples)[index].partition(turn)[0]
        assert history == compiled(name).render(read_messages(TRACE[:place]), TOOLS, True)
    assert len(examples) == 2 and len(set(examples.ids.tolist())) == 2
    assert examples.origin.counts.records_added == 1 and not examples.origin.counts.warnings


def test_a_template_that_rewrites_nothing_gives_one_example(tmp_path):
    together, apart = (stage_for(tmp_path, "llama3_1", turns=turns) for turns in ("together", "separate"))
    one, other = together(chat=[CHATS["multi"]]), apart(chat=[CHATS["multi"]])
    assert one.tokens["chat"].tolist() == other.tokens["chat"].tolist()
    assert one.trained["chat"].tolist() == other.trained["chat"].tolist()


@pytest.mark.parametrize(
    ("name", "chat", "words"),
    [
        ("qwen3", TRACE, "'reasoning_content' of message 2, from 'Athought' on.*turns: separate"),
        ("qwen3", [*TRACE[:4], say("user", "Thanks")], "message 2"),
        ("llama3_1", [ASK, call("Acity", content="Aone"), result("Usunny"), LAST], "'content' of message 2"),
        ("llama3_1", [ASK, ANSWER | {"agent": "primary", "why": "Ahidden, it is."}], "'why' of message 2"),
        ("llama3_1", [ASK, ANSWER | {"thought": "Ahidden"}], "'thought' of message 2.*reasoning_content"),
        ("llama3_1", [ASK, thinking(ANSWER, "Uone")], "of message 2, from 'Uone'"),  # though the user says it too
    ],
)
def test_words_that_the_template_removes_are_named_in_any_trained_turn_and_key(tmp_path, name, chat, words):
    examples = stage_for(tmp_path, name)(chat=[CHATS["single"], chat])
    assert examples.origin.counts.warnings == {"words_removed": 1}
    notice = examples.origin.notices["words_removed"]
    assert notice.example_id == 1 and re.search(words, notice.message)


@pytest.mark.parametrize(
    "chat",
    [
        [ASK, ANSWER | {"agent": "Senior Research Agent", "status": "needs human review", "tags": ["a", "b"]}],
        [ASK, ANSWER | {"id": "msg_01", "created": "Mon, 5 Jan 2026 at 10:00 GMT", "model": "Big Model 3.5 (new)"}],
        [ASK, ANSWER | {"metadata": {"note": "Checked by hand."}}],
        [ASK | {"note": "This user is in a hurry."}, ANSWER],
        [ASK, thinking(ANSWER, "Athought") | {"weight": 0}, ASK, thinking(LAST, "Amore")],
        [ASK, thinking(ANSWER, "Athought"), ASK, thinking(LAST, "Athought")],
    ],
    ids=["tags", "ids and times", "metadata", "the user's key", "an untrained turn", "shared reasoning"],
)
def test_what_is_no_lost_word_of_a_trained_turn_is_no_finding(tmp_path, chat):
    assert not stage_for(tmp_path, "qwen3")(chat=[chat]).origin.counts.warnings


def test_auto_keeps_the_ids_where_the_template_rewrites_nothing(tmp_path):
    assert stage_for(tmp_path, "llama3_1", turns="auto")(chat=[CHATS["multi"]] * 2).ids.tolist() == [0, 1]


def test_drop_turns_shortens_each_examples_history_and_loses_no_turn(tmp_path):
    chat = [say("system", "Usystem")]
    for number in range(5):
        chat += [say("user", f"Q{number} " + "." * 30), thinking(say("assistant", f"A{number}"), f"T{number}")]
    stage = stage_for(tmp_path, "qwen3", turns="auto", too_long="drop_turns", length=160)
    examples = stage(chat=[chat])
    assert [re.findall(r"Usystem|[QAT]\d", text) for text in texts(stage, examples)] == [
        ["Usystem", "Q0", "T0", "A0"],
        *(["Usystem", f"Q{n - 1}", f"A{n - 1}", f"Q{n}", f"T{n}", f"A{n}"] for n in range(1, 5)),
    ]
    trained = [re.findall(r"[QAT]\d", "".join(stage.trained(examples, "chat", index))) for index in range(5)]
    assert trained == [[f"T{number}", f"A{number}"] for number in range(5)]


def test_a_turn_that_cannot_fit_costs_no_other_turn(tmp_path):
    chat = [ASK, thinking(ANSWER, "x" * 300), ASK, thinking(LAST, "Amore")]
    examples = stage_for(tmp_path, "qwen3", turns="auto", too_long="drop_turns", length=160)(chat=[chat])
    assert (examples.tokens["chat"].lengths <= 160).tolist() == [False, True]


def test_parts_and_other_names_of_arguments_give_the_usual_spellings_tokens(tmp_path):
    usual = [ASK, thinking(call("Acity"), "Athought"), result("Usunny"), LAST]
    thought, own = {"type": "thinking", "thinking": "Athought"}, {"id": "call00000", "name": "weather"}
    answer = {"type": "tool_result", "tool_use_id": "call00000", "content": [{"type": "text", "text": "Usunny"}]}
    in_parts = [ASK, say("assistant", [thought, {"type": "tool_use", **own, "input": {"city": "Acity"}}])]
    in_parts += [say("user", [answer]), LAST]
    renamed = [
        [ASK, usual[1] | {"tool_calls": [{"function": {"name": "weather", key: {"city": "Acity"}}}]}, *usual[2:]]
        for key in ("args", "parameters", "input")
    ]
    stage = stage_for(tmp_path, "qwen3")
    examples = stage(chat=[usual, in_parts, *renamed])
    assert len(set(texts(stage, examples))) == 1 and len(examples) == 5 and not examples.origin.counts.warnings
    assert len({tuple(mask) for mask in examples.trained["chat"].tolist()}) == 1


def test_a_mask_on_a_part_of_a_turn_is_a_bad_record_and_one_on_all_parts_is_honoured(tmp_path):
    def parts(*weights):
        return say("assistant", [{"type": "text", "text": "Aone ", "weight": weight} for weight in weights])

    stage = stage_for(tmp_path, "llama3_1")
    with pytest.raises(InputError, match="message 2 has a loss mask on a part"):
        stage(chat=[[ASK, parts(0, 1)]])
    examples = stage(chat=[[ASK, parts(0, 0), ASK, LAST]])
    assert list(map(ANSWERS.findall, stage.trained(examples, "chat"))) == [["Alast"]]


def test_a_history_column_goes_in_front(tmp_path):
    stage, plain = stage_for(tmp_path, "llama3_1", history="past"), stage_for(tmp_path, "llama3_1")
    examples = stage(chat=[CHATS["multi"][2:]] * 2, past=[[["Uone Utwo", "Aone Atwo"]], CHATS["multi"][:2]])
    assert texts(stage, examples) == texts(plain, plain(chat=[CHATS["multi"]])) * 2
