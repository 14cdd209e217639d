"""Decides which records of a chunk are held out for validation.

Without `by`, a record goes by what the model is given: its encoder input or its prompt, or else its whole text. So no
question is on both sides, whatever its answers and value fields are.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from raypack.config.columns import field_columns, parse_template
from raypack.config.schema import CommonStart, FieldConfig, PromptTemplate
from raypack.core.chunk import RecordColumn, Records
from raypack.core.ragged import Ragged
from raypack.job.chat_identity import messages_before_training
from raypack.job.identity import compared
from raypack.job.prepare import Job
from raypack.read.fan_out import record_ids
from raypack.select.holdout import is_held_out
from raypack.tokenize.examples import TRAINED
from raypack.tokenize.fields.ids import read_masked_ids
from raypack.tokenize.fields.text import as_list, common_start

HELD_OUT = "raypack:held_out"  # a watched column with each record's side


def with_sides(records: Records, job: Job) -> Records:
    """Notes each record's side, before anything drops or divides it."""
    split = job.config.output.split
    if not split or HELD_OUT in records.watched:
        return records
    if split.by:
        held_out = is_held_out(compared(records, job, split.by, as_rendered=False).columns.values(), split.share)
    else:
        inputs = record_ids(records.ids) if records.origin.can_fan_out else records.ids
        _, firsts, owners = np.unique(inputs, return_index=True, return_inverse=True)
        first_items = records if len(firsts) == len(inputs) else records.take(firsts)
        held_out = is_held_out(_keys(first_items, job), split.share)
        held_out = held_out if first_items is records else held_out[owners]
    return replace(records, watched=records.watched | {HELD_OUT: held_out.tolist()})


def _keys(records: Records, job: Job) -> list[RecordColumn]:
    encoders = [field.name for field in job.shape.fields if field.role == "encoder"]
    names = encoders or [field.name for field in job.shape.fields]
    texts = list(compared(records, job, names, as_rendered=False).columns.values())
    masked = None if encoders else next((field.name for field in job.shape.fields if field.masked), None)
    if masked is None:
        return texts
    wholes = zip(*map(as_list, texts), strict=True)
    return [[prompt or list(whole) for prompt, whole in zip(_prompts(records, masked, job), wholes, strict=True)]]


def _prompts(records: Records, name: str, job: Job) -> list[Any]:
    """What comes before the first trained token of a field, for each record."""
    config = job.tokenizing.configs[name]
    if records.origin.tokenized:
        mask = records.columns.get(name + TRAINED)
        trained = None if mask is None else Ragged.from_arrow(mask)
        return _untrained_starts(Ragged.from_arrow(records.columns[name]), trained)
    if config.kind == "tokens":
        return _untrained_starts(*read_masked_ids(records, name, config, {}))
    if config.kind == "chat":
        return messages_before_training(records, name, config)
    return _text_prompts(records, name, config)


def _untrained_starts(ids: Ragged, trained: Ragged | None) -> list[list[int] | None]:
    if trained is None:
        return [None] * len(ids)
    firsts = (int(np.argmax(flags != 0)) if len(flags) else 0 for flags in map(trained.__getitem__, range(len(ids))))
    # One token is only a start marker, or the first token of a text that is trained on whole.
    return [ids[index][:first].tolist() if first > 1 else None for index, first in enumerate(firsts)]


def _text_prompts(records: Records, name: str, config: FieldConfig) -> list[Any]:
    if isinstance(config.prompt, CommonStart):
        pairs = zip(*(as_list(records.columns[column]) for column in field_columns({name: config})), strict=True)
        return [common_start(str(texts[0]), str(texts[-1])) for texts in pairs]
    columns = (
        parse_template(config.prompt.template)[1] if isinstance(config.prompt, PromptTemplate) else [config.prompt]
    )
    rows = zip(*(as_list(records.columns[str(column)]) for column in columns), records.ids, strict=True)
    return [[str(part) for part in parts if part not in (None, "")] for *parts, _ in rows]
