"""The result of `raypack diff` on the terminal."""

from rich.text import Text

from raypack.core.wording import amount
from raypack.examine.diff.compare import DatasetDiff
from raypack.examine.diff.marking import Span
from raypack.examine.views.printable import printable
from raypack.examine.views.terminal import say

LABELS = "AB"
MARKS = [("[-", "-]", "red"), ("{+", "+}", "green")]


def show_comparison(comparison: DatasetDiff) -> None:
    for label, name, tokens in zip(LABELS, comparison.names, comparison.tokens, strict=True):
        say(Text(f"{label}: ", "bold"), f"{name}, {amount(tokens, 'token')}")
    say(Text("\nSettings that differ" if comparison.settings else "\nThe settings are the same.", "bold"))
    for setting in comparison.settings:
        say("  {}: {} in A, and {} in B".format(setting.key, *setting.shown_values))
    say(Text("\nRecords: ", "bold"), ", ".join(f"{count:,} {kind}" for kind, count in comparison.counts.items()))
    if comparison.by_text:
        say("The tokenizers differ, so the records are compared by their text.")
    for kind, pairs in comparison.samples.items():
        if pairs:
            say(Text(f"\n{kind.capitalize()}, such as", "bold"))
        for pair in pairs:
            for side, version in enumerate(pair):
                if version is None:
                    continue
                say(Text(printable(f"  {LABELS[side]}: {version.place}, {amount(version.tokens, 'token')}"), "dim"))
                if kind != "same":
                    for name, spans in version.fields.items():
                        say(f"     {name}: ", *(_marked(span, side) for span in spans))
    if comparison.differs:
        say(Text("\nTrained tokens are ⟦between these marks⟧. What differs is [-only in A-] or {+only in B+}."))


def _marked(span: Span, side: int) -> Text:
    text = f"⟦{printable(span.text)}⟧" if span.trained else printable(span.text)
    before, after, colour = MARKS[side]
    return Text(f"{before}{text}{after}", colour) if span.differs else Text(text)
