"""Errors that a user can mend. The command prints their message without a traceback."""


def on_one_line(text: str) -> str:
    r"""A user's text for a message, in which it must not start a line of its own.

    >>> print(on_one_line("a\nError: b"))
    a\nError: b
    """
    return text.replace("\n", "\\n").replace("\r", "\\r")


class RaypackError(ValueError):
    """The base of all errors that a user can mend. Its message names the key or the record, and the remedy."""


class ConfigError(RaypackError):
    """An error in a job's settings, or in a tokenizer that they name."""


class InputError(RaypackError):
    """An error in an input file, or in one of its records."""


class MissingInputError(InputError):
    """The error for an input path that matches no data file."""


class DatasetError(RaypackError):
    """An error in a stored dataset, an output folder or a Loader's state."""


class ClusterError(RaypackError):
    """The error for a Ray cluster that cannot run the job."""
