"""`input.map`: the user's function from a record to a record, a list of them, or None."""

import importlib
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from raypack.core.chunk import Place
from raypack.errors import ConfigError, InputError, on_one_line

Function = Callable[[dict[str, Any]], Any]
Result = dict[str, Any] | list[dict[str, Any] | None] | None


@dataclass(frozen=True)
class Mapper:
    """A source's map. A function that has a name travels as its name, and each worker imports it."""

    given: str | Function
    key: str  # of the config, for messages
    folder: str  # the driver's working directory

    @classmethod
    def of(cls, given: str | Function, key: str) -> "Mapper":
        function = imported(given, key, os.getcwd()) if isinstance(given, str) else given
        in_script = isinstance(given, str) and given.startswith("__main__:")  # which no worker can import
        return cls(function if in_script else given, key, os.getcwd())

    def apply(self, records: list[Any], faults: dict[int, str], locate: Callable[[int], Place]) -> list[Result]:
        """None where the function gives that or fails, and for records that are None already."""
        function = imported(self.given, self.key, self.folder) if isinstance(self.given, str) else self.given
        results: list[Result] = [None] * len(records)
        for index, record in enumerate(records):
            try:
                given: Any = None if record is None else function(record)
                several = type(given) is not dict and isinstance(given, list | tuple | Iterator)
                results[index] = list(map(_as_record, given)) if several else _as_record(given)
            except _NotARecord as error:
                faults[index] = f"{self.key} must give a dict, a list of dicts or None, and gave {error}"
            except MemoryError:
                raise
            except Exception as error:
                faults[index] = f"{self.key} raised {with_its_line(error)}"
            except SystemExit as error:
                if _is_from_a_signal(error):
                    raise
                raise InputError(
                    f"{locate(index)}: {self.key} raised {with_its_line(error)}\nA map cannot end the program. "
                    "To drop a record, return None."
                ) from None
        return results


class _NotARecord(Exception):
    """The error for a map's result that is no record.

    Its message is the type that a map gave in place of a record.
    """


def _as_record(given: Any) -> dict[str, Any] | None:
    if given is None:
        return None
    if not isinstance(given, (dict, Mapping)):  # the first is much faster
        raise _NotARecord(type(given).__name__)
    return {key: value.tolist() if hasattr(value, "tolist") else value for key, value in given.items()}


def _is_from_a_signal(error: SystemExit) -> bool:
    """A signal's handler runs inside whatever code it interrupts, and the command's and Ray's both exit."""
    handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
    return any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__))


def with_its_line(error: BaseException) -> str:
    """The error, with the innermost line of the file in which the user's code was entered."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [frame for frame in frames if "importlib" not in frame.filename]
    user_frame = next((frame for frame in reversed(frames) if frame.filename == frames[0].filename), None)
    place = (
        f" at {os.path.basename(user_frame.filename)}, line {user_frame.lineno}"
        + (f" ({user_frame.line})" if user_frame.line else "")
        if user_frame
        else ""
    )
    return f"{type(error).__name__}: {on_one_line(str(error)[:200] + place)}"


def imported(name: str, key: str, folder: str) -> Function:
    """The function that a config's key names as `module:function`."""
    module, colon, path = name.rpartition(":")
    if not (colon and module and path):
        raise ConfigError(
            f"{key}: give module:function, such as cleaning:strip for strip in cleaning.py; got {name!r}."
        )
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    # A command does not have its working directory on the path. Under `ray job submit` each node has its own copy.
    for place in (folder, os.getcwd()):
        if module not in sys.modules and place not in sys.path:
            sys.path.insert(0, place)
    try:
        function: Any = reduce(getattr, path.split("."), importlib.import_module(module))
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and _is_from_a_signal(error):
            raise
        remedy = " Modules are sought in the working directory; on a cluster, use `ray job submit --working-dir`."
        raise ConfigError(
            f"{key}: cannot load {name}: {with_its_line(error)}.{remedy * isinstance(error, ImportError)}"
        ) from None
    if not callable(function):
        raise ConfigError(f"{key}: {name} is {type(function).__name__}, not a function.")
    return function
