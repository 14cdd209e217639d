"""Assigns examples to rows by their lengths, with no I/O."""

from raypack.packing.first_fit import first_fit
from raypack.packing.plan import plan_packing

__all__ = ["first_fit", "plan_packing"]
