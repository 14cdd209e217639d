"""Run an iterator in a thread, a few items ahead of its consumer."""

import atexit
import os
import queue
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from typing import Any, TypeVar

from raypack.core.memory import release_freed

T = TypeVar("T")

_END = object()


_idle: list[queue.SimpleQueue[Callable[[], None]]] = []  # the inboxes of threads that wait for work
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _in_a_thread(work: Callable[[], None]) -> None:
    """Threads are used again, since Arrow's allocator never gives back all that a thread has held."""

    def serve() -> None:
        while True:
            work, thread = inbox.get(), threading.current_thread()
            thread.name = "raypack-prefetch"
            work()
            thread.name = "raypack-idle"
            del work  # it holds a Loader
            _idle.append(inbox)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = queue.SimpleQueue()
        threading.Thread(target=serve, name="raypack-prefetch", daemon=True).start()
    inbox.put(work)


def prefetched(items: Generator[T, None, None], depth: int) -> Generator[T, None, None]:
    ready: queue.Queue[tuple[Any, BaseException | None]] = queue.Queue(depth)
    abandoned, finished, producer = threading.Event(), threading.Event(), list[threading.Thread]()

    def produce() -> None:
        producer.append(threading.current_thread())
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
            release_freed()
            finished.set()

    def stop() -> None:
        abandoned.set()
        while not ready.empty():  # room for the one item that the producer may still put
            ready.get_nowait()
        # A thread that is inside torch or Arrow when Python exits aborts the process.
        if threading.current_thread() not in producer:
            finished.wait(timeout=10)
        with suppress(queue.Full):  # at exit, the consumer may be another such thread, and waiting
            ready.put_nowait((_END, RuntimeError("Prefetching was stopped.")))

    _in_a_thread(produce)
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
