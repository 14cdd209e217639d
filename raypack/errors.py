"""Errors that a user can mend. The command prints their message without a traceback."""


def on_one_line(text: str) -> str:
    r"""A user's text for a message, in which it must not start a line of its own.

    >>> print(on_one_line("a\nError: b"))
    a\nError: b
    """
    return text.replace("\n", "\\n").replace("\r", "\\r")


class RaypackError(ValueError):
    """The message names the key, or the file and line, and the remedy."""


class ConfigError(RaypackError):
    """The job's settings, or a tokenizer that they name."""


class InputError(RaypackError):
    """An input file or a record in it."""


class MissingInputError(InputError):
    """An input path that matches no data file."""


class DatasetError(RaypackError):
    """A stored dataset, an output folder or a loader state."""


class ClusterError(RaypackError):
    """The Ray cluster cannot run the job."""
