"""The figures that the terminal and the page both show."""

from collections import Counter
from typing import NamedTuple

from raypack.core.account import Counts, TokenCounts
from raypack.core.field import Shape
from raypack.core.wording import amount
from raypack.store.manifest import StoredDataset

CLASSES_SHOWN = 30


class Bar(NamedTuple):
    """One bar of a histogram of lengths."""

    least: int
    most: int
    examples: int


class Estimate(NamedTuple):
    """How a layout would do on a sample."""

    length: int
    layout: str
    padding: float  # the share of cells
    truncated: float  # the share of tokens
    split: float  # the share of records


def size(count: float) -> str:
    """
    >>> size(1_234_567)
    '1.2 MB'
    """
    for unit in ("bytes", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} bytes" if unit == "bytes" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def percent(share: float) -> str:
    """
    >>> percent(0.6), percent(0.0003)
    ('60.0%', '0.03%')
    """
    return f"{100 * share:.2g}%" if 0 < share < 0.01 else f"{share:.1%}"


def fill(*fields: TokenCounts) -> float:
    written = sum(tokens.tokens_written for tokens in fields)
    return written / max(written + sum(tokens.tokens_padding for tokens in fields), 1)


def record_account(counts: Counts) -> list[tuple[str, int]]:
    """What came in, then where it went. Entries of zero are left out."""
    rest = [
        ("held out", counts.records_held_out),
        *((f"dropped ({why})", n) for why, n in counts.records_dropped.items()),
    ]
    more = filter(_any, [("repeated", counts.records_repeated), ("added", counts.records_added)])
    return [("read", counts.records_read), *more, ("written", counts.records_written), *filter(_any, rest)]


def token_account(tokens: TokenCounts) -> list[tuple[str, int]]:
    rest = [
        ("truncated", tokens.tokens_truncated),
        ("dropped", tokens.tokens_dropped),
        ("held out", tokens.tokens_held_out),
    ]
    return [("in", tokens.tokens_in), ("written", tokens.tokens_written), *filter(_any, rest)]


def _any(entry: tuple[str, int]) -> bool:
    return entry[1] > 0


def rows_in_words(dataset: StoredDataset) -> str:
    counts = dataset.counts
    words = f"{counts.rows:,}"
    if counts.batches:
        words += f" in {amount(counts.batches, 'batch')}"
    words += f", {fill(*counts.fields.values()):.2%} full"
    if dataset.shape.mode == "pack":
        words += f"; lower bound {counts.rows_lower_bound:,}"
    return words


def objective_legend(shape: Shape) -> str:
    drawn = any(field.objective.drawn for field in shape.fields)
    return " In the first epoch, the model sees what is before an arrow, and predicts what is after it." * drawn


def class_lines(shape: Shape) -> list[str]:
    return [
        f"Classes of field {name}, from id 0: {', '.join(names[:CLASSES_SHOWN])}"
        + (f" and {len(names) - CLASSES_SHOWN:,} more" if len(names) > CLASSES_SHOWN else "")
        for name, names in shape.classes
    ]


def form_in_words(dataset: StoredDataset) -> str:
    fields = dataset.shape.fields
    kinds = [field.objective.drawn for field in fields if field.objective.drawn]
    noise = " and ".join(dict.fromkeys(kinds + ["dropout" for field in fields if field.dropout]))
    if dataset.form == "tensors":
        return "tensors: padded and labelled as stored" + (f", with one draw of {noise}" if noise else "")
    return "compact: the Loader pads and labels rows as it reads" + (
        f", with a fresh draw of {noise} each epoch" if noise else ""
    )


def bars(lengths: Counter[str], octaves: bool) -> list[Bar]:
    """The manifest's bins of example lengths, or those joined into whole octaves."""
    joined: Counter[tuple[int, int]] = Counter()
    for edge, examples in lengths.items():
        least = int(edge)
        bits = max(least.bit_length() - (1 if octaves else 4), 0)
        least = least >> bits << bits
        joined[least, least + (1 << bits) - 1] += examples
    return [Bar(*span, joined[span]) for span in sorted(joined)]
