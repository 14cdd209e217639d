"""`raypack verify`: the checks of a dataset's rows, and of the files that its job left beside them."""

from collections.abc import Iterator

from raypack.job.output.ownership import tokenizer_files
from raypack.job.stored import read_inputs, tokenizers_of
from raypack.store.manifest import INPUTS, StoredDataset
from raypack.store.verify import row_problems


def problems(dataset: StoredDataset) -> Iterator[str]:
    """All that is wrong, in words."""
    names = set(dataset.folder.sizes())
    yield from (f"{name} is missing" for name in sorted({INPUTS, *tokenizer_files(dataset.header)} - names))
    if INPUTS in names and read_inputs(dataset.folder) is None:
        yield f"{INPUTS} cannot be read"
    if tokenizer_files(dataset.header) <= names:
        for key, tokenizer in tokenizers_of(dataset).items():
            if tokenizer.fingerprint != dataset.header["tokenizers"][key]["fingerprint"]:
                yield f"the files in _{key}/ are not those that were saved"
    yield from row_problems(dataset)
