"""Runs the read stage as the pipeline does, pickling whatever would cross between processes."""

import pickle
from dataclasses import dataclass, field

from raypack.config.schema import Config
from raypack.core.account import Counts
from raypack.read import Selection, chunk_bytes, cut, list_inputs, plan_work, read

TINY = 0.0001  # chunk_mb: about 100 bytes


@dataclass
class Result:
    ids: list = field(default_factory=list)
    columns: dict = field(default_factory=dict)
    places: list = field(default_factory=list)
    bad: list = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    chunks: int = 0

    @property
    def text(self):
        return self.columns["text"]


def config_of(paths=None, wanted=("text",), chunk_mb="auto", seed=0, output=None, validation=0, sources=None, **source):
    return Config(
        input=sources or {"paths": paths, **source},
        tokenizer="unused",
        fields={f"field{number}": {"column": name} for number, name in enumerate(wanted)},
        chunk_mb=chunk_mb,
        seed=seed,
        output={"path": output, "validation": validation},
    )


def work_of(config):
    inputs = list_inputs(config)
    return plan_work(config, inputs, chunk_bytes(config, inputs))


def sent(value):
    return pickle.loads(pickle.dumps(value, protocol=5))


def read_all(paths=None, wanted=None, **settings):
    wanted = wanted or {"text": "text"}
    result = Result(columns={name: [] for name in wanted})
    config = config_of(paths, wanted, **settings)
    for work in work_of(config):
        for chunk in cut(sent(work)):
            records = sent(read(sent(chunk), Selection(wanted, config.sources[work.source].rename)))
            result.chunks += 1
            result.ids += records.ids.tolist()
            result.places += records.origin.locate(records.ids.tolist())
            result.bad += records.origin.bad
            result.counts.add(records.origin.counts)
            for name, column in records.columns.items():
                assert len(column) == len(records.ids)
                result.columns[name] += column if isinstance(column, list) else column.to_pylist()
    counts = result.counts
    assert counts.records_read + counts.records_repeated == len(result.ids) + counts.records_dropped.total()
    return result
