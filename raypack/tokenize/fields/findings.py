"""Collects the bad records and the findings that a stage meets in a chunk."""

from collections.abc import Collection
from dataclasses import dataclass, field

from raypack.core.chunk import Examples, Records
from raypack.core.findings import RECORD_LOSSES, with_allow_advice

Problems = dict[int, str]  # the first thing wrong with each bad record, by its index


@dataclass
class Findings:
    """The bad records and findings of one chunk."""

    allow: Collection[str] = ()
    quiet: frozenset[tuple[str, str]] = frozenset()  # the fields and kinds that the config says are meant
    problems: Problems = field(default_factory=dict)
    _counted: dict[str, dict[int, str]] = field(default_factory=dict)  # of records that stay: by kind, then by record

    def add(self, name: str, index: int, kind: str, words: str) -> None:
        """Notes a finding in a record's field. For `special_text`, the words are just the token."""
        if (name, kind) in self.quiet:
            return
        if kind == "special_text":
            words = (
                f"its text spells {words}, which becomes ordinary tokens. For the special token, list it in "
                "tokenizer.allow_special or set tokenizer.special_text: token. If it is text, set special_text: text."
            )
        if kind in RECORD_LOSSES and kind not in self.allow:
            self.problems.setdefault(index, with_allow_advice(kind, f"field {name}: {words}"))
        else:
            self._counted.setdefault(kind, {}).setdefault(index, f"field {name}: {words}")

    def report(self, records: Records | Examples) -> None:
        """Rejects the bad records, and counts the findings in the others."""
        origin = records.origin
        if bad := sorted(self.problems):
            origin.reject(origin.locate(records.ids[bad].tolist()), [self.problems[index] for index in bad])
        for kind, messages in self._counted.items():
            if good := messages.keys() - self.problems.keys():
                origin.warn(kind, len(good), int(records.ids[min(good)]), messages[min(good)])
