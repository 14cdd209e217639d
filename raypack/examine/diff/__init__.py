"""`raypack diff`: how the settings and the records of two datasets differ."""
