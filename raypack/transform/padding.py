"""Lists on the host as a rectangle. Tokens that are bound for a device are laid out there, by `Runs`."""

from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from raypack.ragged import Ragged


def pad(
    lists: Ragged,
    width: int,
    fill: float = 0,
    side: Literal["right", "left"] = "right",
    dtype: npt.DTypeLike | None = None,
) -> npt.NDArray[Any]:
    """`[lists, width, ...]`. No list may be longer than `width`.

    >>> pad(Ragged.from_lists([[4, 3], [5]]), 3, side="left").tolist()
    [[0, 4, 3], [0, 0, 5]]
    """
    values = lists.values.astype(dtype or lists.values.dtype, copy=False)
    lengths = lists.offsets[1:] - lists.offsets[:-1]
    stretches = np.empty((len(lengths), 2), dtype=np.int64)
    stretches[:, 0] = lengths if side == "right" else width - lengths
    stretches[:, 1] = width - stretches[:, 0]
    holds_values = np.zeros(stretches.shape, dtype=np.bool_)
    holds_values[:, int(side == "left")] = True
    real = holds_values.repeat(stretches.ravel())

    cells = np.full((len(real), *values.shape[1:]), fill, dtype=values.dtype)
    # NumPy copies a whole stretch of a flat mask at once, but would index vectors one by one.
    cells.reshape(-1)[real if values.ndim == 1 else real.repeat(np.prod(values.shape[1:]))] = values.reshape(-1)
    return cells.reshape(len(lengths), width, *values.shape[1:])
