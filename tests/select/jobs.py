"""Small jobs on lists of ids, in the working directory."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from raypack.write.commit import Results
from tests.samples import examples_of, stored_rows, write_jsonl


def job(records=None, source=None, **settings):
    """Records are written to in.jsonl. About 15 make a chunk."""
    if records is not None:
        write_jsonl(Path("in.jsonl"), records)
    base = {"fields": {"ids": {"kind": "tokens"}}, "layout": {"length": 16}, "output": {"path": "out"}}
    return base | {"input": {"paths": "in.jsonl"} | (source or {}), "chunk_mb": 0.0003} | settings


def numbered(count):
    return [{"ids": [100 + number, 1]} for number in range(count)]


def written(folder="out"):
    """The examples in the order of their ids."""
    return list(examples_of(stored_rows(folder)).values())


class Killed(BaseException):
    pass


@contextmanager
def after_chunks(count, action):
    """Calls `action` once the job has written so many shards."""
    add, left = Results.add, iter(range(count - 1, -1, -1))

    def adding(results, receipt):
        add(results, receipt)
        if receipt.key not in results.plan.kept and next(left, None) == 0:
            action()

    with mock.patch.object(Results, "add", adding):
        yield


def kill():
    raise Killed


@contextmanager
def killed_after(count):
    with after_chunks(count, kill), pytest.raises(Killed):
        yield
