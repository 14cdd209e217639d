"""Texar-PyTorch's vocabulary, batches and datasets.

Against the original:

- Kept: An example beyond `pad_length` raises. Without buckets, any `max_seq_length` fixes the width.
- Corrected: Bucketing works, as in Texar-TF: `[3, 5]` means lengths 0-2, 3-4 and 5 upward. A batch is padded to its
  longest example, unless `pad_to_max_seq_length` is set. `bucket_length_fn` gets a dict of one example's fields.
- Corrected: `delimiter` always applies, and leaves no newline. Each side of a pair has its own `length_filter_mode`
  and `data_name`. Empty lines work, `bos_token=None` adds nothing, and aligned scalars take any name.
- Corrected: Padded float features keep their type. Padded integers stay int64.
- Corrected: Files of unequal length, two fields of one name and a repeated vocabulary line raise.
"""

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
