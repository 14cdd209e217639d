"""A dataset, a mixture's plan or a comparison, as one HTML page that loads nothing and runs no script."""

import math
from typing import Any

import jinja2
import numpy as np
import pyarrow as pa

from raypack.core.account import TokenCounts
from raypack.core.chunk import finding_lines
from raypack.core.columns import columns_of
from raypack.core.field import Field, Shape
from raypack.core.widths import cell_lengths, row_widths
from raypack.core.wording import amount
from raypack.examine.views import figures
from raypack.examine.views.decode import Passage, Segment, segments
from raypack.examine.views.printable import printable
from raypack.job.stored import tokenizers_of
from raypack.shards.reader import ShardReader
from raypack.store.manifest import TIMINGS, StoredDataset
from raypack.store.source import Source

PICTURED_ROWS = 32
DECODED_ROWS = 3
FILL_SHARDS = 32
FILL_BANDS = {"100%": 1.0, "99 to 100%": 0.99, "90 to 99%": 0.9, "50 to 90%": 0.5, "under 50%": 0.0}


def _template(name: str) -> jinja2.Template:
    loader = jinja2.PackageLoader("raypack.examine", "views")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"number": "{:,}".format, "percent": figures.percent, "printable": printable}
    environment.filters["amount"] = amount
    return environment.get_template(name)


def render_plan(name: str, plan: dict[str, Any]) -> str:
    """A mixture's plan, as `describe_plan` gives it."""
    return _template("mixture.html").render(name=name, plan=plan)


def render_comparison(comparison: Any) -> str:
    """Two datasets side by side, from the result of `diff`."""
    return _template("diff.html").render(name="A: {} and B: {}".format(*comparison.names), comparison=comparison)


def render_page(dataset: StoredDataset) -> str:
    shape, counts = dataset.shape, dataset.counts
    sample = Source(dataset).sample(PICTURED_ROWS) if dataset.shards else pa.table({})
    rows = [segments(sample.slice(row, 1), shape, tokenizers_of(dataset), dataset.seed) for row in range(len(sample))]
    fields = [
        {
            "field": field,
            "longest": field.longest(field.length),
            "counts": counts.of(field.name),
            "account": figures.token_account(counts.of(field.name)),
            "histogram": _histogram(counts.of(field.name), field, shape),
            "picture": _picture(rows, field),
        }
        for field in shape.fields
    ]
    timings = dataset.folder.read_json(TIMINGS) or {}
    return _template("page.html").render(
        name=str(dataset.folder),
        manifest=dataset.header,
        counts=counts,
        shards=len(dataset.shards),
        stored=figures.size(sum(shard.bytes for shard in dataset.shards)),
        fill=figures.fill(*counts.fields.values()),
        rows_in_words=figures.rows_in_words(dataset),
        form_in_words=figures.form_in_words(dataset),
        records=figures.record_account(counts),
        fields=fields,
        legend=figures.objective_legend(shape),
        classes=figures.class_lines(shape),
        warnings=finding_lines(dataset.header),
        fill_bands=_fill_bands(dataset),
        decoded=rows[:DECODED_ROWS],
        seconds={stage: seconds for stage, seconds in timings.items() if isinstance(seconds, int | float)},
    )


def _histogram(tokens: TokenCounts, field: Field, shape: Shape) -> dict[str, Any]:
    """Positions in percent on a logarithmic axis. A bar's area is its examples."""
    bars = figures.bars(tokens.lengths, octaves=False)
    low = math.floor(math.log2(max(min((bar.least for bar in bars), default=1), 1)))
    low = min(low, math.floor(math.log2(field.length)))
    high = math.ceil(math.log2(max([field.longest(field.length), *(bar.most for bar in bars)]) + 2))

    def x(length: int) -> float:
        return 100 * (math.log2(max(length, 1)) - low) / (high - low)

    density = [bar.examples / max(x(bar.most + 1) - x(bar.least), 1e-3) for bar in bars]
    return {
        "bars": [
            {"bar": bar, "x": x(bar.least), "width": x(bar.most + 1) - x(bar.least), "height": 100 * d / max(density)}
            for bar, d in zip(bars, density, strict=True)
        ],
        "ticks": [(x(2**power), 2**power) for power in range(low, high + 1, 1 + (high - low) // 12)],
        "buckets": [x(width + 1) for width in shape.bucket_widths if 2**low <= width < field.length],
        "cut": x(field.longest(field.length) + 1),
    }


def _picture(rows: list[list[Segment]], field: Field) -> list[list[tuple[int, Passage]]]:
    return [
        [(number, passage) for number, segment in enumerate(row) for passage in segment.passages[field.name]]
        for row in rows
    ]


def _fill_bands(dataset: StoredDataset) -> dict[str, int]:
    """Rows by how full they are, in shards from all over the dataset."""
    bands, shape = dict.fromkeys(FILL_BANDS, 0), dataset.shape
    needed = {"batch_id", *(field.column("seq_lengths") for field in shape.fields)}
    names = {
        column.name: column.original_of or column.name
        for column in columns_of(shape, dataset.form)
        if not column.derived
    }
    stored = {name: compact for name, compact in names.items() if compact in needed}
    for shard in dataset.shards[:: max(1, len(dataset.shards) // FILL_SHARDS)]:
        table = ShardReader(dataset.folder, shard).read(columns=list(stored)).rename_columns(list(stored.values()))
        used = sum(cell_lengths(field, table).sums() for field in shape.sequences)
        for share in np.divide(used, sum(row_widths(shape, field, table) for field in shape.sequences)):
            bands[next(band for band, least in FILL_BANDS.items() if share >= least)] += 1
    return bands
