"""Running a dataset for its result: Ray's logs stay out of sight, and a stage's error comes back as it was raised."""

import contextlib
import logging
from collections.abc import Iterator

import ray.exceptions

from raypack.cluster.connect import connect
from raypack.errors import ClusterError, RaypackError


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
        if own := own_error(error):
            raise own from None
        if isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError):
            raise ClusterError(f"Ray gave up: {str(error).strip().splitlines()[0]}") from error
        raise


def own_error(error: BaseException | None) -> RaypackError | None:
    while error is not None:
        if isinstance(error, ray.exceptions.RayTaskError):
            error = error.cause
        elif isinstance(error, RaypackError):
            return error
        else:
            error = error.__cause__
    return None
