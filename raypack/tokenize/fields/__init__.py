"""A record's columns to a field's text, ids, markers, mask or values."""
