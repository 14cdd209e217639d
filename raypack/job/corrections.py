"""Wrong results that releases have mended, and which jobs each may touch.

They are in no fingerprint, so stored work that they leave alone stays valid. A manifest or a state lists those that
apply to its job, which shows what an earlier one lacks.
"""

from collections.abc import Iterator

from raypack.job.prepare import Job
from raypack.select.conditions import Comparison
from raypack.tokenize.fields.encode import is_itself, own_specials


def corrections(job: Job) -> list[str]:
    """They are stored in these words, so never reword one."""
    return sorted(set(_applying(job)))


def _applying(job: Job) -> Iterator[str]:
    for source in job.config.sources.values():
        if not all(Comparison(condition, source.date_format).is_plain for condition in source.where):
            yield "how where compares dates, floats and empty cells"
    for field in job.shape.fields:
        config, tokenizer = job.config.fields[field.name], job.tokenizing.tokenizers.get(field.tokenizer or "")
        if field.kind == "chat":
            yield "chats' loss masks, roles and tool calls"
            if job.config.dedup or job.config.output.validation:
                yield "copies of a chat in other spellings"
        if field.masked and field.end_marker and field.too_long == "truncate":
            yield "the EOS of a truncated answer"
        if tokenizer is None:
            continue
        if tokenizer.amended:
            yield "the settings in a tokenizer's files"
        if field.kind == "text" and tokenizer.split == "smiles":
            yield "names after SMILES"
        if field.kind == "text" and tokenizer.special_text == "text":
            if own_specials(config, tokenizer):
                yield "special tokens in a job's template"
            markers = field.start_marker + field.end_marker
            if any(
                token_id in markers and is_itself(tokenizer, token)
                for token, token_id in tokenizer.special_tokens.items()
            ):
                yield "a marker that a text already has"
