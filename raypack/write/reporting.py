"""Shows a job's finished chunks: as progress on the terminal and, under Ray, as metrics."""

import contextlib
from collections.abc import Callable, Iterator

from raypack.runners.metrics import Metric
from raypack.runners.progress import progress
from raypack.write.staging import Receipt

_CHUNKS = Metric("chunks_done", "Chunks that the job has finished.")
_RECORDS_READ = Metric("records_read", "Records that the job has read.")
_RECORDS_WRITTEN = Metric("records_written", "Records that the job has written.")
_RECORDS_DROPPED = Metric("records_dropped", "Records that the job has dropped, by reason.")
_TOKENS_WRITTEN = Metric("tokens_written", "Tokens that the job has written.")


@contextlib.contextmanager
def reporting(name: str, total_bytes: int | None, done_bytes: int) -> Iterator[Callable[[Receipt], None]]:
    """Gives a function to call with each receipt. The metrics are those of the training dataset's account."""
    with progress(total_bytes, done_bytes) as advance:

        def report(receipt: Receipt) -> None:
            counts = receipt.counts
            advance(receipt.stored_bytes, tokens := sum(field.tokens_written for field in counts.fields.values()))
            if receipt.held_out:
                return
            _CHUNKS.add(1, dataset=name)
            _RECORDS_READ.add(counts.records_read, dataset=name)
            _RECORDS_WRITTEN.add(counts.records_written, dataset=name)
            _TOKENS_WRITTEN.add(tokens, dataset=name)
            for reason, records in counts.records_dropped.items():
                _RECORDS_DROPPED.add(records, dataset=name, reason=reason)

        yield report
