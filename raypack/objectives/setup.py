"""What an objective is set up from, before any record is read."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from raypack.core.field import Field
from raypack.core.objective import Objective
from raypack.errors import ConfigError

if TYPE_CHECKING:
    from raypack.config.schema import ObjectiveConfig
    from raypack.tokenize import Tokenizer


@dataclass(frozen=True)
class ObjectiveSetup:
    """A field that has no objective yet, what its config asks for, and its tokenizer."""

    field: Field
    asked: "ObjectiveConfig"
    tokenizer: "Tokenizer"
    cells: int  # the most that a segment may take
    seed: int

    @property
    def key(self) -> str:
        return f"fields.{self.field.name}.objective"

    @cached_property
    def vocabulary(self) -> dict[str, int]:
        return self.tokenizer.codec().vocabulary()

    def require_room(self, own_tokens: int = 0) -> None:
        if self.cells <= self.field.markers + own_tokens:
            raise ConfigError(
                f"{self.key}: a length of {self.cells} leaves no room beside the markers. Raise layout.length."
            )

    def require_only_field(self) -> None:
        if self.field.prefix:
            raise ConfigError(
                f"{self.key}: {self.asked.name} needs the job's only sequence field. Others may be kind: value."
            )

    def find_tokens(self, what: str, count: int | None, usual: list[tuple[str, ...]]) -> tuple[int, ...]:
        """The ids of the tokens that the config names, or else of the first usual ones that the tokenizer has."""
        key, vocabulary, name = self.key, self.vocabulary, self.tokenizer.name
        tokens = self.asked.tokens or next((own for own in usual if set(own) <= vocabulary.keys()), ())
        if not tokens:
            raise ConfigError(
                f"{key}: {name} has no {what}, such as {', '.join(usual[0])}. Name its own in {key}.tokens, or add "
                "new ones with tokenizer.add_special_tokens."
            )
        if len(set(tokens)) != len(tokens) or count not in (None, len(tokens)):
            raise ConfigError(f"{key}.tokens: give {count or 'all'} different tokens as the {what}.")
        if missing := [token for token in tokens if token not in vocabulary]:
            raise ConfigError(
                f"{key}.tokens: {missing[0]!r} is no token of {name}. tokenizer.add_special_tokens adds it."
            )
        return tuple(vocabulary[token] for token in tokens)

    def field_with(self, objective: Objective, special_ids: tuple[int, ...] = ()) -> Field:
        return replace(
            self.field, objective=objective, special_ids=tuple(sorted({*self.field.special_ids, *special_ids}))
        )
