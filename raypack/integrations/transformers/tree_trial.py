"""Finds out whether a model can take a prefix tree, by running it on a row that branches."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from raypack.errors import ConfigError
from raypack.integrations.transformers.tree import ATTENTIONS, REACH_SETTINGS, TreeForm, tree_forms
from raypack.integrations.transformers.trial import NEIGHBOUR, WATCHED, CausalTrial, text_config_of, tried, unwrapped

SHARED = 2  # tokens; most of a watched example has to lie after the branch
TRIED_REACH = 3  # of a window, so that most of a watched example lies beyond it
REMEDY = "Call raypack.pack without share_prefixes."
# Settings by which a model counts tokens along its row. In a tree that is not the distance along an example.
_COUNTS_ALONG_THE_ROW = re.compile(r"(.*_)?window_size|index_topk.*|floor_scale")


def tree_form_of(model: Any, max_tokens: int) -> TreeForm:
    """Raises if the model would give a tree of that many nodes other results than its examples get alone."""
    config, name = text_config_of(unwrapped(model)), type(unwrapped(model)).__name__
    if config:
        for setting, value in vars(config).items():
            is_off = setting == "floor_scale" and not getattr(config, "attn_temperature_tuning", False)
            if (
                _COUNTS_ALONG_THE_ROW.fullmatch(setting)
                and isinstance(value, int)
                and 0 < value < max_tokens
                and not is_off
            ):
                raise ConfigError(
                    f"{name} counts its {setting} of {value:,} along the row, and not along each example. {REMEDY}"
                )
    return tree_forms(config)[tried(model, _TreeTrial, "packed", None, False)]


@contextlib.contextmanager
def _short_reaches(config: Any) -> Iterator[bool]:
    """Shrinks the windows to what the trial's examples reach beyond, and says whether there is any."""
    before = {setting: reach for setting in REACH_SETTINGS.values() if (reach := getattr(config, setting, None))}
    try:
        for setting in before:
            setattr(config, setting, TRIED_REACH)
        yield bool(before)
    finally:
        for setting, reach in before.items():
            setattr(config, setting, reach)


class _TreeTrial(CausalTrial):
    """The trial of a language model on trees. Each watched example's branch comes after its neighbour's."""

    def _judge(self, alone: Tensor) -> Any:
        """Gives the index of the exact form among those of `tree_forms`."""
        config = text_config_of(self._model)
        if (attention := getattr(config, "_attn_implementation", None)) not in ATTENTIONS:
            raise ConfigError(
                f"Shared prefixes need an attention mask, which {attention} does not take. Load {self._name} with "
                f'attn_implementation="sdpa" or "flex_attention". Otherwise: {REMEDY}'
            )
        errors: list[Exception] = []
        forms = tree_forms(config)
        if alone.ndim == 3 and (form := self._exact(forms, alone, errors)) and self._reads_positions(form):
            with _short_reaches(config) as has_windows:
                shrunk = tree_forms(config)[number := forms.index(form)]
                if not has_windows or self._exact([shrunk], self._alone().float(), errors):
                    return number
        raise ConfigError(
            f"{self._name} cannot share prefixes: in a row that branches, it gives other results than for each example "
            f"alone. Convolutions, recurrent layers and ALiBi do that. {REMEDY}"
        ) from (errors[-1] if errors else None)

    def _reads_positions(self, form: TreeForm) -> bool:
        """A model that counts positions along the row is wrong, even if its present weights hardly show that."""
        inputs, _ = self._inputs(form, self._neighbours, self._watched)
        moved = inputs | {"position_ids": inputs["position_ids"] // 2}
        return not torch.equal(self._output(inputs), self._output(moved))

    def _exact(self, forms: Sequence[TreeForm], alone: Tensor, errors: list[Exception]) -> TreeForm | None:
        alone = alone.flatten(0, 1)
        spread = alone.std(dim=-1 if alone.shape[-1] > 1 else 0).mean()
        return self._first_exact([[form] for form in forms], alone, spread, self._allowed_drift(alone, spread), errors)

    def _inputs(
        self, form: Any, neighbours: Sequence[Tensor], examples: Sequence[Tensor]
    ) -> tuple[dict[str, Any], Tensor]:
        rows = zip(neighbours, examples, strict=True)
        ids = torch.stack([torch.cat([example[:SHARED], neighbour, example[SHARED:]]) for neighbour, example in rows])
        branch, nodes = SHARED + NEIGHBOUR, NEIGHBOUR + WATCHED
        positions = torch.tensor([*range(branch), *range(SHARED, WATCHED)], device=self._device).repeat(len(ids), 1)
        ends = torch.tensor([nodes] * SHARED + [branch] * NEIGHBOUR + [nodes] * (WATCHED - SHARED), device=self._device)
        dtype = self._model.get_input_embeddings().weight.dtype
        return form.arguments(ids, positions, ends, dtype), (ends == nodes).repeat(len(ids), 1)
