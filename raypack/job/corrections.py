"""Wrong results that releases have mended, and which jobs each may touch.

They are in no fingerprint, so stored work that they leave alone stays valid. A manifest or a state lists those that
apply to its job, which shows what an earlier one lacks.
"""

import re
from collections.abc import Iterator

from raypack.config.columns import parse_template, templates_of
from raypack.config.schema import CHAT_KEYS_OFF
from raypack.job.prepare import Job
from raypack.read import Inputs
from raypack.select.conditions import Comparison
from raypack.tokenize.fields.encode import own_specials


def corrections(job: Job, inputs: Inputs) -> list[str]:
    """Lists the corrections of earlier releases' results that apply to this job.

    They are stored in these words, so never reword one.
    """
    return sorted({*_of_reading(job, inputs), *_applying(job)})


def _of_reading(job: Job, inputs: Inputs) -> Iterator[str]:
    for name, format in {(file.source, file.format) for file in inputs.files}:
        selection = job.selections[name]
        if format in ("json", "jsonl") and not all(key.isascii() for key in selection.asked):
            yield "JSON keys that are not ASCII"
        if format in ("csv", "tsv") and not job.config.sources[name].columns:
            yield "the search for a CSV file's header"
        if selection.mapper:
            yield "example ids under a map"
        has_numbers = job.shape.values or any(field.kind in ("words", "tokens") for field in job.shape.fields)
        if format in ("csv", "tsv") and has_numbers and (job.config.dedup or job.config.output.validation):
            yield "copies of a record whose lists or numbers are written as text"
    for shards in job.shards.values():
        if any(field.objective.name == "masked" and field.segment_multiple > 1 for field in shards.shape.fields):
            yield "the tokens of masked tensors with segment_multiple"


def _applying(job: Job) -> Iterator[str]:
    for source in job.config.sources.values():
        if not all(Comparison(condition, source.date_format).is_plain for condition in source.where):
            yield "how where compares dates, floats and empty cells"
    split, sequences = job.config.output.split, job.shape.fields
    is_plain = len(job.config.fields) == 1 and not sequences[0].masked
    if split and not split.by and (not is_plain or any(source.map for source in job.config.sources.values())):
        yield "the key of the validation split"
    if sum(field.role in ("causal", "decoder") for field in job.shape.fields) > 1 and any(
        field.too_long == "truncate" for field in job.shape.fields
    ):
        yield "how preference pairs are cut"
    for field in job.shape.fields:
        config, tokenizer = job.config.fields[field.name], job.tokenizing.tokenizers.get(field.tokenizer or "")
        if field.kind == "chat":
            yield "chats' loss masks, roles and tool calls"
            yield "the names of tool calls' arguments, and masks on parts of turns"
            if not job.shards or len(job.shards) < len(job.config.sources):
                # The fingerprint is the same whether these keys are auto or off, so their values are named here.
                resolved = job.tokenizing.configs[field.name]
                keys = ", ".join(f"{key}: {getattr(resolved, key) or 'null'}" for key in CHAT_KEYS_OFF)
                yield f"how the chats of field {field.name} are read ({keys})"
            if job.config.dedup or job.config.output.validation:
                yield "copies of a chat in other spellings"
        if field.masked and field.end_marker and field.too_long == "truncate":
            yield "the EOS of a truncated answer"
        templates = (template.replace("{{", "{").replace("}}", "}") for template in templates_of(config))
        if any(re.search(r"[^\w\x00-\x7f]", name) for template in templates for name in parse_template(template)[1]):
            yield "placeholders with vowel signs, accents or symbols"
        if tokenizer is None:
            continue
        if field.kind == "tokens":
            yield "ids outside the vocabulary"
        if len(field.objective.reserved_ids) == 4 and field.objective.rewrites_text:
            yield "the end of an infilled document"
        reads_specials = field.kind == "chat" or tokenizer.special_text == "token" or own_specials(config, tokenizer)
        if tokenizer.engine == "sentencepiece" and field.kind != "tokens" and reads_specials:
            yield "the space after a SentencePiece control token"
        if tokenizer.amended:
            yield "the settings in a tokenizer's files"
        if field.kind == "text" and tokenizer.split == "smiles":
            yield "names after SMILES"
        if field.kind == "text" and tokenizer.special_text == "text":
            if own_specials(config, tokenizer):
                yield "special tokens in a job's template"
            if tokenizer.has_special_pieces:
                yield "special tokens' spellings in a text, under a Unigram tokenizer"
        if field.objective.rewrites_text and tokenizer.continuation_mark()[0]:
            yield "the space at each cut of infill"
