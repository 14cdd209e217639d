"""Checks that a written dataset holds the reference's examples, each where `locate` says it came from."""

import json
import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import pyarrow.parquet as pq

import raypack
from tests.random_jobs.case import Job
from tests.random_jobs.checks.rows import check_row, same
from tests.random_jobs.reference.examples import split
from tests.random_jobs.reference.fields import IGNORE, Token, sequence_fields
from tests.random_jobs.reference.objectives import undo_infill
from tests.random_jobs.reference.tensors import Segment


@dataclass
class Row:
    """A stored row, with the reference's tokens for the examples that it names."""

    source: str
    segments: list[Segment]
    batch: int | None


@dataclass
class Dataset:
    """A dataset whose examples have been checked."""

    job: Job
    shards: list[list[Row]]
    examples: dict  # the reference's, by id

    @property
    def rows(self):
        return [row for shard in self.shards for row in shard]


def check_datasets(job, outcomes):
    """Gives the dataset for training and, if there is one, that for validation."""
    validation = job.settings["output"].get("validation")
    folders = [job.output] + [job.output + "-validation"] * bool(validation)
    stored = [_read_shards(Path(folder)) for folder in folders]
    ids = [sorted({number for shard in shards for row in shard for number in row["example_ids"]}) for shards in stored]
    places = [
        place
        for folder, numbers in zip(folders, ids, strict=True)
        if numbers
        for place in raypack.locate(folder, [numbers])
    ]
    examples = _match_examples(places, outcomes, held_out=ids[1] if validation else [])
    sources = {place["example_id"]: place["source"] for place in places}
    if validation:
        sides = [{examples[number].split_key for number in side} for side in ids]
        assert not sides[0] & sides[1], "one prompt or text is on both sides of the split"
    return [_check_contents(job, shards, examples, sources) for shards in stored]


def _read_shards(folder):
    paths = [shard["path"] for shard in json.loads((folder / "_manifest.json").read_bytes())["shards"]]
    same("the Parquet files in the folder", sorted(path.name for path in folder.glob("*.parquet")), sorted(paths))
    return [pq.ParquetFile(folder / path).read(use_threads=False).to_pylist() for path in paths]


def _match_examples(places, outcomes, held_out):
    """Gives the reference's example for each id. A record's ids are those of its first pass, then of its second."""
    ids_at, examples, first_passes = defaultdict(list), {}, []
    for place in sorted(places, key=lambda place: place["example_id"]):
        ids_at[place["source"], place["file"], int(re.findall(r"\d+", place["place"])[-1])].append(place["example_id"])
    for outcome in outcomes:
        ids = ids_at.pop((outcome.source["name"], outcome.file, outcome.place), [])
        repeat, first_pass = outcome.source.get("repeat", 1), dict(zip(ids, outcome.examples, strict=False))
        repeated = [example for number, example in first_pass.items() if number not in held_out]
        allowed = [
            outcome.examples + repeated * (passes - 1) if passes else []
            for passes in (math.floor(repeat), math.ceil(repeat))
        ]
        sizes = [len(option) for option in allowed]
        assert len(ids) in sizes, f"{outcome.file}:{outcome.place} gave {len(ids)} examples, and not {sizes}"
        examples |= zip(ids, allowed[sizes.index(len(ids))], strict=True)
        first_passes += first_pass
    assert not ids_at, f"there is no record at {list(ids_at)}"
    assert len(examples) == len(places), "two examples share an id"
    assert first_passes == sorted(first_passes), "the example ids do not rise with the input"
    return examples


def _check_contents(job, shards, examples, sources):
    fields, pieces = sequence_fields(job.settings), defaultdict(dict)
    for row in (row for shard in shards for row in shard):
        row.setdefault("example_offsets", [0] * len(row["example_ids"]))
        for index, (number, offset) in enumerate(zip(row["example_ids"], row["example_offsets"], strict=True)):
            assert offset not in pieces[number], f"example {number} is stored twice"
            pieces[number][offset] = row, index
    segments = {
        (number, segment.offset): segment
        for number, stored in pieces.items()
        for segment in _segments(fields, number, examples[number], dict(sorted(stored.items())))
    }
    checked = [[] for _ in shards]
    for rows, shard in zip(checked, shards, strict=True):
        for row in shard:
            members = [segments[key] for key in zip(row["example_ids"], row["example_offsets"], strict=True)]
            if job.settings["output"].get("form") == "tensors":
                check_row(job.settings, row, members, shift=job.settings["transform"].get("shift"))
            else:
                _check_compact_row(fields, row, members)
            (source,) = {sources[number] for number in row["example_ids"]}
            rows.append(Row(source, members, row.get("batch_id")))
    return Dataset(job, checked, {number: examples[number] for number in pieces})


def _segments(fields, number, example, stored):
    """An example's pieces. `stored` has the row and the index of each, by its offset."""
    field = fields[0]
    tokens = example.tokens[field.name]
    if field.setting("too_long") != "split":
        same(f"the offsets of example {number}", list(stored), [0])
        return [Segment(number, 0, example.tokens, example.values)]
    if field.objective == "infill":
        pieces = _infill_pieces(field, tokens, stored.values())
    elif field.setting("algorithm") == "concat":
        pieces = [tokens[start:stop] for start, stop in zip(stored, [*list(stored)[1:], None], strict=True)]
    else:
        pieces = split(field, tokens)
    offsets = [sum(map(len, pieces[:index])) for index in range(len(pieces))]
    same(f"the offsets of example {number}", list(stored), offsets)
    return [Segment(number, at, {field.name: piece}, example.values) for at, piece in zip(offsets, pieces, strict=True)]


def _infill_pieces(field, tokens, stored):
    """The cuts are drawn, so the stored pieces are taken as they are, once they are shown to spell the text."""
    pieces, text = [], []
    for row, index in stored:
        real = [
            token for at, token in enumerate(row["input_ids"]) if "segment_ids" not in row or row["segment_ids"][at]
        ]
        piece = real[sum(row["seq_lengths"][:index]) :][: row["seq_lengths"][index]]
        pieces.append([Token(number) for number in piece])
        text += undo_infill([token.id for token in pieces[-1] if token not in field.start + field.end])
    same("the text under infill", text, [token.id for token in tokens[len(field.start) : -1]])
    return pieces


def _check_compact_row(fields, row, segments):
    for field in fields:
        parts = [segment.tokens[field.name] for segment in segments]
        same("the stored ids", row[field.column("input_ids")], [token.id for part in parts for token in part])
        same("the stored lengths", row[field.column("seq_lengths")], [len(part) for part in parts])
        if field.has_mask:
            labels = [token.id if token.trained else IGNORE for part in parts for token in part]
            same("the stored labels", row[field.column("labels")], labels)


def check_account(manifest, outcomes, datasets):
    counts, rows, examples = manifest["counts"], datasets[0].rows, datasets[0].examples.values()
    expected = {
        "records_read": len(outcomes),
        "records_written": len(examples),
        "rows": len(rows),
        "segments": sum(len(row.segments) for row in rows),
        "tokens_written": sum(len(tokens) for row in rows for part in row.segments for tokens in part.tokens.values()),
        "tokens_truncated": sum(example.tokens_truncated for example in examples),
        "records_truncated": sum(example.tokens_truncated > 0 for example in examples),
    }
    if len(datasets) == 1 and all(outcome.source.get("repeat", 1) % 1 == 0 for outcome in outcomes):
        drops = [drop.reason for outcome in outcomes for drop in outcome.drops * outcome.source.get("repeat", 1)]
        expected["records_dropped"] = dict(Counter(drops))
    same("the account", {key: counts[key] for key in expected}, expected)
    came = counts["records_read"] + counts["records_repeated"] + counts.get("records_added", 0)
    same(
        "the balance of records",
        came - counts["records_held_out"] - sum(counts["records_dropped"].values()),
        len(examples),
    )
    went = sum(counts[f"tokens_{fate}"] for fate in ("written", "truncated", "dropped", "held_out"))
    same("the balance of tokens", went, counts["tokens_in"])
