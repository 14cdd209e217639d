"""One trace as each provider's API spells it, and what agent logs get wrong in their calls and results."""

import json

import pyarrow as pa
import pytest

from raypack.errors import InputError
from tests.tokenize.real_templates import ASK, LAST, TOOLS, call, result, say
from tests.tokenize.support import Stage
from tests.tokenize.templates import CHATML, write_tokenizer
from tests.tokenize.test_real_templates import ANSWERS, stage_for
from tests.tokenize.test_traces import texts, thinking

FUNCTION = TOOLS[0]["function"]
SCHEMA, NAMED = FUNCTION["parameters"], {"name": "weather", "description": "Tells it"}
USUAL = [
    ASK,
    thinking(call("Acity", "Atown", content="Aone"), "Athought"),
    result("Usunny"),
    result("Urain", 1),
    thinking(LAST, "Amore"),
]
RESPONSES = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Uone Utwo"}]},
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "Athought"}]},
    say("assistant", [{"type": "output_text", "text": "Aone", "annotations": []}], type="message", status="completed"),
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "weather", "arguments": '{"city": "Acity"}'},
    {"type": "function_call", "id": "fc_2", "call_id": "b", "name": "weather", "arguments": '{"city": "Atown"}'},
    {"type": "function_call_output", "call_id": "b", "output": "Urain"},
    {"type": "function_call_output", "call_id": "a", "output": "Usunny"},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Amore"}]},
    LAST,
]
GEMINI = [
    {"parts": [{"text": "Uone Utwo"}]},
    {
        "role": "model",
        "parts": [
            {"text": "Athought", "thought": True},
            {"text": "Aone"},
            {"functionCall": {"name": "weather", "args": {"city": "Acity"}}, "thoughtSignature": "c2ln"},
            {"function_call": {"name": "weather", "args": {"city": "Atown"}}},
        ],
    },
    {
        "role": "user",
        "parts": [{"functionResponse": {"name": "weather", "response": {"output": w}}} for w in ("Usunny", "Urain")],
    },
    {"role": "model", "parts": [{"text": "Amore", "thought": True}, {"text": "Alast."}]},
]
ANTHROPIC = [
    ASK,
    say(
        "assistant",
        [
            {"type": "thinking", "thinking": "Athought", "signature": "c2ln"},
            {"type": "text", "text": "Aone"},
            {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Acity"}},
            {"type": "tool_use", "id": "b", "name": "weather", "input": {"city": "Atown"}},
        ],
    ),
    say(
        "user",
        [{"type": "tool_result", "tool_use_id": i, "content": w} for i, w in [["b", "Urain"], ("a", "Usunny")]],
    ),
    say("assistant", [{"type": "thinking", "thinking": "Amore"}, {"type": "text", "text": "Alast."}]),
]
IN_CAPITALS = {"type": "OBJECT", "properties": {"city": {"type": "STRING", "description": "A city"}}}
TRACES = {
    "responses": (RESPONSES, [{"type": "function", **FUNCTION}]),
    "gemini": (GEMINI, [{"functionDeclarations": [NAMED | {"parameters": IN_CAPITALS}]}]),
    "anthropic": (ANTHROPIC, [NAMED | {"input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}]),
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return stage_for(tmp_path_factory.mktemp("qwen"), "qwen3", tools="auto")


@pytest.mark.parametrize("api", TRACES)
@pytest.mark.parametrize("form", [lambda value: value, json.dumps], ids=["objects", "json"])
def test_each_api_gives_the_usual_spellings_tokens_and_mask(qwen, api, form):
    messages, tools = TRACES[api]
    examples = qwen(chat=[USUAL, form(messages)], tools=[TOOLS, form(tools)])
    usual, given = texts(qwen, examples)
    assert given == usual and not examples.origin.counts.warnings
    assert qwen.trained(examples, "chat", 1) == qwen.trained(examples, "chat", 0)


@pytest.mark.parametrize("api", ["responses", "gemini"])
def test_parquets_null_keys_change_no_trace(qwen, api):
    messages = [message for message in TRACES[api][0] if message is not LAST]
    assert texts(qwen, qwen(chat=pa.array([messages]))) == texts(qwen, qwen(chat=[messages]))


def test_a_template_that_reads_flat_definitions_gets_them(tmp_path):
    template = "{% for tool in tools or [] %}{{ tool.name }}: {{ tool.description }}{% endfor %}" + CHATML
    stage = Stage(tokenizer=write_tokenizer(tmp_path, template), fields={"chat": {"kind": "chat"}})
    assert texts(stage, stage(chat=[[ASK, LAST]], tools=[TOOLS]))[0].startswith("weather: Tells it<|im_start|>")


@pytest.mark.parametrize(
    "turn",
    [
        [say("assistant", [{"type": "redacted_thinking", "data": "xyz"}, {"type": "text", "text": "Alast."}])],
        [say("assistant", [{"type": "redacted_thinking", "data": "xyz"}]), LAST],
        [{"type": "reasoning", "summary": [], "encrypted_content": "xyz"}, LAST],
    ],
)
def test_encrypted_reasoning_is_left_out_and_counted(qwen, turn):
    examples = qwen(chat=[[ASK, LAST], [ASK, *turn]])
    assert len(set(texts(qwen, examples))) == 1 and examples.origin.counts.warnings == {"encrypted_reasoning": 1}


@pytest.mark.parametrize(
    ("entry", "reason"),
    [
        ({"role": "user", "parts": [{"inlineData": {"mimeType": "image/png", "data": "xyz"}}]}, "not text"),
        (say("user", [{"type": "input_image", "image_url": "cat.png"}]), "not text"),
        ({"type": "web_search_call", "id": "ws_1"}, "needs role and content"),
    ],
)
def test_what_no_template_can_show_is_a_bad_record(qwen, entry, reason):
    with pytest.raises(InputError, match=reason):
        qwen(chat=[[ASK, entry, LAST]])


def test_words_after_a_result_in_the_models_message_follow_that_result(qwen):
    used = {"type": "mcp_tool_use", "id": "a", "name": "weather", "server_name": "sky", "input": {"city": "Acity"}}
    blocks = [used, {"type": "mcp_tool_result", "tool_use_id": "a", "content": "Usunny"}, {"text": "Alast."}]
    examples = qwen(chat=[[ASK, call("Acity"), result("Usunny"), LAST], [ASK, say("assistant", blocks)]])
    assert len(set(texts(qwen, examples))) == 1


def test_results_follow_their_calls_order(qwen):
    assert len(set(texts(qwen, qwen(chat=[USUAL, [*USUAL[:2], USUAL[3], USUAL[2], USUAL[4]]])))) == 1


def test_results_that_have_the_templates_tags_get_them_once(qwen):
    wrapped = "\n".join(f"<tool_response>\n{words}\n</tool_response>" for words in ("Usunny", "Urain"))
    assert len(set(texts(qwen, qwen(chat=[USUAL, [*USUAL[:2], say("tool", wrapped), USUAL[4]]])))) == 1


@pytest.mark.parametrize("flags", [{"loss_scale": 0}, {"loss": True, "loss_scale": 0}])
def test_a_loss_scale_of_zero_leaves_a_turn_untrained(qwen, flags):
    examples = qwen(chat=[[ASK, say("assistant", "Aone", **flags), ASK, LAST]])
    assert ANSWERS.findall("".join(qwen.trained(examples, "chat"))) == ["Alast"]


def swift_turn(words, words_flag, call_flag):
    made = say("tool_call", '{"name": "weather", "arguments": {"city": "Acity"}}', loss=call_flag)
    return [ASK, say("assistant", words, loss=words_flag), made, result("Usunny"), LAST]


@pytest.mark.parametrize("flag", [True, False])
def test_a_call_with_another_flag_than_its_words_is_a_bad_record(qwen, flag):
    with pytest.raises(InputError, match="message 2 has a loss mask on a part"):
        qwen(chat=[swift_turn("Aone", not flag, flag)])


@pytest.mark.parametrize(("flag", "trained"), [(True, ["Acity", "Alast"]), (False, ["Alast"])])
def test_a_call_after_no_words_keeps_its_own_flag(qwen, flag, trained):
    assert ANSWERS.findall("".join(qwen.trained(qwen(chat=[swift_turn("", not flag, flag)]), "chat"))) == trained
