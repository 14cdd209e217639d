"""Errors that a user can mend. The command prints their message without a traceback."""

import sys


def on_one_line(text: str) -> str:
    r"""A user's text for a message, in which it must not start a line of its own.

    >>> print(on_one_line("a\nError: b"))
    a\nError: b
    """
    return text.replace("\n", "\\n").replace("\r", "\\r")


class RaypackError(ValueError):
    """The base of all errors that a user can mend. Its message names the key or the record, and the remedy.

    `temporary` says that trying again may help. An error that is raised while handling a temporary one inherits it.
    """

    def __init__(self, message: str, *, temporary: bool = False) -> None:
        super().__init__(message)
        self.temporary = temporary or getattr(sys.exception(), "temporary", False)


class ConfigError(RaypackError):
    """An error in a job's settings, or in a tokenizer that they name."""


class InputError(RaypackError):
    """An error in an input file, or in one of its records."""


class FindingError(InputError):
    """The error for input that would be trained on wrongly, which a key of the job or `on_bad_record` can settle."""


class MissingInputError(InputError):
    """The error for an input path that matches no data file."""


class DatasetError(RaypackError):
    """An error in a stored dataset, an output folder or a Loader's state."""


class OutputError(DatasetError):
    """The error for an output folder that holds something else, or cannot be written."""


class ClusterError(RaypackError):
    """The error for a Ray cluster that cannot run the job."""


def refuse_windows() -> None:
    if sys.platform == "win32":
        raise RaypackError(
            "raypack does not run on Windows itself. Install and run it in WSL, the Windows Subsystem for Linux "
            "(`wsl --install`), or on Linux or macOS."
        )
