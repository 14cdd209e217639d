"""Steps straight from raw text, in the order of `order/interleaving.py`.

A cursor names a window of each strand and how much of it is used, so a resume tokenizes those windows again and
nothing before them.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import ray
import xxhash

from raypack import files
from raypack.config import Config
from raypack.core.account import Counts
from raypack.core.checksums import digest
from raypack.core.field import Shape
from raypack.core.findings import ROWS_CORRECTED
from raypack.errors import DatasetError, InputError, RaypackError
from raypack.job.announce import announce
from raypack.job.corrections import corrections
from raypack.job.fingerprint import PLAN_VERSION, fingerprint_parts
from raypack.job.messages import nothing_to_write, refuse_dedup
from raypack.job.prepare import InputPlan, prepare
from raypack.load.blocks import counted
from raypack.load.feed import RAW, Block, Cursor, Settings, require_same, seen_entries
from raypack.load.overrides import reshape
from raypack.load.ranks import in_job_directory, ray_train_world
from raypack.load.state import STATE_VERSION, saved_form
from raypack.load.stream.coordinator import Coordinator, Request, Window, small_task
from raypack.load.stream.merging import Merger, StrandCursor
from raypack.order.interleaving import WINDOW_CHUNKS, ChunkPosition
from raypack.read import InputFile, changed_since_listed
from raypack.read.reader import FileReader
from raypack.runners.choose import input_checks
from raypack.runners.ray.connect import connect
from raypack.runners.ray.resources import ask_for_workers, total_cpus
from raypack.runners.ray.session import lost_with_a_process, plain_errors
from raypack.runners.ray.visibility import require_on_every_node
from raypack.tokenize import Tokenizer
from raypack.upgrade.states import upgraded_raw_state

SAMPLES, SAMPLE_BYTES = 256, 2**18
MOST_WHOLE_FILES = 1024


log = logging.getLogger(__name__)

MOST_LOSSES = 12  # with no step between them; the waits outlast Ray's notice of a dead node


class OpenedStream(NamedTuple):
    """The description of an opened stream, which rank 0 sends to the other ranks."""

    coordinator: Any
    resolved: list[Any]  # a reference to the job and its work items, which goes with each call of the coordinator
    shape: Shape
    vocab_size: int | None
    identity: str  # of the settings, the tokenizers and the input's sizes
    stamp: str  # the same with the input's paths and times
    versions: str  # of the inputs that have those in place of times
    content: str
    whole_content: bool
    corrections: list[str]
    repeats: dict[str, float]  # by source
    has_map: bool


class StreamPlace(NamedTuple):
    """A position in the raw stream."""

    interleave: bool = True  # false where a state says that its run reads the input as one strand
    strands: tuple[StrandCursor, ...] = ()  # none at an epoch's start
    progress: float = 0.0  # the share of the input that this epoch has given


class StreamFeed:
    """The feed that tokenizes raw text on Ray while the model trains."""

    def __init__(self, config: Config, settings: Settings, overrides: Mapping[str, Any], alone: bool) -> None:
        """Under Ray Train every worker makes this call, and they share a stream. With `alone`, one has its own."""
        refuse_dedup(config, "a Loader over raw text")
        connect(hidden=False)
        self._settings, self._allow = settings, config.allow
        self._consumer, consumers = (None if alone else ray_train_world()) or (0, 1)
        self._watched: tuple[InputPlan, InputWatch] | None = None  # on the rank that listed the input
        opened: Any = None
        if self._consumer == 0:
            try:
                opened = self._open(config, overrides, consumers)
            except RaypackError as error:
                opened = error  # the others are waiting to hear
        if consumers > 1:
            from ray.train.collective import broadcast_from_rank_zero

            opened = ray.get(broadcast_from_rank_zero([ray.put(opened)])[0])  # a broadcast holds only a kilobyte
        if isinstance(opened, RaypackError):
            raise opened
        self._opened: OpenedStream = opened
        self.names, self._repeats = list(opened.repeats), list(opened.repeats.values())
        self.shape, self.vocab_size = opened.shape, opened.vocab_size
        self._recent: dict[Request, Window] = {}
        self._accounts: tuple[int, dict[tuple[int, int], Counts]] = 0, {}

    def _open(self, config: Config, overrides: Mapping[str, Any], consumers: int) -> OpenedStream:
        with in_job_directory():
            job, plan = prepare(config)
        announce(job, plan)
        require_on_every_node(input_checks(plan))
        tokenizers, settings, watch = job.tokenizing.tokenizers, self._settings, InputWatch(plan.inputs.files)
        self._watched = plan, watch
        job = replace(
            job, shape=reshape(job.shape, job.config.model_dump(), lambda: tokenizers, overrides, settings.evaluate)
        )
        if not total_cpus():
            ask_for_workers()
        actor = Coordinator.options(**small_task())  # type: ignore[attr-defined]
        coordinator = actor.remote(settings.seed, not settings.evaluate, consumers)
        resolved = [ray.put((job, plan.work))]  # inside a list, Ray passes the reference as it is
        vocab_size = max((tokenizer.vocab_size for tokenizer in tokenizers.values()), default=None)
        parts = fingerprint_parts(job, plan)
        repeats = {name: source.repeat for name, source in job.config.sources.items()}
        identities = digest(parts), digest(parts | {"inputs": plan.inputs.stamp})
        versions = digest([file.version for file in plan.inputs.files if file.version])
        return OpenedStream(
            coordinator,
            resolved,
            job.shape,
            vocab_size,
            *identities,
            versions,
            watch.checksum,
            watch.whole,
            corrections(job, plan.inputs),
            repeats,
            any(source.map for source in job.config.sources.values()),
        )

    @property
    def counts(self) -> Counts:
        """The counts of the chunks that the latest epoch has reached in this process."""
        total = Counts()
        for counts in list(self._accounts[1].values()):
            total.add(counts)
        return total

    def tokenizers(self) -> dict[str, Tokenizer]:
        return ray.get(self._opened.coordinator.tokenizers.remote(self._opened.resolved))

    def start(self, epoch: int, cursor: Cursor | None, finished: bool = False) -> Cursor:
        """The rows of an epoch that was not run are not known, so `seen` and the run's steps count only what was."""
        if cursor is None or not epoch:
            interleave = cursor is None or cursor.place.interleave
            return Cursor(epoch, 0, 0, StreamPlace(interleave), np.zeros((len(self.names), 2), np.int64))
        return Cursor(epoch, 0, cursor.run_step, StreamPlace(cursor.place.interleave), cursor.seen)

    def seek(self, cursor: Cursor, step: int) -> Cursor:
        if step != cursor.step:
            raise DatasetError(
                "A Loader over raw text cannot seek: its rows are not known before they are made. Load a saved state, "
                "or write the dataset first."
            )
        return cursor

    def steps(self, cursor: Cursor) -> None:
        return None

    def blocks(self, cursor: Cursor) -> Iterator[Block]:
        """Yields blocks from the cursor on. If the coordinator or its chunks are lost, it goes on as a resume does."""
        losses = 0
        while True:
            try:
                for block in self._blocks(cursor):
                    yield block
                    cursor, losses = block.cursors[-1], 0
                return
            except Exception as error:
                if not (loss := lost_with_a_process(error)) or (losses := losses + 1) > MOST_LOSSES:
                    with plain_errors():
                        raise
            log.warning("The raw stream lost a process (%s), and makes its open windows again.", type(loss).__name__)
            self._recent = {}
            time.sleep(losses)

    def _blocks(self, cursor: Cursor) -> Iterator[Block]:
        settings, place = self._settings, cursor.place
        merger = Merger(self.shape, self.names, place.strands)
        marks = tuple(strand.mark for strand in place.strands)
        request = Request(cursor.epoch, place.interleave, () if set(marks) == {ChunkPosition()} else marks)
        empty, ended, chunks = not place.strands, False, 0
        while not ended:
            window = self._window(request)
            merger.add(window, None if settings.evaluate else (settings.seed, cursor.epoch), request)
            request, ended = request._replace(marks=window.after), window.horizon == np.inf
            # Each deal fetches from every open chunk, so it waits until several new ones have come.
            if (chunks := chunks + len(window.chunks)) < WINDOW_CHUNKS and not ended:
                continue
            chunks = 0
            while True:
                slots, most = (
                    settings.schedule.size_at(cursor.run_step),
                    settings.schedule.steps_until_change(cursor.run_step),
                )
                count = min(
                    merger.ready if ended else merger.ready // slots * slots, most * slots if most else merger.ready
                )
                if not count:
                    break
                table, measures, sources, strands, progress = merger.deal(count, slots, settings.dealing)
                places = [StreamPlace(place.interleave, *step) for step in zip(strands, progress, strict=True)]
                cursors = counted(cursor, places, slots, sources, measures)
                yield Block(slots, table, measures, cursors)
                cursor, empty = cursors[-1], False
        if empty:
            raise nothing_to_write(self.counts)

    def _window(self, request: Request) -> Window:
        # Prefetching runs ahead of the cursor, so a loop that is left and entered again needs the windows before.
        if request not in self._recent:
            with plain_errors():
                opened = self._opened
                window = ray.get(opened.coordinator.window.remote(opened.resolved, request, self._consumer))
            if self._watched:
                plan, watch = self._watched
                watch.check(list({file for chunk in window.chunks for file in plan.work[chunk.key[0]].files}))
            self._recent = dict([*self._recent.items(), (request, window)][-2:])
        window = self._recent[request]
        if self._accounts[0] != request.epoch:
            self._accounts = request.epoch, {}
        self._accounts[1].update({chunk.key: chunk.account for chunk in window.chunks})
        return window

    def seen(self, cursor: Cursor) -> dict[str, dict[str, Any]]:
        assert cursor.seen is not None
        passes = [(cursor.epoch + cursor.place.progress) * repeat for repeat in self._repeats]
        return seen_entries(self.names, cursor.seen, passes)

    def state(self, cursor: Cursor, of_loader: Mapping[str, Any]) -> dict[str, Any]:
        opened, place = self._opened, cursor.place
        state = {
            "format_version": STATE_VERSION,
            "source": RAW,
            "plan_version": PLAN_VERSION,
            "data": digest([opened.identity, opened.content]),
            "stamp": opened.stamp,
            "versions": opened.versions,
            "corrections": opened.corrections,
            "map_by_results": True,
            **self._settings.to_json(),
            "epoch": cursor.epoch,
            "step": cursor.step,
            "run_step": cursor.run_step,
            "seen": self.seen(cursor),
            "cursor": {
                "interleave": place.interleave,
                "strands": [[*strand.mark, *strand[1:]] for strand in place.strands],
                "progress": place.progress,
            },
        }
        return saved_form({**state, **of_loader})

    def restore(self, state: Mapping[str, Any]) -> Cursor:
        opened, settings = self._opened, self._settings.to_json()
        data, size = digest([opened.identity, opened.content]), settings.pop(self._settings.size_key)
        require_same(state, {"source": RAW, "plan_version": PLAN_VERSION})
        state = upgraded_raw_state(state, data, opened.stamp, self.names, opened.has_map)
        require_same(state, {"data": data, **settings})
        if ROWS_CORRECTED not in self._allow:
            _require_corrections(state, opened.corrections)
        if state.get(key := self._settings.size_key) != size:
            where = f"{state['step']:,}", state["epoch"]
            log.warning(
                "Resuming at step %s of epoch %s with changes: %s from %s to %s.", *where, key, state.get(key), size
            )
        touched = (state["stamp"], state.get("versions", opened.versions)) != (opened.stamp, opened.versions)
        if touched and not opened.whole_content:
            log.info(
                "The input has other paths or times than in the state. Its sizes, and samples of it, are the same."
            )
        saved = state["cursor"]
        strands = tuple(StrandCursor(ChunkPosition(*strand[:3]), *strand[3:]) for strand in saved["strands"])
        seen = np.array([[state["seen"][name][key] for key in ("rows", "tokens")] for name in self.names], np.int64)
        place = StreamPlace(saved["interleave"], strands, saved["progress"])
        return Cursor(state["epoch"], state["step"], state["run_step"], place, seen)


def _require_corrections(state: Mapping[str, Any], applying: Sequence[str]) -> None:
    """Refuses a state from before a correction that may touch its job, since other rows may then follow."""
    if lacking := [name for name in applying if name not in state.get("corrections", ())]:
        raise DatasetError(
            f"Cannot resume: the state predates a correction of {'; '.join(lacking)}, so this raypack may make other "
            "rows from the raw text. Finish the run with the raypack that saved the state, or start the Loader anew. "
            f"To go on with the corrected rows, set allow: [{ROWS_CORRECTED}] in the job."
        )


def content_checksum(listed: list[InputFile]) -> tuple[str, bool]:
    """A hash of all the bytes, or of evenly spread samples of a large input; and whether it is of all."""
    starts = [0, *accumulate(file.size for file in listed)]
    whole = starts[-1] <= SAMPLES * SAMPLE_BYTES and len(listed) <= MOST_WHOLE_FILES
    parts = [(file, 0, file.size) for file in listed]
    if not whole:
        places = [starts[-1] * number // SAMPLES for number in range(SAMPLES)]
        owners = np.minimum(np.searchsorted(starts, places, side="right"), len(listed)) - 1
        parts = [
            (listed[owner], place - starts[owner], SAMPLE_BYTES) for owner, place in zip(owners, places, strict=True)
        ]

    def hashed(part: tuple[InputFile, int, int]) -> bytes:
        with FileReader(part[0]) as reader:
            reader.wanted_end = 0
            return xxhash.xxh3_128_digest(reader.at(*part[1:]))

    return xxhash.xxh3_128_hexdigest(b"".join(files.side_by_side(listed[0].location, hashed, parts))), whole


class InputWatch:
    """Notices files that are written to while they are streamed."""

    def __init__(self, listed: list[InputFile]) -> None:
        self._listed = listed
        self.checksum, self.whole = content_checksum(listed)

    def check(self, read: list[InputFile]) -> None:
        if not (touched := changed_since_listed(read)):
            return
        # Samples cannot clear a file that is known to have been written to.
        written = not self.whole and any(file.is_dated for file in touched)
        if written or content_checksum(self._listed)[0] != self.checksum:
            raise InputError(f"{touched[0].name} changed while it was being streamed. Start again when it is complete.")
