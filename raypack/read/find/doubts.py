"""Finds signs, in the names alone, that a folder or glob gives other files than the user means."""

import contextlib
import os
import re
from collections.abc import Sequence

from raypack import files
from raypack.errors import InputError
from raypack.read.find.walk import Entry, look_up, walk
from raypack.read.inputs import InputFile

MOST_NAMES = 50_000  # that are looked at; of more, an even sample is
MOST_PARTITION_LEVELS = 4

_TRAINING = {"train", "training", "trainset"}
_HELD_OUT = {"test", "tests", "testing", "testset", "valid", "validation", "val", "dev", "devset", "eval", "evaluation"}
_HELD_OUT |= {"holdout", "heldout"}
_SHARD = re.compile(r"part-\d{8}-\d{6}(-[0-9a-f]{12})?(-train|-validation)?\.parquet")
_CLUTTER = re.compile(
    r"""
    \..* | ~\$.* | .*~ | \#.*\# | .*_\$folder\$                      # hidden files, and what editors leave
    | _(SUCCESS|metadata|common_metadata|temporary|spark_metadata|_pycache__|_MACOSX|progress|tokenizer.*)
    | _(started|committed)_.* | _[^.]*\.json | _bad_records\.jsonl   # what Spark, raypack and their kin write
    | (readme|licen[cs]e|copying|notice|citation|changelog|changes|authors|dataset_card)([-_.].*)?
    | (sha\d*|md5)sums? | checksums? | makefile | dockerfile | dataset_infos?\.json | thumbs\.db | icon\r
    | .*\.(py|pyc|ipynb|sh|r|sql|ya?ml|toml|ini|cfg|jinja|log|lock|bak|swp|tmp|crc|md5|sha\d+|asc|sig|bib|cff)
    | .*\.(idx|index|metadata|model|vocab|old-\w+|png|jpe?g|gif|webp|svg|bmp|wav|mp3|flac|mp4)
    """,
    re.IGNORECASE | re.DOTALL | re.VERBOSE,
)
# The name that marks a table's folder, with the table's kind and Ray Data's reader for it.
_TABLE_MARKS = {
    "_delta_log": ("a Delta", "read_delta"),
    ".hoodie": ("a Hudi", "read_hudi"),
    "_versions": ("a Lance", "read_lance"),
    "metadata": ("an Iceberg", "read_iceberg"),
}


def may_be_data(entry: Entry) -> bool:
    """Whether a file or folder that is not read could hold records.

    >>> [may_be_data(Entry(name, False, 9)) for name in ("part-00000", "_c.jsonl", "_SUCCESS", "a.jsonl.md5")]
    [True, True, False, False]
    """
    return (entry.is_folder or entry.size != 0) and not _CLUTTER.fullmatch(entry.name)


def training_and_test(listed: Sequence[InputFile]) -> tuple[str, str] | None:
    """A training file and a held-out one, by the words in which their paths differ."""
    names = [file.name for file in listed[:: 1 + len(listed) // MOST_NAMES]]
    words = _words_in(names)
    common = set.intersection(*words) if words else set()
    marked = [(name, found - common) for name, found in zip(names, words, strict=True)]
    test = next((name for name, found in marked if found & _HELD_OUT), None)
    training = (name for name, found in marked if (found | common) & _TRAINING and not found & _HELD_OUT)
    return (first, test) if test and (first := next(training, None)) else None


def held_out_files(listed: Sequence[InputFile]) -> list[InputFile]:
    """The files whose paths mark them as a test or validation split, unless the paths of all files do."""
    words = _words_in([file.name for file in listed])
    marks = _HELD_OUT - set.intersection(*words)
    return [file for file, found in zip(listed, words, strict=True) if found & marks]


def _words_in(names: Sequence[str]) -> list[set[str]]:
    """The words of each path, below the folder that all are in."""
    shared = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 - they may be URIs
    return [set(re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name[shared:]).lower())) for name in names]


def refuse_shards(listed: Sequence[InputFile], key: str) -> None:
    shard = next(
        (file for file in listed if file.format == "parquet" and _SHARD.fullmatch(file.name.split("/")[-1])), None
    )
    if shard:
        raise InputError(
            f"{shard.name} is a raypack shard. Read as a file, each row would become one example, and lose its "
            f"boundaries and masks. In place of {key}.paths, set {key}.dataset: {shard.name.rpartition('/')[0]}"
        )


def refuse_table(folder: str, children: Sequence[Entry], options: str) -> None:
    """A table's folder keeps the files of deleted and replaced rows, and only its log says which those are."""
    for entry in children:
        if entry.is_folder and entry.name in _TABLE_MARKS and _is_table_mark(entry, options):
            kind, reader = _TABLE_MARKS[entry.name]
            raise InputError(
                f"{files.shown(folder)} is {kind} table, whose files also hold rows that were deleted. Read it with "
                f"ray.data.{reader} in a function of your own, and name that in input.ray: module:function."
            )


def refuse_table_above(folder: str, options: str) -> None:
    """Raises if the folder is a part of a table, such as a partition or Iceberg's `data`."""
    for _ in range(MOST_PARTITION_LEVELS):
        folder, _, name = folder.rpartition("/")
        if "=" not in name and name != "data":
            return
        with contextlib.suppress(OSError):  # permission to read a folder need not include the one above
            marks = (look_up(f"{folder}/{mark}", options) for mark in _TABLE_MARKS)
            refuse_table(folder, list(filter(None, marks)), options)


def _is_table_mark(entry: Entry, options: str) -> bool:
    """Two of the names are also those of ordinary folders."""
    suffix = {"metadata": ".metadata.json", "_versions": ".manifest"}.get(entry.name)
    return suffix is None or any(file.name.endswith(suffix) for file in next(walk(entry.path, options))[2])
