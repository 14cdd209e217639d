"""Every chat template that trl ships, on every kind of chat."""

import re
from functools import cache

import pytest

from raypack.tokenize.chat.messages import BadChat, read_messages
from raypack.tokenize.chat.template import GENERATION_MARK, ChatTemplate
from tests.tokenize.real_templates import CHATS, FOLDER, NAMES, SPECIAL, TOOLS, say, write_tokenizer
from tests.tokenize.support import Stage

TOKENS = {"bos_token": "<bos>", "eos_token": "<eos>"}
ANSWERS = re.compile(r"A(?:one|two|last|thought|more|city|town)")
# Their tagged twins train other spans by design: the header, or an EOS after the chat's last stop token.
OTHER_SPANS = ("laguna", "muse_spark", "phi3", "phi4_mini", "diffusion_gemma")


def stage_for(folder, name, **field):
    shows_tools = "tools" in (FOLDER / f"{name}.jinja").read_text()
    field = {"kind": "chat", "turns": "together"} | ({"tools": "tools"} if shows_tools else {}) | field
    return Stage(tokenizer=write_tokenizer(folder, name), fields={"chat": field})


@cache
def compiled(name):
    return ChatTemplate((FOLDER / f"{name}.jinja").read_text(), TOKENS)


def rendered(name, messages, tools, mark=""):
    try:
        return compiled(name).render(read_messages(messages), tools, mark=mark)
    except (BadChat, FileNotFoundError):
        return ""


def essence(text):
    """Families disagree on whether the marks of reasoning are trained on."""
    return re.sub(r"\s|</?think>|Athought", "", text)


@pytest.mark.parametrize("name", NAMES)
def test_the_assistants_words_and_a_stop_token_are_trained_and_no_one_elses(tmp_path, name):
    stage = stage_for(tmp_path, name)
    for kind, messages in CHATS.items():
        calls = sum(len(message.get("tool_calls", ())) for message in messages)
        tools = TOOLS if calls and stage.config.fields["chat"].tools == "tools" else None
        examples, theirs = stage(chat=[messages], tools=[tools], skip_bad=True), rendered(name, messages, tools)
        if examples.origin.bad:  # only where the template fails, or loses a message or a call
            needed = re.findall(r"U[a-z]+|Acity|Atown", str(messages))
            assert not all(word in theirs for word in needed), (kind, examples.origin.bad)
            continue
        text, turns = stage.decode("chat", examples.tokens["chat"][0]), stage.trained(examples, "chat")
        assert ANSWERS.findall("".join(turns)) == ANSWERS.findall(text) != [], kind
        assert not re.search("U(one|two|three|system|sunny|warm|rain)", "".join(turns)), kind
        stops = all(re.search(f"({SPECIAL.pattern}|<eos>)\\s*$", turn) for turn in turns)
        assert stops != ("no_stop_token" in examples.origin.notices), (kind, turns)
        assert set(examples.origin.notices) <= {"no_stop_token", "words_removed"}
        if "Alast" in theirs and not calls:
            assert text in (theirs, theirs + "<|user|>"), kind
        tagged = rendered(f"{name}_training", messages, tools, GENERATION_MARK).split(GENERATION_MARK)
        if "".join(tagged) == text and not name.startswith(OTHER_SPANS):
            assert essence("".join(turns)) == essence("".join(tagged[1::2])), kind


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4_7", "nemotron_3_nano", "gemma4_v5", "lfm2_2_5"])
@pytest.mark.parametrize("kind", ["multi", "reasoning twice", "two rounds"])
def test_by_default_each_answer_is_trained_once_after_all_that_came_before(tmp_path, name, kind):
    stage, words = stage_for(tmp_path, name, turns="auto"), re.compile("U(?:one|three|sunny|rain)|Aone|Alast")
    examples = stage(chat=[CHATS[kind]])
    trained = "".join(turn for index in range(len(examples)) for turn in stage.trained(examples, "chat", index))
    last = stage.decode("chat", examples.tokens["chat"][len(examples) - 1])
    assert sorted(ANSWERS.findall(trained)) == sorted(ANSWERS.findall(str(CHATS[kind])))
    assert words.findall(last) == words.findall(str(CHATS[kind]))


@pytest.mark.parametrize(
    ("name", "kind", "ends"),
    [
        ("glm4moe", "tool", ["</tool_call><|observation|>", "Alast.<|user|>"]),
        ("glm5", "call last", ["</tool_call><|observation|>"]),
        ("cohere2", "multi", ["<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"] * 2),
        ("gemma4_v5", "tool", ["<tool_call|><|tool_response>", "Alast.<turn|>"]),
        ("gptoss", "two rounds", ["<|call|>", "<|call|>", "Atwo<|end|>", "Alast.<|return|>"]),
        ("qwen3_5_nothink", "reasoning", ["Athought\n</think>\n\nAone Atwo<|im_end|>"]),
    ],
)
def test_turns_end_as_their_families_do(tmp_path, name, kind, ends):
    stage = stage_for(tmp_path, name)
    turns = stage.trained(stage(chat=[CHATS[kind]]), "chat")
    assert [turn[-len(end) :] for turn, end in zip(turns, ends, strict=True)] == ends


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "gemma4_v5", "llama3_1", "gptoss", "deepseekv3"])
def test_odd_words_and_turns_in_a_row_keep_their_masks(tmp_path, name):
    stage = stage_for(tmp_path, name)
    asked = ["", " ", "/nothink", "Uone /nothink", "<tool_response>Uone a b</tool_response>", "Aone", "<eos>assistant"]
    examples = stage(
        chat=[
            [say("user", "Uone"), say("assistant", "Aone"), say("user", text), say("assistant", "Alast")]
            for text in asked
        ],
        skip_bad=True,
    )
    assert len(examples) >= len(asked) - 1  # one word that the template looks for leaves no room for a mark
    for index in range(len(examples)):
        turns = stage.trained(examples, "chat", index)
        assert list(map(ANSWERS.findall, turns)) == [["Aone"], ["Alast"]] and "Uone" not in "".join(turns)
    in_a_row = [say("user", "Uone"), say("assistant", "Aone", weight=0), say("assistant", "Alast")]
    (turn,) = stage.trained(stage(chat=[in_a_row]), "chat")
    assert ANSWERS.findall(turn) == ["Alast"] and "assistant" not in turn.lower()


def test_the_templates_arguments_come_from_the_job_and_the_record(tmp_path):
    field = {"template_args": {"enable_thinking": False}, "template_args_column": "own", "generation_prompt": True}
    stage = stage_for(tmp_path, "qwen3", **field)
    examples = stage(chat=["Hi"] * 3, own=[None, {"enable_thinking": True}, '{"enable_thinkng": true}'])
    prompts = [stage.decode("chat", ids).partition("assistant")[2] for ids in examples.tokens["chat"].tolist()]
    assert prompts == ["\n<think>\n\n</think>\n\n", "\n", "\n<think>\n\n</think>\n\n"]
    assert examples.origin.counts.warnings == {"unread_template_argument": 1} and not examples.trained
