"""What a run does with each thing that a folder can hold."""

from dataclasses import replace

import pytest

from raypack.errors import OutputError
from raypack.read import InputFile, Inputs, WorkItem
from raypack.read.chunks.plan import FileSpan, SourcePass
from raypack.read.inputs import InputSource
from raypack.shards.folder import Folder
from raypack.shards.shard import Shard
from raypack.write.output import Output
from raypack.write.plan import make_plans
from raypack.write.survey import Found, StoredChunk, StoredWork

SOURCE = InputSource("input")
FILES = [InputFile("input", f"/in/{number}.jsonl", 100, 5, "jsonl") for number in range(3)]
WORK = [
    WorkItem(number, SourcePass(SOURCE, 0, 0, 1.0, 0, False, 100), FileSpan(number, [(file,)], 100, False))
    for number, file in enumerate(FILES)
]
INPUTS = Inputs(FILES, [SOURCE])
HEADER = {
    "format_version": 4,
    "fingerprint_parts": {"inputs": INPUTS.fingerprint, "settings": "these"},
    "config": {},
    "tokenizers": {},
    "corrections": ["a fault"],
}
OUTPUT = Output(Folder("/out"), HEADER, INPUTS, WORK)
SHARDS = [Shard(f"part-{work:08}-000000-train.parquet", 1, 1, "", 1, 1, "", rows_checksum="rows") for work in range(3)]
NAMES = frozenset(shard.path for shard in SHARDS)
OTHER_SETTINGS = {"fingerprint_parts": HEADER["fingerprint_parts"] | {"settings": "others"}}


def stored(chunks=3, damaged=(), last_file=None, **header):
    inputs = Inputs([*FILES[:-1], FILES[-1]._replace(**last_file or {})], [SOURCE])
    held = {(work, 0): StoredChunk(SHARDS[work], "input") for work in range(chunks)}
    return StoredWork(HEADER | header, inputs, held, {(work, 0): "is missing" for work in damaged})


def dataset(**changes):
    return Found(commit=stored(**changes), files=NAMES)


def overwriting(**changes):
    return replace(dataset(**OTHER_SETTINGS), staged=stored(2, overwrite=True, beside_dataset=True, **changes))


# Each row has what was found, and then the plan without and with `overwrite`: each chunk's action, or a refusal.
TABLE = {
    "nothing": (Found(), "write write write", "write write write"),
    "other files": (Found(others=["notes.txt"]), "holds other files", "write write write"),
    "a stranger's manifest": (Found(others=["_manifest.json"]), "Remove the folder", "Remove the folder"),
    "its own input": (replace(dataset(), input_inside=SHARDS[0].path), "both input and", "both input and"),
    "unfinished": (Found(staged=stored(2)), "keep keep write", "keep keep write"),
    "unfinished, damaged": (Found(staged=stored(2, damaged=[0])), "write keep write", "write keep write"),
    "unfinished, other settings": (Found(staged=stored(2, **OTHER_SETTINGS)), "other settings", "write write write"),
    "unfinished, other input": (Found(staged=stored(2, last_file={"size": 9})), "other input", "keep verify write"),
    "unfinished, older format": (Found(staged=stored(2, format_version=2)), "write write write", "write write write"),
    "unfinished, corrected since": (Found(staged=stored(2, corrections=[])), "write write write", "write write write"),
    "a claim of another job": (Found(staged=stored(0, **OTHER_SETTINGS)), "write write write", "write write write"),
    "finished": (dataset(), "keep keep keep", "write write write"),
    "finished, damaged": (dataset(damaged=[1]), "keep write keep", "write write write"),
    "finished, touched input": (dataset(last_file={"mtime": 4}), "keep keep verify", "write write write"),
    "finished, other input": (dataset(last_file={"size": 9}), "other input", "write write write"),
    "finished, other settings": (dataset(**OTHER_SETTINGS), "other settings", "write write write"),
    "finished, corrected since": (dataset(corrections=[]), "verify verify verify", "write write write"),
    "format 3": (dataset(format_version=3), "verify verify verify", "write write write"),
    "format 3, damaged": (dataset(format_version=3, damaged=[1]), "verify write verify", "write write write"),
    "format 2, damaged": (dataset(format_version=2, damaged=[1]), "write write write", "write write write"),
    "no manifest": (Found(files=NAMES - {SHARDS[2].path}), "verify verify write", "write write write"),
    "a failed overwrite": (overwriting(), "keep keep write", "keep keep write"),
    "a failed overwrite, mended": (overwriting(last_file={"size": 9}), "other settings", "keep verify write"),
}


def outcome(output, found, overwrite):
    try:
        (plan,) = make_plans([output], [found], None, overwrite)
    except OutputError as refusal:
        return str(refusal)
    return " ".join(plan.action((work, 0)) for work in range(3))


@pytest.mark.parametrize("case", TABLE)
def test_the_plan_for_what_a_folder_holds(case):
    found, plain, with_overwrite = TABLE[case]
    assert plain in outcome(OUTPUT, found, False)
    assert with_overwrite in outcome(OUTPUT, found, True)


@pytest.mark.parametrize(("version", "actions"), [(None, "verify verify verify"), ("1", "keep keep keep")])
def test_a_map_is_verified_unless_it_has_a_version(version, actions):
    assert outcome(replace(OUTPUT, map_versions={"input": version}), dataset(), False) == actions


@pytest.mark.parametrize(
    ("found", "commits"),
    [
        (dataset(), False),
        (replace(dataset(), staged=stored(1, **OTHER_SETTINGS), files=NAMES | {"_job.json"}), False),
        (replace(dataset(), staged=stored(0), files=NAMES | {"_job.json"}), True),
        (replace(dataset(), files=NAMES | {"part-00000009-000000-train.parquet"}), True),
    ],
)
def test_a_whole_dataset_is_changed_only_to_clear_what_an_interrupted_commit_left(found, commits):
    assert make_plans([OUTPUT], [found], None, False)[0].commits == commits
