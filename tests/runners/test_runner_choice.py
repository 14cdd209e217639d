"""The rule of `runner: auto`, and the count of CPUs that it rests on."""

import os
import sys

import pytest

import raypack
from raypack.runners import choose as runner
from raypack.runners import environment

TENSORS = {"output": {"form": "tensors"}}


@pytest.mark.parametrize(
    ("settings", "address", "megabytes", "cpus", "chosen"),
    [
        ({}, "", 9, 8, "local"),
        ({}, "", 102, 2, "processes"),
        ({}, "local", 927, 2, "processes"),
        ({}, "", 927, 1, "local"),
        ({}, "", 10_001, 1, "ray"),
        ({}, "127.0.0.1:6379", 0, 8, "ray"),
        ({"input": {"paths": "in.jsonl", "map": "cleaning:strip"}}, "", 102, 2, "processes"),
        ({"input": "s3://bucket/in.jsonl"}, "", 102, 2, "processes"),
        ({"input": "memory://in.jsonl"}, "", 102, 2, "local"),
        ({"runner": "local"}, "127.0.0.1:6379", 10_001, 8, "local"),
        ({"runner": "processes"}, "127.0.0.1:6379", 0, 1, "processes"),
        ({"runner": "ray"}, "", 0, 8, "ray"),
        (TENSORS, "", 102, 2, "processes"),
        (TENSORS | {"transform": {"actors": 2}}, "", 0, 2, "ray"),
        (TENSORS | {"transform": {"device": "cuda"}}, "", 0, 2, "ray"),
    ],
)
def test_the_rule_in_the_manual(settings, address, megabytes, cpus, chosen, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", address)
    monkeypatch.delitem(sys.modules, "ray", raising=False)
    monkeypatch.setattr(runner, "usable_cpus", lambda: cpus)
    config = raypack.Config(tokenizer="unused", **settings)
    paths = [source.paths for source in config.sources.values()]
    assert runner.choose_runner(config, megabytes * 10**6, paths)[0] == chosen


def test_only_the_cpus_that_the_process_may_use_are_counted(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0}, raising=False)
    assert environment.usable_cpus() == 1
