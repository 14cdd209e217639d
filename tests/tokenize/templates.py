"""Chat templates written in the style of well-known families, and a small tokenizer of each kind for them."""

import json

from tests.tokenize.support import GPT2, loaded

CHATML = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{{ m.content }}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""

TAGGED = """\
{% for m in messages %}<|im_start|>{{ m.role }}
{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>
{% endgeneration %}{% else %}{{ m.content }}<|im_end|>
{% endif %}{% endfor %}"""

LLAMA = """\
{{ bos_token }}
{%- if tools %}<|start_header_id|>system<|end_header_id|>

{{ tools | tojson }}<|eot_id|>
{%- endif %}
{%- for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>

{% if m.tool_calls %}<|python_tag|>{{ m.tool_calls[0].function | tojson }}<|eom_id|>
{%- else %}{{ m.content | trim }}<|eot_id|>
{%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|start_header_id|>assistant<|end_header_id|>

{% endif %}"""

# The system message moves to the last user turn, so no chat's text starts with that of its first turns.
MISTRAL = """\
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set turns = messages[1:] if system else messages %}
{%- set last_user = turns | selectattr('role', 'eq', 'user') | list | last %}
{{- bos_token }}
{%- for m in turns %}
  {%- if (m.role == 'user') != (loop.index0 is even) %}{{ raise_exception('roles must alternate') }}{% endif %}
  {%- if m.role == 'user' %}
    {{- '[INST] ' + (system + '\\n\\n' if system and m is sameas last_user else '') + m.content + ' [/INST]' }}
  {%- else %}
    {{- ' ' + m.content + eos_token }}
  {%- endif %}
{%- endfor %}"""

# Reasoning is stripped from earlier turns, and the last turn always shows a block of it.
REASONING = """\
{%- for m in messages %}
  {{- '<|im_start|>' + m.role + '\\n' }}
  {%- if m.role == 'assistant' and loop.last %}
    {%- set thought = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}
    {{- '<think>' + (m.reasoning_content or thought) + '</think>\\n' }}
  {%- endif %}
  {{- m.content.split('</think>')[-1].lstrip() + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

SPECIALS = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>"]
SPECIALS += ["<|eot_id|>", "<|eom_id|>", "<|python_tag|>"]


def write_tokenizer(folder, template, kind="bytes"):
    """It adds a BOS of its own, as Llama's and Mistral's do. `pieces` has SentencePiece's marked spaces."""
    if kind == "bytes":
        spec = json.loads(loaded(GPT2).files["tokenizer.json"])
        spec["model"]["merges"] = spec["model"]["merges"][:1000]
        spec["model"]["vocab"] = {token: i for token, i in spec["model"]["vocab"].items() if i < 1256}
    else:
        merges = [["o", "k"], ["▁", "ok"], ["▁", "a"], ["▁", "["], ["e", "s"], ["▁", "y"], ["▁y", "es"]]
        tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *map(chr, range(33, 127))]
        vocab = {token: i for i, token in enumerate([*tokens, *map("".join, merges)])}
        model = {"type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "<unk>", "byte_fallback": True}
        spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
        steps = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
        decoder = {"type": "Sequence", "decoders": [*steps, {"type": "Fuse"}]}
        spec = {"version": "1.0", "model": model, "normalizer": None, "pre_tokenizer": spaces, "decoder": decoder}
    first = len(spec["model"]["vocab"])
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
    spec["added_tokens"] = [{"id": i, "content": token, **flags} for i, token in enumerate(SPECIALS, first)]
    single = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [first], "tokens": ["<s>"]}},
    }
    settings = {"bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
    return folder
