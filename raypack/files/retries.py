"""The one layer of retries. docs/clusters.md states its limits."""

import contextlib
import errno
import logging
import random
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from raypack.errors import RaypackError
from raypack.files.locations import shown, without_credentials

T = TypeVar("T")
log = logging.getLogger(__name__)

ATTEMPTS = 6
FIRST_WAIT_SECONDS = 0.5
SILENCE_SECONDS = 10  # for how long a server may send nothing
PATIENCE_SECONDS = 45  # after the first failure, for starting another try

MOST_TOLD_SECONDS = 900  # of waiting as a server says, for one request; the hub's windows are five minutes

_LASTING_ERRNOS = {errno.ENOENT, errno.EACCES, errno.EPERM, errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS}
_LASTING_ERRNOS |= {errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG}
_PASSING_ERRNOS = {errno.EIO, errno.ESTALE, errno.EAGAIN, errno.EINTR}
_PASSING_WORDS = re.compile(
    r"NETWORK_CONNECTION|SLOW_DOWN|THROTTL|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|REQUEST_TIMEOUT|InternalError"
    r"|HTTP status (code: )?(408|409|429|5\d\d)|curlCode|timed out|[Cc]onnection (reset|aborted|closed)|Unavailable"
    r"|Too Many Requests|UNAVAILABLE|DEADLINE_EXCEEDED|ServerBusy|OperationAborted|RequestTimeout|Gateway Time-?out"
)
_CLIENTS = {"aiohttp", "httpx", "httpx2", "requests", "huggingface_hub"}
_HUB_IS_OFF = "HF_HUB_OFFLINE is set"
_jitter = random.SystemRandom()  # leaves the program's own generator alone
_giving_up = ContextVar("giving_up", default=False)


class ToldToWait(OSError):
    """A server's refusal that says when to come back."""

    seconds = 0.0


def is_passing(error: BaseException) -> bool:
    """Whether another try could succeed: a dropped connection or a busy server, not a missing or corrupt file."""
    if not isinstance(error, OSError) or error.errno in _LASTING_ERRNOS:
        return False
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or error.errno in _PASSING_ERRNOS
        or bool(_PASSING_WORDS.search(str(error)))
    )


def is_offline(error: Exception) -> bool:
    """Whether an HTTP client's error means that no server answered, or that HF_HUB_OFFLINE forbade the request."""
    failure = as_os_error(error)
    return isinstance(failure, ConnectionError | TimeoutError) or failure.args == (_HUB_IS_OFF,)


def retrying(action: Callable[[], T], location: str = "") -> T:
    """The result of a repeatable action, tried again after passing errors. It must not call this function itself.

    A passing error that it gives up on has a true `temporary` attribute, which a RaypackError inherits.
    """
    deadline, attempt, waited = None, 1, 0.0
    while True:
        try:
            return action()
        except Exception as error:
            if not isinstance(failure := as_os_error(error), OSError):
                raise
            told = failure.seconds if isinstance(failure, ToldToWait) and not _giving_up.get() else None
            if told is not None and (waited := waited + told) > MOST_TOLD_SECONDS:
                too_long = OSError(f"{failure}, and the server asks for more than {MOST_TOLD_SECONDS} s of waiting")
                raise _final(too_long, location) from None
            deadline = None if told else deadline or time.monotonic() + PATIENCE_SECONDS
            if deadline and (
                attempt == ATTEMPTS or _giving_up.get() or time.monotonic() > deadline or not is_passing(failure)
            ):
                raise _final(failure, location) from None
            words = without_credentials(str(failure) or type(failure).__name__, location).splitlines()[0].rstrip(".")
        if told:
            log.warning("%s: %s. Waiting %.0f s, as the server asks.", shown(location), words, told)
            time.sleep(told + FIRST_WAIT_SECONDS * _jitter.random())
        else:
            attempt += 1
            log.warning("%s: %s. Trying again (%d of %d).", shown(location), words, attempt, ATTEMPTS)
            time.sleep(FIRST_WAIT_SECONDS * 2 ** (attempt - 2) * _jitter.uniform(0.75, 1))


def _final(error: OSError, location: str) -> OSError:
    """The error for the caller: it quotes no credential, and says whether a later try could succeed."""

    def cleaned(part: Any) -> Any:
        return without_credentials(part, location) if isinstance(part, str) else part

    error.args = tuple(map(cleaned, error.args))
    for name in ("strerror", "filename"):
        if part := getattr(error, name):
            setattr(error, name, cleaned(part))
    vars(error)["temporary"] = is_passing(error)
    return error


@contextlib.contextmanager
def cleaning_up(clean: Callable[[], object]) -> Iterator[None]:
    """Calls `clean` when the block ends. After an error it is not retried, and its own failure hides nothing."""
    try:
        yield
    except BaseException:
        token = _giving_up.set(True)
        try:
            clean()
        except (OSError, RaypackError) as error:
            log.warning("Temporary files may be left. %s", error)
        finally:
            _giving_up.reset(token)
        raise
    clean()


def as_os_error(error: Exception) -> Exception:
    """What an HTTP client's error means. fsspec reports each of them as a missing file, with the real one as cause."""
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    if type(cause).__name__ == "OfflineModeIsEnabled":
        return OSError(_HUB_IS_OFF)
    if isinstance(cause, TimeoutError):
        return TimeoutError("the server timed out")
    if isinstance(cause, ValueError) and "range requests" in str(cause):
        return OSError("the server does not send parts of a file. Download it first")
    if type(cause).__module__.partition(".")[0] not in _CLIENTS:
        return error
    status = getattr(cause, "status", None) or getattr(getattr(cause, "response", None), "status_code", None)
    if status in (404, 410):
        return FileNotFoundError(errno.ENOENT, "HTTP status 404")
    headers = getattr(cause, "headers", None) or getattr(getattr(cause, "response", None), "headers", None) or {}
    if status in (429, 503) and (seconds := _told_seconds(headers)) > 0:
        refusal = ToldToWait(f"HTTP status {status}")
        refusal.seconds = max(seconds, 1)
        return refusal
    if headers.get("X-Error-Code") == "GatedRepo":
        return PermissionError(
            "the repository is gated. Ask for access on its page on the hub, and log in with `hf auth login`"
        )
    if status:
        return OSError(
            f"HTTP status {status}" + (". Check the address and your credentials" if status in (401, 403) else "")
        )
    if isinstance(cause, ValueError):  # such as a malformed address or a bad certificate
        return OSError(f"{type(cause).__name__}: {cause}")
    return ConnectionError(str(cause) or type(cause).__name__)


def _told_seconds(headers: Mapping[str, str]) -> float:
    """The seconds that the server asks us to wait, in `Retry-After` or in the hub's `RateLimit`. It is 0 if neither
    says.

    >>> _told_seconds({"Retry-After": "30"}), _told_seconds({"RateLimit": '"api";r=0;t=55'})
    (30.0, 55.0)
    """
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return float(after)
    if date := parsedate_tz(after):
        return mktime_tz(date) - time.time()
    return float(match[1]) if (match := re.search(r"\br=0;\s*t=(\d+)", headers.get("RateLimit", ""))) else 0
