"""The records that `raypack init` looks at: the first ones of files from all over the input."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from raypack.errors import ConfigError, InputError
from raypack.read import Inputs
from raypack.read.chunks.fragments import fragments_of
from raypack.read.chunks.plan import FileSpan
from raypack.read.formats.base import format_of
from raypack.read.inputs import FileSet, InputSource
from raypack.read.limits import MIB
from raypack.tokenize.chat.messages import BadChat, read_messages

T = TypeVar("T")

SAMPLED_FILES, RECORDS_OF_A_FILE = 12, 200
MOST_NESTING = 3
FLAGS = (
    "Say what to train on with --text COLUMN, --chat COLUMN, or --prompt COLUMN --answer COLUMN. For preferences, add "
    "--rejected COLUMN. For a class or a number to predict, add --label COLUMN, and for a second text --pair COLUMN."
)


class Sample:
    """Some records by column. A key inside an object is a column too, such as `input.messages`."""

    def __init__(self, records: Iterable[dict[str, Any]]) -> None:
        self.values: dict[str, list[Any]] = {}  # without empty ones
        for record in records:
            for name, value in _flattened(record, MOST_NESTING):
                self.values.setdefault(name, []).extend([] if value in (None, "", []) else [value])
        self.chats, self.texts = self.holding(_is_chat), self.holding(_is_text)

    def named(self, names: Iterable[str]) -> str | None:
        """The first of these that is a column with a value, in any case. One that is not nested comes first."""
        filled = [name for name, values in self.values.items() if values and not name.lower().startswith("meta")]
        by_name = {
            name.strip().lower().rpartition(".")[2]: name for name in sorted(filled, key=lambda name: "." not in name)
        }
        return next((by_name[name] for name in names if name in by_name), None)

    def without(self, names: Iterable[str]) -> "Sample":
        sample = Sample([])
        sample.values = {name: values for name, values in self.values.items() if name not in names}
        sample.chats, sample.texts = sample.holding(_is_chat), sample.holding(_is_text)
        return sample

    def holding(self, test: Callable[[Any], bool]) -> list[str]:
        """The columns in which most values pass the test."""
        return [name for name, values in self.values.items() if 2 * sum(map(test, values)) > len(values)]

    def ends_with_questions(self, column: str) -> bool:
        """Whether a column holds chats, none of which has an answer at its end."""
        chats = [read_messages(value) for value in self.values[column] if _is_chat(value)]
        return bool(chats) and all(chat[-1]["role"] in ("user", "system") for chat in chats)

    def question(self, problem: str) -> ConfigError:
        lines = [f"\n  {name!r}: {repr(values[0])[:60] if values else 'empty'}" for name, values in self.values.items()]
        return ConfigError(f"{problem} The columns, each with its first value, are:{''.join(lines[:40])}\n{FLAGS}")

    def lacks_header(self, known_names: Iterable[str]) -> bool:
        """Whether the row that was taken for a CSV file's header reads like the rows below it."""
        names, numeric = list(self.values), self.holding(is_number)
        is_numbered = names == list(map(str, range(len(names))))  # as pandas names columns
        if is_numbered or self.named(known_names) or not all(map(is_number, numeric)):
            return False
        if len(names) == 1 and not re.fullmatch(r"[A-Z]?[^\WA-Z]+", names[0]):
            return True
        reads_like_data = (
            name in self.values[name] or len(name.split()) > 3 or name.endswith((".", "!", "?")) for name in names
        )
        return bool(numeric) or any(reads_like_data)


def _flattened(record: Mapping[str, Any], depth: int) -> Iterator[tuple[str, Any]]:
    for name, value in record.items():
        if isinstance(value, dict) and value and depth and not _is_chat(value):
            yield from ((f"{name}.{inner}", item) for inner, item in _flattened(value, depth - 1))
        else:
            yield name, value


def _is_chat(value: Any) -> bool:
    try:
        return bool(read_messages(value))
    except BadChat:
        return False


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and any(map(str.isalpha, value)) and not is_number(value) and not _is_chat(value)


def is_number(value: Any) -> bool:
    """A number in a CSV file is a string."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?", value.strip()))
    return isinstance(value, int | float)


def spread(items: Sequence[T], most: int) -> list[T]:
    """Picks at most so many items at even distances, including the first and the last.

    >>> spread(range(10), 3)
    [0, 4, 9]
    """
    return list(items) if len(items) <= most else [items[step * (len(items) - 1) // (most - 1)] for step in range(most)]


def sample_of(inputs: Inputs, names: Sequence[str]) -> Sample:
    """The names help to find a CSV file's header below any titles."""
    source = inputs.sources[0]._replace(columns=tuple(names))
    file_sets = spread(inputs.file_sets[source.name], SAMPLED_FILES)
    if not (records := [record for file_set in file_sets for record in _first_records(file_set, source)]):
        raise InputError(f"{inputs.files[0].name} has no records.")
    return Sample(records)


def _first_records(file_set: FileSet, source: InputSource) -> list[dict[str, Any]]:
    """Samples a file's first records, leaving out those that cannot be read."""
    records: list[dict[str, Any]] = []
    for fragment in fragments_of(FileSpan(0, [file_set], 0, True), source, MIB):
        parsed = format_of(file_set[0]).parse(fragment, {"record": "record"})
        good = [record for index, record in enumerate(parsed.columns["record"]) if index not in parsed.faults]
        if parsed.faults and not good:
            raise InputError(f"{file_set[0].name}: {parsed.faults[min(parsed.faults)]}")
        if len(records := records + good) >= RECORDS_OF_A_FILE:
            break
    return spread(records, RECORDS_OF_A_FILE)  # a file may be sorted by its label
