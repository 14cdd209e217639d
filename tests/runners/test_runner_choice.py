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


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "cpus"),
    [
        (None, {}, 64),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 64),
        ("0::/\n", {"cpu.max": "450000 100000\n"}, 4),
        ("0::/\n", {"cpu.max": "50000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "9900000 100000\n"}, 64),
        ("0::/pod/job:1\n", {"pod/cpu.max": "150000 50000\n", "pod/job:1/cpu.max": "800000 100000\n"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/docker/abc\n0::/\n", version_1("cpu,cpuacct", 200000), 2),
        ("2:cpuacct,cpu:/job\n", version_1("cpu", -1) | version_1("cpu/job", 600000), 6),
        ("2:cpu:/\n1:memory:/other\n", version_1("cpu", -1) | version_1("cpu/other", 100000), 64),
    ],
)
def test_cpus_are_counted_within_a_containers_quota(groups, files, cpus, tmp_path, monkeypatch):
    for name, text in (files | ({"own": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(environment, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(environment, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert environment.usable_cpus() == cpus
