"""The settings of fill-in-the-middle. It cuts text, so `tokenize/fields/infill.py` does the work."""

from dataclasses import dataclass

from raypack.core.field import Field
from raypack.objectives.setup import NamedObjective, ObjectiveSetup

USUAL_RATE = 0.5
# Before the prefix, the suffix and the middle.
MARKERS = (
    *(
        tuple(form.format(part) for part in ("prefix", "suffix", "middle"))
        for form in ("<fim_{}>", "<|fim_{}|>", "<fim-{}>")
    ),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),
    ("<PRE>", "<SUF>", "<MID>"),
    ("▁<PRE>", "▁<SUF>", "▁<MID>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
)
END_MARKERS = {"<PRE>": "<EOT>", "▁<PRE>": "▁<EOT>"}  # Code Llama ends the middle with a token of its own


@dataclass(frozen=True)
class Infill(NamedObjective):
    """A share of the documents have their middle moved to their end, and are then trained on as any text is."""

    name = "infill"
    roles = ("causal",)
    own_keys = ("spm_rate",)
    excluded_keys = ("prompt", "labels", "loss_mask", "pair")
    rewrites_text = True

    rate: float
    spm_rate: float
    tokens: tuple[int, ...]  # before the prefix, the suffix and the middle
    seed: int
    limit: int | None = None  # longer documents are divided first
    end_token: int | None = None  # ends a rearranged document, in place of the field's end marker

    @classmethod
    def resolve(cls, setup: ObjectiveSetup) -> Field:
        setup.require_room(own_tokens=3)
        setup.require_only_field()
        count = 4 if len(setup.asked.tokens) == 4 else 3
        usual = [(*marker, END_MARKERS[marker[0]]) for marker in MARKERS if marker[0] in END_MARKERS] + list(MARKERS)
        markers = setup.find_tokens(
            "markers for the prefix, suffix and middle", count if setup.asked.tokens else None, usual
        )
        limit = setup.cells if setup.field.too_long == "split" else None
        objective = cls(
            setup.asked.rate or USUAL_RATE, setup.asked.spm_rate, markers[:3], setup.seed, limit, *markers[3:]
        )
        return setup.field_with(objective, markers)

    @property
    def reserved_ids(self) -> tuple[int, ...]:
        return self.tokens if self.end_token is None else (*self.tokens, self.end_token)
