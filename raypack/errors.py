"""Errors that a user can mend. The command prints their message without a traceback."""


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
