"""Plain text: a record a line, a file, or a stretch between separators."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from raypack.config.schema import SourceConfig
from raypack.core.chunk import Wanted
from raypack.errors import RaypackError
from raypack.read.formats.base import ReadRequest
from raypack.read.formats.columns import Parsed, missing_column, strings
from raypack.read.formats.encoding import open_lines, open_text
from raypack.read.formats.slices import RecordBounds, TextBlock, scan_of, slices
from raypack.read.formats.text_base import BY_LINE, LineBasedFormat, TextFormat, TextFragment, numbered
from raypack.read.formats.text_records import as_strings, unreadable
from raypack.read.inputs import InputFile, name_of
from raypack.read.reader import FileReader

LONGEST_WRAPPED_LINE = 120
WHOLE_FILE = "the whole file"

_SMILES_FILE = re.compile(r"\.smi(les)?(\.(gz|gzip|zst|zstd|bz2|xz))?($|\?)", re.I)
_LINE_END = re.compile(r"""[.!?。！？…]["')\]”’»]*\Z""")
_SENTENCE_END = re.compile(r"""\w[.!?]["')\]”’»]*(?:\s|\Z)|[。！？]""")
_WORDS = re.compile(rb"\S")


class PlainTextFormat(TextFormat):
    """A format whose records are text as it stands. A file gives the column `text`, unless it is given another."""

    untyped = True

    def parse(self, fragment: TextFragment, wanted: Wanted) -> Parsed:
        parsed, texts = Parsed(), {}
        for member, text in zip(fragment.file_set, fragment.content.texts, strict=True):
            texts[member.column or "text"] = text
            faults = unreadable(text)
            parsed.faults = faults | parsed.faults
            parsed.culprits = dict.fromkeys(faults, member.path) | parsed.culprits if faults else parsed.culprits
        file = fragment.file_set[0]
        for name, how in wanted.items():
            if name in texts:
                column = self.column(texts[name], parsed.faults, file)
                parsed.columns[name] = column if how == "text" else column.to_pylist()
            elif how == "record":
                lists = [self.column(column_texts, parsed.faults, file).to_pylist() for column_texts in texts.values()]
                parsed.columns[name] = [dict(zip(texts, values, strict=True)) for values in zip(*lists, strict=True)]
            elif how == "optional":
                parsed.columns[name] = [None] * len(fragment.places)
            else:
                raise missing_column(name_of(fragment.file_set), name, texts)
        return parsed

    def column(self, text: TextBlock, faults: dict[int, str], file: InputFile) -> pa.Array:
        return strings([record.replace(b"\r\n", b"\n") for record in _readable(text, faults)])


def line_column(text: TextBlock, faults: dict[int, str], file: InputFile) -> pa.Array:
    if _SMILES_FILE.search(file.name):  # what follows the first white space is the molecule's name
        return strings([b"".join(record.split()[:1]) for record in _readable(text, faults)])
    return as_strings(text, faults)


def _readable(text: TextBlock, faults: dict[int, str]) -> list[bytes]:
    return [b"" if index in faults else bytes(record) for index, record in enumerate(text.records())]


class LinesFormat(PlainTextFormat, LineBasedFormat):
    """Each line that is not blank is a record."""

    column = staticmethod(line_column)
    open = staticmethod(open_lines)

    def variant(self, source: SourceConfig) -> str | None:
        return None if source.separator is None else "separated"


class DocumentsFormat(PlainTextFormat):
    """Each file is one record."""

    untyped = divisible = False
    wording = WHOLE_FILE

    def fragments(self, reader: FileReader, request: ReadRequest) -> Iterator[TextFragment]:
        stream = open_text(reader, request.source.encoding)
        return numbered(slices(stream.blocks, DocumentScanner(), request.step, by_line=False), stream, WHOLE_FILE)


class SeparatedFormat(PlainTextFormat):
    """The stretches between the lines that `input.separator` names are records."""

    def fragments(self, reader: FileReader, request: ReadRequest) -> Iterator[TextFragment]:
        stream = open_lines(reader, request.source.encoding)
        scanner = SeparatedScanner(request.source.separator or "")
        return numbered(slices(stream.blocks, scanner, request.step, by_line=False), stream, BY_LINE)


class DocumentScanner:
    """Finds one record in a file, even in an empty one."""

    def __init__(self) -> None:
        self._found = False

    def __call__(self, text: bytes, final: bool) -> RecordBounds:
        if self._found or not final:
            return scan_of(b"", [], [], 0)
        self._found = True
        zero = np.zeros(1, np.int64)
        return RecordBounds(zero, zero + len(text), zero, len(text), 0)


class SeparatedScanner:
    """Finds the documents between separator lines, without the blank lines at their ends."""

    def __init__(self, separator: str) -> None:
        self._line = re.compile(rb"^[ \t\r]*" + re.escape(separator.encode()) + rb"[ \t\r]*(?:\n|\Z)", re.M)

    def __call__(self, text: bytes, final: bool) -> RecordBounds:
        lines = [match.span() for match in self._line.finditer(text) if final or match[0].endswith(b"\n")]
        starts, ends, used = [], [], 0
        boundaries = [*lines, (len(text), len(text))] if final else lines
        for stop, following in boundaries:
            if words := _WORDS.search(text, used, stop):
                starts.append(max(text.rfind(b"\n", used, words.start()) + 1, used))
                ends.append(used + len(text[used:stop].rstrip()))
            used = following
        return scan_of(text, starts, ends, used)


def is_running_text(file: InputFile, encoding: str) -> bool:
    """Whether a file's start looks like documents that span lines."""
    with suppress(RaypackError), FileReader(file) as reader:
        reader.wanted_end = 0
        text = open_text(reader, encoding).head.decode(errors="ignore")
        lines = [line.strip() for line in text.strip().split("\n")]
        return "<|endoftext|>" in lines or _is_wrapped(lines) or _has_paragraphs(lines)
    return False


def _is_wrapped(lines: list[str]) -> bool:
    """Many lines stop in the middle of a sentence, and at about one width, because the next word did not fit."""
    widths = sorted(len(line) for line in lines if line)
    if len(widths) < 3 or (width := widths[len(widths) * 9 // 10]) > LONGEST_WRAPPED_LINE:
        return False
    broken = [line for line, following in pairwise(lines) if line and following and not _LINE_END.search(line)]
    full = sum(len(line) > max(0.7 * width, 20) for line in broken)
    has_sentences = 10 * sum(len(_SENTENCE_END.findall(line)) for line in lines) >= len(widths)
    return 3 * full > len(widths) and 5 * full >= 4 * len(broken) and has_sentences


def _has_paragraphs(lines: list[str]) -> bool:
    """Blank lines stand between groups of lines that end a sentence. A few stray blank lines do not count."""
    groups = [list(group) for filled, group in groupby(lines, bool) if filled]
    paragraphs = [group for group in groups if len(group) > 1 and _LINE_END.search(group[-1])]
    continuing = sum(not all(map(_LINE_END.search, group)) for group in paragraphs)
    return len(groups) > 1 and 3 * len(paragraphs) > len(groups) and (continuing > 1 or len(paragraphs) >= 10)
