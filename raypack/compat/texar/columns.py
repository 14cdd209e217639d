"""The three kinds of entry in a Texar dataset. Each reads its examples, with None for one discarded, and collates."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch

from raypack.compat.rows import integers, joined, longest
from raypack.compat.texar.batch import width_of
from raypack.compat.texar.vocab import Vocab
from raypack.transform.padding import pad, pad_flat

_ANY_ENTRY: dict[str, Any] = {"other_transformations": (), "data_name": None}
TEXT = _ANY_ENTRY | {
    "files": (),
    "vocab_file": None,
    "delimiter": None,
    "max_seq_length": None,
    "length_filter_mode": "truncate",
    "pad_to_max_seq_length": False,
    "bos_token": "<BOS>",
    "eos_token": "<EOS>",
}
SCALAR = _ANY_ENTRY | {"files": (), "data_type": "int"}
RECORD: dict[str, Any] = _ANY_ENTRY | {"records": (), "feature_original_types": {}}

SCALAR_TYPES = {"int": "int32", "float": "float32"} | {name: name for name in ("int32", "int64", "float32", "float64")}


def with_defaults(hparams: Mapping[str, Any] | None, defaults: Mapping[str, Any]) -> dict[str, Any]:
    given = dict((hparams or {}).items())
    for key in given:
        if key not in defaults:
            nearest = get_close_matches(key, list(defaults), n=1)
            hint = f"Did you mean {nearest[0]}?" if nearest else f"It takes {', '.join(defaults)}."
            raise ValueError(f"the drop-in has no hparam {key}. {hint}")
    return {**defaults, **given}


class TextColumn:
    """A column of text, which is split into words and looked up in a vocabulary."""

    def __init__(self, hparams: dict[str, Any], bucketed: bool, vocab: Vocab | None = None) -> None:
        if hparams["length_filter_mode"] not in ("truncate", "discard"):
            raise ValueError(f"length_filter_mode must be truncate or discard, not {hparams['length_filter_mode']}")
        if vocab is None and not hparams["vocab_file"]:
            raise ValueError("a text dataset needs a vocab_file")
        self.hparams = hparams
        bos, eos, limit = hparams["bos_token"], hparams["eos_token"], hparams["max_seq_length"]
        self.vocab = vocab or Vocab(hparams["vocab_file"], bos_token=bos or "<BOS>", eos_token=eos or "<EOS>")
        self.names = [_prefixed(hparams, name) for name in ("text", "text_ids", "length")]
        # The original pads to any limit, which would undo what buckets are for.
        fixed = limit is not None and (hparams["pad_to_max_seq_length"] or not bucketed)
        self.width = limit + bool(bos) + bool(eos) if fixed else None

    def read(self) -> list[Any]:
        return [self._example(line) for _, line in _lines(self.hparams["files"])]

    def collate(self, examples: Sequence[Sequence[str]]) -> list[Any]:
        lengths = list(map(len, examples))
        counts = integers(lengths)
        width = width_of(counts, self.width)
        ids = pad_flat(self.vocab.ids_of(*examples), counts, width, self.vocab.pad_token_id)
        blanks = [""] * width
        text = [blanks.copy() for _ in lengths]
        for row, tokens, length in zip(text, examples, lengths, strict=True):
            row[:length] = tokens
        return [text, torch.from_numpy(ids), torch.from_numpy(counts)]

    def _example(self, line: str) -> Any:
        hparams = self.hparams
        tokens = list(line) if hparams["delimiter"] == "" or not line else line.split(hparams["delimiter"])
        kept = tokens[: hparams["max_seq_length"]]
        if len(kept) < len(tokens) and hparams["length_filter_mode"] == "discard":
            return None
        bos, eos = ([marker] if marker else [] for marker in (hparams["bos_token"], hparams["eos_token"]))
        return _transformed(bos + kept + eos, hparams)


class ScalarColumn:
    """A column with one number for each example."""

    def __init__(self, hparams: dict[str, Any]) -> None:
        if hparams["data_type"] not in SCALAR_TYPES:
            raise ValueError(f"data_type must be one of {', '.join(SCALAR_TYPES)}, not {hparams['data_type']}")
        self.hparams = hparams
        self.dtype = np.dtype(SCALAR_TYPES[hparams["data_type"]])
        self.names = [hparams["data_name"] or "data"]

    def read(self) -> list[Any]:
        examples = []
        for place, line in _lines(self.hparams["files"]):
            try:
                number = self.dtype.type(line.strip()).item()
            except (ValueError, OverflowError):
                raise ValueError(f"{place}: {line!r} is no {self.dtype}. Mend it, or change data_type.") from None
            examples.append(_transformed(number, self.hparams))
        return examples

    def collate(self, examples: Sequence[float]) -> list[Any]:
        return [torch.from_numpy(np.array(examples, dtype=self.dtype))]


class RecordColumn:
    """A column of dicts of features."""

    def __init__(self, hparams: dict[str, Any]) -> None:
        self.hparams = hparams
        self.features = {
            name: _feature(name, *declared) for name, declared in hparams["feature_original_types"].items()
        }
        if not self.features:
            raise ValueError("a record dataset needs feature_original_types")
        self.names = [_prefixed(hparams, name) for name in self.features]

    def read(self) -> list[Any]:
        return [_transformed(record, self.hparams) for record in self.hparams["records"]]

    def collate(self, examples: Sequence[Mapping[str, Any]]) -> list[Any]:
        columns: list[Any] = []
        for name, (dtype, method) in self.features.items():
            values = [example[name] for example in examples]
            if method == "list":
                columns.append(values)
            elif method == "pad":
                rows = joined(values)
                # Padded integers are int64, as in the original.
                padded = pad(rows, longest(rows), dtype=np.int64 if dtype.kind in "iu" else dtype)
                columns.append(torch.from_numpy(padded))
            else:
                stacked = np.array(values, dtype=dtype)
                columns.append(stacked if dtype.kind in "SU" else torch.from_numpy(stacked))
        return columns


Column = TextColumn | ScalarColumn | RecordColumn


def _feature(name: str, dtype: Any, kind: str = "FixedLenFeature", shape: Any = ()) -> tuple[np.dtype[Any], str]:
    """The feature's type, and whether it is stacked, padded or left as a list."""
    methods = {"FixedLenFeature": "stack", "FixedLenSequenceFeature": "pad", "VarLenFeature": "list"}
    if kind not in methods:
        raise ValueError(f"feature {name}: the kind must be one of {', '.join(methods)}, not {kind}")
    if isinstance(dtype, str | torch.dtype):
        dtype = str(dtype).rpartition(".")[2].replace("string", "str")  # also "tf.int64" and torch.int64
    dtype = np.dtype(SCALAR_TYPES.get(dtype, dtype))
    open_ended = isinstance(shape, list | tuple) and len(shape) > 0 and shape[0] is None
    method = "pad" if open_ended and kind != "VarLenFeature" else methods[kind]
    if method == "pad" and dtype.kind in "SU":
        raise ValueError(f"feature {name}: strings cannot be padded. Declare it a VarLenFeature.")
    return dtype, method


def _prefixed(hparams: dict[str, Any], name: str) -> str:
    return f"{hparams['data_name']}_{name}" if hparams["data_name"] else name


def _transformed(example: Any, hparams: dict[str, Any]) -> Any:
    for transformation in hparams["other_transformations"]:
        example = transformation(example)
    return example


def _lines(files: str | os.PathLike[str] | Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each line's place and text. Only a line feed ends a line, so a stray carriage return cannot misalign files."""
    paths = [files] if isinstance(files, str | os.PathLike) else files
    for file in paths:
        with open(file, encoding="utf-8-sig", newline="\n") as lines:
            for number, line in enumerate(lines, start=1):
                yield f"{file}, line {number}", line.rstrip("\r\n")
