"""Checks how segments share rows, how rows share batches, and how wide a batch is."""

from itertools import groupby

from tests.random_jobs.checks.rows import same
from tests.random_jobs.reference.fields import sequence_fields
from tests.random_jobs.reference.packing import best_fit, first_fit
from tests.random_jobs.reference.tensors import cells, round_up, width_multiple


def check_layout(dataset):
    settings = dataset.job.settings
    layout, fields = settings["layout"], sequence_fields(settings)
    most_segments = 1 if layout["mode"] == "pad" else layout.get("max_segments", 1000)
    for row in dataset.rows:
        assert 1 <= len(row.segments) <= most_segments
        assert all(_filled(field, row.segments) <= field.setting("length") for field in fields)
    for rows in dataset.shards:
        if "bucket" in settings:
            for _, batch in groupby(rows, lambda row: row.batch):
                _check_batch(settings, list(batch))
        elif layout["mode"] == "pad" and settings.get("shuffle") is False:
            order = [_key(row.segments[0]) for row in rows]
            same("the order without shuffling", order, sorted(order))
        elif layout["mode"] == "pack" and fields[0].objective != "spans":
            _check_packing(fields, rows, layout.get("algorithm", "auto"), most_segments)


def _key(segment):
    return segment.id, segment.offset


def _filled(field, segments):
    return sum(cells(field, segment)[0] for segment in segments)


def _check_packing(fields, rows, algorithm, most_segments):
    segments = sorted((segment for row in rows for segment in row.segments), key=_key)
    sizes = [[cells(field, segment)[0] for field in fields] for segment in segments]
    capacities = [field.setting("length") for field in fields]
    if algorithm in ("first_fit", "concat"):
        actual = sorted(sorted(map(_key, row.segments)) for row in rows)
        if algorithm == "first_fit":
            expected = [[_key(segments[index]) for index in row] for row in first_fit(sizes, capacities, most_segments)]
            same("the rows of first fit", actual, expected)
        else:
            same("the order under concat", [key for row in actual for key in row], list(map(_key, segments)))
            for row in sorted(rows, key=lambda row: _key(row.segments[0]))[:-1]:
                assert _filled(fields[0], row.segments) == capacities[0] or len(row.segments) == most_segments
    elif len(fields) == 1 and most_segments > len(segments):
        fewest = len(best_fit(sizes, capacities, most_segments))
        assert len(rows) == fewest if algorithm == "best_fit" else len(rows) <= fewest, f"best fit takes {fewest} rows"


def _bucket_width(settings, segments):
    """The width of the narrowest bucket that holds the longest field of these segments."""
    fields = sequence_fields(settings)
    length = max(field.setting("length") for field in fields)
    automatic = [round_up(length // 4, width_multiple(fields[0]))] * (
        length >= 64 and settings["layout"]["mode"] == "pack"
    )
    longest = max(size for field in fields for segment in segments for size in cells(field, segment))
    return min(width for width in [*settings["bucket"].get("boundaries", automatic), length] if width >= longest)


def _check_batch(settings, rows):
    bucket, fields = settings["bucket"], sequence_fields(settings)
    assert len(rows) <= bucket.get("batch_size", len(rows))
    if settings["layout"].get("algorithm") == "concat":  # a piece stays in the bucket of its whole example
        return
    widths = {_bucket_width(settings, [segment]) for row in rows for segment in row.segments}
    assert len(widths) == 1, f"a batch mixes the buckets {widths}"
    for field in fields:
        width = batch_width(field, [row.segments for row in rows])
        assert len(rows) * width <= bucket.get("max_tokens", len(rows) * width), "a batch is over max_tokens"
    if bucket.get("longest_first"):
        lengths = [_filled(fields[0], row.segments) for row in rows]
        same("the lengths under longest_first", lengths, sorted(lengths, reverse=True))


def batch_width(field, rows):
    """The width of a field's tensors, in a batch whose rows are these lists of segments."""
    settings, length = field.job, field.setting("length")
    bucketed, packed = "bucket" in settings, field.setting("mode") == "pack"
    if field.setting("pad_to", "longest" if bucketed and not packed else "length") == "longest":
        width = max(_filled(field, row) for row in rows)
    else:
        width = _bucket_width(settings, rows[0]) if bucketed and packed else length
    return min(round_up(width, width_multiple(field)), length)
