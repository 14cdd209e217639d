"""The order and the states of a format 1 dataset that is read alone. They are frozen."""
