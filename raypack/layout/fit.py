"""Makes examples fit a row, by each field's `too_long` policy, and counts what that costs."""

from dataclasses import replace

import numpy as np

from raypack.config.fields import fields_by_prompt, holds_molecules, split_obstacle, too_long_key
from raypack.config.schema import Config
from raypack.core.account import length_bins
from raypack.core.chunk import TOKENS_CUT, Examples
from raypack.core.field import Field, Shape
from raypack.core.ragged import BoolArray, Int64Array, Ragged, as_numpy, offsets_of, positions
from raypack.core.values import list_lengths
from raypack.errors import FindingError, InputError
from raypack.layout.segments import Segments
from raypack.layout.shape import length_limit
from raypack.layout.truncate import became_equal, truncate_together
from raypack.tokenize.fields.findings import Findings
from raypack.tokenize.fields.markers import surround
from raypack.tokenize.fields.values import is_list


def fit(examples: Examples, shape: Shape, config: Config) -> Segments:
    """The examples that are kept, cut where their policy says so."""
    lengths = {field: examples.tokens[field.name].lengths for field in shape.fields}
    limits = {field: length_limit(field, config) for field in shape.fields}
    over = {field: lengths[field] > limits[field] for field in shape.fields}

    def under(policy: str) -> list[Field]:
        return [field for field in shape.fields if field.too_long == policy and over[field].any()]

    def any_over(policy: str) -> BoolArray:
        return np.any([np.zeros(len(examples), dtype=bool), *(over[field] for field in under(policy))], axis=0)

    least = {
        field: (field_config := config.fields.get(field.name)) and field_config.min_length for field in shape.fields
    }
    too_short = np.any([lengths[field] < (least[field] or 0) for field in shape.fields], axis=0)
    most = {
        field: (field_config := config.fields.get(field.name)) and field_config.max_length for field in shape.fields
    }
    beyond = np.any([lengths[field] > (most[field] or np.inf) for field in shape.fields], axis=0)
    too_long = (any_over("drop") | any_over("drop_turns") | beyond) & ~too_short
    for field in under("fail") + under("drop_turns") * examples.origin.tokenized:  # tokens do not show their turns
        if len(failing := np.flatnonzero(over[field] & ~(any_over("drop") | beyond | too_short))):
            raise FindingError(_too_long_message(examples, failing, field, config))
    same = np.zeros(len(examples), bool)
    if under("truncate"):
        whole = examples
        for names in fields_by_prompt(config):
            examples = truncate_together(
                examples, {other: limits[other] for other in shape.fields if other.name in names}
            )
        same = became_equal(whole, examples, shape.fields)
    untrained = ~too_long & ~too_short & _nothing_to_train(examples, shape)
    same &= ~(too_long | too_short | untrained)
    kept = ~(too_long | too_short | untrained | same)
    cut = any_over("truncate") | any_over("split") | config.layout.concatenates
    findings = Findings(config.allow)
    _note_uncut_lists(examples, lengths, cut & kept, shape, findings)
    findings.report(examples)
    kept[list(findings.problems)] = False

    counts = examples.origin.counts
    reasons = {"too_short": too_short, "too_long": too_long, "nothing_to_train": untrained, "same_answers": same}
    for reason, dropped in reasons.items():
        sizes = (
            " + ".join(f"{field_lengths[index]:,}" for field_lengths in lengths.values())
            for index in np.flatnonzero(dropped)
        )
        examples.origin.drop(reason, examples.ids[dropped], (f"{size} tokens" for size in sizes))
    counts.records_written += int(kept.sum())
    truncated = any_over("truncate")
    for field, before in lengths.items():
        tokens = counts.of(field.name)
        if (in_turns := examples.values.get(TOKENS_CUT + field.name)) is not None:  # what drop_turns took
            lost = as_numpy(in_turns).astype(np.int64)
            before, truncated = before + lost, truncated | (lost > 0)
            tokens.tokens_in += int(lost.sum())
        tokens.lengths += length_bins(before)
        tokens.tokens_dropped += int(before[~kept].sum())
        tokens.tokens_truncated += int((before - examples.tokens[field.name].lengths)[kept].sum())
    counts.records_truncated += int((truncated & kept).sum())

    if not kept.all():
        examples = examples.take(np.flatnonzero(kept))
    field = shape.fields[0]
    if field.too_long == "split" and (under("split") or examples.cuts is not None) and not config.layout.concatenates:
        return split(examples, field, limits[field])
    return Segments(examples, np.zeros(len(examples), dtype=np.int64))


def _note_uncut_lists(
    examples: Examples, lengths: dict[Field, Int64Array], cut: BoolArray, shape: Shape, findings: Findings
) -> None:
    if not cut.any():
        return
    for name in shape.values:
        if is_list((values := examples.values[name]).type) and name not in dict(shape.classes):
            sizes = getattr(values.type, "list_size", None) or list_lengths(values)
            for field, before in lengths.items():
                words = (
                    f"it has an entry for each token of field {field.name}, and is not cut with them. "
                    f"Set fields.{name}.per_token: {field.name}."
                )
                for index in np.flatnonzero(cut & ((sizes == before) | (sizes == before - field.markers))).tolist():
                    findings.add(name, index, "uncut_list", words)


def _nothing_to_train(examples: Examples, shape: Shape) -> BoolArray:
    nothing = np.zeros(len(examples), dtype=bool)
    for field in shape.fields:
        if field.masked and field.role != "encoder":
            mask = examples.trained[field.name]
            nothing |= mask.count_after(np.full(len(mask), field.untrained_head())) <= 0
        nothing |= field.objective.usable_tokens(field, examples.tokens[field.name]) <= 0
    return nothing


def _too_long_message(examples: Examples, failing: Int64Array, field: Field, config: Config) -> str:
    lengths = examples.tokens[field.name].lengths[failing]
    (place,) = examples.origin.locate([int(examples.ids[failing[0]])])
    settings = config.fields.get(field.name)
    limit = length_limit(field, config)
    length_key = f"fields.{field.name}.length" if settings and settings.length else "layout.length"
    if limit < field.longest(field.length):
        length_key = "bucket.max_tokens"
    policy_key = too_long_key(config, field.name)
    options = "truncate or drop" if split_obstacle(config, field.name) else "split, truncate or drop"
    if settings and holds_molecules(config, field.name):
        options = "drop. A molecule that is cut is no longer valid"
    if field.kind == "chat":
        options = (
            f"{options}. drop_turns works on chats that are not yet tokenized"
            if examples.origin.tokenized
            else f"drop_turns, {options}"
        )
    others = f" This chunk has {len(failing)} such records, of up to {lengths.max()}." if len(failing) > 1 else ""
    return (
        f"{place}: field {field.name} is too long: {lengths[0]} tokens, and {length_key} allows {limit}.{others}\n"
        f"Raise {length_key}, or set {policy_key} to {options}."
    )


def split(examples: Examples, field: Field, limit: int) -> Segments:
    if field.objective.drawn:
        examples = _with_inner_markers(examples, field, limit)
    lengths, cuts = examples.tokens[field.name].lengths, examples.cuts
    pieces = np.maximum(-(-lengths // limit), 1)
    given = np.zeros(len(lengths), bool) if cuts is None else cuts.lengths > 0
    if cuts is not None:
        pieces[given] = cuts.lengths[given]
    parents, starts = np.arange(len(pieces)).repeat(pieces), positions(pieces) * limit
    if cuts is not None:
        starts[given[parents]] = cuts.values
    segments = Segments(examples, np.zeros(len(examples), np.int64)).cut(parents, starts)
    sizes = segments.pieces.tokens[field.name].lengths
    if sizes.max(initial=0) > limit:
        (place,) = examples.origin.locate([int(segments.pieces.ids[sizes.argmax()])])
        raise InputError(
            f"{place}: a piece that infill made has {sizes.max():,} tokens, and cannot be cut to fit a row of "
            f"{limit:,}. Raise layout.length."
        )
    return segments


def _with_inner_markers(examples: Examples, field: Field, limit: int) -> Examples:
    """An end and a start marker wherever an example will be cut. The account has them among the tokens in."""
    tokens, room, start = examples.tokens[field.name], limit - field.markers, len(field.start_marker)
    pieces = np.maximum(-(-(tokens.lengths - field.markers) // room), 1)
    numbers = positions(pieces)
    edges = tokens.offsets[:-1].repeat(pieces) + np.where(numbers > 0, start + numbers * room, 0)
    marked = surround(
        Ragged(tokens.values, np.append(edges, len(tokens.values))),
        np.array(field.start_marker),
        np.array(field.end_marker),
        numbers > 0,
        numbers < pieces.repeat(pieces) - 1,
    )
    examples.origin.counts.of(field.name).tokens_in += len(marked.values) - len(tokens.values)
    return replace(examples, tokens={field.name: Ragged(marked.values, marked.offsets[offsets_of(pieces)])})
