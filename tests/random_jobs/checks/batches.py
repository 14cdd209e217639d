"""Checks the batches that a Loader gives against the stored rows that they name."""

from tests.random_jobs.checks.layout import batch_width
from tests.random_jobs.checks.rows import check_row, same
from tests.random_jobs.reference.fields import sequence_fields
from tests.random_jobs.reference.tensors import trained_tokens


class BatchChecker:
    """Knows the rows of some datasets. A segment's key is its source's name, its example's id and its offset."""

    def __init__(self, datasets, options, mixed):
        self.settings = datasets[0].job.settings
        self.evaluate = options.get("evaluate", False)
        self.shift = (self.settings["transform"] | options.get("transform", {})).get("shift")
        self.segments = {}
        self._examples = {}  # the reference's, by source and id
        self.units = {}  # for each dataset, in stored order: the rows that travel together, each as a tuple of keys
        for dataset in datasets:
            units = {}
            for number, shard in enumerate(dataset.shards):
                for index, row in enumerate(shard):
                    source = dataset.job.name if mixed else row.source
                    keyed = {(source, segment.id, segment.offset): segment for segment in row.segments}
                    units.setdefault((number, index if row.batch is None else row.batch), []).append(tuple(keyed))
                    self.segments |= keyed
                    self._examples |= {(source, part.id): dataset.examples[part.id] for part in row.segments}
            self.units[dataset.job.name] = [tuple(unit) for unit in units.values()]

    def with_copies(self, examples):
        """These examples, each as its source and id, and those that `repeat` made of them."""
        originals = {id(self._examples[example]) for example in examples}
        return {key for key, example in self._examples.items() if id(example) in originals}

    def check(self, batch, sources, excluding=False):
        """Gives the batch's rows without filler, each as a tuple of keys, and what was drawn for each key."""
        columns = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in batch.items()}
        del columns["raypack:info"]
        rows, draws = [], []
        for index, ids in enumerate(columns["example_ids"]):
            row = {name: values[index] for name, values in columns.items() if isinstance(values, list)}
            offsets = row.get("example_offsets", [0] * len(ids))
            keys = [(sources[row["source_ids"]], *key) for key in zip(ids, offsets, strict=True) if key[0] != -1]
            segments = [self.segments[key] for key in keys]
            draws += zip(
                keys, check_row(self.settings, row, segments, shift=self.shift, evaluate=self.evaluate), strict=True
            )
            rows += [tuple(keys)] * bool(keys)
        # Exclusion may narrow a batch, and a piece that concat has cut no longer shows its bucket.
        if (
            rows
            and not excluding
            and not ("bucket" in self.settings and self.settings["layout"].get("algorithm") == "concat")
        ):
            for field in sequence_fields(self.settings):
                width = batch_width(field, [[self.segments[key] for key in row] for row in rows])
                same("the batch's width", len(columns[field.column("input_ids")][0]), width)
        return rows, draws

    def step_counts(self, rows):
        """The numbers that every batch of a step has, where the step holds these rows."""
        fields = sequence_fields(self.settings)
        rows = [[self.segments[key] for key in row] for row in rows]
        trained = [[count for row in rows for count in trained_tokens(field, row)] for field in fields]
        counts = {
            field.column("num_trained_tokens"): sum(numbers) for field, numbers in zip(fields, trained, strict=True)
        }
        counts["num_trained_tokens"] = sum(map(sum, trained))
        counts["num_examples"] = sum(map(any, zip(*trained, strict=True)))
        if fields[-1].role == "encoder" and not fields[-1].objective:  # the labels are the examples' own
            counts["num_examples"] = sum(map(len, rows))
            has_one_label = sum("classes" in keys for keys in self.settings["fields"].values()) == 1
            if fields[-1].setting("mode") == "pad" and has_one_label:
                counts["num_trained_tokens"] = len(rows)
        return counts

    def tokens(self, unit):
        return sum(len(tokens) for row in unit for key in row for tokens in self.segments[key].tokens.values())
