"""`raypack.audit`: checks a step of anyone's Trainer against each of its examples run alone."""
