"""How an objective that a job names is set up, before any record is read."""

from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Protocol

from raypack.core.field import Field, Objective
from raypack.errors import ConfigError


class ObjectiveSettings(Protocol):
    """A field's `objective` section in the config."""

    name: str
    rate: float | None
    mean_span: float
    anywhere: bool | Literal["auto"]
    spm_rate: float
    tokens: tuple[str, ...]


@dataclass(frozen=True)
class ObjectiveSetup:
    """A field that has no objective yet, what its config asks for, and what is known of its tokenizer."""

    field: Field
    asked: ObjectiveSettings
    cells: int  # the most that a segment may take
    seed: int
    tokenizer_name: str
    vocabulary: dict[str, int]
    vocab_size: int
    mask_token: str | None  # as the tokenizer's files name it

    @property
    def key(self) -> str:
        return f"fields.{self.field.name}.objective"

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
        key, vocabulary, name = self.key, self.vocabulary, self.tokenizer_name
        tokens = self.asked.tokens or next((spelling for spelling in usual if set(spelling) <= vocabulary.keys()), ())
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


@dataclass(frozen=True)
class NamedObjective(Objective):
    """An objective that a job's config can name."""

    roles: ClassVar[tuple[str, ...]]  # those that its field may have; the first is the default
    own_keys: ClassVar[tuple[str, ...]] = ()  # of `objective` in the YAML, beside name, rate and tokens
    excluded_keys: ClassVar[tuple[str, ...]] = ()  # those that its field must not set

    @classmethod
    def check(cls, asked: ObjectiveSettings) -> None:
        """Raises ValueError for settings that cannot work."""

    @classmethod
    def resolve(cls, setup: ObjectiveSetup) -> Field:
        """The field with this objective, once its tokens have been found in the tokenizer."""
        raise NotImplementedError
