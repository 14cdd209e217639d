"""What a Loader has given, read and kept its trainer waiting for. Under Ray, these are also exported as metrics."""

from collections.abc import Sequence

from raypack.runners.metrics import Metric, dataset_label
from raypack.shards.folder import Folder

EXPORT_SECONDS = 1.0

_METRICS = {
    "wait_seconds": Metric("loader_wait_seconds", "Seconds that the trainer waited for a batch."),
    "batches": Metric("loader_batches", "Batches given to the trainer."),
    "tokens": Metric("loader_tokens", "Tokens given to the trainer, without padding."),
    "bytes": Metric("loader_bytes", "Bytes read from shards."),
    "requests": Metric("loader_requests", "Ranges read from shards."),
}


class LoaderStats:
    """The running totals of one rank's Loader."""

    def __init__(self, folders: Sequence[Folder], rank: int) -> None:
        self._folders = folders
        names = "+".join(dataset_label(folder.location) for folder in folders)
        self._labels = {"dataset": names or "raw text", "rank": str(rank)}
        self._batches = self._tokens = 0
        self._waited = self._next_export = 0.0
        self._exported = dict.fromkeys(_METRICS, 0.0)

    def add_batch(self, tokens: int, asked: float, given: float) -> None:
        self._batches += 1
        self._tokens += tokens
        self._waited += given - asked
        if given > self._next_export:
            self._next_export = given + EXPORT_SECONDS
            self.export()

    def totals(self) -> dict[str, float]:
        requests, size = (sum(folder.traffic[index] for folder in self._folders) for index in range(2))
        return dict(zip(_METRICS, (self._waited, self._batches, self._tokens, size, requests), strict=True))

    def export(self) -> None:
        totals = self.totals()
        for name, metric in _METRICS.items():
            metric.add(totals[name] - self._exported[name], **self._labels)
        self._exported = totals
