"""`input.map`: the user's function from a record to a record, or None."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any

from raypack.errors import ConfigError
from raypack.select.code_hash import code_hash

Function = Callable[[dict[str, Any]], Any]


@dataclass(frozen=True)
class Mapper:
    """A function that has a name travels as its name, and each worker imports it."""

    given: str | Function
    key: str  # of the config, for messages
    folder: str  # the driver's working directory
    checksum: str

    @classmethod
    def of(cls, given: str | Function, key: str) -> "Mapper":
        function = _imported(given, key, os.getcwd()) if isinstance(given, str) else given
        in_script = isinstance(given, str) and given.startswith("__main__:")  # which no worker can import
        return cls(function if in_script else given, key, os.getcwd(), code_hash(function))

    def apply(self, records: list[Any], faults: dict[int, str]) -> list[dict[str, Any] | None]:
        """None where the function gives that or fails, and for records that are None already."""
        function = _imported(self.given, self.key, self.folder) if isinstance(self.given, str) else self.given
        results: list[dict[str, Any] | None] = [None] * len(records)
        for index, record in enumerate(records):
            try:
                result = None if record is None else function(record)
            except MemoryError:
                raise
            except Exception as error:
                faults[index] = f"{self.key} raised {_where(error)}"
                continue
            if isinstance(result, Mapping):
                results[index] = {
                    key: value.tolist() if hasattr(value, "tolist") else value for key, value in result.items()
                }
            elif result is not None:
                faults[index] = f"{self.key} must give a dict or None, and gave {type(result).__name__}"
        return results


def _where(error: BaseException) -> str:
    """The error, with the innermost line of the file in which the user's code was entered."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    frames = [frame for frame in frames if "importlib" not in frame.filename]
    own = next((frame for frame in reversed(frames) if frame.filename == frames[0].filename), None)
    place = (
        f" at {os.path.basename(own.filename)}, line {own.lineno}" + (f" ({own.line})" if own.line else "")
        if own
        else ""
    )
    return f"{type(error).__name__}: {str(error)[:200]}{place}"


def _imported(name: str, key: str, folder: str) -> Function:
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
    except Exception as error:
        remedy = " Modules are sought in the working directory; on a cluster, use `ray job submit --working-dir`."
        raise ConfigError(
            f"{key}: cannot load {name}: {_where(error)}.{remedy * isinstance(error, ImportError)}"
        ) from None
    if not callable(function):
        raise ConfigError(f"{key}: {name} is {type(function).__name__}, not a function.")
    return function
