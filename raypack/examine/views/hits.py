"""The result of `raypack find` in words."""

from rich.text import Text

from raypack.core.wording import amount
from raypack.examine.find.search import SearchResult
from raypack.examine.views.printable import printable
from raypack.examine.views.terminal import say

MOST_HITS = 50
MOST_STEPS = 8
MOST_TEXT_CHARACTERS = 100


def show_hits(result: SearchResult) -> None:
    for hit in result.hits[:MOST_HITS]:
        say(Text(printable("{source}: {file}, {place} (example {example_id})".format(**hit)), "bold"))
        if len(result.texts) > 1:
            say(f"  sought: {hit['text'][:MOST_TEXT_CHARACTERS]}")
        say(f"  {hit['field']}: {hit['excerpt']}")
        if (steps := hit.get("steps")) is not None:
            more = f" and {len(steps) - MOST_STEPS:,} more" if len(steps) > MOST_STEPS else ""
            say(f"  steps: {', '.join(map(str, steps[:MOST_STEPS])) or 'none so far'}{more}")
    if len(result.hits) > MOST_HITS:
        say(f"There are {len(result.hits) - MOST_HITS:,} more hits, which --json lists.")


def summary_lines(result: SearchResult) -> list[str]:
    tokens = f" with {amount(result.tokens, 'token')}" if result.tokens else ""
    lines = [f"Searched {', '.join(result.fields)} in {amount(result.examples, 'example')}{tokens}."]
    if result.run_steps is not None and result.hits:
        first = min((step for hit in result.hits for step in hit["steps"]), default=None)
        if first is None:
            lines.append(f"The run has seen none of the hits in its {amount(result.run_steps, 'step')}.")
        elif first == 0:
            lines.append("The run saw the first hit at step 0, so no step came before it.")
        else:
            lines.append(
                f"The run saw the first hit at step {first}, counted from 0. The last step before it is {first - 1}."
            )
    found = f"{len({hit['text'] for hit in result.hits}):,} of {amount(len(result.texts), 'text')}"
    if not result.hits:
        return [*lines, f"No hit: found {found}."]
    return [*lines, f"Found {found}, in {amount(len(result.exclusions), 'example')}."]
