"""The objectives that a field can name. `core/field.py` has their interface, and next-token prediction."""

from raypack.objectives.infill import Infill
from raypack.objectives.masked import Masked
from raypack.objectives.setup import NamedObjective
from raypack.objectives.spans import Spans

OBJECTIVES: dict[str, type[NamedObjective]] = {kind.name: kind for kind in (Masked, Spans, Infill)}
