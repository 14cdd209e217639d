"""Stops a user's template or pattern that takes too long. A signal does it, since nothing else interrupts `re`."""

import contextlib
import mmap
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from types import FrameType

TICK_SECONDS = 0.05  # of CPU time
MOST_GROWTH_BYTES = 512 << 20


class LimitExceeded(BaseException):
    """A template or pattern has passed a limit. It is no Exception, so that nothing takes it for one record's fault."""

    record: int | None = None  # the index of the one that was being worked on, if that is known


class _Watch(threading.local):
    """One thread's record of the call that is being timed."""

    call: object = None  # the guarded call in progress
    timed: tuple[object, float, int] = None, 0.0, 0  # the call that the last tick met, with the time and size then


watch = _Watch()


@contextlib.contextmanager
def watching(seconds: float, memory: bool = True) -> Iterator[None]:
    """Inside, code that sets `watch.call` to a new object may take so long until it sets it again, or to None.

    Python delivers signals to the main thread only, so in any other there is no limit.
    """
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "setitimer"):
        yield
        return

    def tick(number: int, frame: FrameType | None) -> None:
        if watch.call is None:
            return
        now, size = time.thread_time(), resident_bytes() or 0
        if watch.timed[0] is not watch.call:
            watch.timed = watch.call, now, size
        elif now - watch.timed[1] > seconds:
            raise LimitExceeded(f"{seconds:.0f} seconds")
        elif memory and size - watch.timed[2] > MOST_GROWTH_BYTES:
            raise LimitExceeded(f"{MOST_GROWTH_BYTES >> 20} MiB of memory")

    handler = signal.signal(signal.SIGVTALRM, tick)
    timer = signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
    try:
        yield
    finally:
        watch.call = None
        signal.setitimer(signal.ITIMER_VIRTUAL, *timer)
        signal.signal(signal.SIGVTALRM, handler or signal.SIG_IGN)


def resident_bytes() -> int | None:
    """The memory that is this process's alone, where the system tells."""
    try:
        resident, shared = map(int, Path("/proc/self/statm").read_bytes().split()[1:3])
    except OSError:
        return None
    return (resident - shared) * mmap.PAGESIZE
