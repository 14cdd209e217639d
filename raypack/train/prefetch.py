"""Run an iterator in a thread, a few items ahead of its consumer."""

import atexit
import queue
import threading
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeVar

from raypack.core.memory import release_freed

T = TypeVar("T")

_END = object()


def prefetched(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
    abandoned = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item, None))
                if abandoned.is_set():
                    return
            ready.put((_END, None))
        except BaseException as error:
            ready.put((_END, error))
        finally:
            items.close()  # it may have a thread of its own
            release_freed()  # each epoch has new threads

    def stop() -> None:
        abandoned.set()
        while not ready.empty():  # room for the one item that the producer may still put
            ready.get_nowait()
        # A thread that is inside torch or Arrow when Python exits aborts the process.
        if thread is not threading.current_thread():
            thread.join(timeout=10)
        with suppress(queue.Full):  # at exit, the consumer may be another such thread, and waiting
            ready.put_nowait((_END, RuntimeError("Prefetching was stopped.")))

    thread = threading.Thread(target=produce, name="raypack-prefetch", daemon=True)
    thread.start()
    atexit.register(stop)
    try:
        while True:
            item, error = ready.get()
            if error is not None:
                raise error
            if item is _END:
                return
            yield item
    finally:
        if not abandoned.is_set():  # else Python is exiting, and this module may be gone
            atexit.unregister(stop)
            stop()
