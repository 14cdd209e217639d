"""A hash of a user's function, with the functions and data that it names. Installed libraries count by name alone."""

import inspect
import re
import sys
import sysconfig
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from raypack.core.checksums import digest

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def code_hash(function: Any) -> str:
    return digest(_described(function, ()))


def _is_own(module: str | None) -> bool:
    path = getattr(sys.modules.get(module or ""), "__file__", None)
    return module in ("__main__", None) or module not in sys.modules or bool(path and not path.startswith(_LIBRARIES))


def _described(value: Any, within: tuple[int, ...]) -> Any:
    """As JSON that holds no address, path or line number."""
    if value is None or isinstance(value, bool | int | float | str | bytes | range):
        return ascii(value)
    if id(value) in within:
        return "itself"
    of = partial(_described, within=(*within, id(value)))
    if isinstance(value, re.Pattern):
        return [ascii(value.pattern), value.flags]
    if isinstance(value, list | tuple):
        return list(map(of, value))
    if isinstance(value, set | frozenset):
        return sorted(map(of, value), key=str)
    if isinstance(value, dict):
        return of(list(value.items()))
    if isinstance(value, partial):
        return of([value.func, value.args, value.keywords])
    if isinstance(value, MethodType):
        return of([value.__func__, value.__self__])
    if isinstance(value, CodeType):
        return of([value.co_code, value.co_consts, value.co_names])
    if isinstance(value, ModuleType):
        public = {name: item for name, item in vars(value).items() if not name.startswith("__")}
        return of(public) if _is_own(value.__name__) and value.__name__ != "raypack" else value.__name__
    if isinstance(value, FunctionType) and _is_own(value.__globals__.get("__name__")):
        named = {name: value.__globals__[name] for name in sorted(_names(value.__code__)) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != type(cell)()]
        return of([_source(value), named, cells, value.__defaults__, value.__kwdefaults__])
    if isinstance(value, type):
        members = {name: item for name, item in vars(value).items() if callable(item) or not name.startswith("__")}
        return of([members, value.__bases__]) if _is_own(value.__module__) else value.__qualname__
    if hasattr(value, "__wrapped__"):
        return of(value.__wrapped__)
    if _is_own(type(value).__module__):
        return of([type(value), getattr(value, "__dict__", None)])
    return getattr(value, "__qualname__", type(value).__qualname__)


def _source(function: FunctionType) -> Any:
    """Bytecode changes with Python's release, so it stands in only where the source is lost or shares its line."""
    with suppress(OSError):
        if function.__name__ != "<lambda>":
            return inspect.getsource(function.__code__)
    return function.__code__


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
