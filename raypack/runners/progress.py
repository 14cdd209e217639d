"""One progress bar on a terminal, and plain lines anywhere else."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from raypack.core.wording import amount

LINE_SECONDS = 10.0


@contextlib.contextmanager
def progress(total_bytes: int | None, done_bytes: int, noun: str = "token") -> Iterator[Callable[[int, int], None]]:
    """Gives a function to call with each finished chunk's input bytes, and its count of what `noun` names.

    Where the input's size is not known, it shows only that count.
    """
    total, done, tokens = max(total_bytes or 0, 1), done_bytes, 0
    started = last_line = time.monotonic()

    def words() -> str:
        return f"{amount(tokens, noun)}, {tokens / max(time.monotonic() - started, 1e-3) / 1e6:.1f} M/s"

    def line() -> None:
        left = ""
        if done_bytes < done < total:
            seconds = (time.monotonic() - started) * (total - done) / (done - done_bytes)
            left = f", about {timedelta(seconds=round(seconds))} left"
        share = "" if total_bytes is None else f"{min(done / total, 1):4.0%} of the input: "
        print(f"{share}{words()}{left}", file=sys.stderr, flush=True)

    with _bar(total, done) if sys.stderr.isatty() and total_bytes is not None else contextlib.nullcontext() as update:

        def advance(chunk_bytes: int, chunk_tokens: int) -> None:
            nonlocal done, tokens, last_line
            done, tokens = done + chunk_bytes, tokens + chunk_tokens
            if update:
                update(done, words())
            elif time.monotonic() - last_line >= LINE_SECONDS:
                last_line = time.monotonic()
                line()

        yield advance
        if not update:
            done = total
            line()


@contextlib.contextmanager
def _bar(total: int, done: int) -> Iterator[Callable[[int, str], None]]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    columns = BarColumn(), TaskProgressColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=total, completed=done)
        yield lambda done, words: bar.update(task, completed=done, description=words)
