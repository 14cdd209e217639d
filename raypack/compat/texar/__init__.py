"""Texar-PyTorch's vocabulary, batches and datasets."""

from raypack.compat.texar.batch import Batch, collate_id_pairs, collate_numbers_strings, collate_text, padded_batch
from raypack.compat.texar.data import MonoTextData, MultiAlignedData, PairedTextData, RecordData, ScalarData
from raypack.compat.texar.vocab import Vocab

__all__ = [
    "Batch",
    "MonoTextData",
    "MultiAlignedData",
    "PairedTextData",
    "RecordData",
    "ScalarData",
    "Vocab",
    "collate_id_pairs",
    "collate_numbers_strings",
    "collate_text",
    "padded_batch",
]
