"""Assigns examples to rows by their lengths, with no I/O.

For one field, `algorithm: auto` plans on the histogram of lengths. It tries best fit, then rows of one long and several
short examples if `max_segments` is tight, then an exact fill by subset sums, and last the cutting-stock linear
programme with HiGHS. It stops near the lower bound. Each packer has a budget of steps and never of seconds, so a slow
machine gives the same rows. Where documents are split, the budgets are smaller. HiGHS breaks ties between equally good
solutions, so its release can change the rows. For several fields, the best of three greedy packers wins.
"""

from raypack.packing.first_fit import first_fit
from raypack.packing.plan import plan_packing

__all__ = ["first_fit", "plan_packing"]
