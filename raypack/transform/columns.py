"""Columns that the Loader adds to compact rows for the transform."""

SOURCE_ID = "raypack:source_id"  # becomes `source_ids`
NOISE_KEY = "raypack:noise_key"  # tells a row's dropout from that of other sources and passes, in place of the epoch
STORED_SEED = "raypack:stored_seed"  # the rows are stored tensors, and get the masks that this seed gave them then
