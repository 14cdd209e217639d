"""The objectives that a field can name. `core/objective.py` has their interface, and next-token prediction."""

from raypack.core.objective import Objective
from raypack.objectives.infill import Infill
from raypack.objectives.masked import Masked
from raypack.objectives.spans import Spans

OBJECTIVES: dict[str, type[Objective]] = {kind.name: kind for kind in (Masked, Spans, Infill)}
