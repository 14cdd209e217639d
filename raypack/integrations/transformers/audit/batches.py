"""Finds the examples in a micro-batch that someone else's collator made."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from raypack.core.field import IGNORE
from raypack.integrations.transformers.audit.report import CannotAuditError

_LAYOUT = ("attention_mask", "position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")
_SHOWN_CHARACTERS = 300  # from each end of a run of trained or untrained tokens


@dataclass(frozen=True)
class BatchExample:
    """One example of a micro-batch."""

    row: int
    cells: slice
    columns: dict[str, Tensor]  # its part of each tensor that has an entry for each token, as a batch of one row
    targets: Tensor  # for each of its tokens but the last, the label that is predicted there

    @property
    def trained(self) -> int:
        return int((self.targets != IGNORE).sum())

    def as_batch(self) -> dict[str, Tensor]:
        """A batch that holds only this example."""
        labels = torch.nn.functional.pad(self.targets, (1, 0), value=IGNORE)[None]
        batch = self.columns | {"labels": labels, "attention_mask": torch.ones_like(labels)}
        return batch | ({"shift_labels": labels.roll(-1, 1)} if "shift_labels" in batch else {})

    def marked(self, tokenizer: Any) -> str:
        """The example's text on one line, or its ids without a tokenizer, with the trained tokens between ⟦ and ⟧."""
        tokens = zip([False, *(self.targets != IGNORE).tolist()], self.columns["input_ids"][0].tolist(), strict=True)
        runs = []
        for is_trained, cells in groupby(tokens, itemgetter(0)):
            ids = [token for _, token in cells]
            text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids))
            if len(text) > 2 * _SHOWN_CHARACTERS:
                text = f"{text[:_SHOWN_CHARACTERS]} … {text[-_SHOWN_CHARACTERS:]}"
            text = "".join(
                letter if letter.isprintable() and letter not in "⟦⟧" else ascii(letter)[1:-1] for letter in text
            )
            runs.append(f"⟦{text}⟧" if is_trained else text)
        return ("" if tokenizer else " ").join(runs)


class CollatedBatch:
    """A causal model's micro-batch, as the trainer gets it, and the examples in it.

    With `separator`, an example also ends at each token with that id.
    """

    def __init__(self, inputs: Any, separator: int | None = None) -> None:
        columns = _token_columns(inputs)
        self.inputs: Mapping[str, Any] = inputs
        self.ids = ids = columns["input_ids"]
        next_labels = torch.nn.functional.pad(columns["labels"][:, 1:], (0, 1), value=IGNORE)
        targets = columns.get("shift_labels", next_labels)
        self.trained = int((targets != IGNORE).sum())
        self.examples: list[BatchExample] = []
        self.real = torch.zeros_like(ids, dtype=torch.bool)  # false on padding
        mask, starts = _layout(inputs)
        if separator is not None:
            starts[:, 1:] |= ids[:, :-1] == separator
        for row in range(len(ids)):
            for start, stop in pairwise([*starts[row].nonzero().flatten().tolist(), ids.shape[1]]):
                cells = slice(start, stop)
                parts = {name: column[row : row + 1, cells] for name, column in columns.items()}
                example = BatchExample(row, cells, parts, targets[row, start : stop - 1])
                # Packed rows have no mask: their padding is a last, untrained run of one id, with its own positions.
                may_pad = stop == ids.shape[1] and "attention_mask" not in inputs and not example.trained
                if mask[row, start] and not (may_pad and len(ids[row, cells].unique()) == 1):
                    self.examples.append(example)
                    self.real[row, cells] = True
        trained = targets[:, :-1] != IGNORE
        both_real = self.real[:, :-1] & self.real[:, 1:]
        self.labels_across_examples = int((trained & both_real & starts[:, 1:]).sum())
        self.labels_at_padding = int((trained & ~both_real).sum())

    def training_only(self, examples: list[BatchExample]) -> dict[str, Any]:
        """A copy of the inputs with labels only for these examples."""
        predicting = torch.zeros_like(self.real)
        for example in examples:
            predicting[example.row, example.cells.start : example.cells.stop - 1] = True
        kept = {"labels": predicting.roll(1, 1), "shift_labels": predicting}
        return {
            name: value.masked_fill(~kept[name].to(value.device), IGNORE) if name in kept else value
            for name, value in self.inputs.items()
        }


def _token_columns(inputs: Any) -> dict[str, Tensor]:
    """The ids, the labels and any other tensor with an entry for each token, but for those that give the layout."""
    tensors = (
        {name: value for name, value in inputs.items() if torch.is_tensor(value)} if hasattr(inputs, "items") else {}
    )
    if "input_ids" not in tensors or "labels" not in tensors or tensors["input_ids"].ndim != 2:
        raise CannotAuditError(
            "The batches have no input_ids with labels. The audit knows next-token training, and not the losses of "
            "preference training or RL."
        )
    columns = {name: value.cpu() for name, value in tensors.items() if name not in _LAYOUT and value.ndim}
    if others := [name for name, value in columns.items() if value.shape != columns["input_ids"].shape]:
        raise CannotAuditError(f"The batches hold {', '.join(others)}, which the audit cannot divide among examples.")
    return columns


def _layout(inputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Marks the cells that the attention mask keeps, and the cells at which an example or a run of padding starts.

    >>> ids, positions = torch.tensor([[5, 6, 7, 8, 0]]), torch.tensor([[0, 1, 0, 1, 2]])
    >>> mask, starts = _layout({"input_ids": ids, "position_ids": positions, "attention_mask": (ids > 0).long()})
    >>> starts.int().tolist()
    [[1, 0, 1, 0, 1]]
    """
    given = {name: inputs[name].cpu() for name in _LAYOUT if torch.is_tensor(inputs.get(name))}
    starts = torch.zeros(inputs["input_ids"].shape, dtype=torch.bool)
    starts[:, 0] = True
    mask = given.pop("attention_mask", torch.ones_like(starts))
    if mask.shape != starts.shape:
        if not given:
            raise CannotAuditError("The attention mask is not [rows, width], and no position_ids show the examples.")
        mask = torch.ones_like(starts)
    for numbers in (mask, given.get("seq_idx", mask)):  # some collators number a row's examples in the mask
        starts[:, 1:] |= numbers[:, 1:] != numbers[:, :-1]
    if (positions := given.get("position_ids")) is not None:
        positions = positions[0] if positions.ndim == 3 else positions  # image-text models have several kinds
        starts[:, 1:] |= positions[:, 1:] <= positions[:, :-1]
    if (bounds := given.get("cu_seq_lens_q")) is not None:
        starts.view(-1)[bounds[bounds < starts.numel()].long()] = True
    return mask != 0, starts
