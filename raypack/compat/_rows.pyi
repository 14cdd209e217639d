from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

def flattened(rows: Sequence[Any], /) -> tuple[npt.NDArray[Any], npt.NDArray[np.int64]] | None: ...
