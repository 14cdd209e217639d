"""Finds an objective's tokens, and refuses what cannot work before any record is read."""

import logging
from dataclasses import replace
from itertools import count, takewhile

from raypack.config.fields import most_cells
from raypack.config.schema import Config
from raypack.core.field import Field
from raypack.core.objective import Infill, Objective
from raypack.errors import ConfigError
from raypack.tokenize.strings import strings
from raypack.tokenize.tokenizer import Tokenizer

RATES = {"masked": 0.15, "spans": 0.15, "infill": 0.5}
MASKS = ("[MASK]", "<mask>", "<MASK>", "<|mask|>")
SENTINEL = "<extra_id_{}>"
# Before the prefix, the suffix and the middle.
INFILL_MARKERS = (
    *(
        tuple(form.format(part) for part in ("prefix", "suffix", "middle"))
        for form in ("<fim_{}>", "<|fim_{}|>", "<fim-{}>")
    ),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)

log = logging.getLogger("raypack")


def with_objective(field: Field, config: Config, tokenizer: Tokenizer) -> Field:
    asked, key = config.fields[field.name].objective, f"fields.{field.name}.objective"
    assert asked is not None
    rate, vocabulary = asked.rate or RATES[asked.name], tokenizer.codec().vocabulary()
    limit = most_cells(config, field.length)
    if limit <= field.markers + 3 * (asked.name == "infill"):
        raise ConfigError(f"{key}: a length of {limit} leaves no room beside the markers. Raise layout.length.")
    if asked.name != "masked" and field.prefix:
        raise ConfigError(f"{key}: {asked.name} needs the job's only sequence field. Others may be kind: value.")

    def find(what: str, size: int | None, usual: list[tuple[str, ...]]) -> tuple[int, ...]:
        tokens = asked.tokens or next((own for own in usual if own and set(own) <= vocabulary.keys()), ())
        if not tokens:
            raise ConfigError(
                f"{key}: {tokenizer.name} has no {what}, such as {', '.join(usual[0] or [SENTINEL.format(0)])}. Name "
                f"its own in {key}.tokens, or add new ones with tokenizer.add_special_tokens."
            )
        if len(set(tokens)) != len(tokens) or size not in (None, len(tokens)):
            raise ConfigError(f"{key}.tokens: give {size or 'all'} different tokens as the {what}.")
        if missing := [token for token in tokens if token not in vocabulary]:
            raise ConfigError(
                f"{key}.tokens: {missing[0]!r} is no token of {tokenizer.name}. tokenizer.add_special_tokens adds it."
            )
        return tuple(vocabulary[token] for token in tokens)

    if asked.name == "infill":
        markers = find("markers for the prefix, suffix and middle", 3, list(INFILL_MARKERS))
        if tokenizer.decode(tokenizer.encode(strings(["a", "b"])).values) != "ab":
            log.warning("%s starts each text with a new word, so each cut of infill gains a space.", tokenizer.name)
        infill = Infill(rate, asked.spm_rate, markers, config.seed, limit if field.too_long == "split" else None)
        return replace(field, infill=infill, special_ids=tuple(sorted({*field.special_ids, *markers})))
    if asked.name == "masked":
        named = tokenizer.template_tokens.get("mask_token")
        mask = find("mask token", 1, [(token,) for token in ([named] if named else []) + list(MASKS)])
        objective = Objective("masked", rate, mask, vocab_size=tokenizer.vocab_size)
        return replace(field, objective=objective, special_ids=tuple(sorted({*field.special_ids, *mask})))
    sentinels = find("sentinels", None, [tuple(takewhile(vocabulary.__contains__, map(SENTINEL.format, count())))])
    objective = Objective("spans", rate, sentinels, asked.mean_span)
    field = replace(field, objective=objective)
    if (needed := int(objective.spans(field.longest(limit) - field.markers))) > len(sentinels):
        raise ConfigError(
            f"{key}: a row of {limit:,} needs {needed:,} sentinels, and {tokenizer.name} has {len(sentinels):,}. "
            "Lower layout.length or the rate, or raise mean_span."
        )
    return field
