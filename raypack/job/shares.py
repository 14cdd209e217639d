"""The findings that stop a job only when they affect too large a share of a source's records."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from raypack.config import Config
from raypack.core.account import Counts
from raypack.core.chunk import Origin
from raypack.core.findings import refuse_losses

# The share of a source's records that each kind may affect. Up to that, they are only counted.
MOST_SHARES = {"unknown_in_target": 0.01, "unknown_tokens": 0.5, "engine_differs": 0.0}
FEWEST_EXPECTED_ON_A_SIDE = 20


def frequent_losses(counts: Counts, messages: Mapping[str, str]) -> dict[str, str]:
    """The kinds that are over their share in one source's account. `messages` has each kind's first record."""
    unjudged = sum(counts.records_dropped[reason] for reason in ("sampled_out", "where", "map", "duplicate"))
    records = max(counts.records_read + counts.records_added - unjudged, 1)
    return {
        kind: f"{messages[kind]} This affects {counts.warnings[kind]:,} of {records:,} records."
        for kind, share in MOST_SHARES.items()
        if counts.warnings[kind] > share * records
    }


def uneven_split(counts: Counts, config: Config) -> dict[str, str]:
    """The finding for a validation split whose records mostly share one key, such as one prompt."""
    split = config.output.split
    if not split or split.by:
        return {}
    # Repeated passes hold nothing out, and would count a training record several times.
    first_pass = counts.records_read + counts.records_added - sum(counts.records_dropped.values())
    held_out = counts.records_held_out
    trained = counts.records_written if not counts.records_repeated else max(first_pass - held_out, 0)
    sides = {"validation": (held_out, split.share), "training": (trained, 1 - split.share)}
    # One record's examples stay together, so they are no more chances to fall on a side than it is.
    records = min(held_out + trained, counts.records_read)
    for side, (actual, share) in sides.items():
        expected = share * (held_out + trained)
        if share * records >= FEWEST_EXPECTED_ON_A_SIDE and 3 * actual < expected:
            whole = ", ".join(name for name, field in config.fields.items() if field.kind != "value")
            return {
                "uneven_split": f"output.validation: the {side} side gets {actual:,} records, and should get about "
                f"{expected:,.0f}. Records with the same prompt or encoder input stay together, and many seem to share "
                "one. Say what keeps records together, as in "
                f"output.validation: {{share: {split.share}, by: [{whole}]}}."
            }
    return {}


class StreamFindings:
    """Checks and logs the findings of a job that writes no manifest, as its chunks come."""

    def __init__(self, allow: Collection[str]) -> None:
        self._allow, self._said = allow, set[str]()
        self._counts: dict[str, Counts] = defaultdict(Counts)
        self._messages: dict[str, str] = {}

    def add(self, origin: Origin) -> None:
        counts = self._counts[origin.source]
        counts.add(origin.counts)
        if origin.notices.keys() - self._said:
            self._messages = origin.first_findings() | self._messages
        refuse_losses(frequent_losses(counts, self._messages), self._allow)
        origin.log_findings(self._said)
