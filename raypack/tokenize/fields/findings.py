"""Collects the bad records and warnings that tokenizing finds in a chunk."""

from dataclasses import dataclass, field

from raypack.core.chunk import Records

Problems = dict[int, str]  # the first thing wrong with each bad record, by its index


@dataclass
class Findings:
    """The bad records and warnings of one chunk."""

    problems: Problems = field(default_factory=dict)
    quiet: frozenset[tuple[str, str]] = frozenset()  # the fields and kinds that the config says are meant
    _warnings: dict[str, dict[int, str]] = field(default_factory=dict)  # what may be meant: by kind, then by record

    def warn(self, name: str, index: int, kind: str, words: str) -> None:
        """Of a record in the field of that name. For `special_text`, the words are just the token."""
        if (name, kind) in self.quiet:
            return
        if kind == "special_text":
            words = (
                f"its text spells {words}, which becomes ordinary tokens. For the special token, list it in "
                "tokenizer.allow_special or set tokenizer.special_text: token. If it is text, set special_text: text."
            )
        self._warnings.setdefault(kind, {}).setdefault(index, f"field {name}: {words}")

    def report(self, records: Records) -> None:
        """Rejects the bad records, and notes the warnings about the others."""
        origin = records.origin
        if bad := sorted(self.problems):
            origin.reject(origin.locate(records.ids[bad].tolist()), [self.problems[index] for index in bad])
        for kind, warnings in self._warnings.items():
            if good := warnings.keys() - self.problems.keys():
                origin.warn(kind, len(good), int(records.ids[min(good)]), warnings[min(good)])
