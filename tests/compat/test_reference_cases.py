"""cases.json holds what the original libraries returned. Each case names its source."""

import builtins
import json
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import PackedSequence

from raypack.compat import bandit_nmt, claf, paccmann, t2t, texar

CASES = {case["id"]: case for case in json.loads(Path(__file__).with_name("cases.json").read_text())}

# What stands in place of each result that is marked "correct".
CORRECTED = {
    "claf-level4-untouched": torch.tensor([[[[1, 0], [2, 3]]], [[[4, 0], [0, 0]]]]),
    "claf-empty-row": torch.tensor([[1], [0]]),
    "claf-floats-truncated": torch.tensor([[1.75, -2.5], [0.5, 0.0]]),
    "claf-token-type-nested": "int",
    "claf-pad-value-not-forwarded": {
        "features": {"nested": {"word": torch.tensor([[1, 2], [3, 7]])}, "flat": torch.tensor([[1, 2], [3, 7]])},
        "labels": {},
    },
    "claf-nested-labels-float": {"features": {}, "labels": {"span": torch.tensor([[1, 2], [3, 4]])}},
    "claf-skip-keys-unused": {"features": {"text": ["a", "b"]}, "labels": {}},
    "claf-featlabel-ignores-pad-value": {"features": {"x": {"word": torch.tensor([[1, 2], [3, 7]])}}, "labels": {}},
    "texar-paired-discard-both": {
        "source_text": [["a", "<EOS>", ""], ["b", "<EOS>", ""]],
        "source_text_ids": torch.tensor([[4, 2, 0], [5, 2, 0]]),
        "source_length": torch.tensor([2, 2]),
        "target_text": [["<BOS>", "b", "<EOS>", ""], ["<BOS>", "b", "b", "<EOS>"]],
        "target_text_ids": torch.tensor([[1, 5, 2, 0], [1, 5, 5, 2]]),
        "target_length": torch.tensor([3, 4]),
    },
    "texar-record-float-sequence": {"f": torch.tensor([[1.5, 2.5], [0.5, 0.0]])},
    "bandit_nmt-past-end": {"raises": "IndexError"},
    "bandit_nmt-train-variant-crash": CASES["bandit_nmt-train-upstream"]["expected"],
}


def decoded(value):
    if isinstance(value, list):
        return [decoded(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"])).reshape(value["shape"])
    if "ndarray" in value:
        return np.array(value["ndarray"], dtype=value["dtype"]).reshape(value["shape"])
    return {key: decoded(item) for key, item in value.items()}


def encoded(value):
    if isinstance(value, torch.Tensor):
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    if isinstance(value, np.ndarray):
        dtype = "str" if value.dtype.kind == "U" else value.dtype.name
        return {"ndarray": value.tolist(), "dtype": dtype, "shape": list(value.shape)}
    if isinstance(value, PackedSequence):
        return encoded({"data": value.data, "batch_sizes": value.batch_sizes})
    if isinstance(value, dict | texar.Batch):
        return {key: encoded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [encoded(item) for item in value]
    return value.__name__ if isinstance(value, type) else value


def run_paccmann(function, args, write):
    return getattr(paccmann, function)(**args, **({} if function == "collate_fn" else {"device": "cpu"}))


def run_claf(function, args, write):
    if "init" not in args:
        return getattr(claf, function)(**args)
    return vars(getattr(claf, function.removesuffix(".__call__"))(**args.pop("init"))(**args))


def run_texar(function, args, write):
    def with_files(entry):
        if isinstance(entry, list):
            return [with_files(item) for item in entry]
        names = {"lines": "files", "vocab": "vocab_file"}
        return {names.get(key, key): write(value) if key in names else value for key, value in entry.items()}

    if function == "Vocab":
        vocab = texar.Vocab(write(args["vocab"]))
        return {
            "size": vocab.size,
            "special_tokens": vocab.special_tokens,
            "special_ids": [vocab.pad_token_id, vocab.bos_token_id, vocab.eos_token_id, vocab.unk_token_id],
            "map_tokens_to_ids_py": vocab.map_tokens_to_ids_py(args["tokens"]),
            "map_ids_to_tokens_py": vocab.map_ids_to_tokens_py(args["ids"]),
        }
    if "hparams" in args:
        hparams = {key: with_files(entry) for key, entry in args["hparams"].items()}
        (batch,) = getattr(texar, function.removesuffix(".collate"))(hparams | {"shuffle": False})
        return batch
    if function == "RecordData.collate":
        examples = args.pop("examples")
        return texar.RecordData({"dataset": args}).collate(examples)
    if function == "bucket_by_sequence_length":
        records = [{"ids": ids} for ids in args.pop("elements")]
        args["dataset"] = {"feature_original_types": {"ids": ["int64", "FixedLenSequenceFeature"]}}
        args |= {"shuffle": False, "bucket_length_fn": lambda fields: len(fields["ids"])}
        return [batch.ids.tolist() for batch in texar.RecordData(args, data_source=records)]
    return {
        "padded_batch": texar.padded_batch,
        "ParallelData.collate": texar.collate_id_pairs,
        "MockDataBase.collate": texar.collate_numbers_strings,
        "CustomData.collate": texar.collate_text,
    }[function](**args)


def run_bandit_nmt(function, args, write):
    dataset = bandit_nmt.Dataset(**args.pop("init"))
    if function == "Dataset.shuffle":
        random.seed(args["python_random_seed"])
        dataset.shuffle()
        return {"src": dataset.src, "tgt": dataset.tgt, "pos": dataset.pos}
    return dataset if function == "Dataset.__init__" else getattr(dataset, function.removeprefix("Dataset."))(**args)


def run_t2t(function, args, write):
    return list(getattr(t2t, function.split()[0])(**args))


@pytest.mark.parametrize("name", CASES)
def test_reference_case(name, write):
    case = CASES[name]
    expected = encoded(CORRECTED[name]) if case.get("recommend") == "correct" else case["expected"]
    torch.manual_seed(case.get("torch_manual_seed", 0))
    run = globals()[f"run_{case['library']}"]
    if isinstance(expected, dict) and "raises" in expected:
        with pytest.raises(getattr(builtins, expected["raises"], t2t.InvalidArgument)):
            run(case["function"], decoded(case["args"]), write)
    else:
        assert encoded(run(case["function"], decoded(case["args"]), write)) == expected
