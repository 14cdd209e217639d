"""Summaries and decoded rows for the terminal. Everything is printed as plain text, never as markup."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rich.console import Console
from rich.text import Text

from raypack.core.account import Counts
from raypack.core.chunk import Origin, Place, finding_lines
from raypack.core.field import Shape
from raypack.core.wording import amount
from raypack.examine.views import figures
from raypack.examine.views.decode import Passage, Segment
from raypack.examine.views.figures import Estimate
from raypack.examine.views.printable import printable
from raypack.store.manifest import BAD_RECORDS, StoredDataset

BAR_CELLS = 40
MOST_PASSAGES = 48  # of a segment that is shortened


def say(*parts: str | Text) -> None:
    line = Text.assemble(*(part if isinstance(part, Text) else printable(part) for part in parts))
    Console(soft_wrap=True, highlight=False).print(line)


def _entry(label: str, words: str) -> None:
    say(Text(f"  {label:<9}", "bold"), words)


def _listed(entries: list[tuple[str, int]]) -> str:
    return ", ".join(f"{count:,} {what}" for what, count in entries)


def show_legend(shape: Shape, typed: bool) -> None:
    dots = " Dots·split text that only spells a special token." * typed
    say("Trained tokens are ⟦between these marks⟧." + figures.objective_legend(shape) + dots)
    for line in figures.class_lines(shape):
        say(line)


def show_account(counts: Counts) -> None:
    cuts = [("split", counts.records_split), ("truncated", counts.records_truncated)]
    cut = _listed([entry for entry in cuts if entry[1]])
    _entry("records", _listed(figures.record_account(counts)) + (f"; of those written, {cut}" if cut else ""))
    for name, tokens in counts.fields.items():
        words = f"{_listed(figures.token_account(tokens))}; {tokens.tokens_trained:,} trained on"
        words += f", {tokens.tokens_unknown:,} unknown" if tokens.tokens_unknown else ""
        _entry("tokens", f"{name}: {words}" if len(counts.fields) > 1 else words)
    if counts.warnings:
        _entry("findings", _listed(list(counts.warnings.items())))


def show_dropped(origin: Origin) -> None:
    for reason, examples in origin.dropped.items():
        say(Text(f"Dropped ({reason}), such as", "bold"))
        for place, (_, hint) in zip(origin.locate([key for key, _ in examples]), examples, strict=True):
            say(f"  {place}" + (f": {hint}" if hint else ""))


def show_dry_run(plan: dict[str, Any]) -> None:
    chunks, estimate = plan["chunks"], plan["estimate"]
    _entry("chunks", ", ".join(f"{count:,} to {action}" for action, count in chunks.items()))
    sizes = [amount(estimate[f"{noun}s"], noun) for noun in ("record", "token", "row", "byte")]
    _entry("estimate", f"{', '.join(sizes)} and {estimate['cpu_seconds']:,.1f} CPU seconds in all")
    say("Nothing was written.")


def show_summary(dataset: StoredDataset) -> None:
    manifest, shards = dataset.header, dataset.shards
    stored = figures.size(sum(shard.bytes for shard in shards))
    say(Text(printable(str(dataset.folder)), "bold"), f": {amount(len(shards), 'shard')}, {stored}")
    if dataset.commit > 1:
        last = manifest["commits"][dataset.commit - 1]["counts"]
        added = amount(last["records_written"], "record"), amount(last["tokens_written"], "token")
        _entry("commits", f"{dataset.commit:,}; the last added {' and '.join(added)}")
    show_account(dataset.counts)
    _entry("rows", figures.rows_in_words(dataset))
    _entry("form", figures.form_in_words(dataset))
    if manifest["engine"]:
        _entry("engine", manifest["engine"])
    if "validation" in manifest:
        _entry("held out", manifest["validation"])
    if bad := manifest["bad_records"]:
        _entry("skipped", "{file}, {place}: {reason}".format(**bad[0]) + f" (all are in {BAD_RECORDS})")


def show_details(dataset: StoredDataset) -> None:
    for line in figures.class_lines(dataset.shape) + finding_lines(dataset.header):
        say(line)
    sources = dataset.header["counts"]["sources"]
    if len(sources) > 1:
        say("")
        for name, counts in sources.items():
            records = _listed(figures.record_account(Counts.from_json(counts)))
            say(f"Source {name}: {records}; {amount(counts['tokens_written'], 'token')} written")
    for field in dataset.shape.fields:
        say("")
        say(f"Example lengths in field {field.name} (rows hold {field.length:,}; too_long: {field.too_long})")
        bars = figures.bars(dataset.counts.of(field.name).lengths, octaves=True)
        most = max((bar.examples for bar in bars), default=1)
        for bar in bars:
            cells = Text(
                "█" * max(1, BAR_CELLS * bar.examples // most),
                "yellow" if bar.most > field.longest(field.length) else "cyan",
            )
            say(f"  {bar.least:>9,} to {bar.most:<9,} {bar.examples:>11,} ", cells)


def show_row(
    number: int, row: list[Segment], places: Sequence[Place], shape: Shape, most_characters: int | None
) -> None:
    used = {
        field: sum(field.cells(sum(passage.tokens for passage in segment.passages[field.name])) for segment in row)
        for field in shape.sequences
    }
    sizes = " + ".join(f"{cells:,} of {field.length:,}" for field, cells in used.items())
    say(Text(f"Row {number}", "bold"), f": {len(row)} segment{('s' if len(row) != 1 else '')}, {sizes} tokens")
    for index, (segment, place) in enumerate(zip(row, places, strict=True), 1):
        piece = f", from token {segment.offset:,}" if segment.offset else ""
        say(Text(printable(f"  {index}. {place}{piece}"), "dim"))
        for name, passages in segment.passages.items():
            label = f"{name}: " if len(segment.passages) + len(segment.values) > 1 else ""
            shown = passages[: MOST_PASSAGES if most_characters else None]
            say(
                f"     {label}",
                *(_marked(passage, most_characters) for passage in shown),
                (" …" if len(shown) < len(passages) else ""),
            )
        for name, value in segment.values.items():
            say(f"     {name}: {_shortened(repr(value), most_characters)}")


def _marked(passage: Passage, most_characters: int | None) -> Text:
    text = printable(_shortened(passage.shown, most_characters))
    return Text(f"⟦{text}⟧", "green") if passage.trained else Text(text)


def _shortened(text: str, most: int | None) -> str:
    if most is None or len(text) <= most:
        return text
    return f"{text[: most * 3 // 4]} … {text[-most // 4 :]}"


def show_estimates(records: int, estimates: list[Estimate]) -> None:
    say(f"Estimated from the first {amount(records, 'record')}:")
    say(Text(f"{'length':>8}  {'layout':<7}{'padding':>9}{'tokens cut':>12}{'records split':>15}", "bold"))
    for row in estimates:
        say(f"{row.length:>8,}  {row.layout:<7}{row.padding:>9.1%}{row.truncated:>12.1%}{row.split:>15.1%}")


def show_plan(name: str, plan: dict[str, Any]) -> None:
    """A mixture's plan, as `describe_plan` gives it."""
    units = next(amount(plan[key], unit) for key, unit in (("rows", "row"), ("batches", "batch")) if key in plan)
    say(Text(printable(name), "bold"), f": an epoch of {amount(plan['tokens'], 'token')} in {units}")
    width = max(len(printable(source)) for source in [*plan["sources"], "source"])
    parts = [
        (f"Stage {n}, from {amount(stage['from_tokens'], 'token')}", stage) for n, stage in enumerate(plan["stages"], 1)
    ]
    sections = [*parts, ("The whole epoch", plan)] if parts[1:] else [("", plan)]
    for title, part in sections:
        say(Text(f"\n{title}" if title else "", "bold"))
        say(Text(f"  {'source':<{width}}{'tokens':>18}{'trained':>18}{'share':>9}{'passes':>9}", "dim"))
        for source, entry in part["sources"].items():
            numbers = f"{entry['tokens']:>18,}{entry['trained_tokens']:>18,}{figures.percent(entry['share']):>9}"
            say(f"  {printable(source):<{width}}{numbers}{entry['passes']:>9.3g}")
    say(Text(f"\nShares are of {plan['weigh'].replace('_', ' ')}."))


def show_step(epoch: int, step: int, records: list[dict[str, Any]]) -> None:
    say(Text(f"Epoch {epoch}, step {step:,}", "bold"))
    for row, row_records in groupby(records, key=lambda record: record["row"]):
        say(Text(f"  Row {row}", "bold"))
        for record in row_records:
            say("    {source}: {file}, {place}".format(**record))
            for name, text in record.get("text", {}).items():
                say(f"      {name}: {text}")
