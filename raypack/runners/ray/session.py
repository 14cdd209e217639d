"""Runs Ray with its logs out of sight, and gives a stage's error back as it was raised."""

import contextlib
import logging
from collections.abc import Iterator

import ray.exceptions

from raypack.errors import ClusterError, RaypackError
from raypack.runners.ray.connect import connect


@contextlib.contextmanager
def quiet_ray() -> Iterator[None]:
    loggers = [logging.getLogger(name) for name in ("ray", "ray.data")]
    handlers = [handler for logger in loggers for handler in logger.handlers]
    consoles = [handler for handler in handlers if "File" not in type(handler).__name__]

    def silence(record: logging.LogRecord) -> bool:
        return False

    for handler in consoles:
        handler.addFilter(silence)
    disconnect = connect(hidden=True)
    try:
        with plain_errors():
            yield
    finally:
        disconnect()
        for handler in consoles:
            handler.removeFilter(silence)


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if cause := own_error(error):
            raise cause from None
        if isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError):
            raise ClusterError(f"Ray gave up: {str(error).strip().splitlines()[0]}", temporary=True) from error
        raise


def own_error(error: BaseException) -> RaypackError | None:
    return next((cause for cause in _causes(error) if isinstance(cause, RaypackError)), None)


def lost_with_a_process(error: BaseException) -> BaseException | None:
    """The cause, if it is that an actor or an object went with its process or node."""
    lost = ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.NodeDiedError
    return next((cause for cause in _causes(error) if isinstance(cause, lost)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        if isinstance(error, ray.exceptions.RayTaskError):
            error = error.cause
        else:
            yield error
            error = error.__cause__
